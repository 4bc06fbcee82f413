"""Grain decides which pieces of histories share a row of training."""

from collections.abc import Mapping

import grain
import numpy as np

_OPEN_ROWS = 64


def pack_pieces(sizes: Mapping[str, np.ndarray], room: Mapping[str, int]) -> list[list[int]]:
    """Each row's pieces, by their numbers. A piece goes into the first open row that has room for each of its sizes.

    Grain packs stand-ins that hold only the number of their piece. What it yields is kept as the plan, so that a row
    can be found by its index, on any host and after any resume.
    """
    any_name = next(iter(room))

    def stand_in(piece: int) -> dict[str, np.ndarray]:
        return {name: np.full(sizes[name][piece], piece + 1, np.int32) for name in room}  # 0 is the padding

    stand_ins = grain.MapDataset.range(len(sizes[any_name])).map(stand_in)
    rows = grain.experimental.FirstFitPackIterDataset(
        stand_ins.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
        length_struct=dict(room),
        num_packing_bins=_OPEN_ROWS,
        shuffle_bins=False,
        meta_features=list(room),
    )
    return [(np.setdiff1d(row[any_name], [0]) - 1).tolist() for row in rows]
