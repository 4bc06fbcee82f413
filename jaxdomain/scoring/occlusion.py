"""Effects by occlusion (Zeiler and Fergus, 2014): a score, minus the score without something.

A feature, or a group of summaries that say the same thing, is set to its median or its commonest value. Events are
taken out of the history, for the Transformer and the summaries alike. Trying each would cost a pass for each, so only
two sets are tried: the events of the last moment, and those that a bisection finds to have moved the score most.
"""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxdomain.batch import FIRST_VALUE, Features
from jaxdomain.features.timelines import changes
from jaxdomain.labels import Examples
from jaxdomain.scoring.predictor import Predictor
from jaxdomain.tables import EventLog, Shard

_MAX_COPIED = 2_000_000  # events


class Spans(NamedTuple):
    """For each example, the shard's events from `starts` up to `ends`."""

    starts: np.ndarray
    ends: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts


class EventEffects(NamedTuple):
    """For each example, some of its events and their effect."""

    events: Spans
    effects: np.ndarray


class Occlusion:
    """The examples of a log of one shard, scored. With several classes, a score is the likeliest one's chance.

    Attributes:
        histories: The events that each example sees.
        raw_features: The examples' features, which `features` encodes.
    """

    def __init__(self, predictor: Predictor, log: EventLog, examples: Examples) -> None:
        featurizer, task = predictor.saved.featurizer, predictor.saved.config.target
        assert featurizer is not None and task is not None
        self.predictor = predictor
        self.featurizer = featurizer
        self.task = task
        self.log = log
        self.examples = examples
        (self.shard,) = log.shards()

        starts, ends = np.zeros((2, len(examples)), np.int64)
        known = np.flatnonzero(examples.users >= 0)
        starts[known], ends[known] = examples.locate(self.shard, known)
        self.histories = Spans(starts, ends)

        self.raw_features = featurizer.compute(log, examples)
        self.features = featurizer.encode(self.raw_features)
        self.embeddings = predictor.embed_examples(log, examples)
        outputs = predictor.outputs(self.embeddings, self.features)
        self.classes = outputs.argmax(axis=1)
        self.scores = self._scores_of(outputs)

    def of_features(self, names: Collection[str]) -> np.ndarray:
        """The effect of these features together on each example."""
        featurizer = self.featurizer
        numeric = self.features.numeric.copy()
        for place, name in enumerate(featurizer.numeric_names):
            if name in names:
                # Tied values, as of a flag, put the median beside 0. A summary of no events stays missing.
                median = min(featurizer.scalers[name].scores, key=abs, default=np.nan)
                is_replaced = name in featurizer.given or ~np.isnan(numeric[:, place])
                np.copyto(numeric[:, place], median, where=is_replaced)
        categorical = self.features.categorical.copy()
        for place, name in enumerate(featurizer.categorical_names):
            if name in names:
                categorical[:, place] = min(FIRST_VALUE, featurizer.cardinalities[place] - 1)  # the commonest

        same_numbers = np.isclose(numeric, self.features.numeric, equal_nan=True).all(axis=1)
        same_categories = (categorical == self.features.categorical).all(axis=1)
        outputs = self.predictor.outputs(self.embeddings, Features(numeric, categorical))
        return np.where(same_numbers & same_categories, 0, self.scores - self._scores_of(outputs))

    def of_own_event(self) -> EventEffects:
        """For examples that are events. One cannot be taken out, so the Transformer's reading of it is made typical."""
        typical = np.broadcast_to(self.predictor.backend.typical_embedding(), self.embeddings.shape)
        effects = self.scores - self._scores_of(self.predictor.outputs(typical, self.features))
        return EventEffects(Spans(self.histories.ends - 1, self.histories.ends), effects)

    def of_earlier_events(self) -> list[EventEffects]:
        """For users at cutoffs: the events of the last moment, and those that moved the score most."""
        starts, ends = self.histories
        moments = np.append(0, np.flatnonzero(changes(self.shard.times) | changes(self.shard.owners)))
        last_moment = np.maximum(moments[np.maximum(moments.searchsorted(ends) - 1, 0)], starts)
        last_effects = self.scores - self._scores_before(last_moment, starts < ends, self.scores)
        decisive = self._bisect()
        are_the_same = decisive.starts >= last_moment
        return [
            EventEffects(Spans(last_moment, ends), np.where(are_the_same, 0, last_effects)),
            EventEffects(decisive, self.scores - self._scores_without(decisive)),
        ]

    def _bisect(self) -> Spans:
        """Follows the half over which the score moves more, down to one event or to some that share the move."""
        visit_length = self.predictor.saved.config.transformer.kind.visit_length
        visits = np.flatnonzero(changes(self.shard.times // (visit_length or 1)))
        low, high = (each.copy() for each in self.histories)
        is_open = high - low > 1
        at_low = self._scores_before(low, is_open, self.scores)
        at_high = self.scores.copy()
        while is_open.any():
            first_visit = visits.searchsorted(low, "right")
            end_visit = visits.searchsorted(high)
            spans_visits = first_visit < end_visit
            middle_visit = visits.take((first_visit + end_visit) // 2, mode="clip")
            middle = np.where(spans_visits, middle_visit, (low + high) // 2)

            at_middle = self._scores_before(middle, is_open, at_high)
            early = np.abs(at_middle - at_low)
            late = np.abs(at_high - at_middle)
            one_half_leads = np.minimum(early, late) < np.maximum(early, late) / 2
            is_open &= spans_visits | one_half_leads

            left = is_open & (early > late)
            high[left] = middle[left]
            at_high[left] = at_middle[left]
            right = is_open & (early <= late)
            low[right] = middle[right]
            at_low[right] = at_middle[right]
            is_open &= high - low > 1
        return Spans(low, high)

    def _scores_before(self, ends: np.ndarray, wanted: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The `wanted` scores, at the same cutoffs, from the events before these. Such histories still share rows."""
        scores = others.copy()
        rows = np.flatnonzero(wanted)
        if len(rows):
            cut = dataclasses.replace(self.examples.take(rows), counts=(ends - self.histories.starts)[rows])
            scores[rows] = self._scores_of(self.predictor.predict_partition(self.log, cut), rows)
        return scores

    def _scores_without(self, removed: Spans) -> np.ndarray:
        """The scores of histories that lack these events. Each example gets a copy of its own."""
        scores = self.scores.copy()
        wanted = np.flatnonzero(removed.lengths > 0)
        blocks = np.cumsum((self.histories.lengths - removed.lengths)[wanted]) // _MAX_COPIED
        for block in np.unique(blocks):
            rows = wanted[blocks == block]
            log = self.log.with_shards([self._copies(rows, removed)])
            examples = dataclasses.replace(self.examples.take(rows), users=np.arange(len(rows)))
            scores[rows] = self._scores_of(self.predictor.predict_partition(log, examples), rows)
        return scores

    def _copies(self, rows: np.ndarray, removed: Spans) -> Shard:
        """A shard with a user for each of these examples, whose history lacks the `removed` events."""
        lengths = (self.histories.lengths - removed.lengths)[rows]
        offsets = np.append(0, np.cumsum(lengths))
        owners = np.repeat(rows, lengths)
        events = self.histories.starts[owners] + np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
        events += np.where(events >= removed.starts[owners], removed.lengths[owners], 0)
        fields = self.shard.fields[events] if len(events) else self.shard.fields.clear()
        return Shard(0, offsets, self.shard.times[events], fields)

    def _scores_of(self, outputs: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """From the outputs of these examples, the score of the class that each was given."""
        return self.task.rescale(outputs[np.arange(len(outputs)), self.classes[rows]])
