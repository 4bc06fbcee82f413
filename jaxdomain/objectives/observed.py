"""The events that an objective's targets may be made from. Nothing here imports JAX."""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from jaxdomain.histories import Pieces
from jaxdomain.labels import Holdout
from jaxdomain.rows.anchors import Timeline


class Drawn(NamedTuple):
    """Random events: whose they are, and where they lie in `Histories.tokens`."""

    users: Int[np.ndarray, " K"]
    entries: Int[np.ndarray, " K"]


@dataclasses.dataclass(frozen=True, eq=False)
class Observed:
    """What targets may be made from.

    Attributes:
        timeline: All histories, with the events that are held out.
        counts: How many of each user's first events may be used.
        ends: The time up to which each user is known to have had no other events.
    """

    timeline: Timeline
    counts: Int[np.ndarray, " U"]
    ends: Int[np.ndarray, " U"]

    @classmethod
    def of(cls, timeline: Timeline, holdout: Holdout, users: np.ndarray) -> Self:
        """What the holdout allows of these users. The log ends with its last such event, not with a held-out one."""
        histories = timeline.histories
        everyone = np.arange(histories.num_users)
        counts = histories.count_before(everyone, holdout.limits)
        last_events = histories.offsets[:-1] + counts - 1
        last_times = histories.times[last_events[counts > 0]]

        # A stray time far beyond all others must not turn the years before it into an observed silence.
        latest_plausible = np.quantile(last_times, 0.99, method="lower") + timeline.anchoring.span
        end = last_times[last_times <= latest_plausible].max()
        return cls(timeline, counts * np.isin(everyone, users), np.minimum(holdout.limits, end))

    def pieces(self) -> Pieces:
        """The observed histories, cut into pieces that each fit a row."""
        users = np.flatnonzero(self.counts)
        bos_entries = self.timeline.histories.starts[users]
        starts, stops = self.timeline.tiles(bos_entries, bos_entries + 1 + self.counts[users])
        return Pieces(starts, stops - starts)

    def draw(self, rng: np.random.Generator, count: int) -> Drawn:
        """Draws so many of the observed events, all equally likely."""
        drawn = rng.integers(self._running_counts[-1], size=count)
        users = self._running_counts.searchsorted(drawn, "right")
        steps_from_bos = self._running_counts[users] - drawn
        return Drawn(users, self.timeline.histories.starts[users] + steps_from_bos)

    @functools.cached_property
    def _running_counts(self) -> Int[np.ndarray, " U"]:
        return np.cumsum(self.counts)
