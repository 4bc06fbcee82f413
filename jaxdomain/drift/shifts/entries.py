"""The entries of the drift report, and the limits that its checks share."""

from typing import Any

import numpy as np

RISK = 0.005  # of a false alarm from sampling, for each of: the fields, the features, the scores, the histories
RATE_MOVE = 0.3
TOKEN_MOVE = 0.45
COLUMN_MOVE = 0.6

Entry = dict[str, Any]
"""The figures of one check, and its `warning` or None."""


def pair(training: float | None, scoring: float | None) -> Entry:
    return {"training": training, "scoring": scoring}


def total_variation(before: np.ndarray, after: np.ndarray) -> float | None:
    """The share of values that would have to move to make the two alike, noise included."""
    return round(float(np.abs(before - after).sum() / 2), 4) if before.any() and after.any() else None


def missing_cause(before: float, after: float) -> str:
    if after > before:
        return "Its source may have stopped filling it."
    return "Its source may have begun to fill it, perhaps with a placeholder such as 0."
