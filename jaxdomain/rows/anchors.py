"""Histories as the default model reads them: events with their values and times, pooled into visits."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxdomain.batch import Anchors, Events
from jaxdomain.config.anchoring import GAP_PART, Anchoring
from jaxdomain.config.durations import DAY, SECOND
from jaxdomain.histories import Histories, Pieces, concatenated_ranges, pad
from jaxdomain.labels.examples import NO_CUTOFF
from jaxdomain.rows.layout import Entries, Layout, Positions

_YEAR = 31_556_952 * SECOND
_PERIODS = np.array([*(_YEAR // harmonic for harmonic in (1, 2, 3, 4, 6, 12)), 7 * DAY, 7 * DAY // 2, DAY])[:, None]
_RADIANS = 2 * np.pi / _PERIODS  # in a microsecond
NUM_CALENDAR = 2 * len(_PERIODS)
_CHUNK = 2**22  # events whose times are in memory at once


class Row(NamedTuple):
    """Pieces of histories in a row, and where each of its filled entries comes from."""

    events: Events
    lengths: Int[np.ndarray, " pieces"]
    """How many entries each piece has."""
    users: Int[np.ndarray, " N"]
    numbers: Int[np.ndarray, " N"]
    """The number of each entry's event in the histories, or -1 for a BOS."""
    times: Int[np.ndarray, " N"]


