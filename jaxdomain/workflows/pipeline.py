"""`jaxdomain run`: the stages in turn, each of which is skipped if its result is current."""

import contextlib
import functools
import json
import logging
from collections.abc import Mapping
from typing import Any, Literal

import jax
import yaml

from jaxdomain import storage, training
from jaxdomain.config.model import describe
from jaxdomain.config.run import RunConfig
from jaxdomain.config.stages import SIDE_EFFECTS
from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.overwrites import check_run_overwrites
from jaxdomain.saved import SavedModel
from jaxdomain.storage.runs import MODEL, PREDICTIONS, PRETRAINED
from jaxdomain.training.hosts import on_first_host
from jaxdomain.workflows import datasets, evaluate, pretrain
from jaxdomain.workflows.finetune import tune, without_transformer
from jaxdomain.workflows.finetuning import HEAD_STAGE, Finetuning, check_mode
from jaxdomain.workflows.inputs import Setup
from jaxdomain.workflows.prepare import Prepared, prepare
from jaxdomain.workflows.results import Results
from jaxdomain.workflows.stage import output_defaults
from jaxdomain.workflows.unlabelled import evaluate_forecasts

logger = logging.getLogger(__name__)

StageName = Literal["prepare", "pretrain", "finetune", "evaluate"]


def run(
    config: RunConfig,
    until: StageName | None = None,
    *,
    synthetic: bool = False,
    backbone: Any = None,
    objectives: Mapping[str, Any] = {},
) -> dict[str, Any] | None:
    """Runs the stages up to `until`, by default all that the config allows. Called again, it resumes.

    Returns the content of metrics.json if it got as far as `evaluate`. With `synthetic`, the report says that the
    data is made up. A `backbone` is a Flax module to take the place of the Transformer's layers, and `objectives` are
    your own, by their names.
    """
    if config.labels is None and until == "finetune":
        raise InputError("`finetune` needs labels. Add a `labels` section to the config.")
    check_run_overwrites(config)
    training.hosts.initialize(config.distributed)
    results = Results(storage.as_path(config.output))
    with training.hosts.together(), contextlib.ExitStack() as stack:
        on_first_host(lambda: stack.enter_context(storage.lock(results.folder)))
        setup = Setup.of(config, output_defaults(config.output), backbone, objectives)
        _check(setup, until)
        on_first_host(lambda: storage.remove_drafts(results.folder))
        names = on_first_host(lambda: prepare(setup, results, needs_valid=until in (None, "evaluate")))
        pipeline = _Pipeline(Prepared(setup, results, names))
        if until == "prepare":
            return None
        pretrained = pipeline.pretrain(is_last=until == "pretrain")
        if until == "pretrain":
            return None
        if config.labels is None:
            return None if setup.base else pipeline.evaluate_forecasts(pretrained)
        model = pipeline.finetune(pretrained)
        return None if until == "finetune" else pipeline.evaluate(model, synthetic)


def _check(setup: Setup, until: StageName | None) -> None:
    """Refuses now what would otherwise fail after some work."""
    config, attention = setup.config, setup.config.model.attention
    if describe(setup.backbone) is not None:
        check_mode(config.finetune)
        pretrain.check_upload(config.pretrain.replace(output_dir=config.output), setup.backbone)
    needed = {"splash": "tpu", "cudnn": "gpu"}.get(attention)
    if until != "prepare" and needed not in (None, jax.default_backend()):
        raise InputError(f"model.attention: {attention} needs a {needed}, and JAX found none. Set it to auto.")


