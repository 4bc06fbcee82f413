"""`jaxdomain init`: a commented config for a log, sized to the data and the machine."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl
import yaml

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.model import ModelConfig
from jaxdomain.config.presets import Preset
from jaxdomain.config.tables import EventsConfig, Parsing
from jaxdomain.drafting.label_columns import propose_columns
from jaxdomain.drafting.proposal import Proposal
from jaxdomain.drafting.several_tables import propose_tables
from jaxdomain.errors import InputError
from jaxdomain.ingest.times import show
from jaxdomain.labels import Examples, read_examples
from jaxdomain.tables import EventLog, read_events
from jaxdomain.tokenizer import DomainTokenizer
from jaxdomain.tokenizer.unseen import unseen_shares, unseen_warnings
from jaxdomain.workflows.inputs import fit_target

logger = logging.getLogger(__name__)

_ENOUGH_EVENTS: dict[Preset, int] = {"330m-wide": 2_000_000_000, "24m-wide": 100_000_000, "small": 2_000_000}
_NO_LABELS = """\
# Without labels, `run` pre-trains a model for `forecast`, `surprise` and `embed`. Labels can be made from the log:
# labels:
#   rule: {target: no_event, every: 1mo, active_within: 90d}
#   horizon: 28d"""


def propose_config(
    *events: str,
    parsing: Parsing,
    labels: str | None = None,
    features: str | None = None,
    user: str | None = None,
    time: str | None = None,
    output: str | None = None,
    event_label: str | None = None,
    columns: Mapping[str, str] = {},
) -> str:
    """The config's text. All tables are read in full, so that whatever would stop `run` stops this instead.

    `columns` holds the keys of `labels` that name columns. An empty `cutoff` says that there is none.
    """
    if columns and labels is None and (event_label is None or columns.keys() != {"split"}):
        raise InputError("--label, --cutoff, --split and --label-user name columns of a label table. Give --labels.")
    if features is not None and labels is None and event_label is None:
        raise InputError("--features needs --labels or --event-label: features belong to labelled examples.")
    proposals = propose_tables(
        events,
        user,
        time,
        parsing,
        labels=labels,
        event_label=event_label,
        split=None if labels else columns.get("split"),
    )
    source = _combined(proposals)
    log = read_events(source.source, source.to_schema(), source.to_parsing())
    name = next(iter(proposals))
    lines = [
        f"# {log.num_events:,} events of {len(log.users):,} users. Check this file, then: jaxdomain run FILE",
        f"# The log runs from {show(log.start)} to {show(log.end)}.",
        _line(0, "output", output or f"runs/{name}"),
    ]
    examples, label_lines = None, [_NO_LABELS]
    if labels is not None or event_label is not None:
        # What the flags say of the log's spelling is the only way to settle the label table's.
        spelling = parsing.model_dump(include={"encoding", "decimal", "time_format"}, exclude_unset=True)
        config = LabelsConfig(
            path=labels, features=features, column=event_label, **spelling if labels or features else {}
        )
        config = config.replace(**{key: name for key, name in columns.items() if name})
        if event_label is not None and source.tables:
            labelled = (each.name for each in log.sources if each.table.has(event_label) or each.table.parsing.id)
            config = config.replace(table=next(labelled, None))
        if labels is not None:
            config = propose_columns(config, log, has_cutoffs=columns.get("cutoff") != "")
        examples = read_examples(None, log, config)
        # A candidate item is one of the log's categories, however much it looks like a number.
        items = [name for name, field in log.schema.fields.items() if not field.is_numeric]
        if codes := [name for name in items if examples.features.schema.get(name) == pl.Float64]:
            config = config.replace(categorical_features=codes)
        label_lines = list(_labels(config, examples))
    unseen = unseen_shares(log, DomainTokenizer.fit(log, log.schema, holdout=examples))
    for warning in unseen_warnings(unseen):
        logger.warning(warning)
    return "\n".join([*lines, *_events(proposals, log, unseen), *label_lines, *_sizes(log)]) + "\n"


