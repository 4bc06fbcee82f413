"""Times as people and programs write them, to microseconds since 1970."""

import contextlib
import datetime
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY, SECOND
from jaxdomain.config.tables import EPOCHS, ORDERS
from jaxdomain.errors import InputError
from jaxdomain.ingest.dates import assemble_dates, split_dates
from jaxdomain.ingest.values import as_text, index_in, per_distinct
from jaxdomain.ingest.zones import named_to_utc, to_utc, without_zone_names, zone_names

Clock = Literal["naive", "zoned", "epoch"]
"""Times without a zone are taken as written. Those with one are in UTC, and so are counts since 1970."""

_ISO = r"^[12][0-9]{3}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}:[0-9]{2}:[0-5][0-9](?:\.[0-9]+)?)?$"
_PLAIN = re.compile(r"[12][0-9]{3}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]{1,6})?)?)?")
# A workbook holds a time of day as a time on its day zero.
_TIME_OF_DAY = r"(?i)^(?:1899-12-3[01] )?([0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?(?: ?[ap]\.?m\.?)?)$"
DAY_AND_CLOCK = r"^(-?[0-9]{1,5})(?: days?,?)? \+?([0-9]{1,2}:[0-9]{2}.*)$"
_PARSED = {"time": pl.Int64, "clock": pl.String}
_FIRST, _LAST = -62_135_596_800 * SECOND, 253_402_300_799 * SECOND  # the years 1 to 9999
_EXCEL_DAYS = 25_569  # from Excel's day zero to 1970


def show(time: int) -> str:
    """A time for a message."""
    return str(datetime.datetime(1970, 1, 1) + datetime.timedelta(microseconds=int(time))).removesuffix(" 00:00:00")


def parse_times(
    values: pl.Series, time_format: str | None, time_zone: str | None, time_of_day: pl.Series | None = None
) -> tuple[pl.Series, pl.Series]:
    """Int64 microseconds, null where unreadable, and each one's `Clock`.

    With `time_of_day`, the values are only days of the calendar, however they are stored, and the sum is a local time.
    """
    if isinstance(values.dtype, pl.Datetime | pl.Date):
        zoned = getattr(values.dtype, "time_zone", None)
        parsed = values.dt.epoch("us").to_frame("time").with_columns(clock=pl.lit("zoned" if zoned else "naive"))
    elif isinstance(values.dtype, pl.Duration):
        parsed = values.dt.total_microseconds().to_frame("time").with_columns(clock=pl.lit("epoch"))
    else:
        distinct = values.drop_nulls().unique()
        parsed = _parse_text(as_text(distinct), time_format, time_zone).extend(pl.DataFrame(schema=_PARSED).clear(1))
        parsed = parsed[index_in(values, distinct) % parsed.height]  # a null takes the added row of nulls
    time: pl.Expr = pl.when(pl.col("time").is_between(_FIRST, _LAST)).then(pl.col("time"))
    clock = pl.col("clock")
    if time_of_day is not None:
        time = time + time_of_day
        clock = pl.when(clock.is_not_null()).then(pl.lit("naive"))
    if time_zone is not None:
        time = pl.when(clock == "naive").then(to_utc(time, time_zone)).otherwise(time)
        clock = pl.lit("zoned")
    parsed = parsed.with_columns(time=time, clock=clock)
    return parsed["time"].alias(""), parsed["clock"].alias("")


def read_plain_iso(values: Sequence[Any]) -> np.ndarray | None:
    """These as microseconds, if all are ISO texts without a zone. A service cannot wait for the general reader."""
    if set(map(type, values)) <= {str} and all(map(_PLAIN.fullmatch, set(values))):
        with contextlib.suppress(ValueError):
            return np.array(values, "datetime64[us]").astype(np.int64)
    return None


def are_plain(values: pl.Series) -> bool:
    """Whether these times, which have no zone, are microseconds that `parse_times` would only pass on."""
    if values.dtype != pl.Datetime("us", None) or values.has_nulls():
        return False
    times = values.to_physical().to_numpy()
    return bool(((times >= _FIRST) & (times <= _LAST)).all())


def join_times(columns: Sequence[pl.Series]) -> pl.Series:
    """One text from a year, a month and a day, or a date, and then a time of day or its hour, minute and second."""
    texts = pl.DataFrame({str(number): as_text(column) for number, column in enumerate(columns)})
    text = pl.concat_str(pl.all().str.replace(r"^([0-9])$", "0${1}"), separator=" ")
    for spaced, joined in (
        (r"^([0-9]{4}) ([0-9]{2}|\pL+)$", "${1} ${2} 01"),
        (r"^([0-9]{4}) (\w+) ([0-9]{2})\b", "${1}-${2}-${3}"),
        (r"^(\S*[-/.]\S*)(?: 00:00:00\.0+)? ([0-9]{2})\b", "${1}T${2}"),
        (r"T([0-9]{2}) ([0-9]{2})", "T${1}:${2}"),
        (r"(:[0-9]{2}) ([0-9]{2})", "${1}:${2}"),
    ):
        text = text.str.replace(spaced, joined)
    return texts.select(text).to_series().alias("")


