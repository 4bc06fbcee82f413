"""Rows as a Grain dataset, for a loop of the user's."""

from typing import Any

import grain

from jaxdomain.training.batches import Redrawn, Rows, Shuffled


class RowDataset(grain.MapDataset[Any]):
    """When Grain repeats a dataset it counts on past its end, so each repeat draws the rows' random targets anew."""

    def __init__(self, source: Rows, seed: int | None = None) -> None:
        super().__init__()
        self.source = source
        self._order_seed = seed

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        epoch, number = divmod(index, len(self))
        if self._order_seed is not None and isinstance(self.source, Shuffled):
            return self.source.shuffled(self._order_seed + epoch, epoch)[number]
        rows = self.source.in_epoch(epoch) if isinstance(self.source, Redrawn) else self.source
        return rows[number]

    def shuffle(self, seed: int | None = None) -> grain.MapDataset[Any]:
        """Rows that lie in partitions choose their own order. In Grain's, each row would load another partition."""
        if seed is not None and isinstance(self.source, Shuffled):
            return RowDataset(self.source, seed)
        return super().shuffle(seed)
