"""Two models' results on one split, taken apart: by score, class, period and length of history."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxdomain.evaluation.metrics import METRICS, Task, main_name

Row = dict[str, Any]

MAX_PERIODS = 16
LIFT_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0)


class Scored(NamedTuple):
    """Examples with the outputs of our model and of the baseline."""

    task: Task
    labels: np.ndarray
    ours: np.ndarray
    theirs: np.ndarray
    weights: np.ndarray

    def models(self) -> dict[str, np.ndarray]:
        return {"model": self.ours, "baseline": self.theirs}


def calibration(scored: Scored) -> dict[str, list[Row]]:
    """What was predicted and what happened, in up to ten groups by prediction. With classes, for the likeliest one."""
    result = {}
    for name, outputs in scored.models().items():
        predicted = outputs.max(1)
        observed = outputs.argmax(1) == scored.labels if scored.task == "multiclass" else scored.labels
        num_groups = int(np.clip(len(predicted) // 20, 2, 10))
        group = np.searchsorted(np.quantile(predicted, np.arange(1, num_groups) / num_groups), predicted)
        result[name] = [
            {
                "examples": rows.sum(),
                "predicted": np.average(predicted[rows], weights=scored.weights[rows]),
                "observed": np.average(observed[rows], weights=scored.weights[rows]),
            }
            for rows in (group == number for number in np.unique(group))
        ]
    return result


def lift(scored: Scored) -> list[Row]:
    """How many times their share of the positives the highest scores hold. Tied scores share a place evenly."""
    if not scored.labels.any():
        return []
    rows: list[Row] = [{"top": share} for share in LIFT_SHARES if share * len(scored.labels) >= 5]
    for name, outputs in scored.models().items():
        level = np.unique(-outputs[:, 0], return_inverse=True)[1]
        everyone, positives = (np.r_[0, np.bincount(level, scored.weights * x).cumsum()] for x in (1, scored.labels))
        for row in rows:
            row[name] = np.interp(row["top"], everyone / everyone[-1], positives / positives[-1]) / row["top"]
    return rows


def by_class(scored: Scored, classes: Sequence[str]) -> list[Row]:
    def per_class(numbers: np.ndarray, counted: np.ndarray | float = 1.0) -> np.ndarray:
        return np.bincount(numbers.astype(int), scored.weights * counted, len(classes))

    ours, theirs = scored.ours.argmax(1), scored.theirs.argmax(1)
    actual, hits = per_class(scored.labels), per_class(ours, ours == scored.labels)
    with np.errstate(invalid="ignore"):
        columns = {
            "class": classes,
            "examples": np.bincount(scored.labels.astype(int), minlength=len(classes)),
            "precision": hits / per_class(ours),
            "recall": hits / actual,
            "f1": 2 * hits / (actual + per_class(ours)),
            "baseline_f1": 2 * per_class(theirs, theirs == scored.labels) / (actual + per_class(theirs)),
        }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def by_period(scored: Scored, cutoffs: np.ndarray) -> list[Row]:
    """By day, month, quarter or year: the shortest that makes few enough periods. Empty if there is just one."""
    times = pl.Series(cutoffs.astype("datetime64[us]"))
    distinct = times.drop_nulls().unique().sort()
    formats = ("%Y-%m-%d", "%Y-%m", "%Y Q%q")
    form = next((form for form in formats if distinct.dt.strftime(form).n_unique() <= MAX_PERIODS), "%Y")
    period = times.dt.strftime(form)
    names = distinct.dt.strftime(form).unique(maintain_order=True)
    return _compare(scored, {name: period.eq_missing(name).to_numpy() for name in names})


def by_history(scored: Scored, lengths: np.ndarray) -> list[Row]:
    """By the number of events before the cutoff: none, and the rest in up to five groups of about equal size."""
    some = lengths[lengths > 0]
    tops = np.quantile(some, np.arange(1, 6) / 5, method="lower") if len(some) else []
    groups = {}
    for below, top in itertools.pairwise([-1, 0, *np.unique(tops).astype(int)]):
        if (rows := (lengths > below) & (lengths <= top)).any():
            least = int(lengths[rows].min())
            groups[f"{top:,}" if least == top else f"{least:,} to {top:,}"] = rows
    return _compare(scored, groups)


def _compare(scored: Scored, groups: dict[str, np.ndarray]) -> list[Row]:
    metric = METRICS[scored.task][main_name(scored.task)]
    table = []
    for name, rows in groups.items():
        labels, weights = scored.labels[rows], scored.weights[rows]
        row = {"name": name, "examples": rows.sum()}
        if scored.task != "multiclass":
            row["label_mean"] = np.average(labels, weights=weights)
        table.append(row | {model: metric(labels, out[rows], weights) for model, out in scored.models().items()})
    return table if len(table) > 1 else []
