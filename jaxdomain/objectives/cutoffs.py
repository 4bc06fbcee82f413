"""Draws a row's cutoffs for `forecast`, and finds which events follow each within each horizon, in NumPy.

The host adds nothing up: the device does, and has most of those events in the row already. A mark is a place in a
history at which a cutoff falls or a horizon ends. A row's marks are numbered in order, and stretch k holds the events
between the marks k - 1 and k. So a horizon holds the stretches after its cutoff's mark, up to that of its end.

E counts cutoffs, H horizons, and L the events beyond the row that there is room for.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxdomain.batch import Anchors
from jaxdomain.histories import concatenated_ranges
from jaxdomain.objectives.observed import Observed
from jaxdomain.rows.anchors import Row, Timeline

POSITIONS_PER_CUTOFF = 4
MAX_CUTOFFS = 128  # in a row: adding up their horizons costs the square of their number
MAX_BEYOND = 1024  # events. Of more, a row takes a sample, or a very busy user's rows would have no bound
_DELAY_SHARES = np.cumsum([0.2, 0.4, 0.4])  # of cutoffs with no delay, with a short one and with a longer one


class Beyond(NamedTuple):
    """The events that a horizon holds and the row does not, since their history was cut before them."""

    input_ids: Any  # int [L, S]
    values: Any  # float [L, V]: as `Events.values`, but with no gaps and no vectors
    weights: Any  # float [L]: how many events each stands for
    stretches: Any  # int [L]


class Cutoffs(NamedTuple):
    """A row's cutoffs, and where to find what followed them."""

    anchors: Anchors
    known: Any  # bool [E, H]: whether the horizon ends within what was observed
    num_events: Any  # int [E, H]
    marks: Any  # int [E, 1 + H]: that of the cutoff, and that of each horizon's end
    stretches: Any  # int [N]: that of each of the row's entries
    beyond: Beyond


