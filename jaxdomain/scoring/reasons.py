"""Why a score is what it is, by occlusion (Zeiler and Fergus, 2014): the score, minus the score without something.

A feature, or a group of summaries that say the same thing, is set to its median or its commonest value. Events are
taken out of the history, for the Transformer and the summaries alike. Trying each would cost a pass for each, so only
two sets are tried: the events of the last moment, and those that a bisection finds to have moved the score most.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from jaxdomain.batch import UNSEEN, Features
from jaxdomain.features.timelines import changes
from jaxdomain.ingest.names import quote
from jaxdomain.ingest.times import show
from jaxdomain.labels import Examples
from jaxdomain.schema import TABLE
from jaxdomain.scoring.predictor import Predictor
from jaxdomain.tables import EventLog, Shard

_BLOCK = 16_384  # examples at a time
_MAX_COPIED = 2_000_000  # events
_SHOWN_EVENTS = 3


class Reason(NamedTuple):
    text: str
    effect: float
    time: int | None = None
    """Of the events that it names."""


def reason_columns(reasons: list[list[Reason]], count: int) -> pl.DataFrame:
    """Null where an example has fewer."""
    columns = []
    for number in range(count):
        texts, effects = ([each[number][part] if number < len(each) else None for each in reasons] for part in (0, 1))
        columns += [
            pl.Series(f"reason_{number + 1}", texts, pl.String),
            pl.Series(f"effect_{number + 1}", effects, pl.Float64),
        ]
    return pl.DataFrame(columns)


def explain(model: Predictor, log: EventLog, examples: Examples, count: int) -> list[list[Reason]]:
    """Each example's largest reasons, for a log of one shard. With several classes, of the likeliest one's chance."""
    blocks = (examples.take(slice(start, start + _BLOCK)) for start in range(0, len(examples), _BLOCK))
    return [reasons for block in blocks for reasons in _Explainer(model, log, block).reasons(count)]


class _Explainer:
    def __init__(self, model: Predictor, log: EventLog, examples: Examples) -> None:
        assert model.saved.featurizer is not None
        self.model, self.log, self.examples, self.featurizer = model, log, examples, model.saved.featurizer
        (self.shard,) = log.shards()
        self.starts, self.ends = np.zeros((2, len(examples)), np.int64)
        known = np.flatnonzero(examples.users >= 0)
        self.starts[known], self.ends[known] = examples.locate(self.shard, known)
        self.raw = self.featurizer.compute(log, examples)
        self.features = self.featurizer.encode(self.raw)
        self.embeddings = model.embed_examples(log, examples)
        self.classes = (outputs := model.outputs(self.embeddings, self.features)).argmax(axis=1)
        self.scores = self._picked(outputs)

    def reasons(self, count: int) -> Iterator[list[Reason]]:
        groups = self.featurizer.groups
        spans = list(self._event_effects())
        effects = np.column_stack([*(each[0] for each in spans), *map(self._feature_effects, groups)])
        shown = [self._most_unusual(group) for group in groups]
        for row, order in enumerate(np.argsort(-np.abs(effects), axis=1, kind="stable")[:, :count].tolist()):
            reasons = []
            for place in (place for place in order if effects[row, place]):
                if place < len(spans):
                    start, end = int(spans[place][1][row]), int(spans[place][2][row])
                    reasons.append(Reason(self._events(start, end), effects[row, place], self.shard.times[start]))
                else:
                    group = place - len(spans)
                    reasons.append(Reason(self._feature(row, groups[group], shown[group][row]), effects[row, place]))
            yield reasons

    def _picked(self, outputs: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        assert self.model.saved.config.target is not None
        return self.model.saved.config.target.rescale(outputs[np.arange(len(outputs)), self.classes[rows]])

    def _score(self, log: EventLog, examples: Examples, rows: np.ndarray) -> np.ndarray:
        return self._picked(self.model.predict_partition(log, examples), rows)

    def _feature_effects(self, group: list[str]) -> np.ndarray:
        numeric, categorical = (each.copy() for each in self.features)
        for place, name in enumerate(self.featurizer.numeric_names):
            if name in group:  # tied values, as of a flag, put the median beside 0
                known = name in self.featurizer.given or ~np.isnan(numeric[:, place])  # a summary of nothing stays so
                np.copyto(
                    numeric[:, place], min(self.featurizer.scalers[name].scores, key=abs, default=np.nan), where=known
                )
        for place in np.flatnonzero(np.isin(self.featurizer.categorical_names, group)).tolist():
            categorical[:, place] = min(UNSEEN + 1, self.featurizer.cardinalities[place] - 1)
        changed = ~np.isclose(numeric, self.features.numeric, equal_nan=True).all(axis=1) | (
            categorical != self.features.categorical
        ).any(axis=1)
        return (
            self.scores - self._picked(self.model.outputs(self.embeddings, Features(numeric, categorical)))
        ) * changed

    def _event_effects(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Effects, with the start and the end of each example's events that have them."""
        if self.examples.are_events:  # it cannot be taken out, so what the Transformer makes of it is made typical
            typical = np.broadcast_to(self.model.backend.typical_embedding(), self.embeddings.shape)
            yield self.scores - self._picked(self.model.outputs(typical, self.features)), self.ends - 1, self.ends
            return
        moments = np.append(0, np.flatnonzero(changes(self.shard.times) | changes(self.shard.owners)))
        last = np.maximum(moments[np.maximum(moments.searchsorted(self.ends) - 1, 0)], self.starts)
        without_last = self._up_to(last, self.starts < self.ends, self.scores)
        starts, ends = self._bisect()
        yield (self.scores - without_last) * (starts < last), last, self.ends
        yield self.scores - self._without(starts, ends), starts, ends

    def _up_to(self, ends: np.ndarray, wanted: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The `wanted` scores, at the same cutoffs, from the events before these. Such histories still share rows."""
        scores, rows = others.copy(), np.flatnonzero(wanted)
        if len(rows):
            cut = dataclasses.replace(self.examples.take(rows), counts=(ends - self.starts)[rows])
            scores[rows] = self._score(self.log, cut, rows)
        return scores

    def _bisect(self) -> tuple[np.ndarray, np.ndarray]:
        """Follows the half over which the score moves more, down to one event or to some that share the move."""
        visit_length = self.model.saved.config.transformer.kind.visit_length
        visits = np.flatnonzero(changes(self.shard.times // (visit_length or 1)))
        low, high, is_open = self.starts.copy(), self.ends.copy(), self.ends - self.starts > 1
        before, after = self._up_to(low, is_open, self.scores), self.scores.copy()
        while is_open.any():
            first, stop = visits.searchsorted(low, "right"), visits.searchsorted(high)
            middle = np.where(first < stop, visits.take((first + stop) // 2, mode="clip"), (low + high) // 2)
            scores = self._up_to(middle, is_open, after)
            early, late = np.abs(scores - before), np.abs(after - scores)
            is_open &= (first < stop) | (np.minimum(early, late) < np.maximum(early, late) / 2)
            left, right = is_open & (early > late), is_open & (early <= late)
            high[left] = middle[left]
            after[left] = scores[left]
            low[right] = middle[right]
            before[right] = scores[right]
            is_open &= high - low > 1
        return low, high

    def _without(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The scores of histories that lack these events. Each example gets a copy of its own."""
        scores, wanted = self.scores.copy(), np.flatnonzero(starts < ends)
        lengths = self.ends - self.starts - (ends - starts)
        for rows in np.split(wanted, np.flatnonzero(np.diff(np.cumsum(lengths[wanted]) // _MAX_COPIED)) + 1):
            if len(rows):
                offsets = np.append(0, np.cumsum(lengths[rows]))
                events = np.arange(offsets[-1]) + np.repeat(self.starts[rows] - offsets[:-1], lengths[rows])
                events += np.repeat((ends - starts)[rows], lengths[rows]) * (
                    events >= np.repeat(starts[rows], lengths[rows])
                )
                fields = self.shard.fields[events] if len(events) else self.shard.fields.clear()
                log = self.log.with_shards([Shard(0, offsets, self.shard.times[events], fields)])
                scores[rows] = self._score(
                    log, dataclasses.replace(self.examples.take(rows), users=np.arange(len(rows))), rows
                )
        return scores

    def _most_unusual(self, group: list[str]) -> np.ndarray:
        """Which of the group stands for it in each example. Of two that are nearly as unusual, the plainer does."""
        places = {name: place for place, name in enumerate(self.featurizer.numeric_names)}
        sizes = [
            np.abs(self.features.numeric[:, places[name]]) if name in places else self.scores * 0 for name in group
        ]
        return np.nan_to_num(np.column_stack(sizes) - np.linspace(0, 0.5, len(group))[None], nan=-1).argmax(axis=1)

    def _feature(self, row: int, group: list[str], shown: int) -> str:
        name, alike = group[shown], f" (and {len(group) - 1} like it)" * (len(group) > 1)
        source = self.featurizer.sources.get(name)
        own = self.examples.are_events and source in self.shard.fields.columns
        start = (
            f"{source} is {_value(self.shard.fields.get_column(source)[int(self.ends[row]) - 1])}; "
            if own and source
            else ""
        )
        return f"{start}{name} is {_value(self.raw.get_column(name)[row])}{alike}"

    def _events(self, start: int, end: int) -> str:
        def fields(event: int) -> str:
            values = {
                name: value for name, value in self.shard.fields.row(event, named=True).items() if value is not None
            }
            table = values.pop(TABLE) if self.log.parsing.tables else ""
            listed = ", ".join(f"{name.removeprefix(table + '.')} {_value(value)}" for name, value in values.items())
            return f"{table} ({listed})" if table else listed

        count, shown = end - start, range(start, min(end, start + _SHOWN_EVENTS))
        when = show(self.shard.times[start]) + " UTC" * self.log.zoned
        more = f"; and {count - len(shown)} more" * (count > len(shown))
        return f"{'event' if count == 1 else f'{count} events'} of {when}: {'; '.join(map(fields, shown))}{more}"


def _value(value: float | str | None) -> str:
    if isinstance(value, float):
        return f"{value:.2f}".removesuffix(".00") if abs(value) >= 1 else f"{value:.3g}"
    return "missing" if value is None else quote(value)
