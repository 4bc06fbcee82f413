"""Rows as they come from the readers: in plain columns, and with the file and row of each."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.ingest.names import quote
from jaxdomain.ingest.numbers import show_vectors
from jaxdomain.ingest.parts import Part, Rows
from jaxdomain.ingest.times import join_times
from jaxdomain.ingest.values import MAX_TEXT_BYTES


@dataclasses.dataclass
class Chunk:
    """Rows whose columns are being parsed. `keep` turns false for those that are skipped."""

    parts: Sequence[Part]
    """One, or several small ones that are alike."""
    owners: np.ndarray
    """Each row's part."""
    raw: dict[str, pl.Series]
    numbers: np.ndarray
    keep: np.ndarray
    first: int = 0
    """How many rows of the table come before these."""

    @classmethod
    def of(
        cls, batch: Sequence[tuple[Part, Rows]], names: Sequence[str], made: dict[str, list[str]], first: int
    ) -> Self:
        """A chunk with the columns of these `names`, and with the times that are `made` of them."""
        files, pieces = zip(*batch, strict=True)
        columns = (
            _clipped(pl.concat(each, rechunk=True)) for each in zip(*(rows.columns for rows in pieces), strict=True)
        )
        raw = dict(zip(names, columns, strict=True))
        numbers = np.concatenate([rows.numbers for rows in pieces])
        for name, sources in made.items():  # in the rows' order all times tie, and ties keep that order
            tied = pl.zeros(len(numbers), pl.Int64, eager=True).cast(pl.Datetime("us")).alias("")
            raw[name] = join_times([raw[source] for source in sources]) if sources else tied
        owners = np.repeat(np.arange(len(files), dtype=np.uint32), [len(rows.numbers) for rows in pieces])
        return cls(files, owners, raw, numbers, np.ones(len(numbers), bool), first)

    @property
    def rows(self) -> pl.Series:
        """Where each row is in the whole table, from 0."""
        return pl.Series(np.arange(self.first, self.first + len(self.keep)))

    def files(self, rows: Any) -> pl.Series:
        """The name of each of these rows' file."""
        return pl.Series([part.name for part in self.parts]).gather(self.owners[rows])

    def place(self, row: int) -> str:
        return f"{self.files([row])[0]}, row {self.numbers[row]}"

    def cite(self, column: str, mask: pl.Series | np.ndarray) -> str:
        row = int(np.argmax(np.asarray(mask)))
        value = self.raw[column][row]
        shown = "the empty cell" if value is None or value == "" else quote(value)
        return f"{self.place(row)}, column '{column}': {shown}"


def unreadable(column: pl.Series) -> str | None:
    """What a column holds, if it is nothing that can be read."""
    column = _unwrapped(column)
    if isinstance(column.dtype, pl.BaseExtension):
        return f"holds values of the type {column.dtype.ext_name()}"
    if column.dtype.is_nested() or column.dtype == pl.Object:
        return "holds lists or objects"
    if column.dtype == pl.Binary:
        try:
            column.cast(pl.String)
        except pl.exceptions.PolarsError:
            return "holds bytes that are not UTF-8 text"
    return None


def plain(column: pl.Series, name: str, part: Part, vectors: Collection[str]) -> pl.Series:
    """The column as numbers, times or text. Lists of numbers are text, if its name is among the `vectors`."""
    column = _unwrapped(column).alias("")
    inner = getattr(column.dtype, "inner", None)
    if name in vectors and inner is not None and (inner.is_numeric() or inner == pl.Null):
        return show_vectors(column)
    if problem := unreadable(column):
        raise InputError(f"Column '{name}' of {part.name} {problem}. {_remedy(column.dtype)}, or leave it out.")
    is_text = isinstance(column.dtype, pl.Categorical | pl.Enum | pl.Null | pl.Binary)
    return column.cast(pl.String) if is_text else column


def _unwrapped(column: pl.Series) -> pl.Series:
    """The values inside an extension type, where they mean what they seem to. A pandas Period's integer does not."""
    if not isinstance(column.dtype, pl.BaseExtension):
        return column
    match column.dtype.ext_name():
        case "arrow.bool8":
            return column.ext.storage() != 0
        case "arrow.json" | "arrow.fixed_shape_tensor":
            return column.ext.storage()
    return column


def _remedy(dtype: pl.DataType) -> str:
    if isinstance(dtype, pl.BaseExtension):
        return "Store it as text, numbers or times (in pandas, a Period has `to_timestamp`)"
    if dtype == pl.Binary:
        return "Store it as text, such as hex"
    return "Flatten it, make it a `vector` if it is one list of numbers"


def may_exceed(column: pl.Series, num_bytes: int) -> bool:
    return column.dtype == pl.String and column.estimated_size() > num_bytes


def _clipped(column: pl.Series) -> pl.Series:
    """A huge text is still over the limit, and quick to refuse."""
    most = 4 * MAX_TEXT_BYTES
    if may_exceed(column, most) and (huge := column.str.len_bytes() > most).any():
        return (column.str.head(most) + "...").zip_with(huge, column)
    return column


def batched(pieces: Iterable[tuple[Part, Rows]], enough: int) -> Iterator[list[tuple[Part, Rows]]]:
    """Small files of one kind are parsed together, since each call into polars has its price."""

    def kind(piece: tuple[Part, Rows]) -> tuple[object, ...]:
        part, rows = piece
        return part.separator, part.typed, [column.dtype for column in rows.columns]

    for _, alike in itertools.groupby(pieces, kind):
        batch = []
        count = 0
        for part, rows in alike:
            batch.append((part, rows))
            count += len(rows.numbers)
            if count >= enough:
                yield batch
                batch = []
                count = 0
        if batch:
            yield batch
