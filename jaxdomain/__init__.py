"""Foundation models of event logs, in JAX and Flax.

A name is imported when it is first used, so that the command line starts quickly and an export scores without JAX.
"""

import importlib
from typing import Any

_MODULES = {
    "batch": ["Features", "FinetuneBatch", "PretrainBatch", "Tokens"],
    "config.model": ["DomainTransformerConfig", "HeadConfig"],
    "config.run": ["RunConfig"],
    "config.stages": ["FinetuneConfig"],
    "config.tables": ["LabelsConfig", "Parsing"],
    "config.tokenizer": ["TokenizerConfig"],
    "config.training": ["TrainConfig"],
    "errors": ["InputError", "RunError"],
    "models": ["PLR", "CrossLayer", "DCNv2", "DomainTransformerForCausalLM", "JointFusionModel"],
    "schema": ["Schema"],
    "tables": ["read_events"],
    "tokenizer": ["DomainTokenizer"],
    "training": ["compute_gradients", "create_state", "eval_step", "make_optimizer", "train_step"],
    "training.objectives": ["causal_lm_loss", "label_loss"],
    "workflows.datasets": ["prepare_clm_dataset", "prepare_finetune_dataset"],
    "workflows.finetune": ["finetune_domain_model"],
    "workflows.pipeline": ["run"],
    "workflows.pretrain": ["pretrain_domain_model"],
    "workflows.scoring": ["Scorer", "load"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxdomain' has no attribute '{name}'")
    return getattr(importlib.import_module(f"jaxdomain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
