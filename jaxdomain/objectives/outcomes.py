"""What followed a row's cutoffs: the targets of `forecast`, in NumPy.

Every total is a difference of two running totals, which one pass over the events of the row's histories gives. They
are kept only where a cutoff or a horizon ends, and only for one row, so memory does not grow with the log.

E counts cutoffs, H horizons, C category fields and M the `Anchoring.measures`.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxdomain.batch import Anchors
from jaxdomain.config.anchoring import ANY_UNIT, Anchoring
from jaxdomain.histories import concatenated_ranges, search_sorted_runs
from jaxdomain.objectives.observed import Observed
from jaxdomain.rows.anchors import Row

COUNT_EDGES = np.array([1, 2, 3, 5, 9, 17, 33, 65, 129])
RATIO_EDGES = 2.0 ** np.array([-20, -2, -1, -0.5, 0, 0.5, 1, 2])
MAX_SHARES = 24
MAX_SAMPLE = 8192  # events of one history, or a very busy user's rows would each cost as much as all of it
POSITIONS_PER_CUTOFF = 4
MAX_CUTOFFS = 128  # in a row. More would cost the host and the read-out much, and tell little that is new
LEAST_TENURE = 0.02  # in long histories: added to the time that a rate is taken over
MAX_RATIO = 100  # of a total to the user's rate, beyond which one cutoff would swamp a step
TOTALS_WEIGHT = 0.01  # which keeps their loss out of the gradient's norm


class Flows(NamedTuple):
    """How many events there are, and the volume of those with a positive and with a negative amount."""

    events: Any
    inflow: Any
    outflow: Any


class Outcomes(NamedTuple):
    """What followed E cutoffs within each of H horizons."""

    anchors: Anchors
    known: Any  # bool [E, H]: whether the horizon ends within what was observed
    counts: Any  # int [E, H]: the class of the number of events, between `COUNT_EDGES`
    ratios: Any  # int [E, H]: the class of their volume over the user's usual, between `RATIO_EDGES`
    totals: Flows  # float [E, H]
    categories: Any  # uint16 [E, H, C, MAX_SHARES]: how many sampled events have each common value, or another
    means: Any  # float [E, H, M]: the mean of each measure, or NaN if no event had it

    @property
    def shares(self) -> Any:
        """The `categories` as shares. They are most of a row, so they travel as counts and the device divides."""
        counts = self.categories.astype(np.float32)
        return counts / counts.sum(axis=-1, keepdims=True).clip(1)


def draw_outcomes(observed: Observed, row: Row, rng: np.random.Generator) -> Outcomes:
    """Draws entries of the row and a cutoff at a random delay after each, and finds what followed.

    Where a cutoff falls must not depend on what follows it, as it would if it were drawn within a gap.
    """
    anchoring = observed.timeline.anchoring
    count = int(np.clip(observed.timeline.length // POSITIONS_PER_CUTOFF, 1, MAX_CUTOFFS))
    shortest, middle = anchoring.horizons[0], anchoring.horizons[len(anchoring.horizons) // 2]

    # An entry is as likely as the gap before it is long, so that a burst does not draw all the cutoffs.
    gaps = np.diff(row.times, prepend=row.times[0]).clip(0, middle)
    weights = gaps + middle / 20 / anchoring.visit_size
    origins = rng.choice(len(weights), count, p=weights / weights.sum())

    delays = rng.exponential(size=count) * rng.choice([0, shortest, middle], count, p=[0.2, 0.4, 0.4])
    times = row.times[origins] + delays.astype(np.int64)
    visit = anchoring.visit_length or 1
    next_visits = (times // visit + 1) * visit
    return outcomes_after(observed, row, origins, next_visits)


def outcomes_after(
    observed: Observed, row: Row, origins: Int[np.ndarray, " E"], cutoffs: Int[np.ndarray, " E"]
) -> Outcomes:
    """Each cutoff belongs to the piece of the row that holds the entry `origins`, and comes after that entry."""
    anchoring, histories = observed.timeline.anchoring, observed.timeline.histories
    horizons = np.array(anchoring.horizons)
    spans = _locate(observed, row, origins, cutoffs, horizons)
    sample = _Sample(spans)
    ids = histories.tokens.take(histories.ends[sample.events] - 1, axis=0)
    volumes = histories.volumes_of(sample.events)

    past_volume = spans.counts_before * sample.mean_before(volumes, default=1)
    usual_volume = (past_volume[:, None] + 1) * horizons / (spans.tenures[:, None] + horizons / 2)
    volume = spans.counts_ahead * sample.mean_ahead(volumes, default=1)
    outflow = spans.counts_ahead * sample.mean_ahead(volumes * is_negative(anchoring, ids), default=0)
    totals = Flows(events=spans.counts_ahead, inflow=volume - outflow, outflow=outflow)

    return Outcomes(
        anchors=observed.timeline.anchors(row, spans.newest, cutoffs),
        known=spans.known,
        counts=COUNT_EDGES.searchsorted(spans.counts_ahead, "right").astype(np.int32),
        ratios=RATIO_EDGES.searchsorted(volume / usual_volume, "right").astype(np.int32),
        totals=Flows(*(each.astype(np.float32) for each in totals)),
        categories=_categories(anchoring, sample, ids),
        means=_means(anchoring, sample, ids, histories.numbers_of(sample.events)),
    )


def is_negative(anchoring: Anchoring, input_ids: Any) -> Any:
    """Whether each event's first amount is below zero. The ids may be NumPy's, JAX's or PyTorch's."""
    sign = anchoring.minus_sign
    return False if sign is None else input_ids[..., sign.slot] == sign.id


class _Spans(NamedTuple):
    """Where each cutoff and its horizons fall among the events of its history, from the start of its piece on."""

    pieces: Int[np.ndarray, " E"]
    first_events: Int[np.ndarray, " E"]
    """The number, in the histories, of the piece's first event."""
    newest: Int[np.ndarray, " E"]
    """The row's last entry before the cutoff."""
    tenures: Int[np.ndarray, " E"]
    """The time from the start of the piece to the cutoff."""
    counts_before: Int[np.ndarray, " E"]
    counts_ahead: Int[np.ndarray, "E H"]
    known: Bool[np.ndarray, "E H"]


