"""Dates as people write them, with no pattern given: their parts, and the order that the parts are in."""

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY, SECOND
from jaxdomain.config.tables import EPOCHS, ORDERS

_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:end]: number for number, name in enumerate(_NAMES.split(), 1) for end in (3, None)} | {"sept": 9}
_PART = r"[0-9]{1,4}|[a-z]{3,9}"
_BETWEEN = r"(?:st|nd|rd|th)?(?:[-/.,]\s*|\s+)"
_CLOCK = (
    r"(?:(?:t|_|:|,?\s+(?:at\s+)?)(?<hour>[0-9]{1,2})(?:[:.]?(?<minute>[0-9]{2})"
    r"(?:[:.]?(?<second>[0-9]{2})(?:[.,](?<fraction>[0-9]+))?)?)?\s*(?:(?<half>[ap])\.?m\.?)?)?"
    r"\s*(?<zone>z|utc|gmt|(?:utc|gmt)?(?<sign>[+-])(?<hours>[01]?[0-9])(?::?(?<minutes>[0-5][0-9]))?(?: utc)?)?"
)
_DATE = rf"^(?<a>{_PART}){_BETWEEN}(?<b>{_PART}){_BETWEEN}(?<c>[0-9]{{1,4}})\.?{_CLOCK}$"

_AFTER_COMPACT = r"((?:[0-9]{2}){0,3})($|[t _+z].*)"
_DAY_OF_YEAR = r"[a-z]{3,9} +[0-9]{1,2}|[0-9]{1,2} [a-z]{3,9}"
_REWRITES = {  # in this order, each towards what `_DATE` matches
    r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+": "",
    rf"^({_DAY_OF_YEAR}) ([0-9]{{1,2}}:[0-9]{{2}}.*) ([0-9]{{4}})$": "${1} ${3} ${2}",  # the year is last
    rf"^(?:{_DAY_OF_YEAR}) [0-9]{{1,2}}:[0-9]{{2}}.*": "",  # there is no year, and the hour must not pass for one
    r"^([0-9]{1,2}:[0-9:]+(?: ?[ap]m)?),? (.+)$": "${2} ${1}",  # the time of day is first
    r"^([0-9]{5}|[0-9]{7})$": "0${1}",  # it was stored as an integer
    r"^([0-9]{1,2})([a-z]{3})([0-9]{2})": "${1} ${2} ${3}",
    rf"^((?:19|20)[0-9]{{2}})(0[1-9]|1[0-2])([0-9]{{2}}){_AFTER_COMPACT}": "${1}-${2}-${3} ${4}${5}",
    r"^([0-9]{2})([0-9]{2})((?:19|20)?[0-9]{2})($|[t _].*)": "${1}-${2}-${3}${4}",
    r"([0-9z])(?:\[[a-z_/]+\]| \([a-z ]+ time\))$": "${1}",  # Java and JavaScript name the zone after the offset
    r"\s+(t|_|$)": "${1}",
}

_YEAR = "(?:19[5-9]|20[0-6])[0-9]"
_PERIODS = {  # numbers that may pass for compact dates, as 201201 does for 1 December 2020
    "%Y%m": rf"^{_YEAR}(?:0[1-9]|1[0-2])$",
    "%m%Y": rf"^(?:0?[1-9]|1[0-2]){_YEAR}$",
    "%Y%q": rf"^{_YEAR}[1-4]$",
    "%Y%j": rf"^{_YEAR}[0-3][0-9]{{2}}$",
}
_WEEK = rf"^({_YEAR})[0-5][0-9]$"


def split_dates(text: pl.Series) -> pl.DataFrame:
    """The three parts of each date as they are written (`a`, `b` and `c`), and the parts of its time."""
    text = text.str.to_lowercase()
    for pattern, replacement in _REWRITES.items():
        text = text.str.replace(pattern, replacement)
    return text.str.extract_groups(_DATE).struct.unnest()


