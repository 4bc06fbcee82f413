"""How good a model is, beside boosted trees or beside another run."""

from typing import Any

from jaxdomain.evaluation.assessment import assess, assess_backtest
from jaxdomain.evaluation.bootstrap import paired_interval
from jaxdomain.evaluation.evidence import Rivals, RunDescription, ScoredExamples
from jaxdomain.evaluation.report import render_report
from jaxdomain.tasks import Task


def main_metric(task: str, labels: Any, scores: Any, weights: Any) -> dict[str, float]:
    return {name: float(metric(labels, scores, weights)) for name, metric in Task.named(task).valid_metrics.items()}


__all__ = [
    "Rivals",
    "RunDescription",
    "ScoredExamples",
    "assess",
    "assess_backtest",
    "paired_interval",
    "render_report",
]
