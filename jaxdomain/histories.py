"""Tokenized histories, and plans that lay pieces of them out in rows."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from jaxdomain.batch import Tokens


class Sources(NamedTuple):
    """Where each filled position of a row comes from."""

    entries: Int[np.ndarray, " N"]
    """Its index into `Histories.tokens`."""
    segment_ids: Int[np.ndarray, " N"]
    positions: Int[np.ndarray, " N"]


class Pieces(NamedTuple):
    """Stretches of `Histories.tokens` that lie one after another in a row."""

    starts: Int[np.ndarray, " pieces"]
    lengths: Int[np.ndarray, " pieces"]

    def sources(self) -> Sources:
        pieces = np.arange(len(self.lengths)).repeat(self.lengths)
        positions = np.arange(len(pieces)) - (self.lengths.cumsum() - self.lengths)[pieces]
        return Sources(self.starts[pieces] + positions, pieces + 1, positions)


@dataclasses.dataclass(frozen=True)
class Histories:
    """Users' histories, one after another. Each is a BOS position and then its events; EOS is only ever a target.

    Attributes:
        tokens: int [P, S], for P positions of S slots.
        starts: int [U + 1], the position of each user's BOS.
        offsets: int [U + 1], the number of each user's first event.
        times: int [N], the time of each event, in microseconds.
        ends: int [N], the position after each event's last.
        values: float16 [N, V], if the tokenizer has them: each event's numbers, and last log(1 + volume).
    """

    tokens: np.ndarray
    starts: np.ndarray
    offsets: np.ndarray
    times: np.ndarray
    ends: np.ndarray
    values: np.ndarray | None = None

    @property
    def num_users(self) -> int:
        return len(self.starts) - 1

    def count_before(self, users: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """How many of each user's events lie strictly before its limit. A user of -1 has none."""
        known = np.maximum(users, 0)
        firsts = self.offsets[known]
        stops = search_sorted_runs(self.times, firsts, self.offsets[known + 1], limits)
        return np.where(users < 0, 0, stops - firsts)

    def stop_after(self, users: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The position after each user's first `counts` events."""
        stops = self.starts[users] + 1
        last_events = self.offsets[users] + counts - 1
        stops[counts > 0] = self.ends[last_events[counts > 0]]
        return stops

    def tokens_of(self, pieces: Pieces, length: int) -> Tokens:
        """A row of so many positions that holds these pieces."""
        sources = pieces.sources()
        return Tokens(
            input_ids=pad(self.tokens.take(sources.entries, axis=0), length, np.int32),
            segment_ids=pad(sources.segment_ids, length, np.int32),
            positions=pad(sources.positions, length, np.int32),
        )


@dataclasses.dataclass(frozen=True)
class Plan:
    """Row r holds the pieces `offsets[r]` to `offsets[r + 1]`; piece i is `lengths[i]` positions from `starts[i]`."""

    starts: np.ndarray
    lengths: np.ndarray
    offsets: np.ndarray
    row_length: int

    @classmethod
    def of(cls, rows: Sequence[Sequence[tuple[int, int]]], row_length: int) -> Self:
        """From each row's (start, length) pairs."""
        starts, lengths = np.array([piece for row in rows for piece in row], np.int64).reshape(-1, 2).T
        return cls(starts, lengths, np.cumsum([0, *map(len, rows)]), row_length)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def fill(self) -> float:
        """The share of positions that are not padding."""
        return float(self.lengths.sum() / max(len(self) * self.row_length, 1))

    def pieces(self, row: int) -> Pieces:
        own = slice(self.offsets[row], self.offsets[row + 1])
        return Pieces(self.starts[own], self.lengths[own])


def concatenated_ranges(starts: np.ndarray, counts: np.ndarray, step: int = 1) -> np.ndarray:
    """Joins the ranges of `counts` numbers from each start.

    >>> concatenated_ranges(np.array([10, 50]), np.array([3, 2]), step=5).tolist()
    [10, 15, 20, 50, 55]
    """
    first_places = counts.cumsum() - counts
    shifts = (starts - first_places * step).repeat(counts)
    return np.arange(0, len(shifts) * step, step) + shifts


def pad(values: np.ndarray, length: int, dtype: type) -> np.ndarray:
    """Fills the first axis with zeros up to this length."""
    padded: np.ndarray = np.zeros((length, *values.shape[1:]), dtype)
    padded[: len(values)] = values
    return padded


def search_sorted_runs(values: np.ndarray, low: np.ndarray, high: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """For each sorted run `values[low:high]`, the index of its first value that is not below the limit."""
    if np.shape(low) == np.shape(high) == np.shape(limits) == (1,):
        return low + values[low[0] : high[0]].searchsorted(limits)
    found = low + np.zeros(np.shape(limits), np.int64)
    longest = int(np.max(high - low, initial=0))
    for bit in reversed(range(longest.bit_length())):  # one binary search for each run, all at once
        probes = found + (2**bit - 1)
        is_below = (probes < high) & (values.take(probes, mode="clip") < limits)
        found += is_below * 2**bit
    return found
