"""The interface of an objective."""

from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float

from jaxdomain.batch import Anchors, Events
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.models.anchored import AnchoredTransformer
from jaxdomain.models.events import Encoded
from jaxdomain.objectives.observed import Observed
from jaxdomain.rows.anchors import Row

Logged = dict[str, tuple[Array, Array]]
"""Pairs of a sum and a weight, whose ratio is logged under their name."""
Losses = tuple[Float[Array, " B"], Logged]
"""Each row's loss, and what to log beside it."""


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
