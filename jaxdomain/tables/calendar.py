"""The calendar of times in microseconds."""

import functools

import numpy as np

from jaxdomain.config.durations import DAY, HOUR

_CYCLE = 146_097  # days in 400 years, after which the calendar repeats


def calendar_part(times: np.ndarray, part: str) -> np.ndarray:
    """The `hour` from 0; or from 1 the `weekday` (Monday), `month`, `day of year` or `day of month`."""
    days = times // DAY
    if part == "hour":
        return times // HOUR - 24 * days
    if part == "weekday":
        return (days + 3) % 7 + 1  # day 0 was a Thursday
    return _of_each_day(part)[days % _CYCLE]


@functools.cache  # NumPy's calendar is slow
def _of_each_day(part: str) -> np.ndarray:
    dates = np.arange(_CYCLE).astype("datetime64[D]")
    if part == "month":
        return dates.astype("datetime64[M]").astype(np.int64) % 12 + 1
    return (dates - dates.astype("datetime64[Y]" if part == "day of year" else "datetime64[M]")).astype(np.int64) + 1