class _Pipeline:
    """A stage returns the digest of its result, which goes into the next one's fingerprint."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.setup, self.results = prepared, prepared.setup, prepared.results
        self.config = self.setup.config

    def pretrain(self, is_last: bool) -> str:
        if self.setup.base is not None:
            logger.info("pretrain: skipped; the tokenizer and the Transformer are %s.", self.config.finetune.pretrained)
            return self.setup.base.digest()
        config, results = self.config.pretrain, self.results
        fingerprint = self._fingerprint(config, () if config.early_stopping_patience else ("eval_steps",))
        content = on_first_host(lambda: results.current(PRETRAINED, fingerprint))
        if content is None:
            content = self._pretrain(fingerprint)
        else:
            logger.info("pretrain: finished already.")
        on_first_host(lambda: pretrain.upload_once(config, results.folder, content, is_last=is_last))
        return content

    def finetune(self, pretrained: str) -> str:
        examples, results = self.prepared.examples, self.results
        assert examples is not None
        made_from = pretrained, examples.fingerprint, examples.fitted[0].task, self.config.tokenizer.min_users
        fingerprint = self._fingerprint(self.config.finetune, ("pretrained",), made_from)
        if content := on_first_host(lambda: results.current(MODEL, fingerprint)):
            logger.info("finetune: finished already.")
            return content
        on_first_host(lambda: results.retire(MODEL))
        tuning = self.tuning
        self._record("finetune", tuning.config)
        if tuning.config.mode == "frozen" or tuning.alone is None:  # or the report would show an earlier run's curve
            on_first_host(lambda: training.set_aside(results.folder, HEAD_STAGE))
        saved = tune(tuning).scorer.saved
        on_first_host(lambda: results.publish(MODEL, saved, fingerprint))
        return saved.digest()

    def evaluate(self, model: str, synthetic: bool) -> dict[str, Any]:
        assert self.prepared.examples is not None
        fingerprint = storage.digest([model, self.prepared.fingerprint, self.prepared.examples.fingerprint])
        if metrics := on_first_host(lambda: self.results.metrics(fingerprint, PREDICTIONS)):
            logger.info("evaluate: finished already.")
            return metrics
        on_first_host(lambda: self.results.retire(PREDICTIONS))
        inputs = self.prepared, self.tuning.dataset, self.tuning.others, without_transformer(self.tuning)
        return on_first_host(lambda: evaluate.evaluate(*inputs, fingerprint, synthetic))

    def evaluate_forecasts(self, pretrained: str) -> dict[str, Any]:
        def write() -> dict[str, Any]:
            self.results.retire(PREDICTIONS)
            saved = SavedModel.load(self.results.folder / PRETRAINED).with_backbone(self.setup.backbone, PRETRAINED)
            packed = datasets.pack(self.prepared.corpus, saved.config.transformer.context)
            return evaluate_forecasts(
                self.prepared, packed.split(self.config.pretrain.eval_share)[1].users, saved, pretrained
            )

        return on_first_host(lambda: self.results.metrics(pretrained) or write())

    @functools.cached_property
    def tuning(self) -> Finetuning:
        base, (dataset, others) = self.setup.base, self.prepared.datasets()
        return Finetuning.of_run(self.setup, dataset, base or SavedModel.load(self.results.folder / PRETRAINED), others)

    def _pretrain(self, fingerprint: str) -> str:
        results, (others, seen) = self.results, self.prepared.other_corpora()
        pretraining = pretrain.Pretraining.of_run(self.setup, self.prepared.corpus, others)

        @functools.cache  # at the first record: a change that the checkpoint refuses must leave the old results be
        def start() -> None:
            on_first_host(lambda: results.retire(PRETRAINED))
            self._record("pretrain", pretraining.stage.config)

        _, saved = pretraining.run(seen, callback=lambda _: start())
        on_first_host(lambda: results.publish(PRETRAINED, saved, fingerprint))
        return saved.digest()

    def _fingerprint(self, stage: TrainConfig, ignored: tuple[str, ...], made_from: object = None) -> str:
        """The keys that were not set need no part in it, as the folder's defaults never change."""
        settings = stage.model_dump(exclude={*SIDE_EFFECTS, *ignored} - {"resume_from_checkpoint"}, exclude_unset=True)
        model = self.config.model.stored(exclude={"attention"})
        own = {"@backbone": self.setup.backbone, **self.setup.objectives}
        model |= {name: describe(module) for name, module in own.items() if module is not None}
        return storage.digest([self.prepared.fingerprint, model, settings, made_from])

    def _record(self, stage: str, settings: TrainConfig) -> None:
        """Keeps the config with every default filled in, as this stage ran it."""

        def write() -> None:
            keys = json.loads(self.config.replace(**{stage: settings.replace(output_dir=None)}).model_dump_json())
            keys.pop("finetune" if stage == "pretrain" else "pretrain")
            if stage == "pretrain" and self.setup.transformer(1).anchoring is None:  # it has only the one
                del keys[stage]["objectives"]
            if "warmup_steps" not in settings.model_fields_set:  # once written, it would not shrink for a short run
                del keys[stage]["warmup_steps"]
            with storage.write_file(self.results.folder / f"resolved.{stage}.yaml") as file:
                file.write_text(yaml.safe_dump(keys, sort_keys=False, allow_unicode=True), encoding="utf-8")

        on_first_host(write)
