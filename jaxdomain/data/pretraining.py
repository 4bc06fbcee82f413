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
        tokens, pieces = self.plan.tokens(self.histories, row), slice(*self.plan.offsets[row : row + 2])
        targets = np.zeros_like(tokens.input_ids)
        targets[:-1] = tokens.input_ids[1:]
        lengths = self.plan.lengths[pieces]
        targets[np.cumsum(lengths) - 1] = self._following(self.plan.starts[pieces] + lengths)
        return PretrainBatch(tokens, targets)

    def _following(self, stops: np.ndarray) -> np.ndarray:
        """The target after each piece's last position: its history's next one, or else EOS or nothing."""
        targets = self.histories.tokens.take(stops, axis=0, mode="clip")
        users = np.searchsorted(self._stops, stops)
        ending = self._stops[users] == stops
        targets[ending] = PAD
        targets[ending, 0] = self._last_targets[users[ending]]
        return targets

    def get_stats(self) -> dict[str, Any]:
        """The numbers of rows, users and events, the block size, and the share of positions that are filled."""
        return {
            "n_rows": len(self),
            "n_users": len(self._stops),
            "n_events": self.num_events,
            "block_size": self.block_size,
            "fill": self.plan.fill,
        }
