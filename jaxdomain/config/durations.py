"""Lengths of time: in microseconds, and as a config spells them."""

import datetime
import re
from typing import Annotated

from pydantic import AfterValidator

from jaxdomain.errors import InputError

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
LONG_WEEKEND = 5 * DAY
"""A silence that the log of an ordinary business may have."""
YEAR = 364 * DAY  # whole weeks, so that a window holds every weekday equally often
DURATIONS = (
    *(count * unit for unit in (SECOND, MINUTE) for count in (1, 2, 5, 15, 30)),
    *(count * HOUR for count in (1, 3, 6, 12)),
    *(count * DAY for count in (1, 3, 7, 14, 28, 56, 84, 168)),
    *(count * YEAR for count in (1, 2, 4, 8)),
)
_UNITS = {
    **dict.fromkeys(["s", "second", "seconds"], SECOND),
    **dict.fromkeys(["min", "minute", "minutes"], MINUTE),
    **dict.fromkeys(["h", "hour", "hours"], HOUR),
    **dict.fromkeys(["", "d", "day", "days"], DAY),
    **dict.fromkeys(["w", "week", "weeks"], 7 * DAY),
}


def microseconds(duration: str | datetime.timedelta | None) -> int:
    """The length of a duration such as `28d`, `12h` or `2 weeks`. A bare number counts days, and None is zero."""
    if isinstance(duration, datetime.timedelta):
        duration = f"{duration.total_seconds():f}s"
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", str(duration or 0).strip().lower())
    if match is None or match[2] not in _UNITS or float(match[1]) * _UNITS[match[2]] > 365_000 * DAY:
        raise InputError(f"'{duration}' is not a duration. Write it like 28d, 4w, 12h, 30min or 10s.")
    return round(float(match[1]) * _UNITS[match[2]])


def months(period: str) -> int | None:
    """The number of calendar months in a period such as `1mo`, or None if it is not counted in months."""
    match = re.fullmatch(r"([1-9]\d{0,3}) *(?:mo|months?)", period.strip().lower())
    return int(match[1]) if match else None


def _duration(value: str) -> str:
    microseconds(value)
    return value


def _span(value: str) -> str:
    if microseconds(value) == 0:
        raise ValueError("must be longer than zero")
    return value


Duration = Annotated[str, AfterValidator(_duration)]
Span = Annotated[str, AfterValidator(_span)]
Period = Annotated[str, AfterValidator(lambda value: value if months(value) else _span(value))]
