"""Packed rows with next-event targets, as a Grain dataset."""

import functools
from typing import Any, Self

import grain
import numpy as np

from jaxdomain.batch import EOS, PAD, PretrainBatch
from jaxdomain.data.corpus import Corpus
from jaxdomain.data.packing import plan_packing
from jaxdomain.errors import InputError
from jaxdomain.histories import Plan
from jaxdomain.labels import NO_CUTOFF
from jaxdomain.tables import hash_ids

_MAX_EVAL_ROWS = 256


class PackedDataset(grain.MapDataset[PretrainBatch]):
    """Histories packed into rows. An item is one row: a `PretrainBatch` without its batch axis.

    Every event is an input once and a target once. EOS follows only a history that is complete.

    Args:
        corpus: Only the events that its holdout allows are packed.
        block_size: Positions in a row.
        users: The users to pack, in rising order. By default all.
    """

    def __init__(self, corpus: Corpus, block_size: int, users: np.ndarray | None = None) -> None:
        super().__init__()
        self.corpus, self.histories, self.block_size = corpus, corpus.histories, block_size
        users = np.arange(self.histories.num_users) if users is None else users
        counts = self.histories.count_before(users, corpus.holdout.limits[users])
        self.users, self.counts, self.num_events = users[counts > 0], counts[counts > 0], int(counts.sum())
        self._stops = self.histories.stop_after(self.users, self.counts)
        self._last_targets = np.where(corpus.holdout.limits[self.users] == NO_CUTOFF, EOS, PAD)

    @functools.cached_property
    def plan(self) -> Plan:
        return plan_packing(self.histories, self.histories.starts[self.users], self._stops, self.block_size)

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        row = index % len(self)  # Grain asks beyond the end when it repeats a dataset
        pieces = self.plan.pieces(row)
        tokens = self.histories.tokens_of(pieces, self.block_size)
        targets = np.zeros_like(tokens.input_ids)
        targets[:-1] = tokens.input_ids[1:]
        targets[np.cumsum(pieces.lengths) - 1] = self._following(pieces.starts + pieces.lengths)
        return PretrainBatch(tokens, targets)

    def _following(self, stops: np.ndarray) -> np.ndarray:
        """The target after each piece's last position: its history's next one, or else EOS or nothing."""
        targets = self.histories.tokens.take(stops, axis=0, mode="clip")
        users = np.searchsorted(self._stops, stops)
        ending = self._stops[users] == stops
        targets[ending] = PAD
        targets[ending, 0] = self._last_targets[users[ending]]
        return targets

    def split(self, eval_share: float) -> tuple[Self, Self]:
        """The rows to train on, and those of the users who are kept for evaluation, chosen by a hash of their id."""
        order = np.argsort(hash_ids(self.corpus.log.users[self.users]), kind="stable")
        positions = np.cumsum((self._stops - self.histories.starts[self.users])[order])
        fitting = max(int(np.searchsorted(positions, _MAX_EVAL_ROWS * self.block_size)), 1)
        count = min(int(np.ceil(eval_share * len(order))), fitting, len(order) // 2)
        held, train = (
            type(self)(self.corpus, self.block_size, np.sort(users)) for users in np.split(self.users[order], [count])
        )
        return train, held

    def get_stats(self) -> dict[str, Any]:
        """The numbers of rows, users and events, the block size, and the share of positions that are filled."""
        return {
            "n_rows": len(self),
            "n_users": len(self._stops),
            "n_events": self.num_events,
            "block_size": self.block_size,
            "fill": self.plan.fill,
        }


def pack(corpus: Corpus, block_size: int) -> PackedDataset:
    """All the rows that pre-training may see."""
    dataset = PackedDataset(corpus, block_size)
    if not dataset.num_events:
        raise InputError(
            "No event is left to pre-train on: all lie at or after the cutoffs of valid and test examples."
        )
    return dataset
