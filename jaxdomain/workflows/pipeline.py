"""`jaxdomain run`: the stages in turn, each of which is skipped if its result is current. And each stage by itself."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import jax

from jaxdomain import storage, training
from jaxdomain.config.model import describe
from jaxdomain.config.questions import UNNAMED, QuestionList, question_folder
from jaxdomain.config.run import RunConfig
from jaxdomain.errors import InputError
from jaxdomain.evaluation.index import write_index
from jaxdomain.ingest.names import listing
from jaxdomain.ingest.overwrites import check_run_overwrites
from jaxdomain.provenance import Fingerprint
from jaxdomain.saved import SavedModel
from jaxdomain.storage.runs import INDEX, PREDICTIONS, PRETRAINED, QUESTION_LIST
from jaxdomain.training.hosts import on_first_host
from jaxdomain.workflows import fingerprints
from jaxdomain.workflows.answering import Answering
from jaxdomain.workflows.failures import Failures
from jaxdomain.workflows.finetuning import check_mode
from jaxdomain.workflows.head import unrecorded
from jaxdomain.workflows.prepare import prepare
from jaxdomain.workflows.pretraining import Pretraining
from jaxdomain.workflows.quick import shortened
from jaxdomain.workflows.resolved import record_config
from jaxdomain.workflows.results import StageResults
from jaxdomain.workflows.run_data import Prepared
from jaxdomain.workflows.sequence import reach_last_stage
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
    quick: bool = False,
    synthetic: bool = False,
    backbone: Any = None,
    objectives: Mapping[str, Any] = {},
) -> dict[str, Any] | None:
    """Runs the stages up to `until`, by default all that the config allows. Called again, it resumes.

    Args:
        config: A YAML file, or a `RunConfig`.
        until: The last stage to run.
        quick: Gives a first answer in about a minute, in the folder `quick` inside the config's `output`.
        synthetic: Makes the report say that the data is made up.
        backbone: A Flax module to take the place of the Transformer's layers.
        objectives: Your own, by their names.

    Returns:
        The content of metrics.json, if it got as far as `evaluate`. With `questions`, each one's by its name. If any
        question fails, its error is raised once the others have finished.
    """
    with _opened(config, until, backbone, objectives, quick) as pipeline:
        metrics = {}
        if until != "prepare":
            pretrained = pipeline.pretrain(is_last=until == "pretrain")
        if until not in ("prepare", "pretrain"):
            if not pipeline.config.asked:
                return pipeline.evaluate_forecasts(pretrained) if pipeline.spec.pretrains else None
            metrics = pipeline.answer(pretrained, evaluates=until != "finetune", synthetic=synthetic)
        pipeline.failures.check(len(pipeline.config.asked))
        return metrics.get(UNNAMED, metrics) or None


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
    config: RunConfig | storage.PathLike,
    question: str | None = None,
    *,
    backbone: Any = None,
    objectives: Mapping[str, Any] = {},
) -> Stage:
    """The joint stage of `run`, for a loop of your own. Under `finetune.mode: frozen` it is the head's.

    It starts from `finetune.pretrained`, or else from the run's `pretrained`, which is trained first if it is missing.
    The head then takes its steps alone, as in `run`, but leaves no checkpoint. If the config has several `questions`,
    `question` names one. The other arguments are `run`'s.
    """
    with _opened(config, "finetune", backbone, objectives) as pipeline:
        name = _chosen(pipeline.config, question)
        if name in pipeline.failures.reasons:
            raise InputError(pipeline.failures.reasons[name])
        pipeline.pretrain(is_last=False)
        answering = Answering(pipeline.prepared.question(name))
        stage, _ = reach_last_stage(answering.finetuning_with(unrecorded(pipeline.config.finetune)))
        return stage


def _chosen(config: RunConfig, question: str | None) -> str:
    """The name of the question that the caller means."""
    if question is None and len(config.asked) == 1:
        return next(iter(config.asked))
    if question is None or question not in config.questions:
        remedy = f"Name one of these: {listing(config.questions)}." if config.questions else "The config has none."
        raise InputError(f"`question` is {question!r}. {remedy}")
    return question


@contextlib.contextmanager
def _opened(
    config: RunConfig | storage.PathLike,
    until: StageName | None,
    backbone: Any,
    objectives: Mapping[str, Any],
    quick: bool = False,
) -> Iterator["_Pipeline"]:
    """Joins the other hosts, locks the run's folder and prepares its data."""
    file = None
    if not isinstance(config, RunConfig):
        file, config = config, RunConfig.read(config)
    if not config.asked and until == "finetune":
        raise InputError("Fine-tuning needs labels. Add `labels` or `questions` to the config.")
    if quick:
        config = shortened(config)
    check_run_overwrites(config, file)
    training.hosts.initialize(config.distributed)
    results = StageResults(storage.as_path(config.output))
    with training.hosts.together(), contextlib.ExitStack() as stack:
        on_first_host(lambda: stack.enter_context(storage.lock(results.folder)))
        settings = keep_settings(config.output, config.sections)
        spec = RunSpec.of(_with_resolved_questions(config), settings, backbone, objectives)
        spec = dataclasses.replace(spec, is_quick=quick)
        _check(spec, until)
        on_first_host(results.remove_drafts)
        contents = on_first_host(lambda: prepare(spec, results, needs_valid=until in (None, "evaluate")))
        pipeline = _Pipeline(Prepared(spec, results, contents))
        pipeline.list_questions()
        yield pipeline


