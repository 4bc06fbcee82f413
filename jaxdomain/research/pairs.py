"""The data of `fine_tune` and `evaluate`, pairs of inputs and labels, as rows for the loop."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxdomain.errors import InputError
from jaxdomain.training.batches import PADDING, Arrays, BatchedRows, Rows, is_endless, take

Data = tuple[Any, Any] | Rows


class WeightedRows(BatchedRows):
    """Rows with a weight of 1. Padding is a real row with a weight of 0, since zeros might make a loss NaN."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, indices: np.ndarray) -> PyTree:
        is_real = indices != PADDING
        return take(self._rows, np.where(is_real, indices, 0)), is_real.astype(np.float32)


def as_rows(data: Data) -> Rows:
    """Returns `(inputs, labels)` or a dataset of such pairs as numbered rows, and refuses anything else."""
    rows: Any = data
    if _is_pair(data):
        rows = Arrays(jax.tree.map(np.asarray, tuple(rows), is_leaf=lambda x: isinstance(x, list)))
    is_numbered = hasattr(rows, "__len__") and hasattr(rows, "__getitem__") and not isinstance(rows, Mapping)
    if is_numbered and not len(rows):
        raise InputError("The data has no examples.")
    if not is_numbered or not _is_pair(rows[0]):
        raise InputError("The data must be (inputs, labels), or a Grain MapDataset of such pairs, not batched.")
    if is_endless(rows):
        raise InputError("The dataset has no end. Leave out .repeat(), and set epochs.")
    for leaf in jax.tree.leaves(rows[0]):
        if np.asarray(leaf).dtype.kind in "OUS":
            raise InputError(f"Inputs and labels must be numbers, but the first example has {leaf!r}. Encode it.")
    return rows


def quick_digest(rows: Rows) -> str:
    """Digests what is quick to read: all arrays in memory, or a dataset's rows at 64 even distances."""
    arrays = rows.arrays if isinstance(rows, Arrays) else take(rows, np.linspace(0, len(rows) - 1, 64).astype(int))
    checksum = hashlib.sha256()
    for array in jax.tree.leaves(arrays):
        checksum.update(np.ascontiguousarray(array).view(np.uint8).data)
    return checksum.hexdigest()[:16]


def _is_pair(x: Any) -> bool:
    return isinstance(x, tuple | list) and len(x) == 2
