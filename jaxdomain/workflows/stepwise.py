"""Pre-training and fine-tuning as Python functions, on datasets in memory. They train the same stages as `run`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

from flax.training.train_state import TrainState

from jaxdomain import storage, training
from jaxdomain.config.model import DomainTransformerConfig, nearest_preset
from jaxdomain.config.settings import Sections, Settings
from jaxdomain.config.sizing import Sizing
from jaxdomain.config.stages import FinetuneConfig, PretrainConfig
from jaxdomain.config.training import TrainConfig
from jaxdomain.data import FinetuneDataset, PackedDataset, Partitions
from jaxdomain.errors import InputError
from jaxdomain.models import DomainTransformerForCausalLM, JointFusionModel
from jaxdomain.objectives.objective import Objective
from jaxdomain.saved import SavedModel, load_pretrained
from jaxdomain.scoring.jax_backend import JaxBackend
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.storage.runs import MODEL, PRETRAINED
from jaxdomain.tasks import fit_task
from jaxdomain.tokenizer import DomainTokenizer
from jaxdomain.training.hosts import on_first_host
from jaxdomain.workflows.finetuning import Finetuning
from jaxdomain.workflows.pretraining import Pretraining, PretrainingData
from jaxdomain.workflows.sequence import finetune
from jaxdomain.workflows.upload import check_upload, upload_once


@dataclasses.dataclass(frozen=True)
class ModelRun(training.Run):
    """A `Run` of one of our models, with a `scorer` that embeds, predicts and saves."""

    scorer: Scorer = dataclasses.field(repr=False)

    @classmethod
    def of(cls, run: training.Run, saved: SavedModel) -> Self:
        return cls(**vars(run), scorer=Scorer(saved, JaxBackend.of(saved)))


def pretrain_domain_model(
    model: DomainTransformerForCausalLM,
    tokenizer: DomainTokenizer,
    dataset: PackedDataset,
    config: TrainConfig | None = None,
    *,
    eval_dataset: PackedDataset | None = None,
    state: TrainState | None = None,
    callback: Callable[[dict[str, Any]], bool | None] | None = None,
    objectives: Mapping[str, Objective] = {},
) -> ModelRun:
    """Pre-trains on all devices, and returns the `state`, `params`, `history` and a `scorer`.

    With `config.output_dir` it writes checkpoints, log.jsonl and the saved model `pretrained/` there, and resumes when
    it is called again.

    Args:
        model: Its `field_slots` are taken from the tokenizer, and its precision and remat from `config`.
        tokenizer: The one that made the dataset.
        dataset: From `prepare_clm_dataset`.
        config: By default `PretrainConfig()`, which means what it does in `run`, with the preset nearest in size. A
            plain `TrainConfig` is taken as it is.
        eval_dataset: Other users' rows, on which the loss of each field is reported, in place of `eval_share`.
        state: An earlier run's, to go on from. The config's steps include those that it has taken.
        callback: Gets each log record, and may return True to stop.
        objectives: Your own by their names, beside those of `config.objectives`. The model needs an `anchoring`.
    """
    if not isinstance(model, DomainTransformerForCausalLM):
        raise InputError(
            "`model` must be a DomainTransformerForCausalLM. Give a sequence model of your own to its config, as in "
            "`DomainTransformerConfig.from_preset(..., backbone=module)`, or train any model with `train_step`."
        )
    config = config or PretrainConfig()
    takes_preset = isinstance(config, PretrainConfig)
    if not isinstance(config, PretrainConfig):
        config = PretrainConfig(**_keys_for(PretrainConfig, config), eval_share=0)
    check_upload(config, model.config.backbone)
    if dataset.corpus.tokenizer.fingerprint() != tokenizer.fingerprint():
        raise InputError("The dataset was made by another tokenizer. Make it again with this one.")
    settings = keep_settings(config.output_dir, {"pretrain": config, "transformer": model.config})
    config = settings.resolve(config, "pretrain")
    model = model.clone(config=settings.resolve(model.config, "transformer"))
    sizing = _sizing(model.config, settings, takes_preset)

    data = PretrainingData.whole(dataset)
    stage = Pretraining(model, data, config, sizing, held_out=eval_dataset, objectives=objectives)
    run, saved = stage.train(state=state, callback=callback)
    if config.output_dir is not None:
        folder = storage.as_path(config.output_dir)
        on_first_host(lambda: saved.save(folder / PRETRAINED))
        on_first_host(lambda: upload_once(stage.config, folder, saved.digest()))
    return ModelRun.of(run, saved)


def finetune_domain_model(
    model: JointFusionModel,
    dataset: FinetuneDataset,
    config: TrainConfig | None = None,
    *,
    pretrained: ModelRun | storage.PathLike | None = None,
) -> ModelRun:
    """Fine-tunes on the dataset's train examples, and keeps the step that is best on its valid ones.

    The run's `params` and `scorer` are the whole model's, with any adapters merged. They are those of `best_step` or,
    if that is better on valid, lie a share of the way to the last step. `scorer.saved.statistics["metrics"]` says
    which.

    Valid and test examples whose future the tokenizer or the pre-trained model has seen are left out. If too few
    remain, the call is refused.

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
    takes_preset = isinstance(config, FinetuneConfig)
    if not isinstance(config, FinetuneConfig):
        rates: dict[str, Any] = dict.fromkeys(("learning_rate", "head_learning_rate"), config.learning_rate)
        config = FinetuneConfig(**_keys_for(FinetuneConfig, config) | rates)
    head = config.head if "head" in config.model_fields_set else model.head_config
    settings = keep_settings(config.output_dir, {"finetune": config, "transformer": model.config, "head": head})
    config = settings.resolve(config, "finetune")
    model = model.clone(
        config=settings.resolve(model.config, "transformer"), head_config=settings.resolve(head, "head")
    )
    sizing = _sizing(model.config, settings, takes_preset)

    changes: dict[str, Any] = {"newest": sizing.recipe.newest}
    if sizing.preset is not None:
        if dataset.config.share_rows is None:
            changes["share_rows"] = config.share_rows
        changes |= config.model_dump(include={"summaries", "share_rows"}, exclude_unset=True)
    base = _base_model(config.pretrained if pretrained is None else pretrained)
    dataset = _without_seen(dataset, base).replace(**changes)
    if not sizing.recipe.infers_totals:
        dataset = _without_inferred_total(dataset)
    datasets = Partitions.whole(dataset, len(dataset.indices("train")))

    run, saved = finetune(Finetuning(model, datasets, config, sizing, base=base))
    if config.output_dir is not None:
        folder = storage.as_path(config.output_dir)
        on_first_host(lambda: saved.save(folder / MODEL))
    return ModelRun.of(run, saved)


