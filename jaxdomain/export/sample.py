"""Made-up inputs on which the two frameworks are compared. An export has no data at hand."""

from typing import NamedTuple, Self

import numpy as np

from jaxdomain.batch import BOS, PAD, SEP, Features, Tokens
from jaxdomain.features import Featurizer
from jaxdomain.histories import Histories
from jaxdomain.rows.windows import Windowing, WindowRows
from jaxdomain.saved import SavedModel
from jaxdomain.tokenizer import DomainTokenizer

_MAX_LENGTH = 128
_SOME_TIME = 1_700_000_000_000_000


class Sample(NamedTuple):
    """Rows for the stock model: a full one, and one with an empty history, a short one and padding. And examples."""

    tokens: Tokens
    rows: WindowRows
    features: Features | None

    @classmethod
    def of(cls, saved: SavedModel) -> Self:
        rng, length = np.random.default_rng(0), min(saved.config.transformer.context, _MAX_LENGTH)
        tokens = _tokens(rng, saved.tokenizer, length)
        rows = _examples(rng, saved, tokens.input_ids[0])
        features = None if saved.featurizer is None else _features(rng, saved.featurizer, len(rows.windows.starts))
        return cls(tokens, rows, features)


def _examples(rng: np.random.Generator, saved: SavedModel, history: np.ndarray) -> WindowRows:
    """Makes an example after each event of a history, some of which share a visit, and one with no events."""
    shape, num_events = saved.config.transformer, len(history) - 1
    mean_gap = shape.kind.visit_length / 2 or shape.kind.span / num_events
    times = _SOME_TIME + np.cumsum(1 + rng.exponential(mean_gap, num_events).astype(np.int64))
    histories = Histories(
        tokens=history,
        starts=np.array([0, num_events + 1]),
        offsets=np.array([0, num_events]),
        times=times,
        ends=np.arange(num_events) + 2,
        values=np.column_stack([rng.standard_normal((num_events, shape.kind.num_numbers)), rng.random(num_events)]),
    )
    limits = np.append(times, times[-1] + int(mean_gap) + 1)
    return Windowing(max_length=len(history)).rows(histories, shape.anchoring, np.zeros(len(limits), int), limits)


def _tokens(rng: np.random.Generator, tokenizer: DomainTokenizer, length: int) -> Tokens:
    segment_ids, positions = np.zeros((2, 2, length), np.int32)
    segment_ids[0], positions[0] = 1, np.arange(length)
    segment_ids[1, 0], segment_ids[1, 1 : 1 + length // 2] = 1, 2
    positions[1, 1 : 1 + length // 2] = np.arange(length // 2)

    ranges = [(SEP, tokenizer.vocab_size)]
    if tokenizer.layout == "event":
        ranges = [(max(part.start, SEP), part.stop) for part in tokenizer.parts]
    fields = []
    for (start, stop), slots in zip(ranges, tokenizer.field_slots, strict=True):
        filled = np.arange(slots) <= rng.integers(slots, size=(2, length, 1))
        fields.append(np.where(filled, rng.integers(start, stop, (2, length, slots)), PAD))
    input_ids = np.concatenate(fields, axis=-1, dtype=np.int32)
    input_ids[positions == 0] = PAD
    input_ids[(positions == 0) & (segment_ids > 0), 0] = BOS
    return Tokens(input_ids, segment_ids, positions)


def _features(rng: np.random.Generator, featurizer: Featurizer, num_examples: int) -> Features:
    numeric = rng.standard_normal((num_examples, len(featurizer.scalers)), np.float32).clip(-3, 3)
    numeric[rng.random(numeric.shape) < 0.1] = np.nan
    categorical = rng.random((num_examples, len(featurizer.cardinalities))) * featurizer.cardinalities
    return Features(numeric, categorical.astype(np.int32))
