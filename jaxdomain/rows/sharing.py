"""Which row each example is read out of.

Attention is causal, so examples whose windows start at the same entry can be read out of one pass.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxdomain.histories import Plan
from jaxdomain.rows.layout import Layout

_MAX_ANCHORS = 64
_OPEN_ROWS = 16

Group = Int[np.ndarray, " examples"]
"""Examples whose windows start together, from the shortest window to the longest."""


class Windows(NamedTuple):
    """Example i sees the entries from `starts[i]` up to `stops[i]`, and is read out at the last of them."""

    starts: Int[np.ndarray, " N"]
    stops: Int[np.ndarray, " N"]
    is_cut: Bool[np.ndarray, " N"]


class Sharing(NamedTuple):
    """How examples may share a row."""

    capacity: int | None = None
    """How many examples a row has room for. By default it is a little above what the average row needs, since an
    unused anchor costs as much as a used one."""
    pooled: bool = True
    """Whether the hidden state of an example's own visit is read. If not, that visit may hold later events too."""


class Seating(NamedTuple):
    """R rows, and the examples at the E anchors of each."""

    plan: Plan
    examples: Int[np.ndarray, "R E"]
    """Which example each anchor stands for, or -1 if it is unused."""
    newest: Int[np.ndarray, "R E"]
    """The last entry of the row that each anchor sees."""


def seat_apart(layout: Layout, windows: Windows) -> Seating:
    """Gives each example a padded row of its own."""
    lengths = windows.stops - windows.starts
    plan = Plan(windows.starts, lengths, np.arange(len(lengths) + 1), layout.capacity)
    return Seating(plan, examples=np.arange(len(lengths))[:, None], newest=(lengths[:, None] - 1).astype(np.int32))


def seat_together(layout: Layout, windows: Windows, sharing: Sharing) -> Seating:
    """Makes one piece of the windows that start together, and fills rows with the pieces, first fit."""
    lengths = windows.stops - windows.starts
    num_positions = layout.positions_in(windows.starts, windows.stops)
    groups = _groups(layout, windows, sharing.pooled)
    capacity = sharing.capacity
    if capacity is None:
        needed = max(sum(num_positions[group[-1]] for group in groups), layout.length)
        capacity = min(math.ceil(1.2 * len(lengths) * layout.length / needed), _MAX_ANCHORS) or 1

    groups = [part for group in groups for part in _split(group, capacity)]
    longest = [int(group[-1]) for group in groups]
    sizes = zip(lengths[longest].tolist(), num_positions[longest].tolist(), map(len, groups), strict=True)
    rows = first_fit(sizes, (layout.capacity, layout.length, capacity))

    examples = np.full((len(rows), capacity), -1)
    newest = np.zeros((len(rows), capacity), np.int32)
    for index, row in enumerate(rows):
        num_entries = num_examples = 0
        for piece in row:
            group = groups[piece]
            anchors = slice(num_examples, num_examples + len(group))
            examples[index, anchors] = group
            newest[index, anchors] = num_entries + lengths[group] - 1
            num_entries += lengths[longest[piece]]
            num_examples += len(group)

    pieces = [[(windows.starts[longest[piece]], lengths[longest[piece]]) for piece in row] for row in rows]
    return Seating(Plan.of(pieces, layout.capacity), examples, newest)


def _groups(layout: Layout, windows: Windows, pooled: bool) -> list[Group]:
    """A window that ends inside a visit pools only a part of it, and so cannot be read out of a longer one."""
    starts, stops = windows.starts, windows.stops
    splits_visit = pooled & (layout.position(stops) == layout.position(stops - 1))
    fixed_stops = np.where(splits_visit, stops, 0)

    order = np.lexsort((stops, fixed_stops, starts))
    opens_group = (np.diff(starts[order]) != 0) | (np.diff(fixed_stops[order]) != 0)
    return np.split(order, np.flatnonzero(opens_group) + 1) if len(order) else []


def first_fit(sizes: Iterable[Sequence[int]], room: Sequence[int]) -> list[list[int]]:
    """Each row's pieces, by number. A piece goes into the first open row that has room for each of its sizes.

    When too many rows are open, the oldest is closed. This is not Grain's packer, because an export scores without it.
    """
    rows: list[list[int]] = []
    free: dict[int, Sequence[int]] = {}
    for piece, size in enumerate(sizes):
        row = next((row for row, left in free.items() if all(map(operator.le, size, left))), len(rows))
        if row == len(rows):
            if len(free) == _OPEN_ROWS:
                del free[min(free)]
            free[row] = room
            rows.append([])
        rows[row].append(piece)
        free[row] = tuple(map(operator.sub, free[row], size))
    return rows


def _split(group: Group, capacity: int) -> list[Group]:
    """Takes the longest windows first, so that the remainder makes a short piece."""
    return [group[max(stop - capacity, 0) : stop] for stop in range(len(group), 0, -capacity)]
