"""Packed rows with next-event targets, as a Grain dataset."""

from typing import Any

import grain
import numpy as np

from jaxdomain.batch import EOS, PAD, PretrainBatch
from jaxdomain.data.packing import plan_packing
from jaxdomain.histories import Histories


class PackedDataset(grain.MapDataset[PretrainBatch]):
    """Histories packed into rows. An item is one row: a `PretrainBatch` without its batch axis.

    Every event is an input once and a target once. EOS follows only a history that is complete.

    Args:
        histories: All users' tokens.
        users: The users to pack.
        counts: How many of each one's events.
        is_complete: Whether each one's history really ends there.
        block_size: Positions in a row.
        facts: What a checkpoint and a saved model record about the data.
    """

    def __init__(
        self,
        histories: Histories,
        users: np.ndarray,
        counts: np.ndarray,
        is_complete: np.ndarray,
        block_size: int,
        facts: Any = None,
    ) -> None:
        super().__init__()
        self.histories, self.block_size, self.facts = histories, block_size, facts
        self.num_events = int(counts.sum())
        present = counts > 0
        self._stops = histories.stop_after(users[present], counts[present])
        self._last_targets = np.where(is_complete[present], EOS, PAD)
        self.plan = plan_packing(histories, histories.starts[users[present]], self._stops, block_size)

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        row = index % len(self)  # Grain asks beyond the end when it repeats a dataset
        following = self.plan.sources(row)[0] + 1
        targets = self.histories.tokens.take(following, axis=0, mode="clip")
        lengths = self.plan.lengths[self.plan.offsets[row] : self.plan.offsets[row + 1]]
        lasts = np.cumsum(lengths) - 1
        users = np.searchsorted(self._stops, following[lasts])
        ending = self._stops[users] == following[lasts]
        targets[lasts[ending]] = PAD
        targets[lasts[ending], 0] = self._last_targets[users[ending]]
        return PretrainBatch(self.plan.tokens(self.histories, row), self.plan.pad(targets))

    def get_stats(self) -> dict[str, Any]:
        """The numbers of rows, users and events, the block size, and the share of positions that are filled."""
        return {
            "n_rows": len(self),
            "n_users": len(self._stops),
            "n_events": self.num_events,
            "block_size": self.block_size,
            "fill": self.plan.fill,
        }
