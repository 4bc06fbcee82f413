"""Raw feature values to what the head reads: bounded normal scores, and ids."""

import functools
from collections.abc import Sequence
from statistics import NormalDist
from typing import Self

import numpy as np
import polars as pl

from jaxdomain.batch import MISSING, UNSEEN
from jaxdomain.record import Record
from jaxdomain.tables.coded import Coded

MAX_CATEGORIES = 1000
MAX_ITEMS = 200_000
MAX_SCORE = 3.0

_NORMAL = NormalDist()
_LEVELS = np.array([_NORMAL.cdf(score) for score in np.linspace(-MAX_SCORE, MAX_SCORE, 41)])


class Scaler(Record):
    """A piecewise linear map from a feature's quantiles to the normal distribution's, flat beyond its ends.

    Tied values take the middle of their ranks, so a feature that is mostly zero keeps its zeros near the centre.
    """

    knots: tuple[float, ...]
    scores: tuple[float, ...]

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        values = np.sort(values[np.isfinite(values)]).astype(np.float64)
        if not len(values):
            return cls(knots=(), scores=())
        knots = np.unique(values[(_LEVELS * len(values)).astype(int)])
        if len(knots) == 1:  # a rare flag must not vanish
            knots = np.unique([values[0], knots[0], values[-1]])
        ranks = (values.searchsorted(knots, "left") + values.searchsorted(knots, "right")) / (2 * len(values))
        scores = np.clip([_NORMAL.inv_cdf(rank) for rank in ranks], -MAX_SCORE, MAX_SCORE)
        return cls(knots=knots.tolist(), scores=scores.round(4).tolist())

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Scores as float32, NaN where the value is missing or the feature always was in training."""
        if len(self.knots) < 2:
            return np.where(np.isnan(values), np.nan, self.scores[0] if self.scores else np.nan).astype(np.float32)
        return np.interp(values, *self._arrays).astype(np.float32)

    @functools.cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.knots), np.array(self.scores)


class RowScaler:
    """Many scalers for one example. It takes the steps of `np.interp`, for all features at once."""

    def __init__(self, scalers: Sequence[Scaler]) -> None:
        shape = len(scalers), len(_LEVELS) + 1
        self._row_starts = np.arange(len(scalers)) * shape[1]
        self._knots = np.full(shape, np.inf)
        self._scores = np.zeros(shape)
        self._slopes = np.zeros(shape)
        self._lowest, self._highest = np.full((2, len(scalers)), np.nan)  # of a feature that was always missing
        for row, scaler in enumerate(scalers):
            if count := len(scaler.knots):
                self._knots[row, :count] = scaler.knots
                self._scores[row, :count] = scaler.scores
                self._slopes[row, : count - 1] = np.diff(scaler.scores) / np.diff(scaler.knots)
                self._lowest[row], self._highest[row] = scaler.knots[0], scaler.knots[-1]

    def encode(self, values: np.ndarray) -> np.ndarray:
        """What each scaler's `encode` gives for its value."""
        values = np.minimum(np.maximum(values, self._lowest), self._highest)
        below = self._row_starts + (self._knots > values[:, None]).argmax(axis=1) - 1
        knots, scores, slopes = self._knots.take(below), self._scores.take(below), self._slopes.take(below)
        return (slopes * (values - knots) + scores).astype(np.float32)


class Vocabulary(Record):
    """Ids for a categorical feature: 0 is missing, 1 is unseen or rare, and the categories follow."""

    categories: tuple[str, ...]

    @classmethod
    def fit(cls, values: pl.Series, users: np.ndarray, min_users: int, limit: int = MAX_CATEGORIES) -> Self:
        return cls(categories=common_categories(values, users, min_users)[:limit])

    @property
    def size(self) -> int:
        return UNSEEN + 1 + len(self.categories)

    def encode(self, values: pl.Series | Coded) -> np.ndarray:
        coded = values if isinstance(values, Coded) else Coded.of(values)
        return coded.look_up(self._ids, UNSEEN, MISSING).astype(np.int32)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {category: number for number, category in enumerate(self.categories, UNSEEN + 1)}


def common_categories(values: pl.Series, users: np.ndarray, min_users: int) -> tuple[str, ...]:
    """The values that at least `min_users` distinct users have, those of the most users first."""
    min_users = min(min_users, (len(np.unique(users)) + 1) // 2)  # a log of one user still has categories
    counts = pl.DataFrame({"value": values, "user": users}).drop_nulls().unique().group_by("value").len()
    counts = counts.filter(pl.col("len") >= min_users).sort("len", "value", descending=[True, False])
    return tuple(counts["value"])
