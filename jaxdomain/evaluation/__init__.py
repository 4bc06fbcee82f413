"""How good a model is, beside boosted trees or beside another run."""

from jaxdomain.evaluation.assessment import assess, assess_backtest
from jaxdomain.evaluation.bootstrap import paired_interval
from jaxdomain.evaluation.evidence import Rivals, RunDescription, ScoredExamples
from jaxdomain.evaluation.report import render_report

__all__ = [
    "Rivals",
    "RunDescription",
    "ScoredExamples",
    "assess",
    "assess_backtest",
    "paired_interval",
    "render_report",
]
