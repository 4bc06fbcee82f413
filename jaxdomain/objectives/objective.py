"""The interface of an objective."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float

from jaxdomain.batch import Anchors, Events
from jaxdomain.config.model import Anchoring
from jaxdomain.labels import Holdout
from jaxdomain.models.anchored import AnchoredTransformer
from jaxdomain.models.events import Encoded
from jaxdomain.rows.anchors import Row, Timeline

Losses = tuple[Float[Array, " B"], dict[str, tuple[Array, Array]]]
"""Each row's loss, and (sum, weight) pairs to log beside it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Observed:
    """What targets may be made from: each user's first `counts` events, and that no other came before their `ends`."""

    timeline: Timeline
    counts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, timeline: Timeline, holdout: Holdout, users: np.ndarray) -> Self:
        """What the holdout allows of these users. The log ends with its last such event, not with a held-out one."""
        histories, everyone = timeline.histories, np.arange(timeline.histories.num_users)
        counts = histories.count_before(everyone, holdout.limits)
        lasts = histories.times[(histories.offsets[:-1] + counts - 1)[counts > 0]]
        # A stray time far beyond all others must not turn the years before it into an observed silence.
        end = lasts[lasts <= np.quantile(lasts, 0.99, method="lower") + timeline.anchoring.span].max()
        return cls(timeline, counts * np.isin(everyone, users), np.minimum(holdout.limits, end))

    def draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The users and entries of random events."""
        drawn = rng.integers(self._totals[-1], size=count)
        users = self._totals.searchsorted(drawn, "right")
        return users, self.timeline.histories.starts[users] + self._totals[users] - drawn

    @functools.cached_property
    def _totals(self) -> np.ndarray:
        return np.cumsum(self.counts)


class Objective(nn.Module):
    """Something to learn without labels. It owns its targets, its head and its loss.

    Attributes:
        anchoring: The model's. Pre-training fills it in.
        weight: Of its loss in the sum.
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

    def answer(self, model: AnchoredTransformer, encoded: Encoded, anchors: Anchors) -> Float[Array, "B E ..."]:
        """Its prediction at each anchor. Only `surprise` and `forecast` ask for one, and only of our objectives."""
        raise NotImplementedError


class ObjectiveBatch(NamedTuple):
    """Rows, and each objective's targets for them."""

    events: Events
    targets: dict[str, Any]
