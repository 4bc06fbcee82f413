"""Arranges the encoders' ids into histories: one position an event, or one a token."""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxdomain.batch import BOS, PAD, SEP, Part
from jaxdomain.histories import Histories
from jaxdomain.tables import Shard
from jaxdomain.tokenizer.encoders import Pieces

Columns = Iterable[tuple[Part, np.ndarray | Pieces]]


def event_layout(shard: Shard, columns: Columns, num_slots: int, dtype: np.dtype) -> Histories:
    """A part takes its slots of the event's position. A text keeps its first pieces, and pads the slots left over."""
    starts = shard.offsets + np.arange(len(shard.offsets))
    places = np.arange(len(shard.times)) + shard.owners + 1
    by_slot = np.empty((num_slots, len(places)), dtype)
    slot = 0
    for part, ids in columns:
        if isinstance(ids, Pieces):
            indices = ids.offsets[:-1] + np.arange(part.slots)[:, None]
            table = (ids.ids + part.start).astype(dtype).take(indices, mode="clip")
            table[indices >= ids.offsets[1:]] = PAD
            by_slot[slot : slot + part.slots] = table.take(ids.codes, axis=1)
        else:
            by_slot[slot] = ids + part.start
        slot += part.slots
    tokens = np.zeros((starts[-1], num_slots), dtype)
    tokens[starts[:-1], 0] = BOS
    tokens[places] = by_slot.T
    return Histories(tokens, starts, shard.offsets, shard.times, places + 1)


def flat_layout(shard: Shard, columns: Sequence[tuple[Part, np.ndarray | Pieces]], dtype: np.dtype) -> Histories:
    """An event is the run of its parts' tokens, every piece of a text among them, and a separator."""
    lengths = np.ones(len(shard.times), np.int64)
    for _, ids in columns:
        lengths += np.diff(ids.offsets)[ids.codes] if isinstance(ids, Pieces) else 1
    before = np.append(0, np.cumsum(lengths))
    starts = before[shard.offsets] + np.arange(len(shard.offsets))
    places = before[:-1] + shard.owners + 1
    tokens = np.zeros(starts[-1], dtype)
    tokens[starts[:-1]] = BOS
    for part, ids in columns:
        if isinstance(ids, Pieces):
            counts = np.diff(ids.offsets)[ids.codes]
            within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
            pieces = ids.ids[np.repeat(ids.offsets[ids.codes], counts) + within]
            tokens[np.repeat(places, counts) + within] = pieces + part.start
            places += counts
        else:
            tokens[places] = ids.astype(dtype) + part.start
            places += 1
    tokens[places] = SEP
    return Histories(tokens[:, None], starts, shard.offsets, shard.times, places + 1)
