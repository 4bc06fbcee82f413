"""Pre-training: a causal Transformer learns from histories alone."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from flax.training.train_state import TrainState

from jaxdomain import training
from jaxdomain.catalogue.stock import Catalogue, Sample
from jaxdomain.config.model import describe
from jaxdomain.config.sizing import Sizing
from jaxdomain.config.stages import PretrainConfig
from jaxdomain.config.tokenizer import MIN_USERS
from jaxdomain.data import Corpus, PackedDataset, Partitions, pack
from jaxdomain.drift import monitoring
from jaxdomain.export import check_access
from jaxdomain.labels import Holdout
from jaxdomain.models import DomainTransformerForCausalLM
from jaxdomain.objectives.objective import Objective
from jaxdomain.rows.windows import Windowing
from jaxdomain.saved import Params, SavedConfig, SavedModel
from jaxdomain.seen import Seen
from jaxdomain.tables import EventLog
from jaxdomain.workflows import fingerprints
from jaxdomain.workflows.earlier import EarlierRun
from jaxdomain.workflows.kinds import Lesson, lesson_for, shaped_without_labels
from jaxdomain.workflows.next_events import with_blend
from jaxdomain.workflows.shaping import configure, init_params
from jaxdomain.workflows.spec import RunSpec
from jaxdomain.workflows.stage import Stage, Weights, join_rows


class PretrainingData(NamedTuple):
    """A whole log, the part of it that nothing may be fitted on, and the rest as tokens."""

    log: EventLog
    holdout: Holdout
    datasets: Partitions[PackedDataset]

    @classmethod
    def whole(cls, dataset: PackedDataset) -> Self:
        """From one dataset in memory."""
        return cls(dataset.corpus.log, dataset.corpus.holdout, Partitions.whole(dataset, dataset.num_events))


class Pretraining(Stage):
    """The stage that pre-trains a model on its objectives.

    Args:
        model: Its shape is fitted to the data.
        data: What it learns from.
        config: As the user gave it.
        sizing: Fills in the settings that were left open.
        held_out: Other users' rows to evaluate on. By default `config.eval_share` of the first partition's users.
        objectives: The caller's own, by their names.
        earlier: The models of a run to continue.
        min_users: How many users must share an attribute of a value for the catalogue to keep it.
    """

    name = "pretrain"
    config: PretrainConfig

    def __init__(
        self,
        model: DomainTransformerForCausalLM,
        data: PretrainingData,
        config: PretrainConfig,
        sizing: Sizing,
        *,
        held_out: PackedDataset | None = None,
        objectives: Mapping[str, Objective] = {},
        earlier: EarlierRun | None = None,
        min_users: int = MIN_USERS,
    ) -> None:
        self.data = data
        self.datasets = data.datasets
        self.own_objectives = objectives
        self.earlier = earlier
        self.min_users = min_users

        first = self.datasets.first
        model = configure(model, first.corpus, config, first.block_size)
        self.shape = model.config
        self.flops_per_row = self.shape.flops_per_position * self.shape.context
        if sizing.discovery and self.shape.kind.item_part is not None:
            share = sizing.discovery.held_out_users / len(first.users)
            config = config.with_defaults(eval_share=min(config.eval_share, share))
            sizing = sizing.for_discovery()
        with_values = sizing.pretraining(config, num_rows=1)  # the rows decide only the length
        self._lesson = lesson_for(model, first.corpus.tokenizer, with_values, objectives)
        self.module = self._lesson.module
        self.loss_fn = self._lesson.loss_fn

        train = first
        if held_out is None:
            train, held_out = first.split(config.eval_share)
        self.held_out = held_out
        self._trained_users = train.users
        self._first_rows = self._lesson.rows_of(train)
        # No method, or each worker process would be sent this stage with its weights.
        self._rows_of = functools.partial(_rows_of, self._lesson)
        partitions = self.datasets.map(self._rows_of, first=self._first_rows)
        first_size, *later_sizes = partitions.sizes
        sizes = [first_size * train.num_events // first.num_events, *later_sizes]
        self.rows = join_rows(dataclasses.replace(partitions, sizes=sizes))
        self.config = sizing.pretraining(config, len(self.rows), self.shape.row_cost)
        if not held_out.num_events:
            self.config = self.config.replace(early_stopping_patience=config.early_stopping_patience)

    @classmethod
    def of_run(cls, spec: RunSpec, log: EventLog, holdout: Holdout, corpora: Partitions[Corpus]) -> Self:
        """The stage that a run's config describes, on this log."""
        tokenizer = corpora.first.tokenizer
        shape = spec.transformer(tokenizer.vocab_size, tokenizer.field_slots)
        if spec.discovery is not None:
            shape = shaped_without_labels(shape, corpora.first, spec.discovery)
        packed = functools.partial(PackedDataset, block_size=shape.context)
        datasets = corpora.map(packed, first=pack(corpora.first, shape.context))
        return cls(
            DomainTransformerForCausalLM(shape),
            PretrainingData(log, holdout, datasets),
            spec.config.pretrain.replace(output_dir=spec.config.output),
            spec.sizing,
            objectives=spec.objectives,
            earlier=spec.earlier,
            min_users=spec.config.tokenizer.min_users,
        )

    def make_weights(self) -> Weights:
        fresh = init_params(self.module, self.config.seed, *self._lesson.inputs_of(self._first_rows))
        fresh = self._lesson.primed(fresh, self._first_rows)
        if self.earlier is None:
            return Weights(fresh)
        return Weights(self.earlier.for_pretraining(fresh, self.untrained.tokenizer))

    def to_saved(self, params: Params) -> SavedModel:
        return with_blend(dataclasses.replace(self.untrained, params=params), self.held_out)

    def train(
        self, state: TrainState | None = None, callback: training.Callback | None = None
    ) -> tuple[training.Run, SavedModel]:
        """Trains in our loop, perhaps going on from a state, and returns the run and its model."""
        config = self.config
        if config.hub_model_id is not None:
            training.hosts.on_first_host(
                functools.partial(check_access, config.hub_model_id, private=config.hub_private)
            )
        keep_best = config.keep_best or config.early_stopping_patience is not None
        fill = f"{self._first_rows.plan.fill:.1%}"
        job = training.Job(
            fingerprint=fingerprints.of_pretraining(self),
            attachments=self.untrained.files(),
            facts={"context": self.shape.context, "rows_filled_to": fill, "layout": self.untrained.layout},
        )
        evaluation = training.Evaluation(self._rows_of(self.held_out), keep_best=keep_best)
        run = self._train(job, evaluation, state, callback)
        saved = self.untrained.trained(run.params, run.history, run.best_step if keep_best else None)
        return run, with_blend(saved, self.held_out)

    @functools.cached_property
    def untrained(self) -> SavedModel:
        """All of the saved model but its weights."""
        log, holdout, _ = self.data
        sample = self.datasets.first.corpus
        config = SavedConfig(
            transformer=self.shape,
            windowing=Windowing(max_length=self.shape.context),
            parsing=log.parsing,
            zoned=log.zoned,
        )
        profile = monitoring.profile_log(sample.log, sample.holdout, sample.tokenizer)
        statistics: dict[str, Any] = {"profile": profile.model_dump()}
        seen = Seen.of_events(log, holdout).merge(sample.tokenizer.seen)
        if self.earlier is not None:
            seen = seen.merge(self.earlier.pretrained.seen)
        if self.own_objectives:
            statistics["objectives"] = {name: describe(each) for name, each in self.own_objectives.items()}
        return SavedModel(
            config,
            sample.tokenizer,
            statistics=statistics,
            seen=seen,
            dimensions=log.dimensions,
            catalogue=self._catalogue(),
        )

    def _catalogue(self) -> Catalogue | None:
        """What `recommend` needs beside the weights, if those learn what the next event is."""
        if not self._lesson.recommends:
            return None
        first = self.datasets.first
        samples = self.datasets.map(lambda each: _sample(each, each.users), first=_sample(first, self._trained_users))
        anchoring = self.shape.default_kind
        related = anchoring.largest_category if self.data.holdout.examples is None else None  # with labels, few rank
        return Catalogue.fit(samples, first.corpus.tokenizer, anchoring, self.min_users, related)


def _sample(dataset: PackedDataset, trained_users: np.ndarray) -> Sample:
    allowed = np.zeros(dataset.histories.num_users, np.int64)
    allowed[dataset.users] = dataset.counts
    return Sample(dataset.histories, allowed, trained=allowed * np.isin(np.arange(len(allowed)), trained_users))


def _rows_of(lesson: Lesson, dataset: PackedDataset) -> training.Rows:
    return lesson.rows_of(dataset) if dataset.num_events else ()
