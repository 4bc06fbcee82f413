"""Rows that lie in partitions, of which only a few are in memory at a time."""

import copy
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import PyTree

from jaxdomain.training.batches import PADDING, BatchedRows, Redrawn, Rows, take

_MIXED = 2


class Chained(BatchedRows):
    """An epoch takes the partitions in a random order, two at a time, and shuffles the rows of those two together.

    A partition's share of an epoch follows from its size, so that no other than the first is loaded to count rows. If
    it has a few more rows than that, each epoch leaves out others; if fewer, it repeats some.

    Args:
        first: The rows of partition 0.
        sizes: Of each partition, in any unit that its rows are proportional to.
        load: Gives the rows of a later one.
    """

    def __init__(self, first: Rows, sizes: Sequence[int], load: Callable[[int], Rows]) -> None:
        self._first = first
        self._sizes = sizes
        self._lengths = -(-np.array(sizes) * len(first) // max(sizes[0], 1))  # rounded up
        self._load = functools.lru_cache(2 * _MIXED)(load)
        self._lock = threading.Lock()
        self._seed: int | None = None
        self._epoch = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process gets the first partition, and loads the others itself."""
        arguments = (self._first, self._sizes, self._load.__wrapped__)
        return type(self), arguments, {"_seed": self._seed, "_epoch": self._epoch}

    def __copy__(self) -> Self:
        """A copy shares the partitions that are loaded."""
        rows = object.__new__(type(self))
        vars(rows).update(vars(self))
        return rows

    def __len__(self) -> int:
        return int(self._lengths.sum())

    def shuffled(self, seed: int, epoch: int) -> Self:
        rows = copy.copy(self)
        rows._seed, rows._epoch = seed, epoch
        return rows

    def take(self, indices: np.ndarray) -> PyTree:
        batch = take(self._first, np.full(len(indices), PADDING))
        order = self._permutation(len(self._lengths), 0)
        starts = np.append(0, np.cumsum(self._lengths[order]))
        windows = (starts.searchsorted(indices, "right") - 1) // _MIXED * _MIXED
        for window in np.unique(windows[indices != PADDING]).tolist():
            slots, edges = np.flatnonzero(windows == window), starts[window : window + _MIXED + 1]
            places = edges[0] + self._permutation(edges[-1] - edges[0], 1, window)[indices[slots] - edges[0]]
            members = starts.searchsorted(places, "right") - 1
            for member in np.unique(members).tolist():
                if len(rows := self._rows(int(order[member]))):
                    own = self._permutation(len(rows), 2, member)[
                        (places[members == member] - starts[member]) % len(rows)
                    ]
                    jax.tree.map(functools.partial(_put, slots[members == member]), batch, take(rows, own))
        return batch

    def _rows(self, number: int) -> Rows:
        with self._lock:
            rows = self._load(number) if number else self._first
        return rows.in_epoch(self._epoch) if isinstance(rows, Redrawn) else rows

    def _permutation(self, length: int, *key: int) -> np.ndarray:
        return np.arange(length) if self._seed is None else _permutation(int(length), self._seed, *key)


@functools.lru_cache(maxsize=16)
def _permutation(length: int, *seed: int) -> np.ndarray:
    return np.random.RandomState(seed).permutation(length)


def _put(slots: np.ndarray, batch: np.ndarray, rows: Any) -> None:
    batch[slots] = rows
