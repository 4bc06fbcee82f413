"""All that is decided about a run before any table is read."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, Self

from jaxdomain import storage
from jaxdomain.config.durations import microseconds
from jaxdomain.config.fields import edits_to_match
from jaxdomain.config.model import MAY_DIFFER, DomainTransformerConfig, ModelConfig, nearest_preset
from jaxdomain.config.questions import UNNAMED, question_folder
from jaxdomain.config.recipe import Discovery, Recipe
from jaxdomain.config.run import RunConfig
from jaxdomain.config.settings import Settings
from jaxdomain.config.sizing import Sizing
from jaxdomain.data import ExampleConfig
from jaxdomain.data.prepared import Labelled
from jaxdomain.errors import InputError
from jaxdomain.features.plan import duration
from jaxdomain.labels import Examples, Holdout, read_examples
from jaxdomain.labels.run_split import RunSplit
from jaxdomain.saved import KIND, SavedModel, load_pretrained
from jaxdomain.seen import Seen
from jaxdomain.tables import EventLog
from jaxdomain.tables.sources import open_sources
from jaxdomain.tasks import fit_task
from jaxdomain.tokenizer import DomainTokenizer
from jaxdomain.workflows.earlier import EarlierRun
from jaxdomain.workflows.quick import sampled

NO_OBJECTIVE = "In pretrain.objectives, every objective has a weight of 0. Give one of them a weight."


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """A run's resolved config, the models that it starts from, and the caller's own parts.

    Attributes:
        config: Its unset keys have the values that the run started with.
        recipe: The presets' numbers, as the run started with them.
        base: The model of `finetune.pretrained`, which takes the place of pre-training.
        earlier: The models of `init_from`, which both stages continue.
        backbone: A Flax module to take the place of the Transformer's layers.
        objectives: The caller's own, by their names.
        is_quick: Whether the run is one for a first answer.
    """

    config: RunConfig
    recipe: Recipe
    base: SavedModel | None
    earlier: EarlierRun | None
    backbone: Any
    objectives: Mapping[str, Any]
    is_quick: bool = False

    @classmethod
    def of(
        cls, config: RunConfig, settings: Settings, backbone: Any = None, objectives: Mapping[str, Any] = {}
    ) -> Self:
        """Resolves a config under its run's settings, loads the models that it names, and checks that all fit."""
        config = settings.resolve(config)
        base = None if config.finetune.pretrained is None else load_pretrained(config.finetune.pretrained)
        earlier = None if config.init_from is None else EarlierRun.load(config.init_from)
        shape = earlier.pretrained.config.transformer if earlier else config.model
        config = config.replace(tokenizer=shape.kind.tokenizer_settings(config.tokenizer))
        spec = cls(config, settings.recipe, base, earlier, backbone, objectives)
        spec._check_origin()
        spec._check_objectives()
        return spec

    def asking(self, name: str) -> Self:
        """The spec of one question: as if it were the run's `labels`, and its folder the run's."""
        if name == UNNAMED:
            return self
        config = self.config
        output = os.fspath(question_folder(storage.as_path(config.output), name))
        config = config.replace(labels=config.questions[name], questions={}, output=output)
        earlier = None if config.init_from is None else EarlierRun.load(config.init_from, name)
        return dataclasses.replace(self, config=config, earlier=earlier)

    @property
    def origin(self) -> SavedModel | None:
        """The pre-trained model whose shape and tokens this run takes, if it starts from one."""
        return self.earlier.pretrained if self.earlier else self.base

    @property
    def pretrains(self) -> bool:
        """A quick run with labels does without, unless it continues another run's model, whose vocabulary may grow."""
        is_skipped = self.is_quick and bool(self.config.asked) and self.earlier is None
        return self.base is None and not is_skipped

    @functools.cached_property
    def origin_digest(self) -> str | None:
        """The digest that the models which this run starts from were sealed with."""
        if self.config.finetune.pretrained is not None:
            return storage.read_manifest(self.config.finetune.pretrained, KIND)["facts"]["content"]
        return self.earlier.digest if self.earlier else None

    @property
    def seen(self) -> Seen | None:
        """What the models that this run starts from have learned from."""
        model = (self.earlier.tuned or self.earlier.pretrained) if self.earlier else self.base
        return None if model is None else model.seen

    @property
    def sizing(self) -> Sizing:
        """How the stages' open settings are filled in. Another run's model takes the preset nearest in size."""
        if self.origin is None:
            return Sizing(self.recipe, self.config.model.preset)
        preset = nearest_preset(self.origin.config.transformer, self.recipe)
        return Sizing(self.recipe, preset, share=self.recipe.refresh_share if self.earlier else 1)

    @property
    def discovery(self) -> Discovery | None:
        """The numbers that shape a new model without labels, if its log is of a catalogue without repeats."""
        discovery, model = self.sizing.discovery, self.config.model
        if discovery is None or self.config.asked or self.origin is not None:
            return None
        if "dropout" in model.model_fields_set:
            return discovery.replace(dropouts=(model.dropout, model.dropout))
        return discovery

    def transformer(self, vocab_size: int, field_slots: tuple[int, ...] = (1,)) -> DomainTransformerConfig:
        """Returns the config's shape, or that of the other run's model with the keys that may differ from it."""
        model = self.config.model
        if self.origin is None:
            return model.to_transformer(vocab_size, field_slots, self.recipe).replace(backbone=self.backbone)
        changes = model.model_dump(include=MAY_DIFFER, exclude_unset=True, exclude_none=True)
        return self.origin.config.transformer.replace(**changes, vocab_size=vocab_size, backbone=self.backbone)

    def example_config(self) -> ExampleConfig:
        """Returns the settings that turn examples into features and rows."""
        config = self.config
        assert config.labels is not None
        tuned = self.earlier.tuned if self.earlier else None
        return ExampleConfig(
            labels=config.labels,
            max_length=self.transformer(vocab_size=1).context,
            summaries=config.finetune.summaries,
            share_rows=config.finetune.share_rows,
            min_users=config.tokenizer.min_users,
            newest=self.recipe.newest,
            earlier=tuned.featurizer if tuned else None,
        )

    def read_examples(self, log: EventLog, split: RunSplit | None = None) -> Examples:
        """Reads the examples of the config's `labels`. If they have no split of their own, they take this one."""
        labels = self.config.labels
        assert labels is not None
        if labels.is_in_log and not log.sources:  # a prepared log has only its fields
            sources = open_sources(self.config.events.source, log.schema, log.parsing, log.dimensions)
            log = dataclasses.replace(log, sources=sources)
        return read_examples(None, log, labels, run_split=split)

    def label(self, log: EventLog, examples: Examples, holdout: Holdout | None = None) -> Labelled:
        """Leaves out the valid and test examples that a model to start from has seen, and fits the task on the rest.

        `holdout` is that of a run with questions, which has learned from all else. By default it is the examples' own.
        """
        labels = self.config.labels
        assert labels is not None
        if holdout is None:
            holdout = Holdout.of(log, examples)
        else:
            examples = Seen.of_events(log, holdout).leave_out(log, examples, "the run's pre-training", _remedy(holdout))
        if self.seen is not None:
            key = "init_from" if self.earlier else "finetune.pretrained"
            remedy = f"Remove {key} to train anew, hold out the users that it held out, or add later cutoffs."
            examples = self.seen.leave_out(log, examples, f"the model of {key}", remedy)
        if self.is_quick:
            examples = sampled(examples)
        assert examples.labels is not None
        task = fit_task(examples.labels, examples.splits == "train", labels, self.recipe.infers_totals)
        return Labelled(examples, task, holdout)

    def fit_tokenizer(self, log: EventLog, holdout: Holdout) -> DomainTokenizer:
        """Fits a new tokenizer, takes that of `finetune.pretrained`, or extends that of `init_from`."""
        sizes = self.config.tokenizer
        if self.origin is None:
            layout = self.config.model.token_layout
            return DomainTokenizer.fit(log, log.schema, holdout=holdout, layout=layout, config=sizes)
        known = self.origin.tokenizer
        # The user and time columns may have other names now. The fields keep the order that the model knows.
        known = dataclasses.replace(known, schema=log.schema.replace(fields=known.schema.fields))
        return known.extended(log, holdout=holdout, config=sizes) if self.earlier else known

    def _check_origin(self) -> None:
        """Refuses a config that describes another model than the one that the run starts from."""
        if self.origin is None:
            return
        config = self.config
        path = config.init_from or config.finetune.pretrained
        self.origin.with_backbone(self.backbone, path)
        if edits := edits_to_match(config.events, self.origin.tokenizer.schema.fields):
            raise InputError(f"{path} was trained on other fields, and this run must have the same. {' '.join(edits)}")
        known = _model_keys(self.origin, like=config.model)
        for key, value in config.model.model_dump(exclude={"preset", *MAY_DIFFER}, exclude_unset=True).items():
            if value not in (None, "auto", known[key]):
                raise InputError(f"model.{key} is {value}, but that of {path} is {known[key]}. Remove the key.")

    def _check_objectives(self) -> None:
        if not isinstance(self.objectives, Mapping):
            raise InputError('Give the objectives by their names, as in `objectives={"volume": Volume()}`.')
        if self.base is not None and self.objectives:
            raise InputError("With finetune.pretrained nothing is pre-trained. Leave that or `objectives` out.")
        has_weight = any(weight for _, weight in self.config.pretrain.objectives)
        if self.base is None and not (self.objectives or has_weight):
            raise InputError(NO_OBJECTIVE)


def _remedy(holdout: Holdout) -> str:
    """The ways out for a question whose valid or test examples the run has learned from."""
    anew = "run the config with another output, which pre-trains anew and hides what all its questions need."
    if holdout.split is None:
        return f"This run had no labels when it pre-trained, so it held nothing out. To ask this question, {anew}"
    return f"Remove any split column or keys, so that this question takes the run's split. If it has none, {anew}"


def _model_keys(saved: SavedModel, like: ModelConfig) -> dict[str, Any]:
    """The keys of `model` that describe a saved one. A visit of the same length is spelled as it is in `like`."""
    shape = saved.config.transformer
    length = shape.kind.visit_length
    visit = duration(length) if length else None
    return shape.model_dump() | {
        "layout": "visit" if length else saved.tokenizer.layout,
        "readout": shape.kind.readout,
        "visit": like.visit if microseconds(like.visit) == length else visit,
    }