def _locate(observed: Observed, row: Row, origins: np.ndarray, cutoffs: np.ndarray, horizons: np.ndarray) -> _Spans:
    histories = observed.timeline.histories
    piece_starts = np.cumsum(row.lengths) - row.lengths
    pieces = piece_starts.searchsorted(origins, "right") - 1
    starts, lengths = piece_starts[pieces], row.lengths[pieces]

    users = row.users[starts]
    has_bos = row.numbers[starts] < 0
    first_events = np.where(has_bos, histories.offsets[users], row.numbers[starts])
    observed_stops = histories.offsets[users] + observed.counts[users]

    horizon_ends = cutoffs[:, None] + horizons
    at_cutoffs = search_sorted_runs(histories.times, first_events, observed_stops, cutoffs)
    at_ends = search_sorted_runs(histories.times, at_cutoffs[:, None], observed_stops[:, None], horizon_ends)
    counts_before = at_cutoffs - first_events

    # If events beyond its piece come before a cutoff, the model cannot see them, and the cutoff is of no use.
    num_entries = counts_before + has_bos
    known = (num_entries <= lengths)[:, None] & (horizon_ends <= observed.ends[users, None])
    return _Spans(
        pieces=pieces,
        first_events=first_events,
        newest=starts + num_entries.clip(1, lengths) - 1,
        tenures=cutoffs - row.times[starts],
        counts_before=counts_before,
        counts_ahead=at_ends - at_cutoffs[:, None],
        known=known,
    )


