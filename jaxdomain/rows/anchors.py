"""Histories as a model with anchors reads them: events with their values and times, pooled into visits.

An index into `Histories.tokens` is called an entry here: a BOS or an event. A position holds one entry, or a visit's.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jaxdomain.batch import Anchors, Events
from jaxdomain.config.durations import DAY, SECOND
from jaxdomain.config.model import Anchoring
from jaxdomain.histories import Histories, pad
from jaxdomain.labels.examples import NO_CUTOFF

_YEAR = 31_556_952 * SECOND
_PERIODS = np.array([*(_YEAR // harmonic for harmonic in (1, 2, 3, 4, 6, 12)), 7 * DAY, 7 * DAY // 2, DAY])
NUM_CALENDAR = 2 * len(_PERIODS)


class Row(NamedTuple):
    """Pieces of histories in a row, and where each filled entry of it comes from."""

    events: Events
    lengths: np.ndarray
    """Of the pieces, in entries."""
    users: np.ndarray
    numbers: np.ndarray
    """Of its event in the histories, or -1 for a BOS."""
    times: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Timeline:
    """Histories in the event layout, for rows of `length` positions."""

    histories: Histories
    anchoring: Anchoring
    length: int

    @property
    def capacity(self) -> int:
        """Entries in a row."""
        return self.length * self.anchoring.visit_size

    @functools.cached_property
    def _firsts(self) -> np.ndarray:
        """The first entry of each position, and the end."""
        histories, visit = self.histories, self.anchoring.visit_length
        opening = [
            np.flatnonzero(np.diff(histories.times[at : at + 2**22 + 1] // visit)) + at + 1
            for at in range(0, len(histories.times), 2**22)
        ]
        known = [histories.starts, histories.starts[:-1] + 1, *(histories.ends[events] - 1 for events in opening)]
        return np.unique(np.concatenate(known))

    def position(self, entries: np.ndarray) -> np.ndarray:
        """Of each entry, counted through all histories."""
        return self._firsts.searchsorted(entries, "right") - 1 if self.anchoring.visit else entries

    def first_entry(self, positions: np.ndarray) -> np.ndarray:
        return self._firsts.take(positions, mode="clip") if self.anchoring.visit else positions

    def positions_in(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self.position(stops - 1) - self.position(starts) + 1

    def reach(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Where pieces from these entries must stop, to take no more of a row than so many positions do."""
        return np.minimum(starts + length * self.anchoring.visit_size, self.first_entry(self.position(starts) + length))

    def tiles(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These ranges of entries, cut into pieces that fit a row: between visits, unless one is longer than a row."""
        pieces = [np.zeros((2, 0), np.int64)]
        while len(starts):
            furthest = self.reach(starts, self.length)
            whole = self.first_entry(self.position(furthest))
            ends = np.minimum(np.where(whole > starts, whole, furthest), stops)
            pieces.append(np.stack([starts, ends]))
            starts, stops = ends[ends < stops], stops[ends < stops]
        starts, stops = np.concatenate(pieces, axis=1)
        return np.sort(starts), np.sort(stops)

    def row(self, starts: np.ndarray, lengths: np.ndarray) -> Row:
        """The pieces of so many entries from each start."""
        histories = self.histories
        assert histories.values is not None
        segments = np.repeat(np.arange(len(starts)), lengths)
        offsets = np.cumsum(lengths) - lengths
        entries = np.arange(len(segments)) + (starts - offsets)[segments]
        users = (histories.starts.searchsorted(starts, "right") - 1)[segments]
        is_event = entries > histories.starts[users]
        all_times, all_values = histories.times, histories.values
        if not len(all_times):  # there are only BOS entries, and no event for them to borrow from
            all_times, all_values = np.zeros(1, np.int64), np.zeros((1, all_values.shape[1]))
        # A BOS takes the time of the event after it, which only an anchor that sees that event can tell.
        nearest = np.maximum(entries - users - 1, histories.offsets[users])
        times = all_times.take(nearest, mode="clip")
        gaps = times - all_times.take(np.maximum(nearest - 1, histories.offsets[users]), mode="clip")
        gaps = np.log1p(gaps / SECOND) / 5 * (self.anchoring.parts[0].field == "@gap")
        values = np.column_stack([gaps, all_values.take(nearest, axis=0, mode="clip")]) * is_event[:, None]

        opens = np.diff(self.position(entries), prepend=-1) != 0
        opens[offsets] = True
        places = np.cumsum(opens) - 1
        lasts = np.flatnonzero(np.diff(places, append=-1))
        events = Events(
            input_ids=pad(histories.tokens.take(entries, axis=0), self.capacity, np.int32),
            segment_ids=pad(segments[lasts] + 1, self.length, np.int32),
            positions=pad((places - places[offsets][segments])[lasts], self.length, np.int32),
            values=pad(values, self.capacity, np.float32),
            places=pad(places, self.capacity, np.int32),
            elapsed=pad((times - times[offsets][segments])[lasts] / self.anchoring.span, self.length, np.float32),
        )
        return Row(events, lengths, users, np.where(is_event, nearest, -1), times)

    def anchors(self, row: Row, newest: np.ndarray, cutoffs: np.ndarray) -> Anchors:
        """Anchors that see the row up to these entries. One without a cutoff stands at its last event, if any."""
        last = np.where(row.numbers[newest] >= 0, row.times[newest], cutoffs)
        cutoffs = np.where(cutoffs == NO_CUTOFF, last, cutoffs)
        angles = 2 * np.pi * (cutoffs[:, None] % _PERIODS) / _PERIODS
        calendar = np.hstack([np.sin(angles), np.cos(angles)]) * (cutoffs != NO_CUTOFF)[:, None]
        idle = (cutoffs - last) / self.anchoring.span
        return Anchors(newest.astype(np.int32), idle.astype(np.float32), calendar.astype(np.float32))
