"""Made-up inputs on which the two frameworks are compared. An export has no data at hand."""

from typing import NamedTuple, Self

import numpy as np

from jaxdomain.batch import BOS, PAD, SEP, Features, Tokens
from jaxdomain.features import Featurizer
from jaxdomain.saved import SavedModel
from jaxdomain.tokenizer import DomainTokenizer

_MAX_LENGTH = 128


class Sample(NamedTuple):
    """A full row, and one with an empty history, a short one and padding. Each filled position is an example."""

    tokens: Tokens
    features: Features | None

    @classmethod
    def of(cls, saved: SavedModel) -> Self:
        rng, length = np.random.default_rng(0), min(saved.config.transformer.context, _MAX_LENGTH)
        tokens = _tokens(rng, saved.tokenizer, length)
        num_examples = np.count_nonzero(tokens.segment_ids)
        return cls(tokens, None if saved.featurizer is None else _features(rng, saved.featurizer, int(num_examples)))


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
