"""Tabular features (given, of the cutoff, and history summaries) and the labels' encoding. No JAX."""

from jaxdomain.features.featurizer import Featurizer
from jaxdomain.features.target import Target, Task, infer_task

__all__ = ["Featurizer", "Target", "Task", "infer_task"]
