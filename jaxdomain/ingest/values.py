"""Ids, categories and texts: one spelling for a value, whatever the file format."""

import contextlib
import datetime
import decimal
import functools
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

MAX_TEXT_BYTES = 100_000
FEW_ROWS = 2000
"""Python goes through so many in less time than a few calls into polars take."""
_MAY_CHANGE = re.compile(r"^$|^[ =]| $|[.,]0$|^(?:True|TRUE|False|FALSE)$")
TRUTHS = dict.fromkeys(["1", "true", "yes", "y", "t"], True) | dict.fromkeys(["0", "false", "no", "n", "f"], False)
_WORDS_FOR_NO_ID = ["null", "none", "(null)", "(none)", "undefined", "unknown", "anonymous", "guest", "(not set)"]
NO_ID = frozenset(
    {spell(word) for word in _WORDS_FOR_NO_ID for spell in (str.lower, str.upper, str.title)}
    | {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "nil", "NIL", "\\N", "-", "--", "?", "."}
    | {"00000000-0000-0000-0000-000000000000"}
)
"""What programs write in place of an id that is missing. The names Na, Nan and Nil are not among them."""
_UUID = r"^\{?" + "-".join(f"([0-9a-fA-F]{{{size}}})" for size in (8, 4, 4, 4, 12)) + r"\}?$"


def per_distinct(values: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Converts each distinct value once."""
    distinct = values.unique()
    converted = convert(distinct)
    if converted.dtype == distinct.dtype and converted.equals(distinct):
        return values
    return values.replace_strict(distinct, converted, default=None, return_dtype=converted.dtype)


def as_text(values: pl.Series) -> pl.Series:
    """Stripped strings, null where empty. 7, 7.0 and "7.0" all become "7", and True and "TRUE" become "true"."""
    if values.dtype.is_integer() or values.dtype == pl.Boolean:
        return values.cast(pl.String)
    if values.dtype == pl.String and len(values) <= FEW_ROWS and all(map(is_tidy, set(values.to_list()))):
        return values
    if values.dtype == pl.Duration:
        values = values.dt.total_microseconds() / 1e6
    if values.dtype.is_float():
        values = values.fill_nan(None)
    return per_distinct(values.cast(pl.String), _tidy)


@functools.lru_cache(maxsize=2**12)  # a service meets the same shops again and again
def is_tidy(text: str | None) -> bool:
    """Whether `as_text` would surely leave it as it is."""
    return text is None or (
        text.isprintable() and not _MAY_CHANGE.search(text) and unicodedata.is_normalized("NFC", text)
    )


def _tidy(values: pl.Series) -> pl.Series:
    text = pl.first().str.normalize("NFC").str.replace_all(r"[\x00\u00a0\u202f]", " ").str.strip_chars()
    text = text.str.replace(r"^(-?[0-9]+)[.,]0$", "${1}")
    text = text.str.replace('^="([^"]*)"$', "${1}")  # how exports keep a spreadsheet from dropping leading zeros
    text = text.str.replace_all("\r\n", "\n", literal=True)
    boolean = text.is_in(["True", "TRUE", "False", "FALSE"])
    return values.to_frame().select(pl.when(boolean).then(text.str.to_lowercase()).when(text != "").then(text))[:, 0]


def loosely(ids: pl.Series) -> pl.Series:
    """Text ids without what exports change: padding, quotes, a number's or UUID's dress, and case if it is unmixed."""
    ids = ids.str.replace(r"""^(?:b?'([^']+)'|"([^"]+)"|'([^']+))$""", "${1}${2}${3}")
    ids = ids.str.replace(_UUID, "${1}${2}${3}${4}${5}")
    text = pl.first()
    is_number = text.str.contains(r"^(?:[0-9]+|[0-9]{1,3}(?:[, ][0-9]{3})+)(?:\.00+)?$")
    number = text.str.replace_all(r"[, ]|\.0+$", "").str.replace(r"^0+([0-9]+)$", "${1}")
    has_case = text.str.contains(r"\p{Ll}.*\p{Lu}|\p{Lu}.*\p{Lu}.*\p{Ll}|.\p{Lu}.*\p{Ll}") & ~text.str.contains("@")
    loose = pl.when(is_number).then(number).when(has_case).then(text).otherwise(text.str.to_lowercase())
    return ids.to_frame("id").select(loose).to_series().alias("")


def trim_decimals(text: pl.Series) -> pl.Series:
    """The text of a decimal type, without the zeros that fill its scale."""
    return text.str.replace(r"\.0*$|(\.[0-9]*[1-9])0+$", "${1}")


def from_objects(values: Sequence[Any]) -> pl.Series:
    """A column of Python values. If they are of several kinds, as numbers among words, they become text."""
    kinds = set(map(type, values)) - {type(None)}
    if any(issubclass(kind, np.generic) for kind in kinds):
        return from_objects([_plain(value) for value in values])
    if kinds == {decimal.Decimal} and all(value is None or value.is_finite() for value in values):
        return pl.Series(values)
    lists = {list, tuple, np.ndarray}
    if kinds & lists:  # beside which pandas leaves NaN for a missing one
        values = [None if isinstance(value, float) and value != value else value for value in values]
    if kinds & lists and set(map(type, values)) <= lists | {type(None)}:
        with contextlib.suppress(TypeError, ValueError):
            return pl.Series(
                [None if each is None else list(map(float, each)) for each in values], dtype=pl.List(pl.Float64)
            )
    if kinds & {list, dict, tuple, set, np.ndarray}:
        return pl.Series([[str(value)] for value in values])  # which is refused if the column is used
    if kinds == {float}:
        return pl.Series(np.array(values, float), nan_to_null=True)
    if float in kinds or any(kind.__name__ in ("NAType", "NaTType") for kind in kinds):
        values = [None if type(value).__name__ == "NAType" or value != value else value for value in values]
        kinds = {type(value) for value in values} - {type(None)}
    if kinds <= {int, float} and all(value is None or abs(value) < 2**63 for value in values):
        return pl.Series(values, dtype=pl.Float64 if float in kinds else pl.Int64, strict=False)
    if len(kinds) == 1 and kinds & {str, bool}:
        return pl.Series(values)
    dates = len(kinds) == 1 and issubclass(next(iter(kinds)), datetime.date)
    if dates and not any(getattr(value, "tzinfo", None) for value in values):
        return pl.Series(values)
    return pl.Series([None if value is None else str(value) for value in values], dtype=pl.String)


def _plain(value: Any) -> Any:
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    return value.item() if isinstance(value, np.generic) else value


def index_in(values: pl.Series, known: pl.Series) -> np.ndarray:
    """Each value's index among the distinct `known` ones, or -1."""
    if known.is_empty():
        return np.full(len(values), -1)
    indices = pl.Series(np.arange(len(known)))
    return values.alias("").replace_strict(known, indices, default=-1, return_dtype=pl.Int64).to_numpy(writable=True)
