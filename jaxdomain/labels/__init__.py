"""What a model is asked about: labels, rules, splits and the holdout."""

from jaxdomain.labels.examples import NO_CUTOFF, Examples
from jaxdomain.labels.holdout import Holdout
from jaxdomain.labels.keyed import Kind
from jaxdomain.labels.matching import examples_at
from jaxdomain.labels.reading import read_examples

__all__ = ["NO_CUTOFF", "Examples", "Holdout", "Kind", "examples_at", "read_examples"]
