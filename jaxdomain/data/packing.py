"""The packing plan: which pieces of which histories fill each row. It is made once, before training."""

from collections.abc import Iterator

import grain
import numpy as np

from jaxdomain.histories import Histories, Plan

Piece = tuple[int, int]  # start, length

_TARGET_FILL = 0.99
_PACKING_BINS = 64


def plan_packing(histories: Histories, starts: np.ndarray, stops: np.ndarray, row_length: int) -> Plan:
    """Puts every position from each start up to its stop into exactly one row.

    Long histories are cut between events. Grain's first-fit packer places what is shorter than a row. Where that
    leaves too much padding, as when all histories are a little over half a row, the emptiest rows are cut up to fill
    the others.
    """
    rows: list[list[Piece]] = []
    remainders: list[Piece] = []
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        while stop - start > row_length:
            length = _whole_events(histories, start, row_length) or row_length  # one event may be longer than a row
            rows.append([(start, length)])
            start += length
        remainders.append((start, stop - start))
    rows += _first_fit(remainders, row_length)
    return Plan.of(_fill_gaps(histories, rows, row_length), row_length)


def _whole_events(histories: Histories, start: int, room: int) -> int:
    """The length of the longest piece from `start` that fits and ends with an event. Zero if there is none."""
    last = np.searchsorted(histories.ends, start + room, side="right") - 1
    return max(int(histories.ends[last]) - start, 0) if last >= 0 else 0


def _first_fit(pieces: list[Piece], row_length: int) -> Iterator[list[Piece]]:
    if not pieces:
        return
    # The packer packs arrays, so each piece stands in as its own number, repeated to its length.
    numbers = grain.MapDataset.range(len(pieces)).map(lambda index: {"piece": np.full(pieces[index][1], index)})
    packed = grain.experimental.FirstFitPackIterDataset(
        numbers.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
        length_struct={"piece": row_length},
        num_packing_bins=_PACKING_BINS,
        shuffle_bins=False,
    )
    for row in packed:
        firsts = (row["piece_positions"] == 0) & (row["piece_segment_ids"] > 0)
        yield [pieces[index] for index in row["piece"][firsts]]


def _fill_gaps(histories: Histories, rows: list[list[Piece]], row_length: int) -> list[list[Piece]]:
    """Takes the emptiest rows apart and pours them into the largest gaps, until the rows are full enough."""

    def used(row: list[Piece]) -> int:
        return sum(length for _, length in row)

    rows = sorted(rows, key=used)
    needed = max(int(sum(map(used, rows)) / (_TARGET_FILL * row_length)), 1)
    surplus = max(len(rows) - needed, 0)
    loose, rows = [piece for row in rows[:surplus] for piece in row], rows[surplus:]
    index = 0
    while loose:
        if index == len(rows):
            rows.append([])
        room = row_length - used(rows[index])
        while loose and room:
            start, length = loose[-1]
            taken = length if length <= room else _whole_events(histories, start, room)
            if not taken:
                break
            loose[-1:] = [(start + taken, length - taken)] if taken < length else []
            rows[index].append((start, taken))
            room -= taken
        index += 1
    return rows
