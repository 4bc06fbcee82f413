"""The calendar of times in microseconds."""

import numpy as np

from jaxdomain.config.durations import DAY, HOUR


def calendar_part(times: np.ndarray, part: str) -> np.ndarray:
    """The `hour` from 0; or from 1 the `weekday` (Monday), `month`, `day of year` or `day of month`."""
    days = times // DAY
    if part == "hour":
        return times // HOUR - 24 * days
    if part == "weekday":
        return (days + 3) % 7 + 1  # day 0 was a Thursday
    if days.size > 1 and np.ptp(days) < len(days) // 2:  # NumPy's calendar is slow, so each day is looked at once
        return calendar_part(np.arange(days.min(), days.max() + 1) * DAY, part)[days - days.min()]
    dates = days.astype("datetime64[D]")
    if part == "month":
        return dates.astype("datetime64[M]").astype(np.int64) % 12 + 1
    return (dates - dates.astype("datetime64[Y]" if part == "day of year" else "datetime64[M]")).astype(np.int64) + 1