@dataclasses.dataclass(frozen=True, eq=False)
class Timeline(Layout):
    """Lays out histories of the event layout as `Events`, and cutoffs as `Anchors`."""

    histories: Histories
    anchoring: Anchoring
    length: int

    @property
    def has_visits(self) -> bool:
        return self.anchoring.visit_length > 0

    @property
    def capacity(self) -> int:
        return self.length * self.anchoring.visit_size

    @functools.cached_property
    def horizons(self) -> Int[np.ndarray, " H"]:
        """Those of the `Anchoring`, which takes too long to work them out for each row."""
        return np.array(self.anchoring.horizons)

    def position(self, entries: Entries) -> Positions:
        return self._first_entries.searchsorted(entries, "right") - 1 if self.has_visits else entries

    def first_entry(self, positions: Positions) -> Entries:
        return self._first_entries.take(positions, mode="clip") if self.has_visits else positions

    def inputs(self, pieces: Pieces, newest: np.ndarray, cutoffs: np.ndarray) -> tuple[Events, Anchors]:
        row = self.row(*pieces)
        return row.events, self.anchors(row, newest, cutoffs)

    def named_anchors(self, anchors: Anchors) -> dict[str, np.ndarray]:
        return anchors._asdict()

    def named_inputs(self, row: Events, anchors: Anchors) -> dict[str, np.ndarray]:
        (idle,), (calendar,) = anchors.idle, anchors.calendar
        return {"values": row.values, "places": row.places, "elapsed": row.elapsed, "idle": idle, "calendar": calendar}

    def reach(self, starts: Entries, length: int) -> Entries:
        """Where pieces from these entries must stop, to take no more of a row than so many positions do."""
        by_entries = starts + length * self.anchoring.visit_size
        by_positions = self.first_entry(self.position(starts) + length)
        return np.minimum(by_entries, by_positions)

    def tiles(self, starts: Entries, stops: Entries) -> tuple[Entries, Entries]:
        """Cuts these ranges of entries into pieces that fit a row: between visits, unless one is longer than a row."""
        all_starts, all_stops = [starts[:0]], [stops[:0]]
        while len(starts):
            furthest = self.reach(starts, self.length)
            between_visits = self.first_entry(self.position(furthest))
            ends = np.minimum(np.where(between_visits > starts, between_visits, furthest), stops)
            all_starts.append(starts)
            all_stops.append(ends)
            goes_on = ends < stops
            starts, stops = ends[goes_on], stops[goes_on]
        return np.sort(np.concatenate(all_starts)), np.sort(np.concatenate(all_stops))

    def row(self, starts: Entries, lengths: Int[np.ndarray, " N"]) -> Row:
        """Lays out the pieces of so many entries from each start."""
        histories = self.histories
        entries = concatenated_ranges(starts, lengths)
        users = (histories.starts.searchsorted(starts, "right") - 1).repeat(lengths)
        is_event = entries > histories.starts[users]

        # A BOS takes the time of the event after it, which only an anchor that sees that event can tell.
        first_events = histories.offsets[users]
        numbers = np.maximum(entries - users - 1, first_events)
        times = _take(histories.times, numbers)
        gaps = times - _take(histories.times, np.maximum(numbers - 1, first_events))

        # Each piece is a run of positions, of which the last may hold only the start of its visit.
        runs = Pieces(self.position(starts), self.positions_in(starts, starts + lengths))
        in_histories, segment_ids, positions = runs.sources()
        pieces = segment_ids - 1
        piece_starts = (lengths.cumsum() - lengths)[pieces]
        stops = piece_starts + np.minimum(self.first_entry(in_histories + 1) - starts[pieces], lengths[pieces])
        places = np.bincount(stops)[:-1].cumsum()  # how many positions have ended before each entry
        elapsed = (times[stops - 1] - times[piece_starts]) / self.anchoring.span

        events = Events(
            input_ids=pad(histories.tokens.take(entries, axis=0), self.capacity, np.int32),
            segment_ids=pad(segment_ids, self.length, np.int32),
            positions=pad(positions, self.length, np.int32),
            values=self._values(numbers, gaps, is_event),
            places=pad(places, self.capacity, np.int32),
            elapsed=pad(elapsed, self.length, np.float32),
        )
        return Row(events, lengths, users, np.where(is_event, numbers, -1), times)

    def anchors(self, row: Row, newest: Int[np.ndarray, " E"], cutoffs: Int[np.ndarray, " E"]) -> Anchors:
        """Anchors that see the row up to these entries. One without a cutoff stands at its last event, if any."""
        has_event = row.numbers[newest] >= 0
        last_times = np.where(has_event, row.times[newest], cutoffs)
        times = np.where(cutoffs == NO_CUTOFF, last_times, cutoffs)
        idle = (times - last_times) / self.anchoring.span

        angles = (times % _PERIODS * _RADIANS).astype(np.float32)  # whose sine is several times as fast
        calendar = np.concatenate([np.sin(angles), np.cos(angles)]) * (times != NO_CUTOFF)
        return Anchors(newest.astype(np.int32), idle.astype(np.float32), calendar.T.copy())

    def _values(self, numbers: np.ndarray, gaps: np.ndarray, is_event: np.ndarray) -> Float[np.ndarray, "N V"]:
        """The padded `Events.values` of these entries. A tokenizer without gap tokens hides the gaps here too."""
        assert self.histories.values is not None
        values = np.zeros((self.capacity, 1 + self.histories.values.shape[1]), np.float32)
        log_gaps, others = values[: len(numbers), 0], values[: len(numbers), 1:]
        if self.anchoring.parts[GAP_PART].field == "@gap":
            log_gaps[:] = np.log1p(gaps / SECOND, dtype=np.float32) / 5
        others[:] = _take(self.histories.values, numbers)
        values[(~is_event).nonzero()] = 0
        return values

    @functools.cached_property
    def _first_entries(self) -> Entries:
        """The first entry of each position, and the end. A BOS has a position of its own."""
        histories = self.histories
        is_first = np.zeros(histories.starts[-1] + 1, bool)
        is_first[histories.starts] = is_first[histories.starts[:-1] + 1] = True
        for start in range(0, len(histories.times), _CHUNK):
            visits = histories.times[start : start + _CHUNK + 1] // self.anchoring.visit_length
            opening_events = start + 1 + (visits[1:] != visits[:-1]).nonzero()[0]
            is_first[histories.ends[opening_events] - 1] = True
        return is_first.nonzero()[0]


def _take(by_event: np.ndarray, numbers: Int[np.ndarray, " N"]) -> np.ndarray:
    """Looks up these events. A BOS that no event follows borrows the last one's, or zeros if there is none at all."""
    if not len(by_event):
        return np.zeros((len(numbers), *by_event.shape[1:]), by_event.dtype)
    return by_event.take(numbers, axis=0, mode="clip")