def draw_cutoffs(observed: Observed, row: Row, rng: np.random.Generator) -> Cutoffs:
    """Draws entries of the row, and a cutoff at a random delay after each.

    Where a cutoff falls must not depend on what follows it, as it would if it were drawn within a gap.
    """
    timeline = observed.timeline
    count = min(max(timeline.length // POSITIONS_PER_CUTOFF, 1), MAX_CUTOFFS)
    shortest, middle = timeline.horizons.item(0), timeline.horizons.item(len(timeline.horizons) // 2)

    # An entry is as likely as the gap before it is long, so that a burst does not draw all the cutoffs.
    gaps = np.zeros(len(row.times))
    gaps[1:] = row.times[1:] - row.times[:-1]
    weights = np.minimum(np.maximum(gaps, 0), middle) + middle / 20 / timeline.anchoring.visit_size
    running_weights = weights.cumsum()
    draws = rng.random(count)
    delays = rng.standard_exponential(count)
    delays *= np.array([0.0, shortest, middle])[_DELAY_SHARES.searchsorted(rng.random(count))]

    order = draws.argsort()
    origins = running_weights.searchsorted(draws[order] * running_weights[-1])
    times = row.times[origins] + delays[order].astype(np.int64)
    visit = timeline.anchoring.visit_length or 1
    next_visits = (times // visit + 1) * visit
    return cutoffs_at(observed, row, origins, next_visits)


def cutoffs_at(observed: Observed, row: Row, origins: Int[np.ndarray, " E"], times: Int[np.ndarray, " E"]) -> Cutoffs:
    """Each cutoff comes after an entry of the row, and belongs to its piece. Rising `origins` are the fastest."""
    timeline, histories = observed.timeline, observed.timeline.histories
    piece_stops = row.lengths.cumsum()
    pieces = piece_stops.searchsorted(origins, "right")
    stops = piece_stops[pieces]
    starts = stops - row.lengths[pieces]

    # At each mark: the number of the first event after it, and where in the row that would lie if the piece went on.
    # These arrays are [1 + H, E], as NumPy is slow along a short last axis.
    users = row.users[origins]
    limits = times + np.concatenate([[0], timeline.horizons])[:, None]
    numbers = _first_events_from(observed, users, limits)
    first_numbers = row.numbers[starts]
    first_numbers = np.where(first_numbers < 0, histories.offsets[users] - 1, first_numbers)  # as if BOS were an event
    entries = numbers + (starts - first_numbers)
    in_row = np.minimum(entries, stops)

    # If events beyond its piece come before a cutoff, the model cannot see them, and the cutoff is of no use.
    overshoots = entries - in_row
    known = (overshoots[0] == 0) & (limits <= observed.ends[users])
    overshoots *= known

    order = (in_row * (overshoots.max() + 1) + overshoots).argsort(axis=None)
    marks = np.empty(entries.shape, np.int32)
    marks.ravel()[order] = np.arange(marks.size, dtype=np.int32)
    edges = np.concatenate([[0], in_row.take(order), [timeline.capacity]])
    return Cutoffs(
        anchors=timeline.anchors(row, in_row[0] - 1, times),
        known=known[1:].T,
        num_events=(numbers[1:] - numbers[0]).T.astype(np.int32),
        marks=marks.T,
        stretches=np.arange(marks.size + 1, dtype=np.int32).repeat(edges[1:] - edges[:-1]),
        beyond=_beyond(timeline, numbers.take(order), overshoots.take(order)),
    )


def _first_events_from(
    observed: Observed, users: Int[np.ndarray, " E"], limits: Int[np.ndarray, "K E"]
) -> Int[np.ndarray, "K E"]:
    """The number of each user's first event that is not before the limit, or else not observed."""
    histories = observed.timeline.histories
    (changes,) = (users[1:] != users[:-1]).nonzero()
    edges = [0, *(changes + 1).tolist(), len(users)]
    found = []
    for start, stop in itertools.pairwise(edges):  # one search for each run of cutoffs of the same user
        user = users.item(start)
        first = histories.offsets.item(user)
        found.append(histories.times[first : first + observed.counts.item(user)].searchsorted(limits[:, start:stop]))
    return histories.offsets[users] + np.concatenate(found, axis=1)


def _beyond(timeline: Timeline, numbers: Int[np.ndarray, " marks"], overshoots: Int[np.ndarray, " marks"]) -> Beyond:
    """Each mark, in order, lies before the event of this number, and so many events beyond its piece.

    If there are too many, each stretch gives every few of its events, and at least one.
    """
    histories = timeline.histories
    assert histories.values is not None
    room = MAX_BEYOND + len(numbers)  # rounding up may add an event to each stretch
    num_numbers = len(timeline.anchoring.numbers)
    beyond = Beyond(
        input_ids=np.zeros((room, histories.tokens.shape[1]), histories.tokens.dtype),
        values=np.zeros((room, 1 + num_numbers + 1), histories.values.dtype),
        weights=np.zeros(room, np.float32),
        stretches=np.zeros(room, np.int32),
    )
    stretches = 1 + (overshoots[1:] > overshoots[:-1]).nonzero()[0]
    if not len(stretches):
        return beyond

    sizes = overshoots[stretches] - overshoots[stretches - 1]
    step = math.ceil(sizes.sum() / MAX_BEYOND)
    counts = (sizes + (step - 1)) // step
    events = concatenated_ranges(numbers[stretches] - sizes, counts, step)
    filled = slice(len(events))
    beyond.input_ids[filled] = histories.tokens.take(histories.ends[events] - 1, axis=0)
    beyond.values[filled, 1:] = histories.values.take(events, axis=0)[:, [*range(num_numbers), -1]]
    beyond.weights[filled] = (sizes / counts).repeat(counts)
    beyond.stretches[filled] = stretches.repeat(counts)
    return beyond
