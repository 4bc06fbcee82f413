"""Tables with a row for each key, whose columns the events take for their own."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import polars as pl

from jaxdomain.config.tables import Join
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import find_column, listing, quote
from jaxdomain.ingest.opening import open_table
from jaxdomain.ingest.parts import Part, Rows, empty_error
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.spelling import settle_decimal
from jaxdomain.ingest.values import as_text, loosely
from jaxdomain.schema import Field, vector_fields

_SECTION = "events.join"


@dataclasses.dataclass(frozen=True, eq=False)
class _Index:
    """The keys that only one row has, sorted, each with its row."""

    keys: pl.Series
    rows: np.ndarray

    @classmethod
    def of(cls, keys: pl.Series) -> Self:
        frame = pl.DataFrame({"key": keys}).with_row_index().filter(pl.col("key").is_unique()).sort("key")
        return cls(frame["key"], frame["index"].to_numpy().astype(np.int64))

    def look_up(self, keys: pl.Series) -> np.ndarray:
        """Each key's row, or -1."""
        if self.keys.is_empty():
            return np.full(len(keys), -1)
        places = self.keys.search_sorted(keys).to_numpy().clip(max=len(self.keys) - 1)
        return np.where(self.keys.gather(places).eq_missing(keys).to_numpy(), self.rows[places], -1)


@dataclasses.dataclass(frozen=True, eq=False)
class Dimension:
    """A joined table in memory."""

    frame: pl.DataFrame
    """Its first column holds the keys, as text. It has no rows if they were personal, and a model has left them out."""
    title: str

    @classmethod
    def read(cls, source: Any, join: Join, events: Table, wanted: Mapping[str, Field | None] | None = None) -> Self:
        """The `wanted` columns that the events lack, each as its field or else as text. By default all, as they are."""
        table = open_table(source, join.to_parsing(), _SECTION, [join.key], join.title)
        table.require(join.key, f"Set {_SECTION}.key to the column of keys.")
        names = [name for name in (table.columns if wanted is None else wanted) if table.has(name)]
        names = [name for name in names if not events.has(name) and not find_column(name, [join.key])]
        if wanted is None:
            unusable = table.unusable(names)
            names = [name for name in names if name not in unusable and names.count(name) == 1]
        fields = {name: field for name in names if wanted and (field := wanted[name])}
        table.vectors = vector_fields(fields)
        settle_decimal(table, [name for name, field in fields.items() if field.is_numeric])
        frames = []
        for chunk in table.chunks([join.key, *names]):
            columns = {join.key: table.ids(chunk, join.key, "key")}
            for name in names:
                columns[name] = chunk.raw[name] if wanted is None else table.values(chunk, name, fields.get(name))
            frames.append(pl.DataFrame(columns).filter(pl.Series(chunk.keep)))
        table.report_skipped()
        if not sum(map(len, frames)):
            raise empty_error(table.name, "has no rows")
        frame = pl.concat(frames, how="vertical_relaxed")
        keys = frame.to_series().alias("")
        repeated = keys.filter(keys.is_duplicated())
        if len(repeated):
            raise InputError(
                f"{table.name} has more than one row for {repeated.n_unique():,} keys of '{join.key}', such as "
                f"{quote(repeated[0])}. Keep one row for each key."
            )
        return cls(frame, join.title)

    def find(self, keys: pl.Series) -> np.ndarray:
        """Each key's row, or -1. A key that is spelled otherwise, such as 007 for 7, matches if only one does."""
        text = as_text(keys)
        rows = self._exact.look_up(text)
        lost = (rows < 0) & text.is_not_null().to_numpy()
        if lost.any():
            rows[lost] = self._loose.look_up(loosely(text.filter(lost)))
        return rows

    def attach(self, table: Table, column: str) -> Table:
        """The table with those of these columns that it lacks, looked up by its own `column`."""
        names = [name for name in self.frame.columns[1:] if not table.has(name)]
        if names and self.frame.is_empty():
            raise InputError(
                f"The model looks up {listing(map(quote, names))} in the table {self.title}, which is personal, so it "
                f"keeps no copy. Give the table beside the log, as in --events FILE {self.title}=FILE or in Python as "
                f"a dict by those names ('events', '{self.title}'); or give the events those columns."
            )
        table.require(column, f"Set {_SECTION}.column to the events' column of keys.")
        parts = [
            dataclasses.replace(
                part,
                columns=[*part.columns, *names],
                read=functools.partial(self._read, part, column, names),
            )
            for part in table.parts
        ]
        return Table(table.name, parts, table.parsing, table.section)

    def _read(self, part: Part, column: str, names: list[str], positions: list[int], size: int) -> Iterator[Rows]:
        key = find_column(column, part.columns)[0]
        width = len(part.columns)
        own = list(dict.fromkeys([key, *(position for position in positions if position < width)]))
        for rows in part.read(own, size):
            columns = dict(zip(own, rows.columns, strict=True))
            if added := [position for position in positions if position >= width]:
                found = self.find(columns[key])
                places = pl.Series(found).scatter(np.flatnonzero(found < 0), None)
                columns |= {each: self.frame.get_column(names[each - width]).alias("").gather(places) for each in added}
            yield dataclasses.replace(rows, columns=[columns[position] for position in positions])

    @functools.cached_property
    def _exact(self) -> _Index:
        return _Index.of(self.frame.to_series().alias(""))

    @functools.cached_property
    def _loose(self) -> _Index:
        return _Index.of(loosely(self.frame.to_series().alias("")))
