"""What the two stages of a fine-tuning share: the head's steps on the frozen Transformer, and the joint ones."""

import abc
import dataclasses
import functools
import logging
from typing import Any, Self

import jax
import numpy as np
import optax

from jaxdomain import training
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.model import DomainTransformerConfig
from jaxdomain.config.sizing import Sizing
from jaxdomain.config.stages import FinetuneConfig
from jaxdomain.config.tables import Spelling
from jaxdomain.data import FinetuneDataset, FinetuneRows, Partitions
from jaxdomain.errors import ChangedError, InputError
from jaxdomain.models import JointFusionModel
from jaxdomain.models.fusion import head_of
from jaxdomain.objectives.label import label_loss
from jaxdomain.saved import Params, SavedConfig, SavedModel, weights_digest
from jaxdomain.storage.runs import BASE_FILE
from jaxdomain.workflows import fingerprints
from jaxdomain.workflows.earlier import EarlierRun
from jaxdomain.workflows.shaping import configure, draw, init_transformer
from jaxdomain.workflows.spec import RunSpec
from jaxdomain.workflows.stage import Stage, join_rows
from jaxdomain.workflows.validation import Validation

logger = logging.getLogger(__name__)

HEAD_STAGE, LAST_STAGE = "head", "finetune"

# Scoring must give a row for each example, so it never inherits the permission to skip one.
_NOT_FOR_SCORING = {"skip_unreadable", "separator"}
_READING_KEYS = {*Spelling.model_fields, "user", "cutoff", "delay", "table", "column", "classes", "rule", "horizon"}
_READING_KEYS -= _NOT_FOR_SCORING


