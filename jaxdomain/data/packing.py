"""The packing plan: which pieces of which histories fill each row. It is made once, before training."""

import numpy as np

from jaxdomain.histories import Histories, Plan
from jaxdomain.packer import pack_pieces

Piece = tuple[int, int]  # start, length

_TARGET_FILL = 0.99


def plan_packing(histories: Histories, starts: np.ndarray, stops: np.ndarray, row_length: int) -> Plan:
    """Puts every position from each start up to its stop into exactly one row.

    Long histories are cut between events, and what is shorter than a row is packed by Grain. Where that leaves too
    much padding, as when all histories are a little over half a row, the emptiest rows are cut up to fill the others.
    """
    rows: list[list[Piece]] = []
    remainders: list[Piece] = []
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        while stop - start > row_length:
            length = _whole_events(histories, start, row_length) or row_length  # one event may be longer than a row
            rows.append([(start, length)])
            start += length
        remainders.append((start, stop - start))
    lengths = np.array([length for _, length in remainders])
    packed = pack_pieces({"positions": lengths}, room={"positions": row_length})
    rows += [[remainders[piece] for piece in row] for row in packed]
    return Plan.of(_fill_gaps(histories, rows, row_length), row_length)


def _whole_events(histories: Histories, start: int, room: int) -> int:
    """The length of the longest piece from `start` that fits and ends with an event. Zero if there is none."""
    last = np.searchsorted(histories.ends, start + room, side="right") - 1
    return max(int(histories.ends[last]) - start, 0) if last >= 0 else 0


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
