"""Two models' results on one split, taken apart: by score, class, period and length of history."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxdomain.tasks import Metric, Task

Row = dict[str, Any]

MAX_PERIODS = 16
PERIOD_FORMATS = ("%Y-%m-%d", "%Y-%m", "%Y Q%q")
LIFT_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0)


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


def lift(split: Comparison) -> list[Row]:
    """How many times their share of the positives the highest scores hold. Tied scores share a place evenly."""
    if not split.labels.any():
        return []
    rows: list[Row] = [{"top": share} for share in LIFT_SHARES if share * len(split.labels) >= 5]
    for name, scores in split.scores().items():
        _, places = np.unique(-scores[:, 0], return_inverse=True)
        everyone = np.r_[0, np.bincount(places, split.weights).cumsum()]
        positives = np.r_[0, np.bincount(places, split.weights * split.labels).cumsum()]
        for row in rows:
            share_found = np.interp(row["top"], everyone / everyone[-1], positives / positives[-1])
            row[name] = share_found / row["top"]
    return rows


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


def by_period(split: Comparison, metric: Metric, cutoffs: np.ndarray) -> list[Row]:
    """By day, month, quarter or year: the shortest that makes few enough periods. Empty if there is just one."""
    times = pl.Series(cutoffs.astype("datetime64[us]"))
    distinct = times.drop_nulls().unique().sort()
    form = next((form for form in PERIOD_FORMATS if distinct.dt.strftime(form).n_unique() <= MAX_PERIODS), "%Y")
    periods = times.dt.strftime(form)
    names = distinct.dt.strftime(form).unique(maintain_order=True)
    return _by_group(split, metric, {name: periods.eq_missing(name).to_numpy() for name in names})


def by_history(split: Comparison, metric: Metric, lengths: np.ndarray) -> list[Row]:
    """By the number of events before the cutoff: none, and the rest in up to five groups of about equal size."""
    some = lengths[lengths > 0]
    tops = np.quantile(some, np.arange(1, 6) / 5, method="lower") if len(some) else []
    groups = {}
    for below, top in itertools.pairwise([-1, 0, *np.unique(tops).astype(int)]):
        rows = (lengths > below) & (lengths <= top)
        if rows.any():
            least = int(lengths[rows].min())
            name = f"{top:,}" if least == top else f"{least:,} to {top:,}"
            groups[name] = rows
    return _by_group(split, metric, groups)


def _by_group(split: Comparison, metric: Metric, groups: dict[str, np.ndarray]) -> list[Row]:
    table = []
    for name, rows in groups.items():
        group = split.take(rows)
        row: Row = {"name": name, "examples": rows.sum()}
        mean_label = split.task.mean_label(group.labels, group.weights)
        if mean_label is not None:
            row["label_mean"] = mean_label
        for model, scores in group.scores().items():
            row[model] = metric(group.labels, scores, group.weights)
        table.append(row)
    return table if len(table) > 1 else []
