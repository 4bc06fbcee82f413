"""From parsed rows in any order to partitions of whole users, in three steps that are each safe to repeat.

Rows are spooled in pieces while their users are counted. Each piece is then scattered: written again, with a block for
each partition. A partition is gathered from its blocks, and sorted. So every row is read once in each step.
"""

import dataclasses
import functools
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import IO, TypeAlias

import numpy as np
import polars as pl
from etils import epath

from jaxdomain import storage, workers
from jaxdomain.ingest.values import as_text, index_in
from jaxdomain.tables.ids import id_order, shuffled_order
from jaxdomain.tables.log import Partition, Shard

Piece: TypeAlias = pl.DataFrame | epath.Path
Block = tuple[epath.Path, int, int]


@dataclasses.dataclass
class Spool:
    """Takes frames with `user` (text), `id` (as it was given) and `time`, a shard's keys, and then the fields."""

    scratch: storage.Scratch
    size: int
    """More rows than this go to disk."""
    pieces: list[Piece] = dataclasses.field(default_factory=list)
    users: list[pl.DataFrame] = dataclasses.field(default_factory=list)
    """Frames of `user`, `id` and `count`, in which a user may stand several times."""
    _pending: list[pl.DataFrame] = dataclasses.field(default_factory=list)

    def add(self, events: pl.DataFrame) -> None:
        self._pending.append(events)
        if sum(map(len, self._pending)) > self.size:
            self.flush(spill=True)

    def flush(self, spill: bool) -> None:
        if not self._pending:
            return
        events = pl.concat(self._pending, how="vertical_relaxed")
        self._pending = []
        self.users.append(events.group_by("user").agg(pl.first("id"), count=pl.len().cast(pl.Int64)))
        if sum(map(len, self.users[1:])) > len(self.users[0]):
            self.users = [count_users(self.users)]
        if not (spill or self.pieces):
            self.pieces.append(events.drop("id"))
            return
        with self.scratch.write() as (path, file):
            write_block(events.drop("id"), file)
        self.pieces.append(path)


def count_users(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(frames, how="vertical_relaxed").group_by("user").agg(pl.first("id"), pl.sum("count"))


def order_users(users: pl.DataFrame, everyone: pl.Series | None, shuffled: bool) -> pl.DataFrame:
    """The counted users, or `everyone`, in the order of the partitions."""
    if everyone is not None:
        listed = pl.DataFrame({"user": as_text(everyone), "id": everyone})
        users = listed.join(users.drop("id"), "user", "left").with_columns(pl.col("count").fill_null(0))
    users = users[id_order(users["user"])]
    return users[shuffled_order(users["user"])] if shuffled else users


def cut(counts: np.ndarray, size: int) -> list[tuple[int, np.ndarray]]:
    """The first user and the offsets of each partition. All have about as many events, and not many over `size`."""
    offsets = np.append(0, np.cumsum(counts))
    targets = np.linspace(0, offsets[-1], -(-offsets[-1] // size) + 1)[1:-1]
    bounds = np.unique([0, *np.searchsorted(offsets, targets), len(counts)]).tolist()
    return [(first, offsets[first : last + 1] - offsets[first]) for first, last in itertools.pairwise(bounds)]


def partition(
    pieces: Sequence[tuple[Piece, int]], users: pl.DataFrame, size: int, names: list[str], scratch: storage.Scratch
) -> list[Partition]:
    """Each piece comes with the number of the log's rows that lie before its own row 0."""
    cuts = cut(users["count"].to_numpy(), size)
    if len(cuts) == 1:
        frames = (_owned(*piece, users["user"]) for piece in pieces)
        return [Partition.of(_sorted(*cuts[0], frames, names))]
    firsts = np.array([first for first, _ in cuts])
    scattered = workers.each("Sorting the log", _scatter, pieces, users["user"], firsts, scratch)
    blocks = [list[Block]() for _ in cuts]
    for (piece, _), (path, edges) in zip(pieces, scattered, strict=True):
        for number in np.flatnonzero(np.diff(edges)):
            blocks[number].append((path, int(edges[number]), int(edges[number + 1])))
        if isinstance(piece, epath.Path):
            piece.unlink()
    return [
        Partition(*each, functools.partial(_gather, *each, own, names)) for each, own in zip(cuts, blocks, strict=True)
    ]


def write_block(frame: pl.DataFrame, file: IO[bytes]) -> None:
    frame.write_parquet(file, compression="lz4", statistics=False)


def _owned(piece: Piece, first_row: int, users: pl.Series) -> pl.DataFrame:
    events = piece if isinstance(piece, pl.DataFrame) else pl.read_parquet(piece.read_bytes())
    return events.with_columns(user=index_in(events["user"], users), row=pl.col("row") + first_row)


def _scatter(
    piece: tuple[Piece, int], users: pl.Series, firsts: np.ndarray, scratch: storage.Scratch
) -> tuple[epath.Path, np.ndarray]:
    """The file, and where each partition's block starts in it."""
    events = _owned(*piece, users)
    sizes = np.zeros(len(firsts) + 1, np.int64)
    numbers = firsts.searchsorted(events["user"].to_numpy(), "right")
    blocks = events.with_columns(to=numbers).partition_by("to", as_dict=True, include_key=False)
    with scratch.write() as (path, file):
        for (number,), block in sorted(blocks.items()):
            buffer = io.BytesIO()
            write_block(block, buffer)
            sizes[number] = file.write(buffer.getbuffer())
    return path, np.cumsum(sizes)


def _gather(first: int, offsets: np.ndarray, blocks: Sequence[Block], names: list[str]) -> Shard:
    return _sorted(first, offsets, (pl.read_parquet(storage.read_range(*block)) for block in blocks), names)


def _sorted(first: int, offsets: np.ndarray, frames: Iterator[pl.DataFrame], names: list[str]) -> Shard:
    events = pl.concat(frames, how="vertical_relaxed")
    user_steps = np.diff(events["user"].to_numpy())
    time_steps = np.diff(events["time"].to_numpy())
    if ((user_steps < 0) | ((user_steps == 0) & (time_steps < 0))).any():
        events = events.sort("user", "time", "row")
    return Shard.of(first, offsets, events.drop("user"), names)
