"""Made-up inputs on which the two frameworks are compared. An export has no data at hand."""

from typing import NamedTuple, Self

import numpy as np

from jaxdomain.batch import BOS, PAD, SEP, Features, Tokens
from jaxdomain.saved import SavedModel

_MAX_LENGTH = 128


class Sample(NamedTuple):
    """A full row, and one with an empty history, a short one and padding. Each filled position is an example."""

    tokens: Tokens
    features: Features | None

    @classmethod
    def of(cls, saved: SavedModel) -> Self:
        rng, length = np.random.default_rng(0), min(saved.config.transformer.context, _MAX_LENGTH)
        segment_ids, positions = np.zeros((2, 2, length), np.int32)
        segment_ids[0], positions[0] = 1, np.arange(length)
        segment_ids[1, 0], segment_ids[1, 1 : 1 + length // 2] = 1, 2
        positions[1, 1 : 1 + length // 2] = np.arange(length // 2)

        tokenizer = saved.tokenizer
        ranges = [(max(part.start, SEP), part.stop) for part in tokenizer.parts]
        fields = []
        for (start, stop), slots in zip(
            ranges if tokenizer.layout == "event" else [(SEP, tokenizer.vocab_size)], tokenizer.field_slots, strict=True
        ):
            filled = np.arange(slots) <= rng.integers(slots, size=(2, length, 1))
            fields.append(np.where(filled, rng.integers(start, stop, (2, length, slots)), PAD))
        input_ids = np.concatenate(fields, axis=-1, dtype=np.int32)
        input_ids[positions == 0] = PAD
        input_ids[(positions == 0) & (segment_ids > 0), 0] = BOS

        tokens, count = Tokens(input_ids, segment_ids, positions), np.count_nonzero(segment_ids)
        if (featurizer := saved.featurizer) is None:
            return cls(tokens, None)
        numeric = rng.standard_normal((count, len(featurizer.scalers)), np.float32).clip(-3, 3)
        numeric[rng.random(numeric.shape) < 0.1] = np.nan
        categorical = rng.random((count, len(featurizer.cardinalities))) * featurizer.cardinalities
        return cls(tokens, Features(numeric, categorical.astype(np.int32)))
