"""Flax modules."""

from jaxdomain.models.fusion import FusionHead, JointFusionModel
from jaxdomain.models.tabular import PLR, CrossLayer, DCNv2
from jaxdomain.models.transformer import DomainTransformer, DomainTransformerForCausalLM

__all__ = [
    "PLR",
    "CrossLayer",
    "DCNv2",
    "DomainTransformer",
    "DomainTransformerForCausalLM",
    "FusionHead",
    "JointFusionModel",
]
