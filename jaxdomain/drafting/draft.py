"""`jaxdomain init`: a config for a log. All is read in full, so that whatever would stop `run` stops this instead."""

import logging
from collections.abc import Mapping, Sequence

import polars as pl

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.tables import EventsConfig
from jaxdomain.drafting import config_text
from jaxdomain.drafting.hints import Hints
from jaxdomain.drafting.label_columns import propose_columns, why_outcomes
from jaxdomain.drafting.proposal import Proposal
from jaxdomain.drafting.several_tables import open_tables, propose_tables
from jaxdomain.ingest.opening import open_table
from jaxdomain.ingest.reader import Table
from jaxdomain.labels import NO_CUTOFF, Examples, read_examples
from jaxdomain.labels.feature_columns import other_columns
from jaxdomain.labels.subjects import subject_of
from jaxdomain.tables import EventLog, read_events
from jaxdomain.tokenizer import DomainTokenizer
from jaxdomain.tokenizer.unseen import unseen_shares, unseen_warnings

logger = logging.getLogger(__name__)

SHARED_WITH_LABELS = ("encoding", "decimal", "time_format", "skip_unreadable")
"""What the flags say of these for the log is the only way to settle them for the label table."""


def propose_config(paths: Sequence[str], hints: Hints) -> str:
    """The text of a commented config for the log in these files, sized to the data and the machine."""
    hints.check()
    tables = open_tables(paths, hints)
    labels = _given_labels(hints)
    label_table = None
    if hints.labels is not None:
        wanted = [*(name for table in tables for name in table.columns), labels.label_column]
        label_table = open_table(hints.labels, labels.to_parsing(), "labels", wanted)

    proposals = propose_tables(tables, hints, label_table.columns if label_table else ())
    events = _combined(proposals)
    log = read_events(events.source, events.to_schema(), events.to_parsing())

    examples = None
    label_lines = config_text.NO_LABELS
    if hints.has_labels:
        examples, label_lines = _draft_labels(labels, label_table, log, hints)
    unseen = unseen_shares(log, DomainTokenizer.fit(log, log.schema, holdout=examples))
    for warning in unseen_warnings(unseen):
        logger.warning(warning)
    lines = [
        *config_text.heading(log, hints.output or f"runs/{next(iter(proposals))}"),
        *config_text.events_section(proposals, log, unseen),
        *label_lines,
        *config_text.model_section(log),
    ]
    return "\n".join(lines) + "\n"


def _combined(proposals: Mapping[str, Proposal]) -> EventsConfig:
    first, *others = proposals.values()
    if not others:
        return EventsConfig(**first.to_keys())
    return EventsConfig(user=first.user, tables={name: each.to_keys() for name, each in proposals.items()})


def _given_labels(hints: Hints) -> LabelsConfig:
    keys = {key: value for key, value in hints.label_keys.items() if value}
    if hints.labels or hints.features:
        keys |= hints.parsing.model_dump(include=set(SHARED_WITH_LABELS), exclude_unset=True)
    return LabelsConfig(path=hints.labels, features=hints.features, column=hints.event_label, **keys)


def _draft_labels(config: LabelsConfig, table: Table | None, log: EventLog, hints: Hints) -> tuple[Examples, list[str]]:
    """The examples, and the lines of `labels` that give them."""
    if config.column is not None and log.parsing.tables:
        labelled = (each.name for each in log.sources if each.table.has(config.column) or each.table.parsing.id)
        config = config.replace(table=next(labelled, None))
    own: list[str] = []
    if table is not None:
        config, own = propose_columns(table, config, log, has_cutoffs=hints.label_keys.get("cutoff") != "")
    reserved = subject_of(config).reserved_columns(log)
    extra = None if config.features is None else open_table(config.features, config.to_parsing(), "labels", reserved)
    candidates = list(dict.fromkeys([*own, *other_columns(extra, reserved)]))
    examples = read_examples(None, log, config.replace(use_features=candidates))

    is_of_today = extra is not None and _is_undated(extra, examples, config, log)
    outcomes = why_outcomes(examples, candidates if is_of_today else own, config, log)
    features = [name for name in examples.features.columns if name not in outcomes]
    # A candidate item is one of the log's categories, however much it looks like a number.
    items = [name for name, field in log.schema.fields.items() if not field.is_numeric]
    codes = [name for name in items if name in features and examples.features.schema[name] == pl.Float64]
    config = config.replace(categorical_features=codes, time_format=examples.time_format)
    return examples, list(config_text.labels_section(config, examples, features, outcomes))


def _is_undated(features: Table, examples: Examples, config: LabelsConfig, log: EventLog) -> bool:
    """Whether a table of features has one row for each user, as of its export, although the examples have cutoffs."""
    keys = [config.cutoff, "cutoff", log.parsing.id]
    return examples.cutoffs[0] != NO_CUTOFF and not any(features.has(key) for key in keys if key)
