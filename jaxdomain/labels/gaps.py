"""Gaps in a log: periods in which nearly everyone fell silent at once, as when an export lacks some files."""

from typing import NamedTuple

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY, LONG_WEEKEND
from jaxdomain.ingest.times import show
from jaxdomain.tables.log import EventLog, Shard

_TRICKLE = 0.05
"""A period with no more than this share of the usual events counts as silent."""
_ENOUGH_EVENTS = 20
"""A silence may be chance unless periods as long, before and after it, each have this many."""
_HABIT = 5
"""A silence is usual, as nights and off-seasons are, if the log has this many that are at least half as long."""


class Gap(NamedTuple):
    """A period from `start` up to `end`, in microseconds."""

    start: int
    end: int

    def __str__(self) -> str:
        return f"from {show(self.start)} to {show(self.end)}"


def tolerated_silence(horizon: int) -> int:
    """The longest silence that a label can bear: a long weekend, but between a tenth and a half of its horizon."""
    return int(np.clip(LONG_WEEKEND, horizon // 10, horizon // 2))


def find_gaps(log: EventLog, tolerated: int) -> list[Gap]:
    """The log's unusual silences that last longer than the tolerated one, in order. They may overlap."""
    traffic = _Traffic.of(log, step=max(min(tolerated // 2, DAY), 1))
    usual = np.quantile(traffic.counts, 0.75)
    # Total silence is also found in a growing log's early days, all of which are a trickle against its later ones.
    gaps = {gap for most in (0, _TRICKLE * usual) for gap in traffic.unusual_silences(most, tolerated)}
    return sorted(gaps)


class _Traffic(NamedTuple):
    """The number of events in each step of time that has any."""

    starts: np.ndarray
    counts: np.ndarray
    step: int

    @classmethod
    def of(cls, log: EventLog, step: int) -> "_Traffic":
        def count(shard: Shard) -> pl.DataFrame:
            return pl.Series("start", shard.times // step * step).value_counts()

        counted = log.map("Counting events", count)
        steps = pl.concat(counted).group_by("start").agg(pl.col("count").cast(pl.Int64).sum()).sort("start")
        steps = steps.filter(pl.col("start").is_between(log.start - step, log.end))
        return cls(steps["start"].to_numpy(), steps["count"].to_numpy(), step)

    def unusual_silences(self, most: float, tolerated: int) -> list[Gap]:
        """The long, rare runs of steps with at most so many events each, that busy periods surround."""
        log_end = self.starts[-1] + self.step
        busy = self.starts[self.counts > most]
        starts = busy + self.step
        ends = np.append(busy[1:], log_end)
        lengths = ends - starts

        num_alike = len(lengths) - np.sort(lengths).searchsorted(lengths / 2)
        before = self._count(starts - lengths, starts)
        after = np.where(ends == log_end, before, self._count(ends, ends + lengths))
        around = np.minimum(before, after)
        is_sudden = (around >= _ENOUGH_EVENTS) & (self._count(starts, ends) <= 2 * _TRICKLE * around)
        is_gap = (lengths > tolerated) & (num_alike < _HABIT) & is_sudden
        return [Gap(int(start), int(end)) for start, end in zip(starts[is_gap], ends[is_gap], strict=True)]

    def _count(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        totals = np.append(0, np.cumsum(self.counts))
        return totals[self.starts.searchsorted(ends)] - totals[self.starts.searchsorted(starts)]
