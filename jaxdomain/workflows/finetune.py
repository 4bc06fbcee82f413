"""Runs a fine-tuning: the head learns on the frozen Transformer, and then both learn together."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdomain import storage, training
from jaxdomain.config.model import nearest_preset
from jaxdomain.config.presets import EXPERTS
from jaxdomain.config.recipe import Recipe
from jaxdomain.config.stages import FinetuneConfig
from jaxdomain.config.training import TrainConfig
from jaxdomain.data import FinetuneDataset
from jaxdomain.drift import monitoring
from jaxdomain.errors import ChangedError
from jaxdomain.evaluation import main_metric
from jaxdomain.models import JointFusionModel
from jaxdomain.saved import Params, SavedModel, load_pretrained, weights_digest
from jaxdomain.scoring.jax_backend import JaxBackend
from jaxdomain.scoring.scorer import Scorer, average_members
from jaxdomain.storage.runs import BASE_FILE, MODEL
from jaxdomain.workflows.experts import effective_size, fit_votes
from jaxdomain.workflows.finetuning import Embed, Finetuning
from jaxdomain.workflows.joint import join_weights, joint_flops
from jaxdomain.workflows.stage import ModelRun, Stage, output_defaults

logger = logging.getLogger(__name__)


def finetune_domain_model(
    model: JointFusionModel,
    dataset: FinetuneDataset,
    config: TrainConfig | None = None,
    *,
    pretrained: ModelRun | storage.PathLike | None = None,
) -> ModelRun:
    """Fine-tunes on the dataset's train examples, and keeps the step that is best on its valid ones.

    The run's `params` and `scorer` are the whole model's at that step, with any adapters merged.

    With `config.output_dir` it writes checkpoints, log.jsonl and the saved model `model/` there, and resumes when it
    is called again.

    Args:
        model: Its numbers of outputs and categories are taken from the dataset.
        dataset: From `prepare_finetune_dataset`.
        config: A `FinetuneConfig` means what it does in `run`, with the preset nearest in size; its `head`,
            `summaries` and `share_rows`, if set, win over the model's and the dataset's. A plain `TrainConfig` takes
            no preset, and gives the head the Transformer's learning rate.
        pretrained: What `pretrain_domain_model` returned, or the path of a pre-trained model. By default
            `config.pretrained`, and without either the Transformer starts from random weights.
    """
    config = config or FinetuneConfig()
    defaults, preset = output_defaults(config.output_dir), None
    if not isinstance(config := config.under(defaults), FinetuneConfig):
        keys = config.model_dump(
            include=config.model_fields_set & FinetuneConfig.model_fields.keys() | {"learning_rate"}
        )
        config = FinetuneConfig(**keys, head_learning_rate=config.learning_rate).under(defaults)
    elif Recipe().under(defaults).in_python:
        preset = nearest_preset(model.config, defaults)
        open_keys = {"share_rows": config.share_rows} if dataset.config.share_rows is None else {}
        dataset = dataset.replace(
            **open_keys | config.model_dump(include={"summaries", "share_rows"}, exclude_unset=True)
        )
    dataset = dataset.replace(newest=Recipe().under(defaults).newest)
    head = config.head if "head" in config.model_fields_set else model.head_config.under(defaults)
    model = model.clone(config=model.config.under(defaults), head_config=head)
    pretrained = config.pretrained if pretrained is None else pretrained
    base = None
    if pretrained is not None:
        base = pretrained.scorer.saved if isinstance(pretrained, ModelRun) else load_pretrained(pretrained)
    run = tune(Finetuning(model, dataset, config, base, preset, defaults))
    if config.output_dir is not None:
        training.hosts.on_first_host(functools.partial(run.scorer.save, storage.as_path(config.output_dir) / MODEL))
    return run


def tune(tuning: Finetuning) -> ModelRun:
    """Trains its stages in turn."""
    if not len(tuning.valid_examples):
        logger.warning("There are no valid examples, so the last step is kept, not the best.")
    transformer, history = tuning.init_transformer(), []

    def embed(dataset: FinetuneDataset, examples: np.ndarray) -> np.ndarray:
        # Hosts need a later partition at different steps, so they cannot share the work on it.
        devices = None if dataset is tuning.dataset else jax.local_devices()
        # A backend holds its weights on the devices, so none may outlast this call into the joint steps.
        backend = JaxBackend(tuning.model, {"transformer": transformer}, devices)
        capacity = None if dataset is tuning.dataset else tuning.first_rows.windows.examples.shape[1]
        return backend.embed(dataset.rows(examples, tuning.model.config.anchoring, capacity).windows)

    if tuning.alone is not None:
        run = _train_head(tuning, tuning.alone, embed, transformer)
        history = run.history
    params = {"transformer": transformer, "head": run.params["head"] if tuning.alone else tuning.start_head(embed)}
    if tuning.config.mode != "frozen":
        run, params = _train_jointly(tuning, params)
        history = history + run.history
    saved = tuning.saved.trained(params, run.history, run.best_step)
    return ModelRun(run.state, history, params, run.best_step, _profiled(tuning, saved))


def without_transformer(tuning: Finetuning) -> np.ndarray:
    """float [N, O]: the outputs of the same head, trained alone on embeddings of zeros. Nothing is written."""

    def embed(_: FinetuneDataset, examples: np.ndarray) -> np.ndarray:
        return np.broadcast_to(np.float32(0), (len(examples), tuning.model.config.embedding_size))

    steps = tuning.config.head_first_steps or None
    config = tuning.config.replace(head_first_steps=steps).for_head_alone(
        tuning.num_train, jax.device_count(), tuning.defaults
    )
    assert config is not None
    config = config.replace(output_dir=None, resume_from_checkpoint=None, report_to=(), profile=False)
    run = _train_head(tuning, config, embed, {}, "head without the Transformer")
    saved = tuning.saved.trained(run.params, run.history, run.best_step)
    zeros = embed(tuning.dataset, np.arange(len(tuning.dataset)))
    return Scorer(saved, JaxBackend.of(saved)).outputs(zeros, tuning.dataset.features)


def _train_head(
    tuning: Finetuning, config: FinetuneConfig, embed: Embed, transformer: Params, name: str | None = None
) -> training.Run:
    stage = tuning.head_stage(config, embed)
    embeddings = functools.cache(lambda: embed(tuning.dataset, tuning.valid_examples))
    stage = dataclasses.replace(stage, name=name or stage.name)
    return _train(
        tuning, stage, lambda params: _metrics(tuning, JaxBackend(tuning.model, params), embeddings()), transformer
    )


def _train_jointly(tuning: Finetuning, start: Params) -> tuple[training.Run, Params]:
    stage, shape, transformer = tuning.joint_stage(start), tuning.model.config, start["transformer"]
    _, frozen = stage.weights()

    def evaluate(params: Params) -> dict[str, float]:
        backend = JaxBackend(tuning.model, join_weights(params, frozen))
        return _metrics(tuning, backend, backend.embed(tuning.valid_rows.windows))

    run = _train(
        tuning,
        stage,
        evaluate,
        transformer,
        start["head"] if tuning.alone else None,
        flops_per_row=joint_flops(shape, tuning.config),
        facts={"block_size": shape.context, "examples": f"{tuning.num_train:,}", "mode": tuning.config.mode},
    )
    return run, jax.device_get(join_weights(run.params, frozen))


def _train(
    tuning: Finetuning,
    stage: Stage,
    evaluate: Callable[[Params], dict[str, float]],
    transformer: Params,
    trained_head: Params | None = None,
    **options: Any,
) -> training.Run:
    base, has_valid = weights_digest(transformer), len(tuning.valid_examples) > 0
    fingerprint = {
        "events": tuning.corpus.log.fingerprint(),
        "examples": tuning.dataset.examples.fingerprint(),
        **({"all partitions": tuning.others.fingerprint} if tuning.others else {}),
        "tokenizer": tuning.corpus.tokenizer.fingerprint(),
        "the Transformer's initial weights": base,
        "the head's initial weights": weights_digest(trained_head) if trained_head else None,
        "model": tuning.saved.config.stored(exclude={"transformer": {"attention"}, "parsing": True, "labels": True}),
        **stage.config.stored(include={"mode", "cross_l2", "lora_dropout", "summaries", "share_rows"}),
    }
    options |= dict(
        eval_fn=evaluate if has_valid else None,
        eval_at_start=trained_head is not None,  # so that the joint steps can only improve on the head's
        # AUC is noisier, and blind to calibration.
        metric="eval_rmse" if tuning.dataset.target.task == "regression" else "eval_loss",
        keep_best=has_valid,
        attachments=tuning.saved.files() | {BASE_FILE: base.encode()},
    )
    try:
        return stage.train(fingerprint, **options)
    except ChangedError as error:
        if not tuning.restarts or (output := stage.config.output_dir) is None:
            raise
        logger.info("%s: starting anew, because this has changed: %s.", stage.name, error.changes)
    training.hosts.on_first_host(lambda: training.set_aside(output, stage.name))
    return stage.train(fingerprint, **options)


def _metrics(tuning: Finetuning, backend: JaxBackend, embeddings: np.ndarray) -> dict[str, float]:
    dataset, valid, target = tuning.dataset, tuning.valid_examples, tuning.dataset.target
    members, config = backend.head(embeddings, dataset.features.take(valid)), tuning.saved.config
    labels, weights, votes = dataset.labels[valid], dataset.examples.weights[valid], {}
    if config.transformer.anchoring is not None:
        alone = (config.replace(votes={name: name == expert for name in EXPERTS}) for expert in EXPERTS)
        experts = np.stack([average_members(members, each) for each in alone], axis=1)
        sizes = (effective_size(dataset.examples.groups[each]) for each in (tuning.train_examples, valid))
        votes = fit_votes(experts, labels, weights, target.task, *sizes)
    outputs = average_members(members, config.replace(votes=votes or None))
    if target.task == "regression":
        labels, outputs = target.rescale(labels.astype(float)), target.rescale(outputs.astype(float))
    metrics = {f"eval_{name}": value for name, value in main_metric(target.task, labels, outputs, weights).items()}
    return metrics | {f"vote/{name}": vote for name, vote in votes.items()}


def _profiled(tuning: Finetuning, saved: SavedModel) -> Scorer:
    """Records what the train and valid examples look like, and the scores of the valid ones."""
    dataset, corpus, backend = tuning.dataset, tuning.corpus, JaxBackend.of(saved)
    scores = np.full((len(dataset), dataset.target.num_outputs), np.nan)
    if len(valid := tuning.valid_examples):
        everywhere = JaxBackend(backend.model, saved.params)  # on all hosts' devices, each with its share
        outputs = everywhere.head(everywhere.embed(tuning.valid_rows.windows), dataset.features.take(valid))
        scores[valid] = dataset.target.rescale(average_members(outputs, saved.config))
    used = np.flatnonzero(dataset.examples.splits != "test")
    examples, features = dataset.examples.take(used), dataset.raw_features[used]
    profile = monitoring.profile_examples(corpus.log, corpus.holdout, examples, saved, features, scores[used])
    columns = dataset.config.labels.model_dump(include={"label", "split", "weight"}, exclude_defaults=True)
    statistics = saved.statistics | {"profile": profile.stored()} | ({"columns": columns} if columns else {})
    return Scorer(dataclasses.replace(saved, statistics=statistics), backend)
