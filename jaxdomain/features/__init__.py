"""Tabular features: given ones, those of the cutoff, and summaries of the history. No JAX."""

from jaxdomain.features.featurizer import Featurizer

__all__ = ["Featurizer"]
