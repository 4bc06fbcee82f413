"""A shard's fields in NumPy. A call into polars takes longer than all the work on one user's events does."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import polars as pl

from jaxdomain.ingest.values import FEW_ROWS, index_in


@dataclasses.dataclass(frozen=True, eq=False)
class Coded:
    """A column as a code for each value. A missing value has -1."""

    name: str
    codes: np.ndarray
    distinct: Sequence[Any]
    """The value of each code."""

    @classmethod
    def of(cls, column: pl.Series) -> Self:
        """Codes count up from 0 as new values appear, here and in `of_list`."""
        if len(column) <= FEW_ROWS:
            return cls.of_list(column.name, column.to_list())
        distinct = column.alias("").drop_nulls().unique(maintain_order=True)
        return cls(column.name, index_in(column, distinct).astype(np.int32), distinct.to_list())

    @classmethod
    def of_list(cls, name: str, values: Sequence[Any]) -> Self:
        code_of = collections.defaultdict(itertools.count().__next__, {None: -1})
        codes = np.fromiter(map(code_of.__getitem__, values), np.intp, len(values))
        return cls(name, codes, list(code_of)[1:])

    def map(self, function: Callable[[Any], Any], missing: Any) -> np.ndarray:
        """The function of each value, which is called once for each distinct one."""
        return np.array([*map(function, self.distinct), missing])[self.codes]

    def look_up(self, table: Mapping[Any, int], other: int, missing: int) -> np.ndarray:
        """Each value's number in this table, or `other` if the table lacks it."""
        return np.array([*map(table.get, self.distinct, itertools.repeat(other)), missing])[self.codes]

    def places(self, values: Sequence[Any]) -> np.ndarray:
        """Each value's place among these, or -1."""
        return self.look_up(dict(zip(values, itertools.count())), other=-1, missing=-1)

    def rows_with(self, value: Any) -> np.ndarray:
        """The ascending indices of the rows that have this value."""
        if value not in self.distinct:
            return np.zeros(0, np.intp)
        return (self.codes == self.distinct.index(value)).nonzero()[0]

    def map_codes(self, function: Callable[[Any], Any], codes: np.ndarray, missing: Any) -> np.ndarray:
        """The function of the values that these codes stand for, and of no others. One code may be a scalar."""
        if not codes.ndim:
            return np.array(function(self.distinct[int(codes)]) if codes >= 0 else missing)[()]
        used, places = np.unique(np.append(codes, -1), return_inverse=True)
        return np.array([missing, *(function(self.distinct[code]) for code in used[1:].tolist())])[places[:-1]]

    def to_series(self) -> pl.Series:
        """As text."""
        texts = pl.Series(self.name, [*map(str, self.distinct), None], pl.String)
        return texts.gather(self.codes % len(texts))