def _combined(proposals: Mapping[str, Proposal]) -> EventsConfig:
    first, *others = (each.events for each in proposals.values())
    tables = {name: each.events.model_dump(exclude_defaults=True) for name, each in proposals.items()}
    return EventsConfig(user=first.user, tables=tables) if others else first


def _events(proposals: Mapping[str, Proposal], log: EventLog, unseen: dict[str, float]) -> Iterator[str]:
    yield "events:"
    if log.parsing.tables:
        yield _line(1, "user", log.schema.user)
        yield "  tables:"
    for source, proposal in zip(log.sources, proposals.values(), strict=True):
        depth, schema, reasons = 3 if source.name else 1, source.schema, proposal.reasons
        yield from [f"    {_scalar(source.name)}:"] if source.name else []
        yield _line(depth, "path", proposal.events.path)
        for key, value in source.table.parsing.model_dump(mode="json", exclude_defaults=True).items():
            yield _line(depth, key, value, "its values must have been known at each event" if key == "join" else None)
        yield _line(depth, "user", schema.user, reasons.get(schema.user))
        yield _line(depth, "time", schema.time, reasons.get(schema.time))
        yield "  " * depth + ("fields:" if schema.fields else "fields: {}")
        for name, field in schema.fields.items():
            share = unseen.get(f"{source.name}.{name}" if source.name else name)
            reason = reasons[name] + ("" if share is None else f"; {share:.1%} unseen")
            yield _line(depth + 1, name, field.model_dump() if field.per else field.type, reason)
        for name, reason in proposal.left_out.items():
            yield f"{'  ' * depth}  # {_scalar(name)} is left out: {_comment(reason)}"


def _labels(config: LabelsConfig, examples: Examples) -> Iterator[str]:
    target = fit_target(examples, config)
    yield "labels:"
    for key, value in (
        config.replace(time_format=examples.time_format).model_dump(mode="json", exclude_defaults=True).items()
    ):
        yield _line(1, key, value)
    yield _line(1, "task", target.task, f"{len(examples):,} examples")
    if isinstance(target.positive, str):
        yield _line(1, "positive", target.positive, f"the class whose chance is scored, not {target.classes[0]!r}")
    yield from (f"  # {_comment(note)}" for note in examples.notes)
    if examples.features.width:
        yield "  use_features:  # Remove any that is not known at the cutoff: an outcome here gives the label away."
        yield from (f"    - {_scalar(name)}" for name in examples.features.columns)


def _sizes(log: EventLog) -> Iterator[str]:
    import jax

    on_cpu, count = jax.default_backend() == "cpu", jax.device_count()
    larger = (preset for preset, enough in _ENOUGH_EVENTS.items() if log.num_events >= enough and not on_cpu)
    preset: Preset = next(larger, "tiny")
    longest = max(int(np.diff(shard.offsets).max()) for shard in log.shards()) + 1
    context = min(ModelConfig(preset=preset).to_transformer(1).context, max(1 << (longest - 1).bit_length(), 16))
    yield "model:"
    yield _line(1, "preset", preset, f"for this many events on {count} x {jax.devices()[0].device_kind}")
    yield _line(
        1,
        "context",
        context,
        f"events or visits that the Transformer sees; the longest history has {longest - 1:,} events",
    )
    if context > 512:
        yield "# `jaxdomain plan` says whether this fits a TPU, and with how many rows at a time."
    yield "# Each stage sizes its batch and steps from the data. `jaxdomain run --help` lists every key."


def _line(depth: int, key: str, value: Any, comment: str | None = None) -> str:
    return f"{'  ' * depth}{_scalar(key)}: {_scalar(value)}" + (f"  # {_comment(comment)}" if comment else "")


def _scalar(value: Any) -> str:
    """One line of YAML that reads back as this value, whatever a column's name holds."""
    style = '"' if isinstance(value, str) and not value.isprintable() else None
    text = yaml.safe_dump(
        [value], default_flow_style=True, default_style=style, allow_unicode=True, width=math.inf, sort_keys=False
    )
    return text.strip()[1:-1]


def _comment(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
