"""What each stage is made from. A stored result is current, and a checkpoint resumes, while its fingerprint holds.

The user reads the names of a token store's and a checkpoint's parts, in the message that says what has changed.
"""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from jaxdomain import storage
from jaxdomain.config.model import describe
from jaxdomain.config.run import RunConfig
from jaxdomain.config.stages import SIDE_EFFECTS
from jaxdomain.config.training import TrainConfig
from jaxdomain.data.prepared import Labelled
from jaxdomain.labels import Holdout
from jaxdomain.provenance import Digested, Fingerprint, Without, as_stored
from jaxdomain.saved import Params, weights_digest
from jaxdomain.tables import EventLog
from jaxdomain.workflows.spec import RunSpec

if TYPE_CHECKING:
    from jaxdomain.workflows.finetuning import FinetuningStage
    from jaxdomain.workflows.pretraining import Pretraining
    from jaxdomain.workflows.run_data import Prepared, PreparedQuestion

_NOT_OF_A_STAGE = {
    *TrainConfig.model_fields,  # the loop judges these itself
    *SIDE_EFFECTS,
    "head_first_steps",
    "head_first_learning_rate",
    "head_learning_rate",
    # These show in the weights.
    "pretrained",
    "head",
    "lora_rank",
}


def of_events(config: RunConfig) -> Fingerprint:
    """For the prepared log, beside the listing of its files."""
    return {
        "events": config.events,
        "fields": list(config.events.fields),
        "partitions.events": config.partitions.events,
    }


def of_holdout(holdout: Holdout) -> str:
    """For what a run with questions hides, and the split that it gives them."""
    return storage.digest([holdout.fingerprint(), holdout.split and holdout.split.fingerprint()])


def of_examples(spec: RunSpec, log: str, holdout: Holdout | None) -> Fingerprint:
    """For the prepared examples, beside the listing of their files.

    `log` names the folder of the prepared log, and `holdout` is that of a run with questions.
    """
    config = spec.example_config()
    return {
        "log": log,
        "labels": config.labels,
        "summaries": config.summaries,
        "min_users": config.min_users,
        "newest": config.newest,
        "earlier features": Digested(config.earlier),
        "partitions": spec.config.partitions,
        "origin": spec.origin_digest,  # the examples that it has seen are left out
        "holdout": holdout and of_holdout(holdout),
    }


def of_features(spec: RunSpec, log: str, labelled: Labelled) -> str:
    """For the features of some examples, which are the same whatever their labels are."""
    examples = labelled.examples
    unlabelled = dataclasses.replace(examples, labels=None, weights=np.ones(len(examples), np.float32))
    settings = {name: part for name, part in of_examples(spec, log, None).items() if name not in ("labels", "origin")}
    return storage.digest([as_stored(settings), unlabelled.fingerprint(), labelled.holdout.fingerprint()])


def of_tokens(spec: RunSpec, log: EventLog, holdout: Holdout) -> Fingerprint:
    """For a run's `tokens`."""
    config, schema, base = spec.config, log.schema, spec.base
    fields = list(schema.model_dump()["fields"].items())
    return {
        "the schema": storage.digest([schema.user, schema.time, fields]),
        "the data (events)": log.fingerprint(),
        "the splits or cutoffs (labels), and so the events held out": holdout.fingerprint(),
        "the tokenizer": base.tokenizer.vocabulary() if base else config.tokenizer,
        "model.layout": base.tokenizer.layout if base else config.model.token_layout,
        "the models of init_from": spec.earlier and spec.earlier.digest,
    }


def of_pretraining(stage: "Pretraining") -> Fingerprint:
    """For the checkpoints of pre-training."""
    corpus = stage.datasets.first.corpus
    return {
        "events": corpus.log.fingerprint(),
        "held-out cutoffs": corpus.holdout.fingerprint(),
        "tokenizer": corpus.tokenizer.vocabulary(),
        "model": Without(stage.shape, {"attention"}),
        "all partitions": stage.datasets.fingerprint,
        "objectives": {name: describe(each) for name, each in stage.own_objectives.items()},
        "pretrain": Without(stage.config, _NOT_OF_A_STAGE),
    }


def of_finetuning(stage: "FinetuningStage", transformer: Params, trained_head: Params | None) -> Fingerprint:
    """For the checkpoints of the head's steps and of the joint ones, which start from these weights."""
    tuning = stage.tuning
    corpus = tuning.dataset.corpus
    model = tuning.untrained.config
    return {
        "events": corpus.log.fingerprint(),
        "examples": tuning.dataset.examples.fingerprint(),
        "all partitions": tuning.datasets.fingerprint,
        "tokenizer": corpus.tokenizer.vocabulary(),
        "the Transformer's initial weights": weights_digest(transformer),
        "the head's initial weights": weights_digest(trained_head) if trained_head else None,
        "model": {
            "transformer": Without(model.transformer, {"attention"}),
            "windowing": model.windowing,
            "zoned": model.zoned,
            "head": model.head,
            "target": model.target,
        },
        "finetune": Without(stage.config, _NOT_OF_A_STAGE),
    }


def of_pretrained(prepared: "Prepared") -> Fingerprint:
    """For a run's `pretrained`."""
    config = prepared.spec.config.pretrain
    ignored = set() if config.keep_best or config.early_stopping_patience else {"eval_steps"}
    fingerprint = _of_saved_model(prepared, config, ignored, start=None)
    if discovery := prepared.spec.discovery:  # under which a dropout of 0 differs from one that was left unset
        return {**fingerprint, "dropout": list(discovery.dropouts)}
    return fingerprint


def of_model(question: "PreparedQuestion", pretrained: str) -> Fingerprint:
    """For a question's `model`, which starts from the pre-trained one with this digest."""
    prepared, config, examples = question.prepared, question.spec.config, question.examples
    task, _ = examples.fitted
    start = [pretrained, examples.fingerprint, task.task, config.tokenizer.min_users]
    if question.spec.origin_digest != prepared.spec.origin_digest:  # it continues its own model of `init_from`
        start.append(question.spec.origin_digest)
    return _of_saved_model(prepared, config.finetune, {"pretrained"}, start)


def of_metrics(question: "PreparedQuestion", model: str) -> str:
    """For a question's predictions, metrics and report, which judge the model with this digest."""
    parts = [model, question.prepared.fingerprint, question.examples.fingerprint]
    labels = question.spec.config.labels
    if labels is not None and (labels.description or labels.segments):
        parts.append(question.examples.folder.path.name)  # which follows those keys, and the files of the segments
    return storage.digest(parts)


def _of_saved_model(prepared: "Prepared", stage: TrainConfig, ignored: set[str], start: object) -> Fingerprint:
    spec = prepared.spec
    own = {"@backbone": spec.backbone, **spec.objectives}
    # The stage's other keys follow from these, from the data and from the run's settings, which never change.
    given = stage.model_dump(exclude=(SIDE_EFFECTS | ignored) - {"resume_from_checkpoint"}, exclude_unset=True)
    return {
        "tokens": Digested(prepared.fingerprint),
        "model": Without(spec.config.model, {"attention"}),
        "own": {name: describe(module) for name, module in own.items() if module is not None},
        "settings": Digested(given),
        "start": start,
    }
