"""What a run's config points at: the log, the examples and another run's model, read and checked."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from jaxdomain import storage
from jaxdomain.config.durations import microseconds
from jaxdomain.config.fields import edits_to_match
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.model import MAY_DIFFER, DomainTransformerConfig, nearest_preset
from jaxdomain.config.recipe import Recipe
from jaxdomain.config.run import RunConfig
from jaxdomain.config.sizing import Sizing
from jaxdomain.data import Corpus, ExampleConfig
from jaxdomain.data.prepared import Labelled
from jaxdomain.errors import InputError
from jaxdomain.features.plan import duration
from jaxdomain.labels import Examples, Holdout, read_examples
from jaxdomain.record import Defaults
from jaxdomain.saved import SavedModel, load_pretrained
from jaxdomain.seen import Seen
from jaxdomain.tables import EventLog, read_events
from jaxdomain.tasks import Task, fit_task
from jaxdomain.tokenizer import DomainTokenizer
from jaxdomain.workflows.earlier import Earlier

logger = logging.getLogger(__name__)

NO_OBJECTIVE = "In pretrain.objectives, every objective has a weight of 0. Give one of them a weight."


@dataclasses.dataclass(frozen=True)
class Setup:
    """A config, and what follows from it before any table is read."""

    config: RunConfig
    base: SavedModel | None
    """Another run's pre-trained model, if this one starts from it."""
    defaults: Defaults | None
    """Those of the run's folder, which `config` has taken. None stands for this release's."""
    earlier: Earlier | None = None
    """The models that it continues."""
    backbone: Any = None
    objectives: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The caller's own."""

    @classmethod
    def of(
        cls,
        config: RunConfig,
        defaults: Defaults | None = None,
        backbone: Any = None,
        objectives: Mapping[str, Any] = {},
    ) -> Self:
        config = config.under(defaults)
        base = None if config.finetune.pretrained is None else load_pretrained(config.finetune.pretrained)
        earlier = None if config.init_from is None else Earlier.load(config.init_from)
        anchoring = earlier.pretrained.config.transformer.anchoring if earlier else config.model.anchoring
        if anchoring is None:
            config = config.replace(tokenizer=config.tokenizer.for_softmax())
        setup = cls(config, base, defaults, earlier, backbone, objectives)
        if setup.origin is not None:
            path = config.init_from or config.finetune.pretrained
            _check_origin(config, setup.origin.with_backbone(backbone, path), path)
        if not isinstance(objectives, Mapping):
            raise InputError('Give the objectives by their names, as in `objectives={"volume": Volume()}`.')
        if base is not None and objectives:
            raise InputError("With finetune.pretrained nothing is pre-trained. Leave that or `objectives` out.")
        if base is None and not (objectives or any(weight for _, weight in config.pretrain.objectives)):
            raise InputError(NO_OBJECTIVE)
        return setup

    @property
    def origin(self) -> SavedModel | None:
        """The model whose shape and tokens this run takes."""
        return self.earlier.pretrained if self.earlier else self.base

    @property
    def seen(self) -> Seen | None:
        """The record of the model that this run starts from."""
        model = (self.earlier.tuned or self.earlier.pretrained) if self.earlier else self.base
        return None if model is None else model.seen

    def read_examples(self, log: EventLog) -> Labelled:
        """The config's examples, without the valid and test ones that the model it starts from has seen."""
        assert self.config.labels is not None
        examples = read_examples(None, log, self.config.labels)
        holdout = Holdout.of(log, examples)
        if self.seen is not None:
            key = "init_from" if self.earlier else "finetune.pretrained"
            remedy = f"Remove {key} to train anew, hold out the users that it held out, or add later cutoffs."
            examples = self.seen.leave_out(log, examples, f"the model of {key}", remedy)
        return Labelled(examples, fit_target(examples, self.config.labels), holdout)

    def fit_tokenizer(self, log: EventLog, holdout: Holdout) -> DomainTokenizer:
        if self.base is not None:
            return _renamed(self.base.tokenizer, log)
        if self.earlier is not None:
            old = _renamed(self.earlier.pretrained.tokenizer, log)
            return old.extended(log, holdout=holdout, config=self.config.tokenizer)
        layout, sizes = self.config.model.token_layout, self.config.tokenizer
        return DomainTokenizer.fit(log, log.schema, holdout=holdout, layout=layout, config=sizes)

    def example_config(self) -> ExampleConfig:
        config, context = self.config, self.transformer(1).context
        assert config.labels is not None
        keys = config.finetune.summaries, config.finetune.share_rows, config.tokenizer.min_users
        earlier = self.earlier.tuned.featurizer if self.earlier and self.earlier.tuned else None
        return ExampleConfig(config.labels, context, *keys, Recipe().under(self.defaults).newest, earlier=earlier)

    @property
    def sizing(self) -> Sizing:
        """For another run's model, the preset nearest in size applies."""
        preset = self.config.model.preset
        if self.origin is not None:
            preset = nearest_preset(self.origin.config.transformer, self.defaults)
        share = Recipe().under(self.defaults).refresh_share if self.earlier else 1
        return Sizing(self.defaults, preset, share)

    def transformer(self, vocab_size: int, field_slots: tuple[int, ...] = (1,)) -> DomainTransformerConfig:
        """The config's shape, or that of the other run's model, with the keys that may differ from it."""
        model = self.config.model
        if self.origin is None:
            return model.to_transformer(vocab_size, field_slots, self.defaults).replace(backbone=self.backbone)
        changes = model.model_dump(include=MAY_DIFFER, exclude_unset=True, exclude_none=True)
        return self.origin.config.transformer.replace(**changes, vocab_size=vocab_size, backbone=self.backbone)

    def fingerprint_of(self, log: EventLog, holdout: Holdout) -> dict[str, str]:
        """What the token store is made from, under names that can be shown to the user."""
        config, schema, base = self.config, log.schema, self.base
        return {
            "the schema": storage.digest([schema.user, schema.time, list(schema.stored()["fields"].items())]),
            "the data (events)": log.fingerprint(),
            "the splits or cutoffs (labels), and so the events held out": holdout.fingerprint(),
            "the tokenizer": base.tokenizer.fingerprint() if base else storage.digest(config.tokenizer.stored()),
            "model.layout": base.tokenizer.layout if base else config.model.token_layout,
            **({"the models of init_from": self.earlier.digest} if self.earlier else {}),
        }


