"""The fields of some events, as the tokenizer and the summaries read them."""

import functools
from collections.abc import Mapping

import numpy as np
import polars as pl

from jaxdomain.tables.coded import Coded

_DIGITS = 6
_MAX_SHIFT = 330  # no float needs its decimal point moved further


class Columns:
    """Fields in NumPy, each of which leaves its data frame once. Numbers are float64, with NaN where missing."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame
        self._coded: dict[str, Coded] = {}
        self._numbers: dict[str, np.ndarray] = {}
        self._rounded: dict[str, np.ndarray] = {}

    def coded(self, field: str) -> Coded:
        if field not in self._coded:
            self._coded[field] = Coded.of(self.frame.get_column(field))
        return self._coded[field]

    def numbers(self, field: str) -> np.ndarray:
        if field not in self._numbers:
            self._numbers[field] = self.frame.get_column(field).to_numpy()
        return self._numbers[field]

    def rounded(self, field: str, magnitude: bool = False) -> np.ndarray:
        """The numbers as the function `rounded` gives them."""
        if field not in self._rounded:
            self._rounded[field] = rounded(self.numbers(field))
        return np.abs(self._rounded[field]) if magnitude else self._rounded[field]


class GivenColumns(Columns):
    """Fields that came in NumPy. Their data frame is made only if it is asked for."""

    def __init__(self, fields: Mapping[str, Coded | np.ndarray]) -> None:
        self._fields = fields
        self._coded = {name: column for name, column in fields.items() if isinstance(column, Coded)}
        self._numbers = {name: column for name, column in fields.items() if isinstance(column, np.ndarray)}
        self._rounded = {}

    @functools.cached_property
    def frame(self) -> pl.DataFrame:  # type: ignore[override]
        return pl.DataFrame({name: _as_series(column) for name, column in self._fields.items()})


def rounded(values: np.ndarray, magnitude: bool = False) -> np.ndarray:
    """Rounds to six digits, so that a value has the same bin whether its file held it in 32 bits, 64 or as text.

    The edges of stored bins are such values. So this must stay equal to polars' `round_sig_figs`, to the last bit.
    """
    sizes = np.abs(values)
    with np.errstate(invalid="ignore", divide="ignore"):  # a zero has no digits, and passes through as it is
        shifts = _DIGITS - 1 - np.floor(np.log10(sizes)).astype(np.int32)
    fives = _powers_of_five().take(shifts + _MAX_SHIFT, mode="clip")  # a power of ten could overflow
    digits = np.floor(np.ldexp(sizes, shifts) * fives + 0.5)
    sizes = np.ldexp(digits / fives, -shifts)
    return sizes if magnitude else np.copysign(sizes, values)


@functools.cache
def _powers_of_five() -> np.ndarray:
    """From 5 to the power of minus `_MAX_SHIFT` upwards. Each is a product of repeated squares, as in polars."""
    powers = np.ones(1)
    square = 5.0
    while len(powers) <= _MAX_SHIFT:
        powers = np.append(powers, powers[: _MAX_SHIFT + 1 - len(powers)] * square)
        square *= square
    return np.append(1 / powers[:0:-1], powers)


def _as_series(column: Coded | np.ndarray) -> pl.Series:
    return column.to_series() if isinstance(column, Coded) else pl.Series(column, nan_to_null=True)
