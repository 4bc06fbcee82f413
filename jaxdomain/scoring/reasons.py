"""Why a score is what it is: the largest effects of `occlusion`, in words."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from jaxdomain.ingest.names import quote
from jaxdomain.ingest.times import show
from jaxdomain.labels import Examples
from jaxdomain.schema import TABLE
from jaxdomain.scoring.occlusion import EventEffects, Occlusion
from jaxdomain.scoring.predictor import Predictor
from jaxdomain.tables import EventLog

_BLOCK = 16_384  # examples at a time
_SHOWN_EVENTS = 3


class Reason(NamedTuple):
    """Something that moved a score, and the score minus the score without it."""

    text: str
    effect: float
    time: int | None = None
    """The time of the events that it names, if any."""


class _Candidate(NamedTuple):
    """Something that may be a reason: its effect on each example, and how to put it into words for one."""

    effects: np.ndarray
    describe: Callable[[int], Reason]


def explain(predictor: Predictor, log: EventLog, examples: Examples, count: int) -> list[list[Reason]]:
    """Each example's largest reasons, for a log of one shard. With several classes, of the likeliest one's chance."""
    reasons: list[list[Reason]] = []
    for start in range(0, len(examples), _BLOCK):
        occlusion = Occlusion(predictor, log, examples.take(slice(start, start + _BLOCK)))
        reasons += _largest(_candidates(occlusion), count)
    return reasons


def reason_columns(reasons: Sequence[Sequence[Reason]], count: int) -> pl.DataFrame:
    """The columns `reason_1`, `effect_1` and so on, which are null where an example has fewer."""
    columns = []
    for rank in range(count):
        ranked = [own[rank] if rank < len(own) else None for own in reasons]
        columns.append(pl.Series(f"reason_{rank + 1}", [each and each.text for each in ranked], pl.String))
        columns.append(pl.Series(f"effect_{rank + 1}", [each and each.effect for each in ranked], pl.Float64))
    return pl.DataFrame(columns)


def _largest(candidates: Sequence[_Candidate], count: int) -> Iterator[list[Reason]]:
    sizes = np.abs(np.column_stack([candidate.effects for candidate in candidates]))
    for row, order in enumerate(np.argsort(-sizes, axis=1, kind="stable")[:, :count].tolist()):
        yield [candidates[number].describe(row) for number in order if sizes[row, number]]


def _candidates(occlusion: Occlusion) -> list[_Candidate]:
    are_events = occlusion.examples.are_events
    of_events = [occlusion.of_own_event()] if are_events else occlusion.of_earlier_events()
    candidates = [_Candidate(each.effects, functools.partial(_event_reason, occlusion, each)) for each in of_events]
    candidates += [_feature_candidate(occlusion, group, are_events) for group in occlusion.featurizer.groups]
    return candidates


def _feature_candidate(occlusion: Occlusion, group: Sequence[str], shows_own_value: bool) -> _Candidate:
    """A group goes by its most unusual feature. An example that is an event shows its own value of the field too."""
    effects = occlusion.of_features(group)
    shown = _most_unusual(occlusion, group)
    fields = occlusion.shard.fields

    def describe(row: int) -> Reason:
        name = group[shown[row]]
        text = f"{name} is {_spell(occlusion.raw_features.get_column(name)[row])}"
        if len(group) > 1:
            text += f" (and {len(group) - 1} like it)"
        source = occlusion.featurizer.sources.get(name)
        if shows_own_value and source is not None and source in fields.columns:
            value = fields.get_column(source)[int(occlusion.histories.ends[row]) - 1]
            text = f"{source} is {_spell(value)}; {text}"
        return Reason(text, effects[row])

    return _Candidate(effects, describe)


def _most_unusual(occlusion: Occlusion, group: Sequence[str]) -> np.ndarray:
    """Which of the group stands for it in each example. Of two that are nearly as unusual, the plainer does."""
    places = {name: place for place, name in enumerate(occlusion.featurizer.numeric_names)}
    sizes = np.zeros((len(occlusion.examples), len(group)))
    for number, name in enumerate(group):
        if name in places:
            sizes[:, number] = np.abs(occlusion.features.numeric[:, places[name]])
    handicaps = np.linspace(0, 0.5, len(group))  # a group lists its plainest features first
    return np.nan_to_num(sizes - handicaps[None], nan=-1).argmax(axis=1)


def _event_reason(occlusion: Occlusion, found: EventEffects, row: int) -> Reason:
    start = int(found.events.starts[row])
    count = int(found.events.ends[row]) - start
    time = occlusion.shard.times[start]
    when = f"{show(time)} UTC" if occlusion.log.zoned else show(time)
    events = [_spell_event(occlusion, start + number) for number in range(min(count, _SHOWN_EVENTS))]
    if count > _SHOWN_EVENTS:
        events.append(f"and {count - _SHOWN_EVENTS} more")
    what = "event" if count == 1 else f"{count} events"
    return Reason(f"{what} of {when}: {'; '.join(events)}", found.effects[row], time)


def _spell_event(occlusion: Occlusion, event: int) -> str:
    row = occlusion.shard.fields.row(event, named=True)
    values = {name: value for name, value in row.items() if value is not None}
    table = values.pop(TABLE) if occlusion.log.parsing.tables else ""
    listed = ", ".join(f"{name.removeprefix(table + '.')} {_spell(value)}" for name, value in values.items())
    return f"{table} ({listed})" if table else listed


def _spell(value: float | str | None) -> str:
    if isinstance(value, float):
        return f"{value:.2f}".removesuffix(".00") if abs(value) >= 1 else f"{value:.3g}"
    return "missing" if value is None else quote(value)
