"""The tables that a log is read from: each opened, joined, checked, and parsed into the log's own columns."""

import dataclasses
import itertools
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from jaxdomain.config.tables import Join, Parsing, Spelling, TableConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.chunks import Chunk
from jaxdomain.ingest.joins import Dimension
from jaxdomain.ingest.names import fold, listing, quote
from jaxdomain.ingest.opening import open_table
from jaxdomain.ingest.reader import Table, time_sources
from jaxdomain.ingest.spelling import settle_decimal, settle_time_format
from jaxdomain.ingest.text import SEPARATORS
from jaxdomain.ingest.values import NO_ID, as_text, loosely, per_distinct
from jaxdomain.schema import TABLE, Field, Schema, vector_fields
from jaxdomain.tables.ids import as_given
from jaxdomain.tables.personal import are_personal, names_users

UNTIMED = -(2**62)
"""The time of a static row until its user's first is known."""
ROWS_APART = 2**40
"""Each table's rows are numbered from a multiple of this."""
_CHUNK_EVENTS = 100_000
_SAMPLED_CHUNKS = 5


@dataclasses.dataclass(frozen=True)
class Source:
    """One table of a log. `schema` names its own columns."""

    table: Table
    schema: Schema
    name: str | None = None
    """If there are several."""
    dimensions: Sequence[Dimension] = ()

    @property
    def joins(self) -> list[tuple[Join, Dimension]]:
        return list(zip(self.table.parsing.join, self.dimensions, strict=True))

    def settle(self, with_user: bool = True) -> list[str]:
        """Checks the columns and finds out how they are spelled. Returns those to read."""
        table = self.table
        schema = self.schema
        keys = table.section
        columns = _value_columns(schema, table.parsing)
        table.require_time(schema.time, f"Set {keys}.time to the column of times.")
        if table.parsing.time_of_day is not None:
            table.require(table.parsing.time_of_day, f"Set {keys}.time_of_day to the column of times of day, or to ''.")
        if (key := table.parsing.id) is not None:
            table.require(key, f"Set {keys}.id to the column of event ids, or to ''.")
            if fold(key) in map(fold, (schema.user, schema.time, *schema.fields)):
                raise InputError(f"'{key}' names each event, so it cannot also be the user, the time or a field.")
        for name in schema.fields:
            table.require(name, f"{self._not_joined()}Add it, or rename or remove it in {keys}.fields.")
        if with_user and (table.has(schema.user) or not table.parsing.supplies_user):
            columns.append(schema.user)
            table.require(
                schema.user,
                f"Set {keys}.user to the column of user ids. If a file holds one account and has no such column, "
                f"set {keys}.constant_user to an id, or {keys}.user_from_file_name: true.",
            )
        table.vectors = vector_fields(schema.fields)
        settle_time_format(table, schema.time)
        settle_decimal(table, [name for name, field in schema.fields.items() if field.is_numeric])
        return columns

    def _not_joined(self) -> str:
        """The start of a message about a column that is missing."""
        return "".join(f"The joined table {join.title} lacks it too. " for join in self.table.parsing.join)

    def is_personal(self, join: Join, dimension: Dimension) -> bool:
        """Whether a joined table tells of single users. Unless its columns or the config say, the first events do."""
        if names_users(join, dimension, self.schema.user):
            return True
        if join.personal is not None:
            return join.personal
        key = join.column or join.key
        columns = [name for name in (key, self.schema.user) if self.table.has(name)]
        chunks = itertools.islice(self.table.chunks(columns, _CHUNK_EVENTS, peek=True), _SAMPLED_CHUNKS)
        pairs = [pl.DataFrame({"user": self.users(each)["user"], "key": as_text(each.raw[key])}) for each in chunks]
        return bool(pairs) and are_personal(pl.concat(pairs))

    def users(self, chunk: Chunk) -> dict[str, pl.Series]:
        """Each row's `user` as text, and its `id` as it was given."""
        table = self.table
        column = self.schema.user
        if column not in chunk.raw:
            stems = (pathlib.PurePath(each.name.removesuffix(".gz")).stem for each in chunk.parts)
            chunk.raw[column] = pl.Series([table.parsing.constant_user or stem for stem in stems]).gather(chunk.owners)
        users = table.ids(chunk, column)
        if table.has(column) and (table.placeholder_ids or not chunk.raw[column].dtype.is_numeric()):
            is_nobody = users.is_in(list(NO_ID.union(table.placeholder_ids).difference(table.parsing.literal_ids)))
            remedy = f"Fill it in, list it in {table.section}.literal_ids if it is one user's id"
            table.reject(chunk, column, is_nobody, "names no user", remedy)
        is_loose = table.parsing.id_spelling == "loose"
        return {"user": per_distinct(users, loosely) if is_loose else users, "id": as_given(chunk.raw[column])}

    def fields(self, chunk: Chunk, whole: Schema) -> dict[str, pl.Series]:
        """The values of the `whole` log's fields, by their numbers. Those of other tables are null."""
        own = {f"{self.name}.{name}" if self.name else name: name for name in self.schema.fields}
        columns = {}
        for number, (name, field) in enumerate(whole.fields.items()):
            if name in own:
                columns[str(number)] = self.table.values(chunk, own[name], field)
            else:
                value = pl.Series([self.name if name == TABLE else None], dtype=dtype_of(field))
                columns[str(number)] = value.new_from_index(0, len(chunk.keep))
        return columns


