"""What each stage is made from. A stored result is current, and a checkpoint resumes, while its fingerprint holds.

A checkpoint's fingerprint has names that the user reads, in the message that says what has changed.
"""

from typing import TYPE_CHECKING, Any

from jaxdomain import storage
from jaxdomain.config.model import describe
from jaxdomain.config.stages import SIDE_EFFECTS
from jaxdomain.config.training import TrainConfig
from jaxdomain.saved import Params, weights_digest

if TYPE_CHECKING:
    from jaxdomain.workflows.finetuning import FinetuningStage
    from jaxdomain.workflows.prepare import Prepared
    from jaxdomain.workflows.pretraining import Pretraining


def of_pretraining(stage: "Pretraining") -> dict[str, Any]:
    """For the checkpoints of pre-training."""
    corpus = stage.datasets.first.corpus
    return {
        "events": corpus.log.fingerprint(),
        "held-out cutoffs": corpus.holdout.fingerprint(),
        "tokenizer": corpus.tokenizer.fingerprint(),
        "model": stage.shape.stored(exclude={"attention"}),
        "all partitions": stage.datasets.fingerprint,
        "objectives": {name: describe(each) for name, each in stage.own_objectives.items()},
        stage.name: _later_keys(stage.config),
    }


def of_finetuning(stage: "FinetuningStage", transformer: Params, trained_head: Params | None) -> dict[str, Any]:
    """For the checkpoints of the head's steps and of the joint ones, which start from these weights."""
    tuning = stage.tuning
    corpus = tuning.dataset.corpus
    model = tuning.untrained.config
    return {
        "events": corpus.log.fingerprint(),
        "examples": tuning.dataset.examples.fingerprint(),
        "all partitions": tuning.datasets.fingerprint,
        "tokenizer": corpus.tokenizer.fingerprint(),
        "the Transformer's initial weights": weights_digest(transformer),
        "the head's initial weights": weights_digest(trained_head) if trained_head else None,
        "model": model.stored(exclude={"transformer": {"attention"}, "parsing": True, "labels": True}),
        **stage.config.stored(include={"mode", "cross_l2", "lora_dropout", "summaries", "share_rows"}),
        stage.name: _later_keys(stage.config),
    }


def of_pretrained(prepared: "Prepared") -> str:
    """For a run's `pretrained`."""
    config = prepared.setup.config.pretrain
    ignored = set() if config.early_stopping_patience else {"eval_steps"}
    return _of_result(prepared, config, ignored, made_from=None)


def of_model(prepared: "Prepared", pretrained: str) -> str:
    """For a run's `model`, which starts from the pre-trained one with this digest."""
    config, examples = prepared.setup.config, prepared.examples
    assert examples is not None
    made_from = pretrained, examples.fingerprint, examples.fitted[0].task, config.tokenizer.min_users
    return _of_result(prepared, config.finetune, {"pretrained"}, made_from)


def of_metrics(prepared: "Prepared", model: str) -> str:
    """For a run's predictions, metrics and report, which judge the model with this digest."""
    assert prepared.examples is not None
    return storage.digest([model, prepared.fingerprint, prepared.examples.fingerprint])


def _of_result(prepared: "Prepared", stage: TrainConfig, ignored: set[str], made_from: object) -> str:
    """The keys that were not set need no part in it, as the folder's defaults never change."""
    setup = prepared.setup
    settings = stage.model_dump(exclude=(SIDE_EFFECTS | ignored) - {"resume_from_checkpoint"}, exclude_unset=True)
    model = setup.config.model.stored(exclude={"attention"})
    own_parts = {"@backbone": setup.backbone, **setup.objectives}
    model |= {name: describe(module) for name, module in own_parts.items() if module is not None}
    return storage.digest([prepared.fingerprint, model, settings, made_from])


def _later_keys(config: TrainConfig) -> dict[str, Any]:
    return config.stored(include=config.old_values().keys() - SIDE_EFFECTS)