def keep_settings(output: str | None, sections: Sections) -> Settings:
    """The settings that the run in `output` started with, or starts with now. Every host must call it."""
    if output is None:
        return Settings()
    folder = storage.as_path(output)
    return Settings.from_json(on_first_host(lambda: Settings.keep(folder, sections).to_json()))


def _keys_for(kind: type[TrainConfig], config: TrainConfig) -> dict[str, Any]:
    """The keys that were set in `config`, as far as this kind of config has them."""
    return config.model_dump(include=config.model_fields_set & kind.model_fields.keys())


def _sizing(shape: DomainTransformerConfig, settings: Settings, takes_preset: bool) -> Sizing:
    return Sizing(settings.recipe, nearest_preset(shape, settings.recipe) if takes_preset else None)


def _without_seen(dataset: FinetuneDataset, base: SavedModel | None) -> FinetuneDataset:
    log = dataset.corpus.log
    examples = dataset.examples
    remedy = (
        "Give this label table as `holdout=` to both `DomainTokenizer.fit` and `prepare_clm_dataset`. If it is read "
        "with a config, give them `jd.read_examples(labels, log, config)`."
    )
    if base is not None:
        examples = base.seen.leave_out(log, examples, "the pre-trained model", remedy)
    return dataset.with_examples(dataset.corpus.tokenizer.seen.leave_out(log, examples, "the tokenizer", remedy))


def _without_inferred_total(dataset: FinetuneDataset) -> FinetuneDataset:
    """The dataset was made before its run was known, and so may have a task that the run's recipe does not infer."""
    examples = dataset.examples
    assert examples.labels is not None
    task = fit_task(examples.labels, examples.splits == "train", dataset.config.labels, infers_totals=False)
    if task.task == dataset.target.task:
        return dataset
    return FinetuneDataset(dataset.corpus, examples, task, dataset.config, (dataset.featurizer, dataset.raw_features))


def _base_model(pretrained: ModelRun | storage.PathLike | None) -> SavedModel | None:
    if isinstance(pretrained, ModelRun):
        return pretrained.scorer.saved
    return None if pretrained is None else load_pretrained(pretrained)
