"""Which events an example sees, and how examples share rows.

Attention is causal, so examples whose windows start at the same position can be read out of one pass.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np
from pydantic import PositiveInt

from jaxdomain.batch import Anchors, Events, Tokens
from jaxdomain.config.model import Anchoring
from jaxdomain.histories import Histories, Plan, first_fit
from jaxdomain.labels.examples import NO_CUTOFF
from jaxdomain.record import Record
from jaxdomain.rows.anchors import Row, Timeline

_MAX_READOUTS = 64
_OPEN_ROWS = 16


class Windows(NamedTuple):
    """Example i sees the positions from `starts[i]` up to `stops[i]`, and is read out at the last of them."""

    starts: np.ndarray
    stops: np.ndarray
    is_cut: np.ndarray

    def take(self, indices: np.ndarray) -> "Windows":
        return Windows(*(values[indices] for values in self))


class Windowing(Record):
    """The rule that cuts a long history down to its newest events. A window depends on its own example alone."""

    max_length: PositiveInt
    stride: PositiveInt = 1
    """Windows start at multiples of this. A larger one lets more examples share a row, and may cost them context."""

    def find(self, histories: Histories, users: np.ndarray, counts: np.ndarray) -> Windows:
        """The windows over the first `counts` events of these users. With no events, the user may be -1."""
        users = np.where(counts > 0, users, 0)  # any BOS will do, and one is cheaper than many
        firsts, stops = histories.starts[users], histories.stop_after(users, counts)
        excess = np.maximum(stops - firsts - self.max_length, 0)
        starts, is_cut = firsts + -(-excess // self.stride) * self.stride, excess > 0

        # Move on to the start of an event, but never past that of the newest.
        boundary = histories.ends[np.searchsorted(histories.ends, starts[is_cut]).clip(max=len(histories.ends) - 1)]
        boundary = np.where(starts[is_cut] == firsts[is_cut] + 1, starts[is_cut], boundary)
        newest = histories.stop_after(users[is_cut], counts[is_cut] - 1)
        starts[is_cut] = np.maximum(np.minimum(boundary, newest), stops[is_cut] - self.max_length)
        return Windows(starts, stops, is_cut)

    def find_visits(self, timeline: Timeline, users: np.ndarray, counts: np.ndarray) -> Windows:
        """The same where events share positions, so that a window must fit a row's entries and its positions."""
        size = timeline.anchoring.visit_size
        by_entries = Windowing(max_length=timeline.capacity, stride=self.stride * size if self.stride > 1 else 1)
        starts, stops, is_cut = by_entries.find(timeline.histories, users, counts)
        firsts = timeline.histories.starts[np.where(counts > 0, users, 0)]
        excess = np.maximum(timeline.positions_in(firsts, stops) - self.max_length, 0)
        by_positions = timeline.first_entry(timeline.position(firsts) + -(-excess // self.stride) * self.stride)
        return Windows(np.maximum(starts, by_positions), stops, is_cut | (excess > 0))

    def rows(
        self,
        histories: Histories,
        anchoring: Anchoring | None,
        users: np.ndarray,
        limits: np.ndarray,
        shared: bool = True,
        capacity: int | None = None,
        counts: np.ndarray | None = None,
        pooled: bool = True,
    ) -> "WindowRows":
        """The rows in which a model sees these users' events before these limits, or only the first `counts` of them.

        Without `pooled` the hidden state of an example's own visit is not read, so it may hold later events too.
        """
        counts = histories.count_before(users, limits) if counts is None else counts
        timeline = None if anchoring is None else Timeline(histories, anchoring, self.max_length)
        windows = self.find(histories, users, counts) if timeline is None else self.find_visits(timeline, users, counts)
        if shared:
            rows = WindowRows.shared(histories, windows, self.max_length, capacity, timeline, pooled)
        else:
            rows = WindowRows.separate(histories, windows, self.max_length)
        return dataclasses.replace(rows, timeline=timeline, limits=limits)


@dataclasses.dataclass(frozen=True)
class WindowRows:
    """Examples' windows, laid out in rows. A row is its `Tokens` and the positions to read out.

    Attributes:
        examples: int [R, E], which example each readout of each row belongs to, or -1.
        readout: int [R, E].
        timeline: For a model with anchors. A row is then its `Events` and `Anchors`, which stand at `limits`.
    """

    histories: Histories
    windows: Windows
    plan: Plan
    examples: np.ndarray
    readout: np.ndarray
    timeline: Timeline | None = None
    limits: np.ndarray | None = None

    @classmethod
    def separate(cls, histories: Histories, windows: Windows, row_length: int) -> Self:
        """One padded row for each example."""
        lengths, indices = windows.stops - windows.starts, np.arange(len(windows.starts) + 1)
        plan = Plan(windows.starts, lengths, indices, row_length)
        return cls(histories, windows, plan, indices[:-1, None], (lengths[:, None] - 1).astype(np.int32))

    @classmethod
    def shared(
        cls,
        histories: Histories,
        windows: Windows,
        row_length: int,
        capacity: int | None = None,
        timeline: Timeline | None = None,
        pooled: bool = True,
    ) -> Self:
        """Windows that start together become one piece, and pieces fill rows of up to `capacity` examples, first fit.

        By default the capacity is a little above what the average row needs, since an unused readout costs as much as
        a used one.
        """
        starts, stops, _ = windows
        positions, num_entries, apart = stops - starts, row_length, np.zeros_like(stops)
        if timeline is not None:
            positions, num_entries = timeline.positions_in(starts, stops), timeline.capacity
            # A window that ends inside a visit pools only a part of it, and so cannot be read out of a longer one.
            apart = np.where(pooled & (timeline.position(stops) == timeline.position(stops - 1)), stops, 0)
        order = np.lexsort((stops, apart, starts))
        groups = (
            np.split(order, np.flatnonzero(np.diff(starts[order]) | np.diff(apart[order])) + 1) if len(order) else []
        )
        if capacity is None:
            needed = sum(positions[group[-1]] for group in groups)
            capacity = min(math.ceil(1.2 * len(order) * row_length / max(needed, row_length)), _MAX_READOUTS) or 1

        # Newest first, so that the remainder is the short piece.
        members = [each[max(stop - capacity, 0) : stop] for each in groups for stop in range(len(each), 0, -capacity)]
        pieces = [(int(starts[each[0]]), int(stops[each[-1]] - starts[each[0]])) for each in members]
        sizes = (
            (length, int(positions[each[-1]]), len(each)) for (_, length), each in zip(pieces, members, strict=True)
        )
        rows = first_fit(sizes, (num_entries, row_length, capacity), _OPEN_ROWS, closing=1)

        examples = np.full((len(rows), capacity), -1)
        readout = np.zeros((len(rows), capacity), np.int32)
        for index, row in enumerate(rows):
            filled = used = 0
            for piece in row:
                (start, length), own = pieces[piece], members[piece]
                examples[index, used : used + len(own)] = own
                readout[index, used : used + len(own)] = filled + stops[own] - start - 1
                filled, used = filled + length, used + len(own)
        plan = Plan.of([[pieces[each] for each in row] for row in rows], row_length)
        return cls(histories, windows, plan, examples, readout)

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, row: int) -> tuple[Tokens, np.ndarray] | tuple[Events, Anchors]:
        if self.timeline is None:
            return self.plan.tokens(self.histories, row), self.readout[row]
        laid_out, anchors = self.anchored(row)
        return laid_out.events, anchors

    def anchored(self, row: int) -> tuple[Row, Anchors]:
        assert self.timeline is not None and self.limits is not None
        laid_out, members = self.timeline.row(*self.plan.pieces(row)), self.examples[row]
        cutoffs = np.where(members >= 0, self.limits[members], NO_CUTOFF)
        return laid_out, self.timeline.anchors(laid_out, self.readout[row], cutoffs)

    def by_example(self, values: np.ndarray) -> np.ndarray:
        """Values of shape [R, E, ...] as [N, ...], in the order of the examples."""
        used = self.examples >= 0
        return values[used][np.argsort(self.examples[used])]
