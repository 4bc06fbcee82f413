"""The interface of an objective."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdomain.batch import Anchors, Events
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.labels import Holdout
from jaxdomain.models.anchored import AnchoredTransformer
from jaxdomain.models.events import Encoded
from jaxdomain.rows.anchors import Row, Timeline

Logged = dict[str, tuple[Array, Array]]
"""Pairs of a sum and a weight, whose ratio is logged under their name."""
Losses = tuple[Float[Array, " B"], Logged]
"""Each row's loss, and what to log beside it."""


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

    def draw(self, rng: np.random.Generator, count: int) -> Drawn:
        """Draws so many of the observed events, all equally likely."""
        drawn = rng.integers(self._running_counts[-1], size=count)
        users = self._running_counts.searchsorted(drawn, "right")
        steps_from_bos = self._running_counts[users] - drawn
        return Drawn(users, self.timeline.histories.starts[users] + steps_from_bos)

    @functools.cached_property
    def _running_counts(self) -> Int[np.ndarray, " U"]:
        return np.cumsum(self.counts)


class Objective(nn.Module):
    """Something to learn without labels. It owns its targets, its head and its loss.

    Attributes:
        anchoring: What the model knows of its log. Pre-training fills it in.
        weight: The factor of its loss in the sum.
        axis_name: Under `pmap`, the axis of the devices.
    """

    anchoring: Anchoring = Anchoring()
    weight: float = 1.0
    axis_name: str | None = None

    @nn.nowrap
    def targets(self, observed: Observed, row: Row, rng: np.random.Generator) -> Any:
        """A pytree of NumPy arrays for one row, in which zeros weigh nothing."""
        raise NotImplementedError

    def __call__(self, model: AnchoredTransformer, encoded: Encoded, targets: Any, train: bool) -> Losses:
        """The loss of a batch of rows, which `model` has encoded."""
        raise NotImplementedError

    def answer(self, model: AnchoredTransformer, encoded: Encoded, anchors: Anchors) -> Any:
        """Its prediction at each anchor, as a pytree of [B, E, ...]. Only our own objectives are asked for one."""
        raise NotImplementedError


class ObjectiveBatch(NamedTuple):
    """Rows, and each objective's targets for them."""

    events: Events
    targets: dict[str, Any]