def parse_times_of_day(values: pl.Series) -> pl.Series:
    """Int64 microseconds since midnight, null where a value is not like 18:30, 18:30:05.25 or 6:30 PM."""

    def parse(text: pl.Series) -> pl.Series:
        return _parse_dates("1970-01-01 " + text.str.extract(_TIME_OF_DAY), None)["time"]

    return per_distinct(as_text(values), parse).alias("")


def _parse_text(text: pl.Series, time_format: str | None, time_zone: str | None) -> pl.DataFrame:
    """The `time` and the `clock` of each text."""
    if time_format is None or time_format in ORDERS:
        return _parse_free(text, time_format, time_zone)
    parsed = _parse_pattern(text, time_format) if "%" in time_format else _parse_count(text, time_format)
    if "%Z" in time_format:
        parsed = _in_named_zones(parsed, zone_names(text).fill_null("?"), time_zone)
    # Dates that start with a four-digit year are read under any format, so a clean file needs no other config.
    rest = parsed["time"].is_null() & text.str.contains(r"^[0-9]{4}-").fill_null(False)
    if not rest.any() or re.match(r"%Y.%d", time_format):
        return parsed
    dates = _parse_free(text, None, time_zone)
    return pl.DataFrame({name: dates[name].zip_with(rest, parsed[name]) for name in _PARSED})


def _parse_free(text: pl.Series, order: str | None, time_zone: str | None) -> pl.DataFrame:
    """Parses texts that follow no pattern. Few name their zone, so names are looked for only if something is amiss."""
    parsed = _parse_dates(text, order)
    if parsed["time"].null_count() == text.null_count():
        return parsed
    names = zone_names(text)
    return _in_named_zones(_parse_dates(without_zone_names(text), order), names, time_zone) if names.count() else parsed


def _in_named_zones(parsed: pl.DataFrame, names: pl.Series, time_zone: str | None) -> pl.DataFrame:
    """Converts to UTC the times that have a zone's name and no offset."""
    local = pl.col("time")
    time = local
    is_local = pl.col("clock") == "naive"
    for name in names.drop_nulls().unique():
        time = pl.when(is_local & (names == name)).then(named_to_utc(local, name, time_zone)).otherwise(time)
    clock = pl.when(pl.lit(names).is_null()).then("clock").otherwise(pl.lit("zoned"))
    return parsed.with_columns(time=time, clock=clock)


def _parse_count(text: pl.Series, time_format: str) -> pl.DataFrame:
    text = text.set(text.str.contains(r"E\+").fill_null(False), None)  # a spreadsheet has rounded it
    number = pl.first().str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    if time_format == "excel":
        time = ((number - _EXCEL_DAYS) * 86_400_000).round() * 1000
    elif time_format == "epoch-nanoseconds":  # too long for a float
        time = pl.coalesce(pl.first().cast(pl.Int64, strict=False), number.cast(pl.Int64, strict=False)) // 1000
    else:
        time = (number * EPOCHS[time_format]).round()
    if time_format == "epoch-days" and text.str.contains(":").any():
        day, clock_time = text.str.extract_groups(DAY_AND_CLOCK).struct.unnest()
        time = pl.coalesce(time.cast(pl.Int64, strict=False), day.cast(pl.Int64) * DAY + parse_times_of_day(clock_time))
    clock = pl.lit("naive" if time_format == "excel" else "epoch")
    return text.to_frame("text").with_columns(time=time.cast(pl.Int64, strict=False), clock=clock).drop("text")


def _parse_pattern(text: pl.Series, pattern: str) -> pl.DataFrame:
    text, strict = _for_polars(text, pattern)
    try:
        times = text.str.to_datetime(strict, time_unit="us", strict=False)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"'{pattern}' cannot be used as a time_format: {error}") from None
    zoned = getattr(times.dtype, "time_zone", None) or re.search(r"(?<![%-])Z$", pattern)
    return times.to_frame("time").with_columns(
        time=pl.when(pl.first().dt.year() >= 1000).then(pl.first().dt.epoch("us")),  # %Y would take 24 for a year
        clock=pl.lit("zoned" if zoned else "epoch" if pattern == "%s" else "naive"),
    )


def _for_polars(text: pl.Series, pattern: str) -> tuple[pl.Series, str]:
    """The texts and their pattern, in terms that polars knows. A quarter or a week becomes its first day."""
    pattern = pattern.replace(".%f", "%.f")  # Python's spelling of a fraction
    pattern = pattern.replace("%-Z", "%Z")  # polars passes over a zone's name
    if re.fullmatch(r"(%[ymd]){3}|%m%Y", pattern):
        text = text.str.replace(r"^([0-9]{5})$", "0${1}")
    if pattern.endswith("%q"):
        months = text.str.tail(1).replace_strict({"1": "01", "2": "04", "3": "07", "4": "10"}, default=None)
        return text.str.head(-1) + months, pattern.replace("%q", "%m")
    if "%V" in pattern and not re.search("%[uwaA]", pattern):
        return text + " 1", pattern + " %u"
    return text, pattern


def _parse_dates(text: pl.Series, order: str | None) -> pl.DataFrame:
    if text.str.contains(_ISO).all():  # the common case, several times faster
        padded = text.str.replace("T", " ", literal=True).str.replace(r"^(.{10})$", "${1} 00:00:00")
        return _parse_pattern(padded, "%Y-%m-%d %H:%M:%S%.f")
    return assemble_dates(split_dates(text), order)