def assemble_dates(parts: pl.DataFrame, order: str | None) -> pl.DataFrame:
    """The `time` in microseconds and the `clock` of each row of `split_dates`. Without an order, only plain ones."""
    parts = _with_year_month_day(parts, order)
    year_digits = pl.col("year").str.len_bytes()
    year = _number("year")
    year = pl.when(year_digits == 2).then((year + 31) % 100 + 1969).when((year_digits == 4) & (year >= 1000)).then(year)
    date = pl.concat_str(year, _number("month"), _number("day"), separator="-").str.to_date("%Y-%m-%d", strict=False)

    half = pl.col("half")
    hour = _number("hour")
    hour = pl.when(half.is_null()).then(hour).when(hour <= 12).then(hour % 12 + 12 * (half == "p").cast(pl.Int64))
    seconds = (hour * 60 + _number("minute")) * 60 + _number("second")
    is_valid = (seconds <= 86_400) & (_number("minute") < 60) & (_number("second") <= 60)
    fraction = pl.col("fraction").fill_null("").str.pad_end(6, "0").str.head(6).cast(pl.Int64)
    offset_minutes = (_number("hours") * 60 + _number("minutes")) * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    return parts.select(
        time=pl.when(is_valid).then(date.cast(pl.Int64) * DAY + (seconds - offset_minutes * 60) * SECOND + fraction),
        clock=pl.when(pl.col("zone").is_null()).then(pl.lit("naive")).otherwise(pl.lit("zoned")),
    )


def _with_year_month_day(parts: pl.DataFrame, order: str | None) -> pl.DataFrame:
    a, b, c = map(pl.col, "abc")
    a_is_name = a.str.contains("[a-z]")
    b_is_name = b.str.contains("[a-z]")
    year_first = ~a_is_name & ((a.str.len_bytes() == 4) | ((c.str.len_bytes() < 4) & (order == "year-first")))
    month_first = a_is_name | (~b_is_name & (order == "month-first"))
    year_last = a_is_name | (b_is_name & (c.str.len_bytes() == 4)) | (order in ("day-first", "month-first"))
    month = pl.when(year_first | ~month_first).then(b).otherwise(a)
    return parts.with_columns(
        year=pl.when(year_first).then(a).when(year_last).then(c),
        month=month.replace({name: str(number) for name, number in _MONTHS.items()}),
        day=pl.when(year_first).then(c).when(month_first).then(b).otherwise(a),
    )


def _number(part: str) -> pl.Expr:
    return pl.col(part).fill_null("0").cast(pl.Int64, strict=False)


def weigh_formats(text: pl.Series) -> list[str]:
    """The formats that best read these distinct texts. There are none if none is needed, or if none fits."""
    parts = split_dates(text)
    readings = {order: assemble_dates(parts, order)["time"] for order in ORDERS}
    most = max(times.count() for times in readings.values())
    numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).drop_nulls()
    if len(numbers) > len(text) / 2 and most < 0.9 * len(numbers):
        size = float(np.median(numbers))  # a count of seconds or less is known by its size, from 1973 to 2286
        return [name for name, unit in EPOCHS.items() if unit <= SECOND and 1e14 <= size * unit < 1e16] or [*EPOCHS]
    if assemble_dates(parts, None)["time"].count() == most:
        return []
    return [*_likely_orders(text, readings), *period_formats(text)]


def period_formats(text: pl.Series) -> list[str]:
    """The patterns under which nearly all of these texts are months, quarters, weeks or days of a year."""
    formats = [name for name, pattern in _PERIODS.items() if text.str.contains(pattern).sum() >= 0.9 * len(text)]
    # Any compact date of 2019 or 2020 could be a week, but its "years" would then skip the weeks from 32 on.
    years = text.str.extract(_WEEK)
    has_late_weeks = text.str.contains("(?:3[2-9]|[45][0-9])$").any()
    if not formats and years.count() >= 0.9 * len(text) and (has_late_weeks or years.drop_nulls().n_unique() == 1):
        formats.append("%G%V")
    return formats


def _likely_orders(text: pl.Series, readings: dict[str, pl.Series]) -> list[str]:
    """Custom puts a two-digit year first in 240113 and last in 13/01/24. It holds unless it scatters the dates."""
    is_compact = text.str.contains("^[0-9]{5}").any()
    usual = _fullest({order: times for order, times in readings.items() if (order == "year-first") == is_compact})
    other = _fullest({order: times for order, times in readings.items() if (order == "year-first") != is_compact})
    num_usual, usual_span = _extent(usual)
    num_other, other_span = _extent(other)
    if num_other < num_usual or (usual_span <= 4 * other_span and 2 * num_usual >= num_other):
        return list(usual)
    return list(other if num_other > num_usual else usual | other)


def _fullest(readings: dict[str, pl.Series]) -> dict[str, pl.Series]:
    most = max(times.count() for times in readings.values())
    return {order: times for order, times in readings.items() if times.count() == most}


def _extent(readings: dict[str, pl.Series]) -> tuple[int, int]:
    """How many dates these equally good readings give, and the shortest time that they span."""
    times = [each.drop_nulls().to_numpy() for each in readings.values()]
    return len(times[0]), min(int(np.ptp(each)) if len(each) else 0 for each in times)