class _Sample:
    """The events from each piece's start to its last horizon's end, or every few of them, and sums over those.

    A mark is a place in the sample at which a piece starts, a cutoff falls or a horizon ends.
    """

    def __init__(self, spans: _Spans) -> None:
        counts_to_ends = spans.counts_before[:, None] + spans.counts_ahead
        first_events, reaches = np.zeros((2, spans.pieces.max() + 1), np.int64)
        first_events[spans.pieces] = spans.first_events
        np.maximum.at(reaches, spans.pieces, counts_to_ends.max(axis=1))

        steps = _divide_up(reaches, MAX_SAMPLE).clip(1)
        sizes = _divide_up(reaches, steps)
        self.events = concatenated_ranges(first_events, sizes, steps)

        step = steps[spans.pieces]
        starts = (np.cumsum(sizes) - sizes)[spans.pieces]
        cutoffs = starts + _divide_up(spans.counts_before, step)
        ends = starts[:, None] + _divide_up(counts_to_ends, step[:, None])
        self.sizes_before = cutoffs - starts
        self.sizes_ahead = ends - cutoffs[:, None]

        is_mark = np.zeros(len(self.events) + 1, bool)
        is_mark[starts] = is_mark[cutoffs] = is_mark[ends] = True
        marks_so_far = np.cumsum(is_mark)
        self._num_marks = int(marks_so_far[-1])
        self._next_marks = marks_so_far[:-1]  # the first whose running total takes in each event
        self._starts, self._cutoffs, self._ends = (marks_so_far[places] - 1 for places in (starts, cutoffs, ends))

    def mean_before(self, values: Float[np.ndarray, " N"], default: float) -> Float[np.ndarray, " E"]:
        """The mean of the events' values from the start of its piece to each cutoff."""
        running = np.bincount(self._next_marks, values, self._num_marks).cumsum()
        sums = running[self._cutoffs] - running[self._starts]
        return np.where(self.sizes_before > 0, sums / self.sizes_before.clip(1), default)

    def mean_ahead(self, values: Float[np.ndarray, " N"], default: float) -> Float[np.ndarray, "E H"]:
        """The mean of the events' values within each horizon."""
        running = np.bincount(self._next_marks, values, self._num_marks).cumsum()
        return np.where(self.sizes_ahead > 0, self._ahead(running) / self.sizes_ahead.clip(1), default)

    def count_ahead(self, columns: list[Int[np.ndarray, " N"]], width: int) -> Int[np.ndarray, "E H fields width"]:
        """For each of some fields, how many events within each horizon fall into each of its columns."""
        running = np.zeros((self._num_marks, len(columns), width), np.uint16)
        first_cells = self._next_marks * (len(columns) * width)
        for field, own in enumerate(columns):
            np.add.at(running.reshape(-1), first_cells + (field * width + own.astype(int)), np.uint16(1))
        # A running count may wrap around. A difference is right all the same, as it is at most `MAX_SAMPLE`.
        np.cumsum(running, axis=0, out=running)
        return self._ahead(running)

    def sum_ahead(
        self, columns: Int[np.ndarray, " N"], width: int, values: Float[np.ndarray, " N"] | None = None
    ) -> Float[np.ndarray, "E H width"]:
        """The sum of the values, by default ones, that the events within each horizon put into each column."""
        by_mark = np.bincount(self._next_marks * width + columns, values, self._num_marks * width)
        return self._ahead(by_mark.reshape(self._num_marks, width).cumsum(axis=0))

    def _ahead(self, running: Shaped[np.ndarray, "marks *rest"]) -> Shaped[np.ndarray, "E H *rest"]:
        ahead = running.take(self._ends, axis=0)
        ahead -= running.take(self._cutoffs, axis=0)[:, None]
        return ahead


def _categories(anchoring: Anchoring, sample: _Sample, ids: Int[np.ndarray, "N S"]) -> Int[np.ndarray, "E H C shares"]:
    """A field's commonest values have its first ids, and all others share the last column."""
    ranks = [ids[:, anchoring.slot(part)] - anchoring.parts[part].start for part in anchoring.categories]
    return sample.count_ahead([each.clip(max=MAX_SHARES - 1) for each in ranks], MAX_SHARES)


def _means(
    anchoring: Anchoring, sample: _Sample, ids: Int[np.ndarray, "N S"], numbers: Float[np.ndarray, "N V"]
) -> Float[np.ndarray, "E H M"]:
    """A number counts toward one of its measures at most. Otherwise it goes to a spare column, which is dropped."""
    means = [np.zeros((*sample.sizes_ahead.shape, 0))]
    for number, group in itertools.groupby(anchoring.measures, lambda each: each.column):
        first, *others = group  # their units have consecutive ids
        spare = 1 + len(others)
        ranks = 0 if first.unit == ANY_UNIT else ids[:, first.unit_slot].astype(int) - first.unit
        is_present = (ids[:, first.slot] >= first.first_bin) & ((ranks >= 0) & (ranks < spare))
        columns = np.where(is_present, ranks, spare)

        counts = sample.sum_ahead(columns, spare + 1)[..., :spare]
        sums = sample.sum_ahead(columns, spare + 1, numbers[:, number])[..., :spare]
        means.append(sums / np.where(counts > 0, counts, np.nan))
    return np.concatenate(means, axis=-1, dtype=np.float32)


def _divide_up(numerators: np.ndarray, denominators: np.ndarray | int) -> np.ndarray:
    return -(-numerators // denominators)
