"""`jaxdomain run`: the stages in turn, each of which is skipped if its result is current. And each stage by itself."""

import contextlib
import functools
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import jax
import yaml

from jaxdomain import storage, training
from jaxdomain.config.model import describe
from jaxdomain.config.run import RunConfig
from jaxdomain.config.stages import FinetuneConfig
from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.overwrites import check_run_overwrites
from jaxdomain.provenance import Fingerprint
from jaxdomain.saved import SavedModel
from jaxdomain.storage.runs import MODEL, PREDICTIONS, PRETRAINED
from jaxdomain.training.hosts import on_first_host
from jaxdomain.workflows import fingerprints
from jaxdomain.workflows.evaluate import evaluate
from jaxdomain.workflows.finetuning import HEAD_STAGE, Finetuning, check_mode
from jaxdomain.workflows.head import unrecorded, without_transformer
from jaxdomain.workflows.prepare import Prepared, prepare
from jaxdomain.workflows.pretraining import Pretraining
from jaxdomain.workflows.results import StageResults
from jaxdomain.workflows.sequence import finetune, reach_last_stage
from jaxdomain.workflows.spec import RunSpec
from jaxdomain.workflows.stage import Stage
from jaxdomain.workflows.stepwise import keep_settings
from jaxdomain.workflows.unlabelled import evaluate_forecasts
from jaxdomain.workflows.upload import check_upload, upload_once

logger = logging.getLogger(__name__)

StageName = Literal["prepare", "pretrain", "finetune", "evaluate"]


def run(
    config: RunConfig | storage.PathLike,
    until: StageName | None = None,
    *,
    synthetic: bool = False,
    backbone: Any = None,
    objectives: Mapping[str, Any] = {},
) -> dict[str, Any] | None:
    """Runs the stages up to `until`, by default all that the config allows. Called again, it resumes.

    Args:
        config: A YAML file, or a `RunConfig`.
        until: The last stage to run.
        synthetic: Makes the report say that the data is made up.
        backbone: A Flax module to take the place of the Transformer's layers.
        objectives: Your own, by their names.

    Returns:
        The content of metrics.json, if it got as far as `evaluate`.
    """
    with _opened(config, until, backbone, objectives) as pipeline:
        if until == "prepare":
            return None
        pretrained = pipeline.pretrain(is_last=until == "pretrain")
        if until == "pretrain":
            return None
        if pipeline.config.labels is None:
            return None if pipeline.spec.base else pipeline.evaluate_forecasts(pretrained)
        model = pipeline.finetune(pretrained)
        return None if until == "finetune" else pipeline.evaluate(model, synthetic)


def pretraining(
    config: RunConfig | storage.PathLike, *, backbone: Any = None, objectives: Mapping[str, Any] = {}
) -> Stage:
    """The model, weights, rows and loss that `run` would pre-train, for a loop of your own.

    It prepares the data in the config's `output`, as `run` does, and trains nothing. The arguments are `run`'s.
    """
    with _opened(config, "pretrain", backbone, objectives) as pipeline:
        if pipeline.spec.base is not None:
            raise InputError("With finetune.pretrained nothing is pre-trained. Leave that key out, or use init_from.")
        return pipeline.pretraining


def finetuning(
    config: RunConfig | storage.PathLike, *, backbone: Any = None, objectives: Mapping[str, Any] = {}
) -> Stage:
    """The joint stage of `run`, for a loop of your own. Under `finetune.mode: frozen` it is the head's.

    It starts from `finetune.pretrained`, or else from the run's `pretrained`, which is trained first if it is missing.
    The head then takes its steps alone, as in `run`, but leaves no checkpoint. The arguments are `run`'s.
    """
    with _opened(config, "finetune", backbone, objectives) as pipeline:
        pipeline.pretrain(is_last=False)
        stage, _ = reach_last_stage(pipeline.finetuning_with(unrecorded(pipeline.config.finetune)))
        return stage


@contextlib.contextmanager
def _opened(
    config: RunConfig | storage.PathLike, until: StageName | None, backbone: Any, objectives: Mapping[str, Any]
) -> Iterator["_Pipeline"]:
    """Joins the other hosts, locks the run's folder and prepares its data."""
    file = None
    if not isinstance(config, RunConfig):
        file, config = config, RunConfig.read(config)
    if config.labels is None and until == "finetune":
        raise InputError("Fine-tuning needs labels. Add a `labels` section to the config.")
    check_run_overwrites(config, file)
    training.hosts.initialize(config.distributed)
    results = StageResults(storage.as_path(config.output))
    with training.hosts.together(), contextlib.ExitStack() as stack:
        on_first_host(lambda: stack.enter_context(storage.lock(results.folder)))
        spec = RunSpec.of(config, keep_settings(config.output, dict(config)), backbone, objectives)
        _check(spec, until)
        on_first_host(lambda: storage.remove_drafts(results.folder))
        names = on_first_host(lambda: prepare(spec, results, needs_valid=until in (None, "evaluate")))
        yield _Pipeline(Prepared(spec, results, names))