def _with_resolved_questions(config: RunConfig) -> RunConfig:
    """Gives each question the defaults that it started with, which may be a later release's than the run's."""
    questions = {}
    for name, labels in config.questions.items():
        folder = question_folder(storage.as_path(config.output), name)
        questions[name] = keep_settings(str(folder), {"labels": labels}).resolve(labels, "labels")
    return config.fill(questions=questions)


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
        self.failures = Failures(dict(prepared.contents["failures"]))

    @functools.cached_property
    def pretraining(self) -> Pretraining:
        prepared = self.prepared
        return Pretraining.of_run(self.spec, prepared.log, prepared.holdout, prepared.corpora)

    def pretrain(self, is_last: bool) -> str:
        if not self.spec.pretrains:
            logger.info("pretrain: skipped; the Transformer is %s.", self.config.finetune.pretrained or "untrained")
            return self.spec.origin_digest or "untrained"
        results, fingerprint = self.results, fingerprints.of_pretrained(self.prepared)
        content = on_first_host(lambda: results.current(PRETRAINED, fingerprint))
        if content is None:
            content = self._pretrain(fingerprint)
        else:
            logger.info("pretrain: finished already.")
        on_first_host(lambda: upload_once(self.config.pretrain, results.folder, content, is_last=is_last))
        return content

    def answer(self, pretrained: str, evaluates: bool, synthetic: bool) -> dict[str, Any]:
        """Fine-tunes and evaluates each question in turn, and returns the metrics of each by its name."""
        metrics = {}
        for name in self.prepared.contents["examples"]:
            if name != UNNAMED:
                logger.info("question: %s", name)
            with self.failures.catching(name):
                answering = Answering(self.prepared.question(name))
                model = answering.finetune(pretrained)
                if evaluates:
                    metrics[name] = answering.evaluate(model, synthetic)
            self.list_questions()
        return metrics

    def list_questions(self) -> None:
        """Brings the list and the page of the run's questions up to date. A run that has none keeps neither."""

        def write() -> None:
            listed = QuestionList(names=tuple(self.config.questions), failures=self.failures.reasons)
            listed.write(self.results.folder)
            write_index(self.results.folder, listed)

        def remove() -> None:
            if (self.results.folder / QUESTION_LIST).exists():
                for name in (INDEX, QUESTION_LIST):
                    (self.results.folder / name).unlink(missing_ok=True)

        on_first_host(write if self.config.questions else remove)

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
            record_config(self.spec, "pretrain", stage.config)
            self.list_questions()

        _, saved = stage.train(callback=lambda _: start())
        on_first_host(lambda: results.publish(PRETRAINED, saved, fingerprint))
        return saved.digest()
