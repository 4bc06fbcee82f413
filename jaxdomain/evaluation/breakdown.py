"""Two models' results on one split, taken apart: by score, class, period and length of history."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxdomain.config.labels import TaskName
from jaxdomain.evaluation.metrics import METRICS

Row = dict[str, Any]

MAX_PERIODS = 16
LIFT_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0)


class Comparison(NamedTuple):
    """A split's examples, with the outputs of the model and of the baseline."""

    task: TaskName
    labels: np.ndarray
    model: np.ndarray
    baseline: np.ndarray
    weights: np.ndarray
    metric: str
    """The one to compare them by."""

    def outputs(self) -> dict[str, np.ndarray]:
        return {"model": self.model, "baseline": self.baseline}


def calibration(split: Comparison) -> dict[str, list[Row]]:
    """What was predicted and what happened, in up to ten groups by prediction. With classes, for the likeliest one."""
    result = {}
    for name, outputs in split.outputs().items():
        predicted = outputs.max(1)
        observed = outputs.argmax(1) == split.labels if split.task == "multiclass" else split.labels
        num_groups = int(np.clip(len(predicted) // 20, 2, 10))
        group = np.searchsorted(np.quantile(predicted, np.arange(1, num_groups) / num_groups), predicted)
        result[name] = [
            {
                "examples": rows.sum(),
                "predicted": np.average(predicted[rows], weights=split.weights[rows]),
                "observed": np.average(observed[rows], weights=split.weights[rows]),
            }
            for rows in (group == number for number in np.unique(group))
        ]
    return result


def lift(split: Comparison) -> list[Row]:
    """How many times their share of the positives the highest scores hold. Tied scores share a place evenly."""
    if not split.labels.any():
        return []
    rows: list[Row] = [{"top": share} for share in LIFT_SHARES if share * len(split.labels) >= 5]
    for name, outputs in split.outputs().items():
        level = np.unique(-outputs[:, 0], return_inverse=True)[1]
        everyone = np.r_[0, np.bincount(level, split.weights).cumsum()]
        positives = np.r_[0, np.bincount(level, split.weights * split.labels).cumsum()]
        for row in rows:
            row[name] = np.interp(row["top"], everyone / everyone[-1], positives / positives[-1]) / row["top"]
    return rows


def by_class(split: Comparison, classes: Sequence[str]) -> list[Row]:
    """Each class's precision, recall and F1, and the baseline's F1."""

    def per_class(numbers: np.ndarray, counted: np.ndarray | float = 1.0) -> np.ndarray:
        return np.bincount(numbers.astype(int), split.weights * counted, len(classes))

    ours, theirs = split.model.argmax(1), split.baseline.argmax(1)
    actual, hits = per_class(split.labels), per_class(ours, ours == split.labels)
    with np.errstate(invalid="ignore"):
        columns = {
            "class": classes,
            "examples": np.bincount(split.labels.astype(int), minlength=len(classes)),
            "precision": hits / per_class(ours),
            "recall": hits / actual,
            "f1": 2 * hits / (actual + per_class(ours)),
            "baseline_f1": 2 * per_class(theirs, theirs == split.labels) / (actual + per_class(theirs)),
        }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def by_period(split: Comparison, cutoffs: np.ndarray) -> list[Row]:
    """By day, month, quarter or year: the shortest that makes few enough periods. Empty if there is just one."""
    times = pl.Series(cutoffs.astype("datetime64[us]"))
    distinct = times.drop_nulls().unique().sort()
    formats = ("%Y-%m-%d", "%Y-%m", "%Y Q%q")
    form = next((form for form in formats if distinct.dt.strftime(form).n_unique() <= MAX_PERIODS), "%Y")
    period = times.dt.strftime(form)
    names = distinct.dt.strftime(form).unique(maintain_order=True)
    return _compare(split, {name: period.eq_missing(name).to_numpy() for name in names})


def by_history(split: Comparison, lengths: np.ndarray) -> list[Row]:
    """By the number of events before the cutoff: none, and the rest in up to five groups of about equal size."""
    some = lengths[lengths > 0]
    tops = np.quantile(some, np.arange(1, 6) / 5, method="lower") if len(some) else []
    groups = {}
    for below, top in itertools.pairwise([-1, 0, *np.unique(tops).astype(int)]):
        if (rows := (lengths > below) & (lengths <= top)).any():
            least = int(lengths[rows].min())
            groups[f"{top:,}" if least == top else f"{least:,} to {top:,}"] = rows
    return _compare(split, groups)


def _compare(split: Comparison, groups: dict[str, np.ndarray]) -> list[Row]:
    metric = METRICS[split.task][split.metric]
    table = []
    for name, rows in groups.items():
        labels, weights = split.labels[rows], split.weights[rows]
        row = {"name": name, "examples": rows.sum()}
        if split.task != "multiclass":
            row["label_mean"] = np.average(labels, weights=weights)
        table.append(row | {model: metric(labels, out[rows], weights) for model, out in split.outputs().items()})
    return table if len(table) > 1 else []
