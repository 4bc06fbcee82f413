"""Weighted metrics.

`labels` are class numbers or values, [N], and `scores` are probabilities or values, [N, O]. A metric takes weights of
shape [..., N] and returns [...], so that one call serves many bootstrap draws, which scikit-learn's cannot. It is NaN
where it is undefined, as AUC is with one class.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import scipy.special

ALERT_RATE = 0.01

Formula = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Metric:
    """A function of labels, scores and weights, with what a report needs to know of it."""

    formula: Formula
    title: str
    lower_is_better: bool

    def __call__(self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self.formula(np.asarray(labels, float), np.asarray(scores, float), np.asarray(weights, float))

    @property
    def name(self) -> str:
        return self.formula.__name__

    def gain(self, difference: float) -> float:
        """A difference in this metric, with the sign that makes an improvement positive."""
        return -difference if self.lower_is_better else difference


def metric(title: str, *, lower_is_better: bool = False) -> Callable[[Formula], Metric]:
    """Makes a `Metric` of the function that it decorates."""
    return lambda formula: Metric(formula, title, lower_is_better)


def by_name(*metrics: Metric, **renamed: Metric) -> dict[str, Metric]:
    return {each.name: each for each in metrics} | renamed


@metric("AUC")
def auc(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The chance that a positive scores above a negative; a tie counts half."""
    positive, negative = _weights_by_score(labels, scores, weights)
    pairs = negative * (positive.cumsum(-1) - positive / 2)
    return _divide(pairs.sum(-1), positive.sum(-1) * negative.sum(-1))


@metric("PR-AUC")
def pr_auc(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average precision."""
    positive, negative = _weights_by_score(labels, scores, weights)
    precision = np.nan_to_num(_divide(positive.cumsum(-1), (positive + negative).cumsum(-1)))
    return _divide((positive * precision).sum(-1), positive.sum(-1))


@metric(f"recall at {ALERT_RATE:.0%} alerts")
def alert_recall(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The share of the positives among the highest scores, up to `ALERT_RATE` of all. Tied scores share a place."""
    positive, negative = _weights_by_score(labels, scores, weights)
    both = positive + negative
    room = ALERT_RATE * both.sum(-1, keepdims=True) - (both.cumsum(-1) - both)
    share_alerted = np.nan_to_num(_divide(room, both)).clip(0, 1)
    return _divide((positive * share_alerted).sum(-1), positive.sum(-1))


@metric("log loss", lower_is_better=True)
def log_loss(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if scores.shape[1] == 1:
        scores = np.hstack([1 - scores, scores])
    likelihood = scores[np.arange(len(labels)), labels.astype(int)]
    return _mean(-np.log(np.maximum(likelihood, 1e-7)), weights)  # float32 cannot tell a smaller gap from 1


@metric("Brier score", lower_is_better=True)
def brier(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _mean((scores[:, 0] - labels) ** 2, weights)


@metric("accuracy")
def accuracy(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _mean(scores.argmax(1) == labels, weights)


@metric("macro F1")
def f1(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The mean F1 of the classes that occur or are predicted."""
    classes = np.arange(scores.shape[1])
    actual = labels[:, None] == classes
    predicted = scores.argmax(1)[:, None] == classes
    hits = weights @ (actual & predicted)
    totals = weights @ actual + weights @ predicted
    return _divide(np.nansum(_divide(2 * hits, totals), -1), (totals > 0).sum(-1))


@metric("RMSE", lower_is_better=True)
def rmse(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.sqrt(_mean((scores[:, 0] - labels) ** 2, weights))


@metric("MAE", lower_is_better=True)
def mae(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _mean(np.abs(scores[:, 0] - labels), weights)


@metric("error of the total", lower_is_better=True)
def total_error(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """How far the sum of the scores is from that of the labels, as a share of it."""
    return _divide(np.abs(weights @ (scores[:, 0] - labels)), weights @ labels)


@metric("Poisson deviance", lower_is_better=True)
def deviance(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _mean(2 * scipy.special.kl_div(labels, scores[:, 0]), weights)


@metric("R²")
def r2(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The share of the labels' variance that the scores explain. With a column for each class, of their indicators."""
    truths = labels[:, None]
    if scores.shape[1] > 1:
        truths = (truths == np.arange(scores.shape[1])).astype(float)
    shifted = truths - truths[0]  # so that equal labels have no variance at all, not a rounding error's
    variance = sum(_mean(column**2, weights) - _mean(column, weights) ** 2 for column in shifted.T)
    error = _mean(((scores - truths) ** 2).sum(axis=1), weights)
    return 1 - _divide(error, np.asarray(variance))


def _weights_by_score(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weight of positives and of negatives at each distinct score, from the highest."""
    order = np.argsort(-scores[:, 0])
    falling = scores[order, 0]
    weights = weights[..., order]
    if np.isnan(falling).any():  # a model that has diverged must not pass for one that ranks by chance
        weights = weights * np.nan
    starts = np.flatnonzero(np.r_[True, falling[1:] != falling[:-1]])
    positive = weights * labels[order]
    return np.add.reduceat(positive, starts, axis=-1), np.add.reduceat(weights - positive, starts, axis=-1)


def _mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _divide(weights @ values, weights.sum(-1))


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)
