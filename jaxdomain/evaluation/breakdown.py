"""Two models' results on one split, taken apart by score and by class."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxdomain.tasks import Task

Row = dict[str, Any]


class Comparison(NamedTuple):
    """Some examples, with the scores of the model and of the baseline, both [N, O]."""

    task: Task
    labels: np.ndarray
    model: np.ndarray
    baseline: np.ndarray
    weights: np.ndarray

    def scores(self) -> dict[str, np.ndarray]:
        return {"model": self.model, "baseline": self.baseline}

    def take(self, rows: np.ndarray) -> "Comparison":
        arrays = (self.labels, self.model, self.baseline, self.weights)
        return Comparison(self.task, *(array[rows].astype(float) for array in arrays))


def calibration(split: Comparison) -> dict[str, list[Row]]:
    """What was predicted and what happened, in up to ten groups by prediction. With classes, for the likeliest one."""
    result = {}
    for name, scores in split.scores().items():
        predicted = scores.max(axis=1)
        observed = split.task.observed(split.labels, scores)
        num_groups = int(np.clip(len(predicted) // 20, 2, 10))
        edges = np.quantile(predicted, np.arange(1, num_groups) / num_groups)
        groups = np.searchsorted(edges, predicted)
        result[name] = [
            {
                "examples": rows.sum(),
                "predicted": np.average(predicted[rows], weights=split.weights[rows]),
                "observed": np.average(observed[rows], weights=split.weights[rows]),
            }
            for rows in (groups == group for group in np.unique(groups))
        ]
    return result


def by_class(split: Comparison) -> list[Row]:
    """Each class's precision, recall and F1, and the baseline's F1."""
    classes = split.task.classes

    def weight_by_class(numbers: np.ndarray, counted: np.ndarray | float = 1.0) -> np.ndarray:
        return np.bincount(numbers.astype(int), split.weights * counted, len(classes))

    ours = split.model.argmax(axis=1)
    theirs = split.baseline.argmax(axis=1)
    actual = weight_by_class(split.labels)
    our_hits = weight_by_class(ours, ours == split.labels)
    their_hits = weight_by_class(theirs, theirs == split.labels)
    with np.errstate(invalid="ignore"):
        columns = {
            "class": [str(label) for label in classes],
            "examples": np.bincount(split.labels.astype(int), minlength=len(classes)),
            "precision": our_hits / weight_by_class(ours),
            "recall": our_hits / actual,
            "f1": 2 * our_hits / (actual + weight_by_class(ours)),
            "baseline_f1": 2 * their_hits / (actual + weight_by_class(theirs)),
        }
    return pl.DataFrame(columns).to_dicts()
