from .fusion import JointFusionModel
from .heads import ExpertsHead, FusionHead
from .tabular import PLR, CrossLayer, DCNv2
from .transformer import DomainTransformer, DomainTransformerForCausalLM

__all__ = [
    "PLR",
    "CrossLayer",
    "DCNv2",
    "DomainTransformer",
    "DomainTransformerForCausalLM",
    "ExpertsHead",
    "FusionHead",
    "JointFusionModel",
]
