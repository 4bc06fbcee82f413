"""Tabular features: given ones, those of the cutoff, and summaries of the history. No JAX."""

from jaxdomain.config.labels import TaskName as Task
from jaxdomain.features.featurizer import Featurizer
from jaxdomain.tasks import Task as Target

__all__ = ["Featurizer", "Target", "Task"]
