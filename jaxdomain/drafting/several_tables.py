"""What the given files are to each other: tables of events, and tables that those look values up in."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import polars as pl

from jaxdomain.config.tables import Join, Spelling, name_of
from jaxdomain.drafting.hints import Hints
from jaxdomain.drafting.proposal import Proposal, propose_table
from jaxdomain.drafting.sample import Column, column_named, readable_columns, sample_columns
from jaxdomain.drafting.user_column import choose_user, telling_columns
from jaxdomain.errors import InputError
from jaxdomain.ingest.joins import Dimension
from jaxdomain.ingest.names import find_column
from jaxdomain.ingest.opening import open_table
from jaxdomain.ingest.reader import Table, time_sources
from jaxdomain.ingest.values import as_text


@dataclasses.dataclass(frozen=True, eq=False)
class _Sampled:
    """A table with a sample of its columns."""

    table: Table
    columns: list[Column]

    @classmethod
    def of(cls, table: Table) -> Self:
        names, _ = readable_columns(table)
        return cls(table, sample_columns(table, names))

    @property
    def has_times(self) -> bool:
        return any(column.holds_times for column in self.columns)

    @property
    def spelling(self) -> dict[str, Any]:
        return self.table.parsing.model_dump(include=set(Spelling.model_fields), exclude_unset=True)


_Keys = Mapping[tuple[_Sampled, _Sampled], str]
"""For two tables, the column by which the second can be joined to the first."""


def open_tables(paths: Sequence[str], hints: Hints) -> list[Table]:
    if not paths:
        raise InputError("Name the log, as in `jaxdomain init events.csv`.")
    if len(set(map(name_of, paths))) < len(paths):
        raise InputError(
            "Some of these files have one name. If they are parts of one table, give their folder or glob."
        )
    wanted = [name for name in (hints.time, *time_sources(hints.time or ""), hints.user) if name]
    return [open_table(path, hints.parsing, "events", wanted) for path in paths]


def propose_tables(tables: Sequence[Table], hints: Hints, label_columns: Sequence[str] = ()) -> dict[str, Proposal]:
    """A proposal for each table of events, by a name for it, with the other tables as its joins.

    A table is joined if it has one row for each value of a column that repeats in another. One with a time and the
    user column holds events instead: joined, its values would be known before their time.
    """
    if len(tables) == 1:
        return {name_of(tables[0].name): propose_table(tables[0], hints, label_columns)}
    sampled = list(map(_Sampled.of, tables))
    main = max(sampled, key=lambda each: (each.has_times, len(each.columns[0].text)))
    timed_columns = [name for each in sampled if each is not main and each.has_times for name in each.table.columns]
    shared_columns = label_columns or telling_columns(main.columns, timed_columns)
    user = hints.user or choose_user(main.columns, shared_columns, main.table)[0].name
    pairs = [(one, other) for one in sampled for other in sampled if other not in (one, main)]
    keys = {pair: key for pair in pairs if (key := _join_key(*pair, user))}
    joined = {other for _, other in keys}

    proposals = {}
    for events in sampled:
        if events not in joined:
            table, own_hints = _with_own_keys(events, keys, dataclasses.replace(hints, user=user))
            try:
                proposals[name_of(table.name)] = propose_table(table, own_hints, label_columns, events is main)
            except InputError as error:
                raise InputError(
                    f"{error}\n{table.name} is taken for a table of events, since it does not have one row for each "
                    "value of a column that it shares with another file."
                ) from None
    return proposals


def _join_key(events: _Sampled, other: _Sampled, user: str) -> str | None:
    """The column by which `other` can be joined to `events`."""
    if other.has_times and other.table.has(user):
        return None
    for key in other.columns:
        column = column_named(events.columns, key.name)
        is_key = len(key.distinct) == len(key.text) and not key.holds_times
        if is_key and column is not None and len(column.distinct) < column.text.count():
            chunks = other.table.chunks([key.name], peek=True)
            keys = pl.concat(as_text(chunk.raw[key.name]) for chunk in chunks).drop_nulls()
            known = Dimension(keys.to_frame(key.name), other.table.name)
            if (known.find(column.distinct) >= 0).mean() > 0.2:
                return key.name
    return None


def _with_own_keys(events: _Sampled, keys: _Keys, hints: Hints) -> tuple[Table, Hints]:
    """A table of events with its joins, and those of the hints that name columns of its own."""
    joins = []
    reached = [events]
    for linked in reached:  # a joined table may hold the keys of the next
        for (one, other), key in keys.items():
            if one is linked and other not in reached:
                joins.append(Join(path=other.table.name, key=key, **other.spelling))
                reached.append(other)
    own = events.table
    joined_columns = [name for each in reached for name in each.table.columns]

    def among(columns: Sequence[str], name: str | None) -> str | None:
        return name if name and find_column(name, columns) else None

    parsing = own.parsing.replace(join=joins, id=among(own.columns, own.parsing.id))
    own_hints = dataclasses.replace(
        hints,
        user=among(joined_columns, hints.user),
        time=among(joined_columns, hints.time),
        event_label=among(own.columns, hints.event_label),
    )
    return Table(own.name, own.parts, parsing, own.section), own_hints
