"""Whether shares have moved: by enough to matter, and by more than the luck of which users were drawn."""

from typing import NamedTuple

import numpy as np

FLOOR = 0.005  # nothing is taken to be rarer than this, so that one odd user proves nothing


class Move(NamedTuple):
    """The share of the cells from `first` to `last`, in training and in scoring."""

    first: int
    last: int
    before: float
    after: float


def normalize(counts: np.ndarray) -> np.ndarray:
    """Counts as shares; all zero if nothing was counted."""
    return counts / max(counts.sum(), 1)


def with_running_totals(shares: np.ndarray) -> np.ndarray:
    """Each cell's share, and then that of each run from the first cell, where a broad shift shows."""
    return np.concatenate([shares, shares.cumsum()[:-1]]).clip(0, 1)


def effective_users(users: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The number of equally heavy users that these rows are worth (Kish's effective sample size)."""
    totals = np.bincount(np.unique(users, return_inverse=True)[1], weights).astype(float)
    return float(totals.sum() ** 2 / (totals**2).sum()) if totals.any() else 0.0


def moves(before: np.ndarray | float, after: np.ndarray | float) -> np.ndarray:
    """Cohen's h, on which noise is the same for any share. About 0.4 are 0% to 4%, 5% to 17%, and 40% to 60%."""
    return 2 * (np.arcsin(np.sqrt(after)) - np.arcsin(np.sqrt(before)))


class Judge(NamedTuple):
    """Compares shares from two samples, as if all the rows of a user were one draw: the most that they can cluster."""

    users_before: float
    users_after: float
    risk: float
    """The chance of a false alarm that one call may take."""

    def moved(self, before: float, after: float, by: float) -> bool:
        """Whether a share has clearly moved, and by at least this much."""
        return bool(self._is_clear(np.array([before]), np.array([after]))[0] and abs(moves(before, after)) >= by)

    def left(self, usual: tuple[float, float], after: float, by: float) -> bool:
        """The same, from the nearest share in a range."""
        return self.moved(float(np.clip(after, *usual)), after, by)

    def largest_move(self, before: np.ndarray, after: np.ndarray, by: float, slack: float = 0.0) -> Move | None:
        """The clear move of one cell, or else of a run of cells, that goes furthest, `by` or more, past `slack`."""
        cells = len(before)
        before, after = with_running_totals(before), with_running_totals(after)
        allowed = np.sin(np.arcsin(np.sqrt(before)) + moves(before, after).clip(-slack, slack) / 2) ** 2
        size = np.abs(moves(allowed, after)) * self._is_clear(allowed, after)
        if size[:cells].max() >= by:
            cell = int(size[:cells].argmax())
            return Move(cell, cell, float(before[cell]), float(after[cell]))
        if size.max() >= by:
            run = int(size.argmax())
            return Move(0, run - cells, float(before[run]), float(after[run]))
        return None

    def _is_clear(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """A likelihood-ratio test with Chernoff's bound, which also holds for few users and rare values."""
        if not (self.users_before and self.users_after):
            return np.zeros(len(before), bool)
        before, after = before.clip(FLOOR, 1 - FLOOR), after.clip(FLOOR, 1 - FLOOR)
        both = (self.users_before * before + self.users_after * after) / (self.users_before + self.users_after)
        evidence = self.users_before * _divergence(before, both) + self.users_after * _divergence(after, both)
        return evidence > np.log(len(before) / self.risk)


def _divergence(share: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return share * np.log(share / expected) + (1 - share) * np.log((1 - share) / (1 - expected))


def against(before: float, after: float) -> str:
    """Two shares, in words."""
    return f"{after:.1%}, against {before:.1%} in training"


def span(seconds: float) -> str:
    """A length of time, in words."""
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:,.0f} seconds"
