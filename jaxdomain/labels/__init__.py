"""What a model is asked about: labels, rules, splits and the holdout."""

from jaxdomain.labels.examples import NO_CUTOFF, Examples
from jaxdomain.labels.holdout import Holdout
from jaxdomain.labels.matching import examples_at
from jaxdomain.labels.reading import read_examples, read_test_examples, read_unlabelled
from jaxdomain.labels.subjects import subject_of
from jaxdomain.labels.table import FeatureKind

__all__ = [
    "NO_CUTOFF",
    "Examples",
    "FeatureKind",
    "Holdout",
    "examples_at",
    "read_examples",
    "read_test_examples",
    "read_unlabelled",
    "subject_of",
]
