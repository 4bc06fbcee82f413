from .fusion import FusionHead, JointFusionModel
from .tabular import PLR, CrossLayer, DCNv2
from .transformer import DomainTransformer, DomainTransformerForCausalLM

__all__ = [
    "PLR",
    "CrossLayer",
    "DCNv2",
    "DomainTransformer",
    "DomainTransformerForCausalLM",
    "FusionHead",
    "JointFusionModel",
]