def _check(spec: RunSpec, until: StageName | None) -> None:
    """Refuses now what would otherwise fail after some work."""
    config, attention = spec.config, spec.config.model.attention
    if describe(spec.backbone) is not None:
        check_mode(config.finetune)
        check_upload(config.pretrain.replace(output_dir=config.output), spec.backbone)
    needed = {"splash": "tpu", "cudnn": "gpu"}.get(attention)
    if until != "prepare" and needed not in (None, jax.default_backend()):
        raise InputError(f"model.attention: {attention} needs a {needed}, and JAX found none. Set it to auto.")


class _Pipeline:
    """A run whose data is prepared. A stage returns the digest of its result, for the next one's fingerprint."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared = prepared
        self.spec = prepared.spec
        self.config = prepared.spec.config
        self.results = prepared.results

    @functools.cached_property
    def pretraining(self) -> Pretraining:
        prepared = self.prepared
        return Pretraining.of_run(self.spec, prepared.log, prepared.holdout, prepared.corpora)

    @functools.cached_property
    def finetuning(self) -> Finetuning:
        return self.finetuning_with(self.config.finetune.replace(output_dir=self.config.output))

    def finetuning_with(self, config: FinetuneConfig) -> Finetuning:
        base = self.spec.base or SavedModel.load(self.results.folder / PRETRAINED)
        return Finetuning.of_run(self.spec, self.prepared.datasets(), base, config)

    def pretrain(self, is_last: bool) -> str:
        if self.spec.base is not None:
            logger.info("pretrain: skipped; the tokenizer and the Transformer are %s.", self.config.finetune.pretrained)
            assert self.spec.origin_digest is not None
            return self.spec.origin_digest
        results, fingerprint = self.results, fingerprints.of_pretrained(self.prepared)
        content = on_first_host(lambda: results.current(PRETRAINED, fingerprint))
        if content is None:
            content = self._pretrain(fingerprint)
        else:
            logger.info("pretrain: finished already.")
        on_first_host(lambda: upload_once(self.config.pretrain, results.folder, content, is_last=is_last))
        return content

    def finetune(self, pretrained: str) -> str:
        results, fingerprint = self.results, fingerprints.of_model(self.prepared, pretrained)
        if content := on_first_host(lambda: results.current(MODEL, fingerprint)):
            logger.info("finetune: finished already.")
            return content
        tuning = self.finetuning
        on_first_host(lambda: results.retire(MODEL))
        self._record("finetune", tuning.config)
        if tuning.config.mode == "frozen" or tuning.head_config is None:
            # The report would otherwise show an earlier run's curve of the head's steps.
            on_first_host(lambda: training.set_aside(results.folder, HEAD_STAGE))
        # Fine-tuning is cheap beside pre-training, so a change starts it anew.
        _, saved = finetune(tuning, restarts=not tuning.config.resume_from_checkpoint)
        on_first_host(lambda: results.publish(MODEL, saved, fingerprint))
        return saved.digest()

    def evaluate(self, model: str, synthetic: bool) -> dict[str, Any]:
        fingerprint = fingerprints.of_metrics(self.prepared, model)
        if metrics := on_first_host(lambda: self.results.metrics(fingerprint, PREDICTIONS)):
            logger.info("evaluate: finished already.")
            return metrics
        on_first_host(lambda: self.results.retire(PREDICTIONS))
        datasets = self.finetuning.datasets
        blind_outputs = without_transformer(self.finetuning)
        return on_first_host(lambda: evaluate(self.prepared, datasets, blind_outputs, fingerprint, synthetic))

    def evaluate_forecasts(self, pretrained: str) -> dict[str, Any]:
        def write() -> dict[str, Any]:
            self.results.retire(PREDICTIONS)
            saved = SavedModel.load(self.results.folder / PRETRAINED).with_backbone(self.spec.backbone, PRETRAINED)
            return evaluate_forecasts(self.prepared, self.pretraining.held_out.users, saved, pretrained)

        return on_first_host(lambda: self.results.metrics(pretrained) or write())

    def _pretrain(self, fingerprint: Fingerprint) -> str:
        results, stage = self.results, self.pretraining

        @functools.cache  # at the first record: a change that the checkpoint refuses must leave the old results be
        def start() -> None:
            on_first_host(lambda: results.retire(PRETRAINED))
            self._record("pretrain", stage.config)

        _, saved = stage.train(callback=lambda _: start())
        on_first_host(lambda: results.publish(PRETRAINED, saved, fingerprint))
        return saved.digest()

    def _record(self, stage: str, settings: TrainConfig) -> None:
        """Keeps the config with every default filled in, as this stage ran it."""

        def write() -> None:
            keys = json.loads(self.config.replace(**{stage: settings.replace(output_dir=None)}).model_dump_json())
            keys.pop("finetune" if stage == "pretrain" else "pretrain")
            if stage == "pretrain":
                weights, kind = keys[stage]["objectives"], self.spec.transformer(1).kind
                keys[stage]["objectives"] = {name: weights[name] for name in weights if kind.can_learn(name)}
            if "warmup_steps" not in settings.model_fields_set:  # once written, it would not shrink for a short run
                del keys[stage]["warmup_steps"]
            with storage.write_file(self.results.folder / f"resolved.{stage}.yaml") as file:
                file.write_text(yaml.safe_dump(keys, sort_keys=False, allow_unicode=True), encoding="utf-8")

        on_first_host(write)
