"""What a report takes from a run's log."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdomain.tasks import Metric

MAX_CURVE_POINTS = 400
FIELD_LOSS = "eval_loss/"
BASE_LOSS = "eval_base_loss/"
OBJECTIVE_LOSSES = ("objective/", "eval_objective/")


class Point(NamedTuple):
    step: int
    value: float


def learning(history: Sequence[Mapping[str, Any]], *metrics: Metric) -> dict[str, Any]:
    """The keys of metrics.json that show how training went: the losses, and these metrics on the valid examples."""
    return {"curves": _curves(history, metrics), "field_loss": _field_loss(history)}


def _curves(history: Sequence[Mapping[str, Any]], metrics: Sequence[Metric]) -> dict[str, dict[str, list[Point]]]:
    """The points of each loss and metric, by stage."""
    names = ["loss", "eval_loss", *(f"eval_{metric.name}" for metric in metrics)]
    names += dict.fromkeys(key for record in history for key in record if key.startswith(OBJECTIVE_LOSSES))
    curves: dict[str, dict[str, list[Point]]] = {}
    for stage in dict.fromkeys(record["stage"] for record in history):
        for name in names:
            if points := _points(history, stage, name):
                kept = np.linspace(0, len(points) - 1, min(len(points), MAX_CURVE_POINTS)).round().astype(int)
                curves.setdefault(stage, {})[name] = [points[number] for number in kept]
    return curves


def _field_loss(history: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each field's held-out loss in pre-training: first, last and at the best step, and that of its base rates."""
    keys = dict.fromkeys(key for record in history for key in record if key.startswith(FIELD_LOSS))
    curves = {key.removeprefix(FIELD_LOSS): _points(history, "pretrain", key) for key in keys}
    best = min(_points(history, "pretrain", "eval_loss"), key=lambda point: point.value, default=None)
    rows = []
    for name, points in curves.items():
        if points:
            base = _points(history, "pretrain", BASE_LOSS + name)
            at_best = dict(points).get(best.step if best else -1, points[-1].value)
            losses = {"first": points[0].value, "last": points[-1].value, "best": at_best}
            rows.append({"name": name, **losses, "base": min((point.value for point in base), default=None)})
    return rows


def _points(history: Sequence[Mapping[str, Any]], stage: str, name: str) -> list[Point]:
    """A curve in order of step. Where a resumed run logged a step twice, it has the later value."""
    values = {record["step"]: record[name] for record in history if record["stage"] == stage and name in record}
    return sorted(Point(step, value) for step, value in values.items() if value is not None and math.isfinite(value))
