"""The values that a user has had, and how strongly each draws them back.

An embedding cannot hold which of 50,000 products one household keeps buying, but a count can. Each earlier occurrence
of a value adds to its pull, and fades with the occasions since: the user's distinct times. Against a pull of 1 for all
new values together, this is a Pitman-Yor process that forgets.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxdomain.histories import concatenated_ranges

SCALES = (1, 8, 64, 512)
"""After so many occasions, an occurrence has faded to 1/e."""
_EVENTS_AT_ONCE = 2**18
_FITTED_EVENTS = 1000
_FITTED_HISTORY = 2048
_ITERATIONS = 200

Indices = Int[np.ndarray, " N"]


class Past(NamedTuple):
    """A row for each of some histories and each value in it, in order of both."""

    histories: Int[np.ndarray, " P"]
    values: Int[np.ndarray, " P"]
    counts: Int[np.ndarray, " P"]
    ages: Int[np.ndarray, " P"]
    """How many events have followed its last occurrence."""
    traces: Float[np.ndarray, "P 2*scales"]
    """At each of the `SCALES`, what is left of the first occurrence; and then what is left of all later ones."""

    def holds(self, histories: Int[np.ndarray, "..."], values: Int[np.ndarray, "..."]) -> Bool[np.ndarray, "..."]:
        """Whether each of these histories has had the value beside it."""
        width = max(values.max(initial=0), self.values.max(initial=0)) + 1
        return np.isin(histories * width + values, self.histories * width + self.values)


class Column(NamedTuple):
    """One category field of some users' events, which lie user by user in order of time."""

    values: Int[np.ndarray, " events"]
    """Each value's number, or a negative one where there is none."""
    occasions: Int[np.ndarray, " events"]
    """A number that rises by 1 wherever the time changes."""

    @classmethod
    def of(cls, values: np.ndarray, times: np.ndarray) -> Self:
        return cls(values, np.cumsum(np.diff(times, prepend=times[:1]) != 0))

    def past(self, starts: Indices, ends: Indices) -> Past:
        """What the events from each start to its end have had."""
        events = concatenated_ranges(starts, ends - starts)
        histories = np.repeat(np.arange(len(starts)), ends - starts)
        has_value = self.values[events] >= 0
        events, histories = events[has_value], histories[has_value]

        values = self.values[events]
        keys = histories * (values.max(initial=0) + 1) + values
        _, firsts, pairs, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        is_repeat = firsts[pairs] != np.arange(len(events))
        lasts = np.zeros_like(firsts)
        np.maximum.at(lasts, pairs, events)
        ages = ends[histories[firsts]] - 1 - lasts

        occasions_since = self.occasions[ends[histories] - 1] - self.occasions[events]
        faded = [np.exp(-occasions_since / scale) for scale in SCALES]
        of_firsts = [each[firsts] for each in faded]
        of_repeats = [np.bincount(pairs, each * is_repeat, len(firsts)) for each in faded]
        return Past(histories[firsts], values[firsts], counts, ages, np.stack(of_firsts + of_repeats, axis=1))


def in_blocks(lengths: Indices, most: int) -> Iterator[slice]:
    """Runs of at most so many histories of these lengths, whose `Past` is small unless one history alone is long."""
    ends = np.cumsum(lengths)
    start = 0
    while start < len(lengths):
        fitting = int(ends.searchsorted(ends[start] - lengths[start] + _EVENTS_AT_ONCE, "right"))
        stop = min(max(fitting, start + 1), start + most)
        yield slice(start, stop)
        start = stop


def fit_habits(column: Column, offsets: Indices, events: Indices) -> Float[np.ndarray, " 2*scales"]:
    """The pull of each of `Past.traces` that makes a sample of these events likeliest. Users start at `offsets`."""
    events = events[column.values[events] >= 0]
    events = np.random.default_rng(0).choice(events, min(len(events), _FITTED_EVENTS), replace=False)
    starts = offsets[offsets.searchsorted(events, "right") - 1]
    ends = np.maximum(column.occasions.searchsorted(column.occasions[events]), starts)
    starts = np.maximum(starts, ends - _FITTED_HISTORY)

    of_all = np.zeros((len(events), 2 * len(SCALES)))
    of_repeated = [of_all[:0]]
    for block in in_blocks(ends - starts, most=len(events)):
        past = column.past(starts[block], ends[block])
        np.add.at(of_all[block], past.histories, past.traces)
        of_repeated.append(past.traces[past.values == column.values[events[block]][past.histories]])
    return _likeliest_pulls(np.concatenate(of_repeated), of_all)


def _likeliest_pulls(of_repeated: Float[np.ndarray, "R K"], of_all: Float[np.ndarray, "N K"]) -> np.ndarray:
    """Maximises the sum of log(of_repeated @ pulls) less that of log(1 + of_all @ pulls), by Hunter's (2004) updates.

    The constants are a weak prior, so that no pull is 0 or without bound.
    """
    pulls = np.ones(of_all.shape[1])
    for _ in range(_ITERATIONS):
        credit = pulls * ((1 / (of_repeated @ pulls)) @ of_repeated)
        exposure = (1 / (1 + of_all @ pulls)) @ of_all
        pulls = (credit + 0.01) / (exposure + 1)
    return pulls
