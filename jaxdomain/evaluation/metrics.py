"""Weighted metrics of the three tasks.

`labels` are class numbers or values, [N]. `outputs` are probabilities or values, [N, K], with K = 1 unless the task is
multiclass. A metric takes weights of shape [..., N] and returns [...], so that one call serves many bootstrap draws,
which scikit-learn's cannot. It is NaN where it is undefined, as AUC is with one class.
"""

from collections.abc import Callable

import numpy as np

from jaxdomain.config.labels import TaskName

Metric = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

ALERT_RATE = 0.01
RARE = 0.02
"""With fewer positives than this, AUC hardly tells a useful model from one that drowns them in false alarms."""


def auc(labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The chance that a positive scores above a negative; a tie counts half."""
    positive, negative = _weights_by_score(labels, outputs, weights)
    pairs = negative * (positive.cumsum(-1) - positive / 2)
    return _divide(pairs.sum(-1), positive.sum(-1) * negative.sum(-1))


def pr_auc(labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average precision."""
    positive, negative = _weights_by_score(labels, outputs, weights)
    precision = np.nan_to_num(_divide(positive.cumsum(-1), (positive + negative).cumsum(-1)))
    return _divide((positive * precision).sum(-1), positive.sum(-1))


def alert_recall(labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The share of the positives among the highest scores, up to `ALERT_RATE` of all. Tied scores share a place."""
    positive, negative = _weights_by_score(labels, outputs, weights)
    both = positive + negative
    room = ALERT_RATE * both.sum(-1, keepdims=True) - (both.cumsum(-1) - both)
    return _divide((positive * np.nan_to_num(_divide(room, both)).clip(0, 1)).sum(-1), positive.sum(-1))


def log_loss(labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if outputs.shape[1] == 1:
        outputs = np.hstack([1 - outputs, outputs])
    likelihood = outputs[np.arange(len(labels)), labels.astype(int)]
    return _mean(-np.log(np.maximum(likelihood, 1e-7)), weights)  # float32 cannot tell a smaller gap from 1


def brier(labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _mean((outputs[:, 0] - labels) ** 2, weights)


def accuracy(labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _mean(outputs.argmax(1) == labels, weights)


def f1(labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The mean F1 of the classes that occur or are predicted."""
    classes = np.arange(outputs.shape[1])
    actual, predicted = labels[:, None] == classes, outputs.argmax(1)[:, None] == classes
    hits, totals = weights @ (actual & predicted), weights @ actual + weights @ predicted
    return _divide(np.nansum(_divide(2 * hits, totals), -1), (totals > 0).sum(-1))


def rmse(labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.sqrt(_mean((outputs[:, 0] - labels) ** 2, weights))


def mae(labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _mean(np.abs(outputs[:, 0] - labels), weights)


def r2(labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    shifted = labels - labels[0]  # so that equal labels have no variance at all, not a rounding error's
    variance = _mean(shifted**2, weights) - _mean(shifted, weights) ** 2
    return 1 - _divide(rmse(labels, outputs, weights) ** 2, variance)


# The first metric of each task is its main one.
METRICS: dict[str, dict[str, Metric]] = {
    "binary": {"auc": auc, "pr_auc": pr_auc, "alert_recall": alert_recall, "log_loss": log_loss, "brier": brier},
    "multiclass": {"accuracy": accuracy, "f1": f1, "log_loss": log_loss},
    "regression": {"rmse": rmse, "mae": mae, "r2": r2},
}
LOWER_IS_BETTER = frozenset({"log_loss", "brier", "rmse", "mae"})
TITLES = {
    "auc": "AUC",
    "pr_auc": "PR-AUC",
    "alert_recall": f"recall at {ALERT_RATE:.0%} alerts",
    "log_loss": "log loss",
    "brier": "Brier score",
    "accuracy": "accuracy",
    "f1": "macro F1",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}


def main_name(task: TaskName) -> str:
    """`auc`, `accuracy` or `rmse`."""
    return next(iter(METRICS[task]))


def leading_name(task: TaskName, labels: np.ndarray, weights: np.ndarray) -> str:
    """The metric that a report on these examples leads with: the main one, or `pr_auc` where positives are rare."""
    return "pr_auc" if task == "binary" and 0 < np.average(labels, weights=weights) < RARE else main_name(task)


def main_metric(
    task: TaskName, labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray | None = None
) -> dict[str, float]:
    """The task's main metric and, for classes, the log loss as `loss`. Cheap enough to call during training.

    >>> main_metric("regression", np.array([1.0, 3.0]), np.array([[2.0], [2.0]]))
    {'rmse': 1.0}
    """
    arrays, name = _as_arrays(labels, outputs, weights), main_name(task)
    result = {name: float(METRICS[task][name](*arrays))}
    return result if task == "regression" else result | {"loss": float(log_loss(*arrays))}


def all_metrics(task: TaskName, labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    arrays = _as_arrays(labels, outputs, weights)
    return {name: float(metric(*arrays)) for name, metric in METRICS[task].items()}


def as_columns(outputs: np.ndarray) -> np.ndarray:
    """[N] or [N, K] as float [N, K]."""
    return np.asarray(outputs, float).reshape(len(outputs), -1)


def _as_arrays(
    labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    weights = np.ones(len(labels)) if weights is None else np.asarray(weights, float)
    return np.asarray(labels, float), as_columns(outputs), weights


def _weights_by_score(labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weight of positives and of negatives at each distinct score, from the highest."""
    order = np.argsort(-outputs[:, 0])
    scores, weights = outputs[order, 0], weights[..., order]
    if np.isnan(scores).any():  # a model that has diverged must not pass for one that ranks by chance
        weights = weights * np.nan
    starts = np.flatnonzero(np.r_[True, scores[1:] != scores[:-1]])
    positive = weights * labels[order]
    return np.add.reduceat(positive, starts, axis=-1), np.add.reduceat(weights - positive, starts, axis=-1)


def _mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _divide(weights @ values, weights.sum(-1))


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)
