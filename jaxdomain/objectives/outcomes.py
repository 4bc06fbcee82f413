"""What `forecast` predicts, as JAX and PyTorch both have it. Nothing here imports either.

E counts cutoffs, H horizons, C category fields and M the `Anchoring.measures`.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxdomain.config.anchoring import Anchoring

COUNT_EDGES = np.array([1, 2, 3, 5, 9, 17, 33, 65, 129])
RATIO_EDGES = 2.0 ** np.array([-20, -2, -1, -0.5, 0, 0.5, 1, 2])
MAX_SHARES = 24
LEAST_TENURE = 0.02  # in long histories: added to the time that a rate is taken over
MAX_RATIO = 100  # of a total to the user's rate, beyond which one cutoff would swamp a step
TOTALS_WEIGHT = 0.01  # which keeps their loss out of the gradient's norm


class Flows(NamedTuple):
    """How many events there are, and the volume of those with a positive and with a negative amount."""

    events: Any
    inflow: Any
    outflow: Any


class Past(NamedTuple):
    """All that each anchor sees."""

    totals: Flows  # float [B, E, 1]
    tenures: Any  # float [B, E, 1]: the time since its first event, in units of `Anchoring.span`


class Outcomes(NamedTuple):
    """What followed each cutoff within each horizon."""

    counts: Any  # int [B, E, H]: the class of the number of events, between `COUNT_EDGES`
    ratios: Any  # int [B, E, H]: the class of their volume over the user's usual, between `RATIO_EDGES`
    totals: Flows  # float [B, E, H]
    shares: Any  # float [B, E, H, C, MAX_SHARES]: of the events that have each common value, or another
    present: Any  # bool [B, E, H, M]: whether any event had each measure
    means: Any  # float [B, E, H, M]: its mean, or else 0


def is_negative(anchoring: Anchoring, input_ids: Any) -> Any:
    """Whether each event's first amount is below zero."""
    sign = anchoring.minus_sign
    return False if sign is None else input_ids[..., sign.slot] == sign.id
