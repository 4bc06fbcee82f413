"""From rows to batches. Batch n depends on n, the seed and the batch size alone, not on hosts, devices or workers."""

import abc
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Protocol, Self, runtime_checkable

import grain
import jax
import numpy as np
from jaxtyping import PyTree

from jaxdomain.errors import InputError

PADDING = -1
"""In place of a row's number: a row that fills the batch and weighs nothing."""


class Rows(Protocol):
    """Numbered rows, such as a Grain `MapDataset`. Each is a pytree of NumPy arrays without a batch axis."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@runtime_checkable
class Redrawn(Protocol):
    """Rows with a random part, which is drawn anew for each epoch."""

    def in_epoch(self, epoch: int) -> Rows: ...


@runtime_checkable
class Shuffled(Protocol):
    """Rows that choose their own order, since they are not all at hand."""

    def shuffled(self, seed: int, epoch: int) -> Rows: ...


class BatchedRows(abc.ABC):
    """Rows that can be read a batch at a time."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def take(self, indices: np.ndarray) -> PyTree:
        """These rows, stacked. Some of the numbers may be `PADDING`."""

    def __getitem__(self, index: int) -> PyTree:
        return jax.tree.map(lambda x: x[0], self.take(np.array([range(len(self))[index]])))


class Arrays(BatchedRows):
    """Rows in memory: a pytree of arrays that lead with the row axis."""

    def __init__(self, arrays: PyTree) -> None:
        self.arrays = jax.tree.map(np.asarray, arrays)
        shapes = [x.shape for x in jax.tree.leaves(self.arrays)]
        if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
            raise InputError(f"The arrays must have equally many rows, but their shapes are {shapes}.")
        self._length = shapes[0][0]

    def __len__(self) -> int:
        return self._length

    def take(self, indices: np.ndarray) -> PyTree:
        def pick(x: np.ndarray) -> np.ndarray:
            batch = x[indices]
            batch[indices == PADDING] = 0
            return batch

        return jax.tree.map(pick, self.arrays)


def is_endless(rows: Rows) -> bool:
    """Tells a dataset that Grain repeats for ever, whose length is the greatest integer."""
    return len(rows) >= 2**62


def take(rows: Rows, indices: np.ndarray) -> PyTree:
    """Stacks these rows, with zeros for `PADDING`, which comes last."""
    if isinstance(rows, BatchedRows):
        return rows.take(indices)
    picked = [rows[index] for index in indices.tolist() if index != PADDING]
    return grain.experimental.batch_and_pad(picked or [jax.tree.map(np.zeros_like, rows[0])], batch_size=len(indices))


@dataclasses.dataclass(frozen=True)
class Batches:
    """This host's share of every batch. Each epoch has each row once, and its last batch is padded.

    Attributes:
        size: Rows in a batch, over all hosts.
        slots: The places in the batch that this host fills. Those from `size` on are padding.
        seed: Of the shuffle, which differs in each epoch. None keeps the rows' order.
    """

    rows: Rows
    size: int
    slots: np.ndarray
    seed: int | None = None

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.rows) / self.size)

    def __getitem__(self, number: int) -> PyTree:
        epoch, number = divmod(number, self.per_epoch)
        indices = number * self.size + self.slots
        is_real = (self.slots < self.size) & (indices < len(self.rows))
        indices[~is_real] = PADDING
        if self.seed is not None:
            seed = int(np.random.SeedSequence([self.seed, epoch]).generate_state(1)[0])
            if isinstance(self.rows, Shuffled):
                return take(self.rows.shuffled(seed, epoch), indices)
            indices[is_real] = _shuffle(indices[is_real], self.rows, seed)
        rows = self.rows.in_epoch(epoch) if isinstance(self.rows, Redrawn) else self.rows
        return take(rows, indices)

    def one_epoch(self) -> Iterator[PyTree]:
        return (self[number] for number in range(self.per_epoch))


@dataclasses.dataclass(frozen=True)
class Split:
    """How a batch is spread over devices and micro-batches, with as little padding as that allows."""

    batch_size: int
    num_devices: int
    max_per_device: int

    @classmethod
    def for_inference(cls, num_rows: int, num_devices: int, max_per_device: int) -> Self:
        """Batches of one micro-batch each, which is as large as the devices and the rows allow."""
        return cls(min(num_rows, num_devices * max_per_device), num_devices, max_per_device)

    @property
    def num_microbatches(self) -> int:
        return math.ceil(self.batch_size / (self.num_devices * self.max_per_device))

    @property
    def per_device(self) -> int:
        return math.ceil(self.batch_size / (self.num_devices * self.num_microbatches))

    @property
    def microbatch_size(self) -> int:
        return self.num_devices * self.per_device

    @property
    def padded_size(self) -> int:
        return self.num_microbatches * self.microbatch_size

    def pads(self, num_rows: int) -> bool:
        """Whether an epoch of this many rows has any padding."""
        return self.padded_size > self.batch_size or num_rows % self.batch_size > 0


def _shuffle(indices: np.ndarray, rows: Rows, seed: int) -> np.ndarray:
    """Grain's shuffle needs no memory but a call for each row, so rows that are in memory anyway get a table."""
    if isinstance(rows, BatchedRows):
        return _permutation(len(rows), seed)[indices]
    # `MapDataset.shuffle` has a stable name but another order, under which a stopped run would see other batches.
    shuffled = functools.partial(grain.experimental.index_shuffle, max_index=len(rows) - 1, seed=seed, rounds=8)
    return np.array([shuffled(index) for index in indices.tolist()], int)


@functools.lru_cache(maxsize=2)
def _permutation(length: int, seed: int) -> np.ndarray:
    return np.random.RandomState(seed).permutation(length)  # unlike Generator's, this stream is fixed across versions