class Finetuning:
    """A model, its labelled examples and its settings, each fitted to the others.

    Args:
        model: Its numbers of outputs and categories are taken from the examples.
        datasets: The examples.
        config: As the user gave it.
        sizing: Fills in the settings that were left open.
        base: The pre-trained model. Without one the Transformer starts from random weights.
        earlier: The models of a run to continue.

    Attributes:
        config: The settings of the joint steps.
        head_config: Those of the head's steps, or None if it takes none alone.
        untrained: All of the saved model but its weights.
    """

    def __init__(
        self,
        model: JointFusionModel,
        datasets: Partitions[FinetuneDataset],
        config: FinetuneConfig,
        sizing: Sizing,
        *,
        base: SavedModel | None = None,
        earlier: EarlierRun | None = None,
    ) -> None:
        self.datasets = datasets
        self.dataset = datasets.first
        self.num_train = sum(datasets.sizes)
        self.sizing = sizing
        self.base = base

        model = _fitted(model, self.dataset, config, base)
        self.first_rows = self.dataset.rows(self.dataset.indices("train"), model.config.anchoring)
        head = sizing.head(model.head_config, self._num_informative())
        self.model = model.clone(head_config=head)
        # No method, or each worker process would be sent all of this with its weights.
        self.train_rows_of = functools.partial(_train_rows, model.config.anchoring, self.first_rows.capacity)
        self.rows = join_rows(datasets.map(self.train_rows_of, first=self.first_rows))
        self.untrained = self._describe(earlier)
        self.validation = Validation(self.dataset, self.untrained)

        self.earlier_head = earlier.head_for(self.untrained) if earlier else None
        if self.earlier_head is None:  # a new head needs all its steps
            sizing = dataclasses.replace(sizing, share=1)
        self.config = sizing.finetuning(
            config, len(self.rows), self.num_train, model.config.row_cost, jax.device_count()
        )
        if head != model.head_config:
            self.config = self.config.replace(head=head)
        if not len(self.validation):
            self.config = self.config.replace(early_stopping_patience=config.early_stopping_patience)
        self.head_config = sizing.head_alone(self.config, self.num_train, jax.device_count())

    @classmethod
    def of_run(
        cls, spec: RunSpec, datasets: Partitions[FinetuneDataset], base: SavedModel | None, config: FinetuneConfig
    ) -> Self:
        """The fine-tuning that a run's config describes, from this pre-trained model."""
        tokenizer = datasets.first.corpus.tokenizer
        model = JointFusionModel(spec.transformer(tokenizer.vocab_size, tokenizer.field_slots), config.head)
        if base is not None and spec.earlier is not None and config.mode == "full":
            transformer = spec.earlier.with_tuning(base.params["transformer"], tokenizer)
            base = dataclasses.replace(base, params=base.params | {"transformer": transformer})
        return cls(model, datasets, config, spec.sizing, base=base, earlier=spec.earlier)

    @functools.cached_property
    def transformer(self) -> Params:
        """The Transformer's weights before fine-tuning."""
        return self.make_transformer()

    def make_transformer(self) -> Params:
        if self.base is not None:
            return self.base.params["transformer"]
        return init_transformer(self.model.config, self.config.seed, *self.first_rows.windows[0])

    def make_head(self) -> Params:
        """The head of the run that is continued, or else one with random weights."""
        if self.earlier_head is not None:
            return self.earlier_head
        embedding = np.zeros((1, self.model.config.embedding_size), np.float32)
        features = self.dataset.features.take(slice(1))
        return draw(head_of(self.model).init, self.config.seed, embedding, features)["params"]

    def _num_informative(self) -> int:
        """Where one class is rare, it is the examples of the others that say how much a head can learn."""
        labels = self.dataset.labels[self.dataset.indices("train")]
        num_uncommon = int(self.dataset.target.is_uncommon(labels).sum())
        return min(len(labels), 3 * num_uncommon) * self.num_train // len(labels)

    def _describe(self, earlier: EarlierRun | None) -> SavedModel:
        dataset, base = self.dataset, self.base
        origins = [base, earlier.tuned if earlier else None]
        log, given = dataset.corpus.log, dataset.config.labels
        settled = dataset.examples.settle(given)
        labels = LabelsConfig(**settled.model_dump(include=_READING_KEYS))
        config = SavedConfig(
            transformer=self.model.config,
            windowing=dataset.windowing,
            parsing=log.parsing,
            zoned=log.zoned,
            labels=labels,
            head=self.model.head_config,
            target=dataset.target,
        )
        return SavedModel(
            config,
            dataset.corpus.tokenizer,
            featurizer=dataset.featurizer,
            statistics={key: value for key, value in base.statistics.items() if key == "objectives"} if base else {},
            seen=dataset.seen.merge(dataset.corpus.tokenizer.seen, *(origin.seen for origin in origins if origin)),
            dimensions=log.dimensions,
        )


