"""The lines of the config that `init` prints, with its reasons as comments."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.model import ModelConfig
from jaxdomain.config.presets import Preset
from jaxdomain.drafting.proposal import Proposal
from jaxdomain.ingest.times import show
from jaxdomain.labels import Examples, subject_of
from jaxdomain.schema import Field
from jaxdomain.tables import EventLog
from jaxdomain.tables.sources import Source
from jaxdomain.tasks import fit_task

NO_LABELS = [
    "# Without labels, `run` pre-trains for `recommend`, `forecast`, `surprise` and `embed`. The log can give labels:",
    "# labels:",
    "#   rule: {target: no_event, every: 1mo, active_within: 90d}",
    "#   horizon: 28d",
]

_ENOUGH_EVENTS: dict[Preset, int] = {"330m-wide": 2_000_000_000, "24m-wide": 100_000_000, "small": 2_000_000}


def heading(log: EventLog, output: str) -> Iterator[str]:
    yield f"# {log.num_events:,} events of {len(log.users):,} users. Check this file, then: jaxdomain run FILE"
    yield f"# The log runs from {show(log.start)} to {show(log.end)}."
    yield _line("output", output)


def events_section(proposals: Mapping[str, Proposal], log: EventLog, unseen: Mapping[str, float]) -> Iterator[str]:
    """`unseen` has, for each category, the share of its values that get no token of their own."""
    yield "events:"
    if log.parsing.tables:
        yield from _indented([_line("user", log.schema.user), "tables:"])
    for source, proposal in zip(log.sources, proposals.values(), strict=True):
        lines = list(_table(source, proposal, unseen))
        if source.name:
            lines = _indented([f"{_scalar(source.name)}:", *_indented(lines)])
        yield from _indented(lines)


def _table(source: Source, proposal: Proposal, unseen: Mapping[str, float]) -> Iterator[str]:
    yield _line("path", proposal.path)
    for key, value in source.table.parsing.model_dump(mode="json", exclude_defaults=True, exclude={"join"}).items():
        yield _line(key, value)
    yield from _joins(proposal)
    yield _line("user", proposal.user, proposal.reasons.get(proposal.user))
    yield _line("time", proposal.time, proposal.reasons.get(proposal.time))

    lines = []
    for name, field in proposal.fields.items():
        share = unseen.get(f"{source.name}.{name}" if source.name else name)
        reason = proposal.reasons[name] if share is None else f"{proposal.reasons[name]}; {share:.1%} unseen"
        lines.append(_field(name, field, reason))
    lines += [f"# {_field(name, field, proposal.reasons[name])}" for name, field in proposal.withheld.items()]
    if proposal.withheld:
        lines.append("# To use those that never change, name them with init's --unchanging, or uncomment them.")
    lines += [f"# {_scalar(name)} is left out: {_comment(reason)}" for name, reason in proposal.left_out.items()]
    yield "fields:" if proposal.fields else "# fields:"
    yield from _indented(lines)


def _joins(proposal: Proposal) -> Iterator[str]:
    """The joins that the fields need, and as comments those that only the withheld fields need."""
    joins = [join.model_dump(mode="json", exclude_defaults=True) for join in proposal.parsing.join]
    spare = [join.model_dump(mode="json", exclude_defaults=True) for join in proposal.spare_joins]
    if joins:
        yield "join:  # their values must have been known at each event"
        yield from _indented([f"- {_scalar(join)}" for join in joins])
        yield from _indented([f"# - {_scalar(join)}  # for the fields that are commented out" for join in spare])
    elif spare:
        yield f"# {_line('join', spare, 'for the fields that are commented out')}"


def _field(name: str, field: Field, reason: str) -> str:
    return _line(name, field.model_dump() if field.per else field.type, reason)


def labels_section(
    config: LabelsConfig, examples: Examples, features: Sequence[str], outcomes: Mapping[str, str]
) -> Iterator[str]:
    """`outcomes` are the columns that are no `features` since they may be outcomes, each with its reason."""
    assert examples.labels is not None
    task = fit_task(examples.labels, examples.splits == "train", config)
    keys = config.model_dump(mode="json", exclude_defaults=True, exclude={"task"})
    lines = [_line(key, value) for key, value in keys.items()]
    lines.append(_line("task", task.task, f"{len(examples):,} examples"))
    if isinstance(task.positive, str):
        lines.append(_line("positive", task.positive, f"the class whose chance is scored, not {task.classes[0]!r}"))
    if config.horizon is None and subject_of(config).takes_cutoffs:
        lines.append("# horizon: 28d  # how far a label looks ahead, so that no label reaches into a later split")
    lines += [f"# {_comment(note)}" for note in examples.notes]
    if features:
        lines.append("use_features:  # Remove any that is not known at the cutoff: an outcome gives the label away.")
    elif outcomes:
        lines.append("# use_features:  # Add only those that are known at the cutoff.")
    lines += _indented([f"- {_scalar(name)}" for name in features])
    lines += _indented([f"# - {_scalar(name)}  # left out: {reason}" for name, reason in outcomes.items()])
    yield "labels:"
    yield from _indented(lines)


def choose_preset(num_events: int, platform: str) -> Preset:
    """The largest model that so many events can train. A CPU always gets the smallest."""
    large_enough = (preset for preset, enough in _ENOUGH_EVENTS.items() if num_events >= enough)
    return "tiny" if platform == "cpu" else next(large_enough, "tiny")


def model_section(log: EventLog) -> Iterator[str]:
    import jax

    preset = choose_preset(log.num_events, jax.default_backend())
    longest = int(log.counts.max())
    fitting_context = max(1 << longest.bit_length(), 16)
    preset_context = ModelConfig(preset=preset).to_transformer(1).context
    context = min(preset_context, fitting_context)
    machine = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    lines = [_line("preset", preset, f"for this many events on {machine}")]
    if context < preset_context:  # written out, the preset's own would cap a larger preset
        why = f"events or visits that the Transformer sees; the longest history has {longest:,} events"
        lines.append(_line("context", context, why))
    yield "model:"
    yield from _indented(lines)
    if context > 512:
        yield "# `jaxdomain plan` says whether this fits an accelerator, and with how many rows at a time."
    yield "# Each stage sizes its batch and steps from the data. `jaxdomain run --help` lists every key."


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _line(key: str, value: Any, comment: str | None = None) -> str:
    line = f"{_scalar(key)}: {_scalar(value)}"
    return f"{line}  # {_comment(comment)}" if comment else line


def _scalar(value: Any) -> str:
    """One line of YAML that reads back as this value, whatever a column's name holds."""
    style = '"' if isinstance(value, str) and not value.isprintable() else None
    text = yaml.safe_dump(
        [value], default_flow_style=True, default_style=style, allow_unicode=True, width=math.inf, sort_keys=False
    )
    return text.strip()[1:-1]


def _comment(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
