"""`run --quick`: a first answer in about a minute, from less of everything that takes time."""

import os
from typing import Any

import numpy as np

from jaxdomain import storage
from jaxdomain.config.run import RunConfig
from jaxdomain.config.stages import FinetuneConfig
from jaxdomain.labels import Examples

_PRETRAIN_STEPS = 100
_HEAD_STEPS = 300
_MAX_EXAMPLES = 20_000
_KEPT_KEYS = {"pretrained", "head", "summaries", "seed", "precision"}


def quick_output(config: RunConfig) -> str:
    """The folder of a quick run. It is one of its own, so that it never replaces a full run's results."""
    return os.fspath(storage.as_path(config.output) / "quick")


def shortened(config: RunConfig) -> RunConfig:
    """The config with few steps and a frozen Transformer. It uploads nothing."""
    pretrain = config.pretrain.replace(max_steps=_PRETRAIN_STEPS, resume_from_checkpoint=None, hub_model_id=None)
    kept = config.finetune.model_dump(include=_KEPT_KEYS, exclude_unset=True)
    finetune = FinetuneConfig(**kept, mode="frozen", max_steps=_HEAD_STEPS, eval_steps=_HEAD_STEPS // 2)
    return config.replace(output=quick_output(config), pretrain=pretrain, finetune=finetune)


def sampled(examples: Examples) -> Examples:
    """The examples of as many random users as a quick run has time for."""
    return examples.take(examples.sample(np.arange(len(examples)), _MAX_EXAMPLES))


def mark_as_quick(metrics: dict[str, Any]) -> None:
    """Opens the verdict with what a quick run leaves out."""
    metrics["quick"] = True
    metrics["verdict"] = (
        f"This is a quick run: it did little or no pre-training, and took at most {_MAX_EXAMPLES:,} examples. "
        f"Run without --quick for the real model. {metrics['verdict']}"
    )
