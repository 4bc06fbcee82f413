"""A shard's fields in NumPy. A call into polars takes longer than all the work on one user's events does."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import polars as pl

from jaxdomain.ingest.values import FEW_ROWS, index_in


@dataclasses.dataclass(frozen=True, eq=False)
class Coded:
    """A column as numbers for its `distinct` values, with -1 where one is missing."""

    name: str
    codes: np.ndarray
    distinct: Sequence[Any]

    @classmethod
    def of(cls, column: pl.Series) -> Self:
        if len(column) <= FEW_ROWS:
            return cls.of_list(column.name, column.to_list())
        distinct = column.alias("").drop_nulls().unique()
        return cls(column.name, index_in(column, distinct).astype(np.int32), distinct.to_list())

    @classmethod
    def of_list(cls, name: str, values: Sequence[Any]) -> Self:
        numbers = dict(zip(dict.fromkeys([None, *values]), itertools.count(-1)))
        return cls(name, np.fromiter(map(numbers.__getitem__, values), np.int32, len(values)), list(numbers)[1:])

    @functools.cached_property
    def numbers(self) -> dict[Any, int]:
        return {value: number for number, value in enumerate(self.distinct)}

    def map(self, function: Callable[[Any], Any], missing: Any) -> np.ndarray:
        """The function of each value, which is called once for each distinct one."""
        return np.array([*map(function, self.distinct), missing])[self.codes]

    def places(self, values: Sequence[Any]) -> np.ndarray:
        """Each value's place among these, or -1."""
        table = np.full(len(self.distinct) + 2, -1, np.int16 if len(values) < 2**15 else np.int32)  # 16 bits sort fast
        table[[self.numbers.get(value, -2) for value in values]] = np.arange(len(values))
        return table[self.codes]

    def with_codes(self, codes: np.ndarray) -> "Coded":
        """Other rows of the same values, with only those that they have. One row may be given as a scalar."""
        if not codes.ndim:
            return Coded(self.name, np.minimum(codes, 0), [self.distinct[int(codes)]] if codes >= 0 else [])
        used, codes = np.unique(np.append(codes, -1), return_inverse=True)
        return Coded(self.name, codes[:-1] - 1, [self.distinct[code] for code in used[1:].tolist()])

    def to_series(self) -> pl.Series:
        """Of text."""
        return pl.Series(self.name, [*self.distinct, None], pl.String).gather(self.codes % (len(self.distinct) + 1))
