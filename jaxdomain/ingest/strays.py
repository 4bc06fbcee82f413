"""Times that cannot be right, such as a 0 or the year 9999, found from counts of rows by day."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY
from jaxdomain.ingest.chunks import Chunk
from jaxdomain.ingest.times import show

_FEW = 0.02
_FAR_FOR_FEW = 90  # days, as are the next two
_FAR_FOR_MANY = 5 * 365
_LIFETIME = 120 * 365
_DAYS_ZERO = np.array(["1970", "1969-12-31", "1960", "1904", "1901", "1900", "1899-12-31", "1899-12-30"], "M8[D]")
"""What a time of 0 is to Unix (in UTC and west of it), SAS, spreadsheets and databases."""


def count_days(chunk: Chunk, times: pl.Series) -> pl.DataFrame:
    """For each `day` of a chunk, its `count` of rows and the `file` and `row` of the first."""
    rows = pl.DataFrame({"day": times // DAY}).with_row_index().filter(pl.Series(chunk.keep)).drop_nulls()
    days = rows.group_by("day").agg(pl.min("index"), count=pl.len().cast(pl.Int64))
    firsts = days.drop_in_place("index").to_numpy()
    return days.with_columns(file=chunk.files(firsts), row=chunk.numbers[firsts])


def sound_days(days: np.ndarray, counts: np.ndarray) -> slice:
    """Of sorted, distinct days, those that no silence cuts off from the middle ones.

    Such a silence is ten times as long as any further in, and lasts months or, if many rows lie beyond it, years.
    """
    shares = np.cumsum(counts) / counts.sum()
    gaps = np.diff(days)
    low, high = np.searchsorted(shares, [_FEW, 1 - _FEW]).tolist()
    weights = np.sqrt(counts).cumsum()  # so that a placeholder is not the middle, even if most rows have it
    middle = int(np.searchsorted(weights, weights[-1] / 2))
    edge = max(len(days) // 20, 3)
    low = min(max(low, edge), middle)
    high = max(min(high, len(days) - 1 - edge), middle)
    inner = gaps[low:high].max(initial=1)

    def reach(outwards: np.ndarray, beyond: np.ndarray) -> int:
        longest = np.maximum.accumulate(np.append(inner, outwards))[:-1]
        cuts = outwards > np.maximum(10 * longest, np.where(beyond <= _FEW, _FAR_FOR_FEW, _FAR_FOR_MANY))
        return int(np.append(cuts, True).argmax())

    return slice(low - reach(gaps[:low][::-1], shares[:low][::-1]), high + 1 + reach(gaps[high:], 1 - shares[high:-1]))


def describe_strays(counted: Sequence[pl.DataFrame], column: str) -> str | None:
    """A warning, from the `count_days` of every chunk."""
    sound, strays = _sound_and_stray(counted)
    if strays.is_empty():
        return None
    count = strays["count"].sum()
    first = show(sound["day"][0] * DAY)
    last = show(sound["day"][-1] * DAY)
    places = "; ".join(f"{file}, row {row} ({show(day * DAY)})" for day, _, file, row in strays.head(5).rows())
    return (
        f"In column '{column}', {count:,} {'time lies' if count == 1 else 'times lie'} far from the rest, which run "
        f"from {first} to {last}: {places}. If that is a slip or stands for an unknown time, mend or remove such rows."
    )


def impossible_days(counted: Sequence[pl.DataFrame]) -> list[int]:
    """The stray days on which nothing can have happened: in the future, a lifetime ago, or at a time of 0.

    Other strays may be true, as births and a dormant user's return are.
    """
    if not any(map(len, counted)):
        return []
    sound, strays = _sound_and_stray(counted)
    day = pl.col("day")
    today = np.datetime64("today").astype(int)
    future = strays.filter(day > max(sound["day"][-1] + _FAR_FOR_MANY, today))
    early = strays.filter(day < sound["day"][0] - _FAR_FOR_MANY)
    ancient = early.filter(day < sound["day"][0] - _LIFETIME)
    zeros = early.filter(day.is_in(_DAYS_ZERO.astype(int).tolist()))
    others = early.filter(day >= sound["day"][0] - _LIFETIME, ~day.is_in(zeros["day"].implode()))
    if zeros["count"].to_numpy().sum() < others["count"].to_numpy().sum():  # then they are some births among many
        zeros = zeros.clear()
    return pl.concat([future, ancient, zeros])["day"].to_list()


def is_impossibly_early(day: int, first_sound_day: int) -> bool:
    """Judges one early day without the rest of its log, so a true birth on a day zero counts as impossible too."""
    lead = first_sound_day - day
    return lead > _LIFETIME or (lead > _FAR_FOR_MANY and np.datetime64(day, "D") in _DAYS_ZERO)


def _sound_and_stray(counted: Sequence[pl.DataFrame]) -> tuple[pl.DataFrame, pl.DataFrame]:
    days = pl.concat(counted).group_by("day").agg(pl.sum("count"), pl.first("file", "row")).sort("day")
    sound = days[sound_days(days["day"].to_numpy(), days["count"].to_numpy())]
    return sound, days.filter(~pl.col("day").is_in(sound["day"].implode()))
