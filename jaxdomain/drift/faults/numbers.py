"""Numbers that are on another scale than in training, which is known by its bins alone."""

import dataclasses

import numpy as np

from jaxdomain.drift.faults.fault import LARGE_MOVE, NEARLY_ALL
from jaxdomain.drift.shares import Judge, against

UNIT_FACTOR = 6
"""Prices do not move this far. A unit that is ten times as large does, even where the bins are coarse."""
OTHER_UNIT = "Its unit may have changed, as from whole units to cents. Convert it to the unit of training."

_FAR_BEYOND = 10
_JUST_BEYOND = 1.5
_FEW_VALUES = 3
"""A number with so few values is a flag or a grade, and all users of one segment may have the same."""


@dataclasses.dataclass(frozen=True)
class Binned:
    """Some numbers, beside the bins of training. A bin includes its lower edge."""

    values: np.ndarray
    edges: np.ndarray
    shares: np.ndarray
    """Of each bin, in training."""
    judge: Judge

    def other_unit(self, least_factor: float) -> str | None:
        """Finds that small and large values alike have grown or shrunk by at least this factor."""
        if not (self.values > 0).any() or not (self.edges > 0).any() or not self.has_moved():
            return None
        small, middle, large = (self._value(quantile) for quantile in (0.2, 0.5, 0.8))
        low, high = self._bounds(0.5)
        if small >= least_factor * self._bounds(0.2)[1] and middle >= least_factor * high:
            usual = f"under {high:.4g}"
        elif large * least_factor <= self._bounds(0.8)[0] and middle * least_factor <= low:
            usual = f"over {low:.4g}"
        else:
            return None
        return f"its typical size is {middle:.4g}, against {usual} in training. {OTHER_UNIT}"

    def out_of_range(self) -> str | None:
        """Finds that many values lie far outside of training's, or that nearly all lie outside at all."""
        if len(self.shares) <= _FEW_VALUES:
            return None
        for margin, least_share in ((_JUST_BEYOND, NEARLY_ALL), (_FAR_BEYOND, 0.0)):
            top, bottom = self.edges[-1] * margin, self.edges[0] / margin
            sides = [(f"between 0 and {bottom:.4g}", (self.values > 0) & (self.values < bottom), self.shares[0])]
            if top > 0:
                sides.append((f"above {top:.4g}", self.values > top, self.shares[-1]))
            for where, is_outside, at_most in sides:
                share = float(is_outside.mean())
                if share > max(at_most, least_share) and self.judge.moved(at_most, share, LARGE_MOVE):
                    return (
                        f"{share:.0%} of its values are {where}, against under {at_most:.0%} in training. {OTHER_UNIT}"
                    )
        return None

    def placeholder(self) -> str | None:
        """Finds that nearly all values are zero, or negative, which most were not in training."""
        if np.count_nonzero(self.shares) <= _FEW_VALUES:
            return None
        zero_bin = int(np.searchsorted(self.edges, 0, side="right"))
        for kind, is_kind, at_most in (
            ("zero", self.values == 0, self.shares[zero_bin]),
            ("negative", self.values < 0, self.shares[: zero_bin + 1].sum()),
        ):
            share = float(is_kind.mean())
            if share > 0.99 and at_most < 1 / 3 and self.judge.moved(at_most, share, LARGE_MOVE):
                return (
                    f"the share of {kind} values is {against(at_most, share)} at most. A placeholder may stand for "
                    "them, or their sign was flipped. Export the values as for training."
                )
        return None

    def has_moved(self) -> bool:
        """Whether the values fill the bins otherwise than in training, beyond doubt."""
        counts = np.bincount(np.searchsorted(self.edges, self.values, side="right"), minlength=len(self.shares))
        return self.judge.largest_move(self.shares, counts / len(self.values), LARGE_MOVE) is not None

    def _value(self, quantile: float) -> float:
        """This quantile of the positive values. Zeros are the same in any unit."""
        return float(np.quantile(self.values[self.values > 0], quantile))

    def _bounds(self, quantile: float) -> tuple[float, float]:
        """The edges between which `_value` lay in training.

        The shares are those of each user's last events, and the bins were cut evenly from all events. The bounds hold
        for both.
        """
        lows = self.edges[self.edges > 0]
        highs = np.append(lows[1:], np.inf)
        shares = self.shares[-len(lows) :]
        in_last_events = int(np.searchsorted(shares.cumsum(), quantile * shares.sum()))
        in_all_events = int(quantile * len(lows))
        return lows[min(in_last_events, in_all_events)], highs[max(in_last_events, in_all_events)]