class FinetuningStage(Stage):
    """A stage that learns from labels, and keeps the step that is best on the valid examples."""

    config: FinetuneConfig
    trained_head: Params | None = None
    """The head that it starts from, if an earlier stage has trained that."""

    def __init__(self, tuning: Finetuning, config: FinetuneConfig) -> None:
        self.tuning = tuning
        self.config = config
        self.loss_fn = label_loss(tuning.dataset.target.task)
        if config.cross_l2:
            self.penalty_fn = functools.partial(_cross_penalty, config.cross_l2)

    @property
    def transformer(self) -> Params:
        """The Transformer's weights before this stage."""
        return self.tuning.transformer

    @property
    def facts(self) -> dict[str, Any]:
        """What to say of it when it starts."""
        return {}

    @abc.abstractmethod
    def all_weights(self, params: Params) -> Params:
        """The whole model's weights, of which this stage has trained `params`."""

    @abc.abstractmethod
    def evaluate(self, params: Params) -> dict[str, float]:
        """The metrics on the valid examples, and the members' votes."""

    def to_saved(self, params: Params) -> SavedModel:
        validation = self.tuning.validation
        record = {"step": 0, **(self.evaluate(params) if len(validation) else {})}
        saved = self.tuning.untrained.trained(jax.device_get(self.all_weights(params)), [record])
        return validation.with_profile(saved.without_metrics())

    def model_of(self, run: training.Run) -> SavedModel:
        """The whole model at the step that `run` has kept, with that step's votes and metrics."""
        return self.tuning.untrained.trained(jax.device_get(self.all_weights(run.params)), run.history, run.best_step)

    def train(self, restarts: bool = False) -> training.Run:
        """Trains in our loop. With `restarts`, a change since the last checkpoint starts anew and is not refused."""
        validation = self.tuning.validation
        has_valid = len(validation) > 0
        job = training.Job(
            fingerprint=fingerprints.of_finetuning(self, self.transformer, self.trained_head),
            attachments=self.tuning.untrained.files() | {BASE_FILE: weights_digest(self.transformer).encode()},
            facts=self.facts,
        )
        evaluation = training.Evaluation(
            fn=self.evaluate if has_valid else None,
            metric=validation.metric,
            keep_best=has_valid,
            at_start=self.trained_head is not None,  # so that these steps can only improve on the earlier ones
        )
        try:
            return self._train(job, evaluation)
        except ChangedError as error:
            output = self.config.output_dir
            if not restarts or output is None:
                raise
            logger.info("%s: starting anew, because this has changed: %s.", self.name, error.changes)
        training.hosts.on_first_host(lambda: training.set_aside(output, self.name))
        return self._train(job, evaluation)


def check_mode(config: FinetuneConfig) -> None:
    """Refuses what a model with a backbone of the user's cannot do."""
    if config.mode == "lora":
        raise InputError(
            "LoRA adapts the Transformer's own layers. With a backbone, set finetune.mode to full or frozen."
        )


def _fitted(
    model: JointFusionModel, dataset: FinetuneDataset, config: FinetuneConfig, base: SavedModel | None
) -> JointFusionModel:
    """The model with the shape that its data, its labels and the pre-trained model call for."""
    if model.config.backbone is not None:
        check_mode(config)
    if base is not None:
        _check_base(base, dataset, model.config)
        model = model.clone(config=model.config.replace(anchoring=base.config.transformer.anchoring))
    model = configure(model, dataset.corpus, config, dataset.windowing.max_length)
    return model.clone(num_outputs=dataset.target.num_outputs, cardinalities=dataset.featurizer.cardinalities)


def _check_base(base: SavedModel, dataset: FinetuneDataset, shape: DomainTransformerConfig) -> None:
    tokenizer = dataset.corpus.tokenizer
    has_other_values = base.config.transformer.kind.num_numbers > 0 and base.tokenizer.scales != tokenizer.scales
    if has_other_values or dataclasses.replace(base.tokenizer, schema=tokenizer.schema) != tokenizer:
        raise InputError("The pre-trained model has another tokenizer. Make the dataset with that model's.")
    base.with_backbone(shape.backbone, "the pre-trained model")
    for key in ("num_layers", "num_heads", "hidden_size", "mlp_size", "positions"):
        theirs, ours = getattr(base.config.transformer, key), getattr(shape, key)
        if theirs != ours:
            raise InputError(f"The pre-trained model's {key} is {theirs}, not {ours}. Build both from one config.")


def _cross_penalty(weight: float, params: Params) -> jax.Array:
    """The L2 penalty on the matrices of DCNv2's cross layers."""
    layers = [layer for name, layer in params["head"]["dcn"].items() if name.startswith("cross")]
    kernels = [layer[factor]["kernel"] for layer in layers for factor in "uv"]
    return weight * optax.tree.norm(kernels, squared=True)


def _train_rows(anchoring: Anchoring | None, capacity: int, later: FinetuneDataset) -> FinetuneRows:
    """A later partition's rows hold as many examples as the first's, so that one compiled step serves all."""
    return later.rows(later.indices("train"), anchoring, capacity)
