"""The first stage: fits the tokenizer and writes the token store. It reads and checks all inputs."""

import dataclasses
import functools
import logging
import pathlib
import tempfile

from jaxdomain import storage
from jaxdomain.config.model import DomainTransformerConfig
from jaxdomain.config.presets import Preset
from jaxdomain.config.run import RunConfig
from jaxdomain.config.tables import LabelsConfig
from jaxdomain.errors import ChangedError, InputError
from jaxdomain.features import Target
from jaxdomain.histories import Histories
from jaxdomain.saved import SavedModel, load_pretrained
from jaxdomain.tables import EventLog, Examples, Holdout, read_events, read_examples
from jaxdomain.tokenizer import TOKENIZER_FILE, DomainTokenizer
from jaxdomain.workflows.results import TOKENS, Results

logger = logging.getLogger(__name__)

STORE_KIND = "token store"
_MAY_DIFFER = {"context", "dropout", "attention"}  # from the pre-trained model that a run starts from


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a config points at, parsed and checked."""

    config: RunConfig
    log: EventLog
    examples: Examples | None
    target: Target | None
    holdout: Holdout
    base: SavedModel | None
    """Another run's pre-trained model, if this one starts from it."""

    @classmethod
    def read(cls, config: RunConfig) -> "Inputs":
        schema = config.events.to_schema()
        base = None if config.finetune.pretrained is None else load_pretrained(config.finetune.pretrained)
        if base is not None:
            _check_base(config, base)
        log = read_events(config.events.path, schema, config.events.to_parsing())
        examples = None if config.labels is None else read_examples(None, log, config.labels)
        target = None if config.labels is None or examples is None else fit_target(examples, config.labels)
        return cls(config, log, examples, target, Holdout.of(log, examples), base)

    def fit_tokenizer(self) -> DomainTokenizer:
        if self.base is not None:
            return dataclasses.replace(self.base.tokenizer, schema=self.log.schema)
        layout, sizes = self.config.model.layout, self.config.tokenizer
        return DomainTokenizer.fit(self.log, self.log.schema, holdout=self.holdout, layout=layout, config=sizes)

    @property
    def preset(self) -> Preset:
        """The one whose training defaults apply: for another run's model, the nearest in size."""
        return self.config.model.preset if self.base is None else self.base.config.transformer.nearest_preset

    def transformer(self, tokenizer: DomainTokenizer) -> DomainTransformerConfig:
        """The config's shape, or that of the other run's model, with the keys that may differ from it."""
        model = self.config.model
        if self.base is None:
            return model.to_transformer(tokenizer.vocab_size, tokenizer.field_slots)
        changes = model.model_dump(include=_MAY_DIFFER, exclude_unset=True, exclude_none=True)
        return self.base.config.transformer.replace(**changes)

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        """What the token store is made from, under names that can be shown to the user."""
        config, schema = self.config, self.log.schema
        return {
            "the schema": storage.digest([schema.user, schema.time, list(schema.model_dump()["fields"].items())]),
            "the data (events)": self.log.fingerprint(),
            "the splits or cutoffs (labels), and so the events held out": self.holdout.fingerprint(),
            "the tokenizer": self.base.tokenizer.fingerprint()
            if self.base
            else storage.digest(config.tokenizer.model_dump()),
            "model.layout": self.base.tokenizer.layout if self.base else config.model.layout,
        }


def _check_base(config: RunConfig, base: SavedModel) -> None:
    path, known = config.finetune.pretrained, base.config.transformer.model_dump() | {"layout": base.tokenizer.layout}
    if base.tokenizer.schema.fields != config.events.fields:
        fields = ", ".join(f"{name}: {field.type}" for name, field in base.tokenizer.schema.fields.items())
        raise InputError(f"{path} has other fields. Set events.fields to these: {fields}.")
    for key, value in config.model.model_dump(exclude={"preset", *_MAY_DIFFER}, exclude_unset=True).items():
        if value not in (None, known[key]):
            raise InputError(f"model.{key} is {value}, but that of {path} is {known[key]}. Remove the key.")


def fit_target(examples: Examples, config: LabelsConfig) -> Target:
    """The task and its classes. An error names the label table."""
    assert examples.labels is not None
    task = config.task or ("regression" if config.rule and config.rule.target in ("count", "sum") else None)
    try:
        return Target.fit(examples.labels, examples.splits == "train", task)
    except InputError as error:
        where = f"{config.path}, column '{config.label}'" if config.path else "The labels"
        raise InputError(f"{where}: {error}") from None


def prepare(inputs: Inputs, results: Results) -> None:
    """Writes the token store, unless it is current. Refuses to replace one that pre-training has started on."""
    from jaxdomain.data import write_store

    stored = results.facts(TOKENS, STORE_KIND)
    if stored == inputs.fingerprint:
        logger.info("prepare: finished already.")
        return
    checkpoints = results.folder / "checkpoints"
    if stored and (checkpoints / "pretrain").exists() and any((checkpoints / "pretrain").iterdir()):
        changed = "; ".join(name for name, value in inputs.fingerprint.items() if stored.get(name) != value)
        raise ChangedError(
            f"Cannot resume the run in {results.folder}, because this has changed: {changed}. "
            f"Undo the change to resume, or choose another output or move {checkpoints} away to start anew."
        )
    tokenizer, log = inputs.fit_tokenizer(), inputs.log
    if stored:
        results.retire(TOKENS)
    with storage.write_folder(results.folder / TOKENS, STORE_KIND, **inputs.fingerprint) as folder:
        (folder / TOKENIZER_FILE).write_text(tokenizer.to_json(), encoding="utf-8")
        write_store(folder, log, tokenizer)
    sizes = (f"{count:,}" for count in (log.num_events, len(log.users), tokenizer.vocab_size))
    logger.info("prepare: %s events of %s users, %s tokens in the vocabulary.", *sizes)


def open_prepared(results: Results) -> tuple[DomainTokenizer, Histories]:
    """The tokenizer and the memory-mapped histories. A store in a bucket is first copied to this host."""
    from jaxdomain.data import open_store

    source = results.folder / TOKENS
    if not source.exists():
        raise InputError(f"This host cannot see {source}. All hosts need the same output, on a shared disk or gs://.")
    tokenizer = DomainTokenizer.from_json((source / TOKENIZER_FILE).read_bytes())
    if not storage.is_remote(source):
        return tokenizer, open_store(pathlib.Path(source))
    with tempfile.TemporaryDirectory() as copy:  # a map outlives its file's name
        for file in source.iterdir():
            file.copy(pathlib.Path(copy, file.name))
        return tokenizer, open_store(pathlib.Path(copy))
