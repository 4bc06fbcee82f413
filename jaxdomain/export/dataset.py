"""Examples as a map-style dataset, for torch's `DataLoader` or transformers' `Trainer`."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxdomain.batch import PAD
from jaxdomain.rows.windows import WindowRows


class ExampleDataset:
    """An item is the keyword arguments of `modules.JointFusionModel` for one example, in a padded row of its own.

    Args:
        shards: Which examples each shard has, and a row for each of them.
        columns: Arrays with a row for each example: the features, and any labels and weights.
    """

    def __init__(self, shards: Sequence[tuple[np.ndarray, WindowRows]], columns: Mapping[str, np.ndarray]) -> None:
        found = {example: (rows, row) for examples, rows in shards for row, example in enumerate(examples.tolist())}
        self._rows, self.columns = [found[example] for example in range(len(found))], columns

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        rows, row = self._rows[index]
        tokens, anchors = rows[row]
        item = {
            "input_ids": tokens.input_ids.astype(np.int64),
            "attention_mask": (tokens.input_ids[:, 0] != PAD).astype(np.int64),
        }
        item |= rows.layout.named_inputs(tokens, anchors)
        return item | {name: values[index] for name, values in self.columns.items()}
