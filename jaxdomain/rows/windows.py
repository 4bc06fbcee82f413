"""Which events an example sees, and the rows that a model reads examples from."""

import dataclasses
from typing import Any, Self

import numpy as np
from jaxtyping import Int, Shaped
from pydantic import PositiveInt

from jaxdomain.config.anchoring import Anchoring
from jaxdomain.histories import Histories
from jaxdomain.labels.examples import NO_CUTOFF
from jaxdomain.record import Record
from jaxdomain.rows.anchors import Timeline
from jaxdomain.rows.layout import Layout, PlainLayout
from jaxdomain.rows.sharing import Seating, Sharing, Windows, seat_apart, seat_together

ByExample = Int[np.ndarray, " N"]

_ANY_SHARING = Sharing()


def layout_of(histories: Histories, anchoring: Anchoring | None, length: int) -> Layout:
    """Chooses between the rows of the default model and those of a plain language model. No other code does."""
    return PlainLayout(histories, length) if anchoring is None else Timeline(histories, anchoring, length)


class Windowing(Record):
    """The rule that cuts a long history down to its newest events. A window depends on its own example alone."""

    max_length: PositiveInt
    stride: PositiveInt = 1
    """Windows start at multiples of this. A larger one lets more examples share a row, and may cost them context."""

    def rows(
        self,
        histories: Histories,
        anchoring: Anchoring | None,
        users: ByExample,
        limits: ByExample,
        *,
        counts: ByExample | None = None,
        sharing: Sharing | None = _ANY_SHARING,
    ) -> "WindowRows":
        """The rows in which a model sees these users' events before these limits, or only the first `counts` of them.

        Without `sharing`, each example has a row of its own.
        """
        if counts is None:
            counts = histories.count_before(users, limits)
        layout = layout_of(histories, anchoring, self.max_length)
        if layout.has_visits:
            windows = self._find_visits(layout, users, counts)
        else:
            windows = self._find(histories, users, counts)
        seating = seat_apart(layout, windows) if sharing is None else seat_together(layout, windows, sharing)
        return WindowRows(layout, windows, seating, limits)

    def _find(self, histories: Histories, users: ByExample, counts: ByExample) -> Windows:
        """The windows over the first `counts` events of these users. With no events, the user may be -1."""
        users = np.where(counts > 0, users, 0)  # any BOS will do, and one is cheaper than many
        bos_entries = histories.starts[users]
        stops = histories.stop_after(users, counts)
        excess = np.maximum(stops - bos_entries - self.max_length, 0)
        starts = bos_entries + self._whole_strides(excess)

        # In the flat layout a cut may fall inside an event. Move on to the next one, but never past the newest.
        is_cut = excess > 0
        cuts = starts[is_cut]
        next_events = histories.ends.take(histories.ends.searchsorted(cuts), mode="clip")
        next_events = np.where(cuts == bos_entries[is_cut] + 1, cuts, next_events)
        newest_events = histories.stop_after(users[is_cut], counts[is_cut] - 1)
        starts[is_cut] = np.maximum(np.minimum(next_events, newest_events), stops[is_cut] - self.max_length)
        return Windows(starts, stops, is_cut)

    def _find_visits(self, layout: Layout, users: ByExample, counts: ByExample) -> Windows:
        """Where events share positions, a window must fit both the entries and the positions of a row."""
        entries_per_position = layout.capacity // layout.length
        stride = self.stride * entries_per_position if self.stride > 1 else 1
        by_entries = Windowing(max_length=layout.capacity, stride=stride)._find(layout.histories, users, counts)

        bos_entries = layout.histories.starts[np.where(counts > 0, users, 0)]
        excess = np.maximum(layout.positions_in(bos_entries, by_entries.stops) - self.max_length, 0)
        starts = layout.first_entry(layout.position(bos_entries) + self._whole_strides(excess))
        return Windows(np.maximum(starts, by_entries.starts), by_entries.stops, by_entries.is_cut | (excess > 0))

    def _whole_strides(self, lengths: ByExample) -> ByExample:
        """Rounds up to a multiple of the stride."""
        return lengths + -lengths % self.stride


@dataclasses.dataclass(frozen=True)
class WindowRows:
    """Examples' windows, laid out in rows. An item is a row and its anchors, as the model's `embed` takes them."""

    layout: Layout
    windows: Windows
    seating: Seating
    cutoffs: ByExample

    @property
    def examples(self) -> Int[np.ndarray, "R E"]:
        """Which example each anchor of each row stands for, or -1 if it is unused."""
        return self.seating.examples

    def __len__(self) -> int:
        return len(self.seating.plan)

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        examples = self.examples[row]
        cutoffs = np.where(examples >= 0, self.cutoffs[examples], NO_CUTOFF)
        return self.layout.inputs(self.seating.plan.pieces(row), self.seating.newest[row], cutoffs)

    def with_anchors(self, count: int) -> Self:
        """The same rows with unused anchors added, so that each has `count`."""
        padding = (0, 0), (0, count - self.examples.shape[1])
        examples = np.pad(self.examples, padding, constant_values=-1)
        seating = self.seating._replace(examples=examples, newest=np.pad(self.seating.newest, padding))
        return dataclasses.replace(self, seating=seating)

    def by_example(self, values: Shaped[np.ndarray, "R E *rest"]) -> Shaped[np.ndarray, "N *rest"]:
        """Puts what the model gave at each row's anchors into the order of the examples."""
        used = self.examples >= 0
        return values[used][np.argsort(self.examples[used])]
