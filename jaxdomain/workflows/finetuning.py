"""Builds the stages of a fine-tuning, with their model, rows, settings and first weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jaxdomain import training
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.model import DomainTransformerConfig, HeadConfig
from jaxdomain.config.presets import Preset
from jaxdomain.config.recipe import Recipe
from jaxdomain.config.stages import FinetuneConfig, shortened
from jaxdomain.config.tables import Spelling
from jaxdomain.data import FinetuneDataset, FinetuneRows
from jaxdomain.data.prepared import Others
from jaxdomain.errors import InputError
from jaxdomain.models import DomainTransformerForCausalLM, JointFusionModel
from jaxdomain.models.anchored import AnchoredTransformer
from jaxdomain.objectives.label import label_loss
from jaxdomain.record import Defaults
from jaxdomain.saved import Params, SavedConfig, SavedModel
from jaxdomain.scoring.jax_backend import head_of
from jaxdomain.training.chained import Chained
from jaxdomain.workflows.earlier import Earlier
from jaxdomain.workflows.experts import effective_size, fit_start
from jaxdomain.workflows.inputs import Setup
from jaxdomain.workflows.joint import cross_penalty, divide_weights, joint_apply
from jaxdomain.workflows.stage import Stage, configure, init_params

HEAD_STAGE, STAGE = "head", "finetune"
_MAX_LINEAR_EXAMPLES = 20_000

Embed = Callable[[FinetuneDataset, np.ndarray], np.ndarray]


class Finetuning:
    """One fine-tuning. With `restarts`, a change starts a stage anew instead of being refused."""

    def __init__(
        self,
        model: JointFusionModel,
        dataset: FinetuneDataset,
        config: FinetuneConfig,
        base: SavedModel | None,
        preset: Preset | None,
        defaults: Defaults | None,
        restarts: bool = False,
        others: Others[FinetuneDataset] | None = None,
        earlier: Earlier | None = None,
        share: float = 1,
    ) -> None:
        self.others, self.num_train = others, sum(others.sizes) if others else len(dataset.indices("train"))
        self.dataset, self.corpus, self.base, self.restarts = dataset, dataset.corpus, base, restarts
        if model.config.backbone is not None:
            check_mode(config)
        if base is not None:
            self._check(base, model.config)
            model = model.clone(config=model.config.replace(anchoring=base.config.transformer.anchoring))
        model = configure(model, self.corpus, config, dataset.windowing.max_length)
        self.model = model.clone(num_outputs=dataset.target.num_outputs, cardinalities=dataset.featurizer.cardinalities)
        self.train_examples, self.valid_examples = dataset.indices("train"), dataset.indices("valid")
        self.first_rows, self.valid_rows = map(self._rows, (self.train_examples, self.valid_examples))
        layout = self.model.config.anchoring, self.first_rows.windows.examples.shape[1]
        self.train_rows = self._chained(self.first_rows, lambda each: each.rows(each.indices("train"), *layout))
        sized = config
        if preset is not None:
            sized, head = self._sized(config, preset, defaults)
            self.model = self.model.clone(head_config=head)
        # Scoring must give a row for each example, so it never inherits the permission to skip one.
        reading = {*Spelling.model_fields, "user", "cutoff", "delay", "table"} - {
            "skip_unreadable",
            "time_format",
            "separator",
        }
        given = dataset.config.labels
        labels = LabelsConfig(
            **given.model_dump(include=reading),
            time_format=dataset.examples.time_format,
            column=(given.column or given.label) if dataset.examples.are_events else None,
        )
        shape = SavedConfig(
            transformer=self.model.config,
            windowing=dataset.windowing,
            parsing=self.corpus.log.parsing,
            zoned=self.corpus.log.zoned,
            labels=labels.under(defaults),
            head=self.model.head_config,
            target=dataset.target,
        )
        self.saved = SavedModel(
            shape,
            self.corpus.tokenizer,
            featurizer=dataset.featurizer,
            statistics=base.handed_on("objectives") if base else {},
            seen=base.seen if base else None,
            dimensions=self.corpus.log.dimensions,
        )
        self.earlier_head = earlier.head_for(self.saved) if earlier else None
        share = 1 if self.earlier_head is None else share
        self.config = sized if sized.mode == "frozen" else shortened(sized, config, len(self.train_rows), share)
        self.alone = self.config.for_head_alone(self.num_train, jax.device_count(), defaults, share)
        self.defaults = defaults

    @classmethod
    def of_run(
        cls,
        setup: Setup,
        dataset: FinetuneDataset,
        base: SavedModel | None,
        others: Others[FinetuneDataset] | None = None,
    ) -> Self:
        """Fine-tuning is cheap beside pre-training, so in a run it restarts."""
        config, tokenizer = setup.config.finetune.replace(output_dir=setup.config.output), dataset.corpus.tokenizer
        model = JointFusionModel(setup.transformer(tokenizer.vocab_size, tokenizer.field_slots), config.head)
        if base is not None and setup.earlier is not None and config.mode == "full":
            transformer = setup.earlier.with_tuning(base.params["transformer"], tokenizer)
            base = dataclasses.replace(base, params={"transformer": transformer})
        return cls(
            model,
            dataset,
            config,
            base,
            setup.preset,
            setup.defaults,
            restarts=not config.resume_from_checkpoint,
            others=others,
            earlier=setup.earlier,
            share=setup.share,
        )

    def head_stage(self, config: FinetuneConfig, embed: Embed) -> Stage:
        """On the embeddings that `embed` gives for examples. They are computed once, and few if it is finished."""
        head = head_of(self.model)

        def arrays(dataset: FinetuneDataset) -> training.Arrays:
            train = dataset.indices("train")
            rest = dataset.features.take(train), dataset.labels[train], dataset.examples.weights[train]
            return training.Arrays((embed(dataset, train), *rest))

        def apply_fn(variables: Params, *inputs: Any, **mode: Any) -> Any:
            return head.apply({"params": variables["params"]["head"]}, *inputs, **mode)

        def weights() -> tuple[Params, None]:
            return {"head": self.start_head(embed)}, None

        rows = self._chained(_LazyArrays(len(self.train_examples), lambda: arrays(self.dataset)), arrays)
        name = STAGE if self.config.mode == "frozen" else HEAD_STAGE
        loss_fn = label_loss(self.dataset.target.task)
        return Stage(name, apply_fn, weights, rows, loss_fn, config, penalty_fn=cross_penalty(self.config))

    def joint_stage(self, params: Params | None = None) -> Stage:
        """From these weights, by default the initial ones."""
        config = self.config

        def weights() -> tuple[Params, Params | None]:
            return divide_weights(params or {"transformer": self.init_transformer(), "head": self._init_head()}, config)

        apply_fn, loss_fn = joint_apply(self.model, config), label_loss(self.dataset.target.task)
        rates = {"head": config.head_learning_rate}
        return Stage(STAGE, apply_fn, weights, self.train_rows, loss_fn, config, rates, cross_penalty(config))

    def _sized(
        self, config: FinetuneConfig, preset: Preset, defaults: Defaults | None
    ) -> tuple[FinetuneConfig, HeadConfig]:
        """The settings and the head, with what follows from the preset and the data for the keys that were not set."""
        labels, head = self.dataset.labels[self.train_examples], self.model.head_config
        sized = config.sized(preset, len(self.train_rows), self.num_train, defaults, self.model.config.row_cost)
        if not len(self.valid_examples):
            sized = sized.replace(early_stopping_patience=config.early_stopping_patience)
        # Where one class is rare, it is the examples of the others that say how much a head can learn.
        rare = len(labels) - (0 if self.dataset.target.task == "regression" else int(np.bincount(labels).max()))
        if (
            scarcity := Recipe().under(defaults).scarcity(min(len(labels), 3 * rare) * self.num_train // len(labels))
        ) < 1:
            head = head.with_defaults(feature_dropout=round(head.feature_dropout * scarcity, 2))
            sized = sized.replace(head=head)
        return sized, head

    def _chained(self, first: training.Rows, make: Callable[[FinetuneDataset], training.Rows]) -> training.Rows:
        if (others := self.others) is None:
            return first
        return Chained(first, others.sizes, lambda number: make(others.load(number)))

    def _rows(self, examples: np.ndarray) -> FinetuneRows:
        return self.dataset.rows(examples, self.model.config.anchoring)

    def _check(self, base: SavedModel, shape: DomainTransformerConfig) -> None:
        tokenizer = self.corpus.tokenizer
        has_other_values = base.config.transformer.anchoring and base.tokenizer.scales != tokenizer.scales
        if has_other_values or dataclasses.replace(base.tokenizer, schema=tokenizer.schema) != tokenizer:
            raise InputError("The pre-trained model has another tokenizer. Make the dataset with that model's.")
        base.with_backbone(shape.backbone, "the pre-trained model")
        for key in ("num_layers", "num_heads", "hidden_size", "mlp_size", "positions"):
            if (theirs := getattr(base.config.transformer, key)) != (ours := getattr(shape, key)):
                raise InputError(f"The pre-trained model's {key} is {theirs}, not {ours}. Build both from one config.")

    def init_transformer(self) -> Params:
        if self.base is not None:
            return self.base.params["transformer"]
        if self.model.config.anchoring is None:
            return init_params(DomainTransformerForCausalLM(self.model.config), self.config.seed)["transformer"]
        return init_params(AnchoredTransformer(self.model.config), self.config.seed, *self.first_rows.windows[0])

    def _init_head(self) -> Params:
        if self.earlier_head is not None:
            return self.earlier_head
        inputs = np.zeros((1, self.model.config.embedding_size), np.float32), self.dataset.features.take(slice(1))
        return jax.device_get(jax.jit(head_of(self.model).init)(jax.random.key(self.config.seed), *inputs))["params"]

    def start_head(self, embed: Embed) -> Params:
        """A head over anchors starts with its linear member fitted, on a sample of users if there are many examples."""
        dataset, train = self.dataset, self.train_examples
        if self.model.config.anchoring is None:
            return self._init_head()
        sample = dataset.examples.sample(train[dataset.examples.weights[train] > 0], _MAX_LINEAR_EXAMPLES)
        arrays = (
            embed(dataset, sample),
            dataset.features.numeric[sample],
            dataset.labels[sample],
            dataset.examples.weights[sample],
        )

        size = effective_size(dataset.examples.groups[sample])

        def fit() -> dict[str, list[float]]:
            start = fit_start(*arrays, size, dataset.target.task, dataset.target.num_outputs)
            return {name: values.tolist() for name, values in start.items()}

        return self._init_head() | {name: np.float32(x) for name, x in training.hosts.on_first_host(fit).items()}


def check_mode(config: FinetuneConfig) -> None:
    """For a model with a backbone of the user's."""
    if config.mode == "lora":
        raise InputError(
            "LoRA adapts the Transformer's own layers. With a backbone, set finetune.mode to full or frozen."
        )


class _LazyArrays(training.BatchedRows):
    def __init__(self, length: int, make: Callable[[], training.Arrays]) -> None:
        self._length, self._arrays = length, functools.cache(make)

    def __len__(self) -> int:
        return self._length

    def take(self, indices: np.ndarray) -> Any:
        return self._arrays().take(indices)
