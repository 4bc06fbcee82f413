"""How good a model is beside boosted trees, and whether its input still looks as it did in training."""

from jaxdomain.evaluation.assessment import assess
from jaxdomain.evaluation.bootstrap import paired_interval
from jaxdomain.evaluation.drift import compare
from jaxdomain.evaluation.evidence import Evidence
from jaxdomain.evaluation.metrics import main_metric
from jaxdomain.evaluation.profile import FieldCounts, Inputs, Profile, typical_silence
from jaxdomain.evaluation.report import render_report

__all__ = [
    "Evidence",
    "FieldCounts",
    "Inputs",
    "Profile",
    "assess",
    "compare",
    "main_metric",
    "paired_interval",
    "render_report",
    "typical_silence",
]