class Inputs(NamedTuple):
    """A config's tables, read straight from their files, for the commands that write no run."""

    setup: Setup
    log: EventLog
    labelled: Labelled | None

    @classmethod
    def read(cls, config: RunConfig, defaults: Defaults | None = None) -> "Inputs":
        events = (setup := Setup.of(config, defaults)).config.events
        log = read_events(events.source, events.to_schema(), events.to_parsing())
        return cls(setup, log, None if config.labels is None else setup.read_examples(log))

    @property
    def holdout(self) -> Holdout:
        return self.labelled.holdout if self.labelled else Holdout.of(self.log)

    def fit_tokenizer(self) -> DomainTokenizer:
        return self.setup.fit_tokenizer(self.log, self.holdout)

    def corpus(self) -> Corpus:
        return Corpus.of(self.log, self.holdout, self.fit_tokenizer())


def _renamed(tokenizer: DomainTokenizer, log: EventLog) -> DomainTokenizer:
    """For the log's user and time columns. The fields keep the order that the model knows."""
    return dataclasses.replace(tokenizer, schema=log.schema.replace(fields=tokenizer.schema.fields))


def _check_origin(config: RunConfig, base: SavedModel, path: str | None) -> None:
    known = base.config.transformer.model_dump()
    anchoring = base.config.transformer.anchoring
    visit = anchoring.visit_length if anchoring else 0
    known |= {"layout": "visit" if visit else base.tokenizer.layout, "readout": "anchor" if anchoring else "last"}
    known["visit"] = (
        config.model.visit if microseconds(config.model.visit) == visit else duration(visit) if visit else None
    )
    if edits := edits_to_match(config.events, base.tokenizer.schema.fields):
        raise InputError(f"{path} was trained on other fields, and this run must have the same. {' '.join(edits)}")
    for key, value in config.model.model_dump(exclude={"preset", *MAY_DIFFER}, exclude_unset=True).items():
        if value not in (None, "auto", known[key]):
            raise InputError(f"model.{key} is {value}, but that of {path} is {known[key]}. Remove the key.")


def fit_target(examples: Examples, config: LabelsConfig) -> Task:
    """The task and its classes. An error names the label table."""
    assert examples.labels is not None
    return fit_task(examples.labels, examples.splits == "train", config)
