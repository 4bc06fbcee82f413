"""Shifts of what has one value for each example: a feature, a score, or the length of the history."""

import numpy as np
import polars as pl

from jaxdomain.drift.profile import ColumnProfile, typical_size
from jaxdomain.drift.shares import Judge, Move, against, effective_users
from jaxdomain.drift.shifts.entries import COLUMN_MOVE, RATE_MOVE, Entry, missing_cause, pair, total_variation

UNIT_FACTOR = 10
HISTORY_FACTOR = 3


class ColumnChange:
    """A column in scoring beside its profile."""

    def __init__(self, old: ColumnProfile, column: pl.Series, users: np.ndarray, old_users: int, risk: float) -> None:
        cell, present = old.assign(column)
        self.name = column.name
        self.old = old
        self.before = np.array(old.shares)
        self.after = old.shares_of(cell[present])
        self.missing = 1 - float(present.mean()) if len(present) else old.missing
        self.typical = typical_size(column)
        self.judge = Judge(old.users, effective_users(users[present]), risk)
        self.missing_moved = Judge(old_users, effective_users(users), risk).moved(
            old.missing, self.missing, RATE_MOVE + 2 * old.missing_swing
        )
        self.any_move = self.judge.largest_move(self.before, self.after, RATE_MOVE)
        self.unusual_move = self.judge.largest_move(self.before, self.after, COLUMN_MOVE, slack=2 * (old.swing or 0))

    @property
    def has_more_missing(self) -> bool:
        return self.missing_moved and self.missing > self.old.missing

    def size_factor(self) -> float:
        """The typical size as a multiple of the nearest that a period of training had; 1 if the move is not clear."""
        if self.any_move is None or self.typical is None or self.old.typical_range is None:
            return 1.0
        return self.typical / float(np.clip(self.typical, *self.old.typical_range))

    def describe(self, move: Move) -> str:
        return f"the share of {self._cells(move)} is {against(move.before, move.after)}"

    def entry(self, warning: str | None) -> Entry:
        entry = {"missing": pair(self.old.missing, self.missing), "shift": total_variation(self.before, self.after)}
        if self.old.categories is None:
            entry["typical_size"] = pair(self.old.typical, self.typical)
        return entry | {"warning": warning}

    def _cells(self, move: Move) -> str:
        if self.old.categories is not None:
            names = [*map(repr, self.old.categories), "rare or new values"]
            return names[move.last] if move.first == move.last else f"its {move.last + 1} most frequent values"
        edges = [f"{edge:.3g}" for edge in self.old.edges or []]
        if move.first == 0:
            return f"values up to {edges[move.last]}"
        if move.last == len(edges):
            return f"values above {edges[-1]}"
        low, high = edges[move.first - 1], edges[move.last]
        return f"values near {low}" if low == high else f"values from {low} to {high}"


def feature_warning(change: ColumnChange) -> str | None:
    old = change.old
    start = f"Feature {change.name!r}:"
    if change.missing_moved:
        figures = against(old.missing, change.missing)
        return f"{start} the share of missing values is {figures}. {missing_cause(old.missing, change.missing)}"
    if not 1 / UNIT_FACTOR < change.size_factor() < UNIT_FACTOR:
        figures = f"{change.typical:.4g}, against {old.typical:.4g} in training"
        return f"{start} its typical size is {figures}. Its unit may have changed, as from whole units to cents."
    if old.categories is not None:
        before, after = change.before[-1], change.after[-1]
        if after > before and change.judge.moved(before, after, RATE_MOVE + 2 * (old.swing or 0)):
            figures = against(before, after)
            return f"{start} the share of rare or new values is {figures}. A category may have been renamed or recoded."
    elif old.swing is None and 1 <= change.size_factor() <= 2 and change.typical:
        return None  # one period of training cannot tell a fault from plain growth, as of tenure
    if change.unusual_move and change.before.max() < 1:  # a model learns nothing from a constant
        cause = "It may be computed differently now, or these users are of another kind."
        return f"{start} {change.describe(change.unusual_move)}. {cause}"
    return None


def score_warning(name: str, change: ColumnChange) -> str | None:
    if change.unusual_move is None:
        return None
    cause = "If the input is sound, the users or their behaviour have changed: check the model against new labels."
    return f"Column {name!r} has shifted: {change.describe(change.unusual_move)}. {cause}"


def history_entry(change: ColumnChange) -> Entry:
    warning = None
    if change.has_more_missing:
        warning = (
            f"The share of examples with no event before their cutoff is {against(change.old.missing, change.missing)}"
            ". The user ids may be written differently in the log, or part of the log is missing."
        )
    elif change.size_factor() <= 1 / HISTORY_FACTOR:
        warning = (
            f"The median history has {change.typical:,.0f} events, against {change.old.typical:,.0f} in training. "
            "The log may hold only the latest events; the model expects whole histories."
        )
    return {
        "empty": pair(change.old.missing, change.missing),
        "median_length": pair(change.old.typical, change.typical),
        "warning": warning,
    }
