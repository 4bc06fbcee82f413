"""Examples as a map-style dataset, for torch's `DataLoader` or transformers' `Trainer`."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np


@dataclasses.dataclass(frozen=True, repr=False)
class ExampleDataset:
    """An item is the keyword arguments of `modules.JointFusionModel` for one example, padded to `max_length`.

    Attributes:
        windows: int [positions, S] for each example.
        max_length: Positions in a row.
        columns: Arrays with a row for each example: the features, and any labels and weights.
    """

    windows: Sequence[np.ndarray]
    max_length: int
    columns: Mapping[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        window = self.windows[index]
        return {
            "input_ids": np.pad(window.astype(np.int64), ((0, self.max_length - len(window)), (0, 0))),
            "attention_mask": (np.arange(self.max_length) < len(window)).astype(np.int64),
            **{name: values[index] for name, values in self.columns.items()},
        }