def dtype_of(field: Field) -> pl.DataType:
    return pl.Float64() if field.is_numeric else pl.String()


def tables_of(schema: Schema, parsing: Parsing) -> list[tuple[str | None, Schema, Parsing]]:
    """Each table's name, the meaning of its columns, and how to read them."""
    if not parsing.tables:
        return [(None, schema, parsing)]
    tables: list[tuple[str | None, Schema, Parsing]] = []
    for name, table in parsing.tables.items():
        own = Schema.model_construct(user=table.user or schema.user, time=table.time, fields=table.fields)
        tables.append((name, own, parsing.of_table(name)))
    return tables


def open_sources(events: Any, schema: Schema, parsing: Parsing, kept: Sequence[Dimension] = ()) -> list[Source]:
    """`events` is a table or, by their names, several. A joined one that it does not name is `kept`, or at its path."""
    given = _by_name(events, parsing)
    stored = iter(kept)
    sources = []
    for name, own, reading in tables_of(schema, parsing):
        columns = [*_value_columns(own, reading), *time_sources(own.time), own.user]
        wanted = {column: own.fields.get(column) for column in columns}
        section = f"events.tables.{name}" if name else "events"
        table = open_table(given[name or "events"], reading, section, columns, name or "")
        dimensions = []
        for join in reading.join:
            dimension = next(stored, None)
            if dimension is None or join.title in given:
                newer = Dimension.read(given.get(join.title, join.path), join, table, wanted)
                if dimension is not None:
                    _require_stored_columns(newer, dimension, join, table)
                dimension = newer
            table = dimension.attach(table, join.column or join.key)
            dimensions.append(dimension)
        sources.append(Source(table, own, name, dimensions))
    return sources


def _require_stored_columns(newer: Dimension, stored: Dimension, join: Join, events: Table) -> None:
    lacking = [name for name in stored.frame.columns if name not in newer.frame.columns and not events.has(name)]
    if lacking:
        raise InputError(
            f"The table {join.title} lacks {listing(map(quote, lacking))}, which the model looks up in it. Give a "
            f"{join.title} table with the columns {listing(stored.frame.columns)}."
        )


def settled(sources: Sequence[Source], parsing: Parsing) -> Parsing:
    """The parsing with what the data settled filled in, and with no path."""

    def of(source: Source) -> Parsing:
        own = source.table.parsing
        joins = [
            join.replace(name=join.title, path=None, personal=source.is_personal(join, dimension))
            for join, dimension in source.joins
        ]
        return own.replace(join=joins) if joins else own

    if not parsing.tables:
        return of(sources[0])
    tables = {
        name: TableConfig(
            **of(source).model_dump(exclude={"tables"}), user=table.user, time=table.time, fields=table.fields
        )
        for source, (name, table) in zip(sources, parsing.tables.items(), strict=True)
    }
    return parsing.replace(tables=tables, id=next((table.id for table in tables.values() if table.id), None))


def respelled(stored: Parsing, changes: Mapping[str, Any]) -> Parsing:
    """A model's way of reading, with some keys changed for all of its tables. A usual separator is found anew."""

    def change(own: Any, keys: Mapping[str, Any]) -> Any:
        return own.replace(**{"separator": None, **keys}) if own.separator in SEPARATORS else own.replace(**keys)

    shared = {key: value for key, value in changes.items() if key != "id" or not value}
    spelling = {key: value for key, value in changes.items() if key in Spelling.model_fields}

    def joined(own: Any) -> dict[str, Any]:
        return {"join": [change(join, spelling) for join in own.join]}

    tables = {name: change(table, shared | joined(table)) for name, table in stored.tables.items()}
    return change(stored, {"tables": tables} | joined(stored) | dict(changes))


def _by_name(events: Any, parsing: Parsing) -> Mapping[str, Any]:
    needed = list(parsing.tables) or ["events"]
    known = [*needed, *(join.title for join in parsing.joins)]
    if not parsing.tables and not (isinstance(events, Mapping) and "events" in events and set(events) <= set(known)):
        return {"events": events}
    unnamed = {needed[0]: events} if len(needed) == 1 else {}
    given = events if isinstance(events, Mapping) else unnamed
    if not set(needed) <= set(given) <= set(known):
        flags = " ".join(f"{name}=FILE" for name in needed)
        raise InputError(
            f"The events come from the tables {listing(needed)}, and these were named: {listing(given) or 'none'}. "
            f"Give each by its name, as in --events {flags}, or in Python as a dict."
        )
    return given


def _value_columns(schema: Schema, parsing: Parsing) -> list[str]:
    keys = (join.column or join.key for join in parsing.join)
    return [name for name in (schema.time, parsing.time_of_day, parsing.id, *schema.fields, *keys) if name is not None]
