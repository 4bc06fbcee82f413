"""Sums, extremes and look-ups over many examples' histories at once, at a cost of events plus examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from jaxdomain.histories import search_sorted_runs


@dataclass(eq=False)
class Timelines:
    """Events sorted by user and time, and examples that each see the events from `starts` up to `ends`.

    Arrays passed in have a value per event, and results have one per example. Every result is worked out from that
    example's events alone, in their order, so it is the same to the last bit whatever else is there.
    """

    owners: np.ndarray
    """Per event: a number for its user."""
    times: np.ndarray
    """Per event: microseconds as float64, which is exact until the year 2255."""
    starts: np.ndarray
    """Per example: its user's first event."""
    ends: np.ndarray
    """Per example: one past its last event."""
    now: np.ndarray
    """Per example: the time from which windows reach back."""
    _found: dict[float, np.ndarray] = field(default_factory=dict, init=False)

    def only(self, events: np.ndarray) -> "Timelines":
        """The same examples, seeing only the events at these ascending indices."""
        if len(events) == len(self.times):
            return self
        starts = events.searchsorted(self.starts)
        ends = events.searchsorted(self.ends)
        return Timelines(self.owners[events], self.times[events], starts, ends, self.now)

    def where(self, mask: np.ndarray) -> "Timelines":
        """The same examples, seeing only the events at which this mask is true."""
        return self.only(mask.nonzero()[0])

    def novelties(self, codes: np.ndarray) -> "Timelines":
        """Only the events at which a user has a code for the first time. The codes are as `Coded.of` gives them."""
        _, rows = np.unique(pair_keys(self.owners, codes), return_index=True)
        return self.only(np.sort(rows[codes[rows] >= 0]))

    def known(self, values: np.ndarray) -> tuple["Timelines", np.ndarray]:
        """Only the events whose value is not NaN, and their values."""
        (rows,) = (values == values).nonzero()
        return (self, values) if len(rows) == len(values) else (self.only(rows), values[rows])

    def with_code(self, codes: np.ndarray, wanted: np.ndarray, stops: np.ndarray) -> tuple["Timelines", np.ndarray]:
        """Timelines in which each example sees its events before its stop that have its `wanted` code; -1 has none.

        Also returns where each of their events is among these.
        """
        keys = pair_keys(self.owners, codes)
        order = np.argsort(keys, kind="stable")  # by user, code and time
        keys = keys[order]
        own_keys = pair_keys(self.example_owners.astype(np.int64), wanted)
        starts = keys.searchsorted(own_keys)
        ends = search_sorted_runs(order, starts, keys.searchsorted(own_keys, "right"), stops)
        ends = np.where((wanted >= 0) & (stops > self.starts), ends, starts)
        return Timelines(keys, self.times[order], starts, ends, self.now), order

    def opens(self, values: np.ndarray) -> np.ndarray:
        """Per event: whether it opens a run of equal values, as each user's first does."""
        return self.is_first | changes(values)

    def run(self, opens: np.ndarray) -> np.ndarray:
        """The number of events from the last one that opens a run."""
        (firsts,) = opens.nonzero()
        return self.ends - self.only(firsts).last(firsts)

    def choose(self, condition: np.ndarray, values: ArrayLike, otherwise: ArrayLike = np.nan) -> np.ndarray:
        """For each example, its value if it meets the condition."""
        return np.where(condition, values, otherwise)

    @cached_property
    def count(self) -> np.ndarray:
        return self.ends - self.starts

    @cached_property
    def is_first(self) -> np.ndarray:
        """Per event: whether it opens its user's history."""
        return changes(self.owners)

    @cached_property
    def tenure(self) -> np.ndarray:
        """The time since the first event."""
        return self.now - self.first(self.times)

    def before_newest(self, count: int) -> np.ndarray:
        """The index at which the newest so many events start."""
        return self.choose(self.count > count, self.ends - count, self.starts)

    def age(self, back: int = 1) -> np.ndarray:
        """The time since the last event, or the one `back` from the end."""
        return self.now - self.last(self.times, back)

    def count_within(self, window: float) -> np.ndarray:
        return self.ends - self.since(window)

    def since(self, ago: float) -> np.ndarray:
        """The index of the first event that is at most `ago` old, or `ends` if there is none."""
        if ago not in self._found:
            found = self._keys.searchsorted(self.example_owners + 1j * (self.now - ago))
            self._found[ago] = np.minimum(np.maximum(found, self.starts), self.ends)
        return self._found[ago]

    def since_each(self, agos: np.ndarray) -> np.ndarray:
        """`since` for an array of durations. The examples are the result's last axis."""
        return np.reshape([self.since(ago) for ago in agos.ravel().tolist()], (*agos.shape, len(self.ends)))

    def at(self, values: np.ndarray, events: np.ndarray) -> np.ndarray:
        """The value at one index per example; NaN where that lies outside its history."""
        if not len(values):
            return np.full(len(events), np.nan)
        inside = (self.starts <= events) & (events < self.ends)
        return np.where(inside, values.take(events, mode="clip"), np.nan)

    def first(self, values: np.ndarray) -> np.ndarray:
        return self.at(values, self.starts)

    def last(self, values: np.ndarray, back: int = 1) -> np.ndarray:
        return self.at(values, self.ends - back)

    def last_code(self, codes: np.ndarray) -> np.ndarray:
        """The last event's code, or -1 if there is no event."""
        return np.fmax(self.last(codes), -1).astype(np.int64)

    def from_first(self, values: np.ndarray) -> np.ndarray:
        """Per event: its value minus its user's first. This centres sums of squares without looking ahead."""
        firsts, lengths = self._users
        return values - np.repeat(values[firsts], lengths)

    def reduce(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """`operation`, such as `np.maximum`, over each whole history; NaN where it is empty."""
        return self._scan(operation, values, np.nan)(self.ends)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self.reduce(np.add, values) / self.count

    def mean_and_std(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The deviation is NaN for fewer than two events."""
        centred = self.from_first(values)
        mean = self.mean(centred)
        variance = np.maximum(self.mean(centred**2) - mean**2, 0)
        return mean + self.first(values), self.choose(self.count > 1, np.sqrt(variance))

    def sums(self, values: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """A function from one index per example to the sum of its values before that index."""
        return self._scan(np.add, values, 0.0)

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum over each whole history; 0 where it is empty."""
        return self.sums(values)(self.ends)

    def means_from(self, values: np.ndarray, starts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each array of one index per example, the mean of its values from that index on."""
        sum_before = self.sums(values)
        total = sum_before(self.ends)
        return [(total - sum_before(start)) / (self.ends - start) for start in starts]

    def _scan(self, operation: np.ufunc, values: np.ndarray, empty: float) -> Callable[[np.ndarray], np.ndarray]:
        sources, blocks, shifts = self._layout
        running = np.empty(len(sources) + 1)
        running[-1] = empty
        values.astype(np.float64, copy=False).take(sources, mode="clip", out=running[:-1])
        for start, stop, width in blocks:
            block = running[start:stop].reshape(-1, width)
            operation.accumulate(block, axis=1, out=block)
        return lambda stops: running[np.where(stops > self.starts, stops - 1 + shifts, -1)]

    @cached_property
    def _layout(self) -> tuple[np.ndarray, list[tuple[int, int, int]], np.ndarray]:
        """Users of similar length as the rows of a few padded matrices, so that a scan restarts at each user.

        One running sum over all users would be simpler, but its rounding would carry from each user to the next.
        Returns each cell's event, each matrix's range of cells and width, and each example's shift from event to cell.
        """
        firsts, lengths = self._users
        sizes = np.ceil(2 * np.log2(lengths))
        sources = [np.zeros(0, np.int64)]
        blocks = []
        shifts = np.zeros(len(firsts) + 1, np.int64)
        start = 0
        for size in np.unique(sizes):
            users = np.flatnonzero(sizes == size)
            width = int(lengths[users].max())
            sources.append((firsts[users, None] + np.arange(width)).ravel())
            shifts[users] = start + width * np.arange(len(users)) - firsts[users]
            blocks.append((start, start + width * len(users), width))
            start += width * len(users)
        return np.concatenate(sources), blocks, shifts[firsts.searchsorted(self.starts)]

    @cached_property
    def _users(self) -> tuple[np.ndarray, np.ndarray]:
        firsts = np.flatnonzero(self.is_first)
        return firsts, np.diff(firsts, append=len(self.times))

    @cached_property
    def _keys(self) -> np.ndarray:
        return self.owners + 1j * self.times  # NumPy orders complex numbers by real part, then imaginary

    @cached_property
    def example_owners(self) -> np.ndarray:
        """Per example: the number of its user, or 0 if it has no events."""
        return np.fmax(self.first(self.owners), 0)


def add_rows(values: np.ndarray) -> np.ndarray:
    """The sum over the first axis. NumPy's own would add in another order for one example than for many."""
    return np.add.accumulate(values, dtype=np.float64)[-1]


def pair_keys(owners: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """One int64 for each pair of a user and a value's code (-1 if missing), which sorts by user and then by code."""
    return (owners << 32) | (codes + 1)


def changes(values: np.ndarray) -> np.ndarray:
    """Whether each value differs from the one before it, as the first does."""
    changed = np.empty(len(values), bool)
    changed[:1] = True
    changed[1:] = values[1:] != values[:-1]
    return changed
