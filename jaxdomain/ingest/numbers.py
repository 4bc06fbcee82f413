"""Numbers as people write them."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from jaxdomain.ingest.values import per_distinct

_MISSING = ["", "-", "--", "\u2013", "\u2014", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"]

_CODES = (
    "AED|ARS|AUD|BGN|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|ISK|JPY|KES|KRW|MXN|MYR|NGN|NOK|"
    "NZD|PEN|PHP|PKR|PLN|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_CURRENCY = rf"[A-Z]{{0,2}}\p{{Sc}}|{_CODES}|Kč|zł|kr\.?|Ft|Fr\.|Rs\.?"
_SPACE = r"[ '\u2019\u00a0\u202f\u2009]"


def is_missing(values: pl.Series) -> pl.Series:
    """Empty cells, and the words that programs write into them."""
    if values.dtype == pl.String:
        missing = per_distinct(values, lambda text: text.str.strip_chars().str.to_lowercase().is_in(_MISSING))
        return missing.fill_null(True)
    return values.is_nan().fill_null(True) if values.dtype.is_float() else values.is_null()


def has_plus(values: pl.Series) -> pl.Series:
    """Which numbers are written with a plus sign, or with CR for a credit. An exponent's sign does not count."""
    if values.dtype != pl.String:
        return pl.repeat(False, len(values), eager=True)
    return values.str.contains(r"^[^0-9]*\+|\+[^0-9]*$|C[Rr]\s*$").fill_null(False)


def parse_numbers(values: pl.Series, decimal: str | None) -> pl.Series:
    """Float64, null where a value is missing or is not a finite number."""
    if values.dtype == pl.Float64:
        array = values.to_numpy()
        return pl.Series(values.name, np.where(np.isfinite(array), array, np.nan), nan_to_null=True)
    if values.dtype == pl.String:
        plain = values.cast(pl.Float64, strict=False)
        if decimal != "," and plain.null_count() == values.null_count():
            values = plain
        else:
            values = per_distinct(values, lambda text: _parse(text, decimal or "."))
    elif values.dtype == pl.Float32:  # as the same number would be read from text: 0.1, not 0.10000000149
        values = per_distinct(values, lambda short: short.cast(pl.String).cast(pl.Float64))
    elif isinstance(values.dtype, pl.Duration):
        values = values.dt.total_microseconds() / 1e6
    elif values.dtype.is_temporal():
        values = values.clear(len(values))
    return parse_numbers(values.cast(pl.Float64), None)


def _parse(values: pl.Series, decimal: str) -> pl.Series:
    point = r"\." if decimal == "." else ","
    group = f"(?:,|{_SPACE})" if decimal == "." else rf"(?:\.|{_SPACE})"
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[1-9][0-9]?(?:{group}[0-9]{{2}})+{group}[0-9]{{3}}"
    body = rf"(?:(?:{whole})(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][+-]?[0-9]+)?"
    text = pl.col("text")
    digits = text.str.replace_all(rf"{group}|[()\s%]|^[+-]|[+-]$", "").str.replace(",", ".", literal=True)
    sign = pl.when(text.str.contains(r"^[-(]|-$")).then(-1.0).otherwise(1.0)
    readable = text.str.contains(rf"^(?:[+-]?\s*{body}\s*%?|{body}\s*[+-]|\(\s*{body}\s*\))$")
    bare = values.str.replace_all("[\u2212\u2013]", "-").str.strip_chars()
    bare = bare.str.replace(r"([0-9\s])C[Rr]$", "${1}+").str.replace(r"([0-9\s])D[Rr]$", "${1}-")  # credit and debit
    bare = bare.str.replace(rf"^([-+(]?)\s*(?:{_CURRENCY})\s*|\s*(?:{_CURRENCY})\s*([-+)]?)$", "${1}${2}")
    bare = bare.str.replace("(?i)^true$", "1").str.replace("(?i)^false$", "0")
    return bare.to_frame("text").select(pl.when(readable).then(sign * digits.cast(pl.Float64, strict=False)))[:, 0]


def weigh_decimals(columns: Iterable[pl.Series]) -> tuple[str | None, pl.Series]:
    """The decimal mark that these texts prove, if any, and those of them that the two marks read differently."""
    text = pl.concat([pl.Series(dtype=pl.String), *(column.unique() for column in columns)])
    text = text.filter(text.str.contains("[.,]"))
    for sample in (text.gather_every(len(text) // 2000 + 1), text):  # a few values nearly always tell
        point = _parse(sample, ".")
        comma = _parse(sample, ",")
        if lead := comma.null_count() - point.null_count():
            return "." if lead > 0 else ",", text.clear()
    return None, text.filter(point != comma)


def looks_numeric(text: pl.Series) -> bool:
    """Whether nine in ten values are numbers, and none has the leading zeros of a code."""
    if text.str.contains(r"^\s*0[0-9]+\s*$").any():
        return False
    if text.cast(pl.Float64, strict=False).null_count() == text.null_count():
        return True
    text = text.filter(~is_missing(text))
    return any(parse_numbers(text, decimal).count() >= 0.9 * len(text) for decimal in ".,")


def parse_vectors(texts: pl.Series) -> pl.Series:
    """Lists of Float32 from texts such as `[0.5, -1]`, with a null for whatever is not a number."""
    spaced = (each.str.strip_chars("[](){} \n").str.replace_all(r"\s*,\s*|\s+", ",") for each in _slices(texts))
    return pl.concat(each.str.split(",").cast(pl.List(pl.Float32), strict=False) for each in spaced)


def show_vectors(vectors: pl.Series) -> pl.Series:
    """Lists of numbers as texts such as `[0.5,-1]`. A log holds them so, and every field is a number or a text."""
    items = (each.cast(pl.List(pl.Float32)).cast(pl.List(pl.String)) for each in _slices(vectors))
    return pl.concat("[" + each.list.eval(pl.element().fill_null("NaN")).list.join(",") + "]" for each in items)


def _slices(vectors: pl.Series) -> list[pl.Series]:
    """A number takes many times its size while it is a text of its own."""
    return [vectors[start : start + 1024] for start in range(0, len(vectors) or 1, 1024)]
