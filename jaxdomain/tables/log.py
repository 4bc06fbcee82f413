"""An event log, parsed and sorted, in partitions of whole users."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import polars as pl

from jaxdomain import workers
from jaxdomain.config.tables import Parsing
from jaxdomain.errors import InputError
from jaxdomain.histories import search_sorted_runs
from jaxdomain.ingest.joins import Dimension
from jaxdomain.ingest.times import Clock
from jaxdomain.ingest.values import FEW_ROWS
from jaxdomain.schema import TABLE, Schema
from jaxdomain.storage import digest
from jaxdomain.tables.columns import Columns
from jaxdomain.tables.sources import Source

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    """A partition in memory: the events of consecutive users of a log, sorted by user, time, file name and row."""

    first_user: int
    """An index into the log's users."""
    offsets: np.ndarray
    """int64 [users + 1]: where each user's events start."""
    times: np.ndarray
    """int64 [events]: microseconds since 1970."""
    fields: pl.DataFrame
    """The schema's fields: Float64 for amounts and numbers, String for the rest, null where missing."""
    keys: pl.DataFrame = dataclasses.field(default_factory=pl.DataFrame)
    """Each event's `row` in the source, from 0, and its `event` id if it has one."""

    @classmethod
    def of(cls, first_user: int, offsets: np.ndarray, events: pl.DataFrame, names: list[str]) -> Self:
        """From a frame of the time, the keys, and the fields of these names by their numbers."""
        fields = events[:, -len(names) :]
        fields.columns = names
        return cls(first_user, offsets, events["time"].to_numpy(), fields, events[:, 1 : -len(names)])

    def to_frame(self) -> pl.DataFrame:
        fields = {str(number): column for number, column in enumerate(self.fields)}
        return pl.DataFrame({"time": self.times, **self.keys.to_dict(), **fields})

    def contents(self) -> Iterator[bytes]:
        """Of each column that a fingerprint covers."""
        return map(as_bytes, [pl.Series(np.diff(self.offsets)), pl.Series(self.times), *self.fields])

    def digest(self) -> str:
        return digest([hashlib.sha256(column).hexdigest() for column in self.contents()])

    @property
    def num_users(self) -> int:
        return len(self.offsets) - 1

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """Each event's user, counted from the shard's first."""
        return np.arange(self.num_users).repeat(self.offsets[1:] - self.offsets[:-1])

    @property
    def columns(self) -> Columns:
        """The fields in NumPy. A large shard does not keep them."""
        return self._columns if len(self.times) <= FEW_ROWS else Columns(self.fields)

    @functools.cached_property
    def _columns(self) -> Columns:
        return Columns(self.fields)

    def owns(self, users: np.ndarray) -> np.ndarray:
        """Which of these indices into the log's users lie in this shard."""
        users = np.asarray(users)
        return (users >= self.first_user) & (users < self.first_user + self.num_users)

    def locate(self, users: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For users that this shard owns, the start and end of their events strictly before each limit."""
        local = np.asarray(users, np.int64) - self.first_user
        starts = self.offsets[local]
        return starts, search_sorted_runs(self.times, starts, self.offsets[local + 1], limits)

    def of_table(self, table: str | None) -> "Shard":
        return self.filter(in_table(self.fields, table))

    def filter(self, mask: np.ndarray) -> "Shard":
        """The same users with only these events."""
        if mask.all():
            return self
        kept = np.concatenate([[0], np.cumsum(mask)])
        fields, keys = (each.filter(pl.Series(mask)) if each.width else each for each in (self.fields, self.keys))
        return Shard(self.first_user, kept[self.offsets], self.times[mask], fields, keys)


class Partition(NamedTuple):
    """Where a shard lies in its log, and how any process can get it."""

    first_user: int
    offsets: np.ndarray
    load: Callable[[], Shard]

    @classmethod
    def of(cls, shard: Shard) -> "Partition":
        return cls(shard.first_user, shard.offsets, lambda: shard)

    @property
    def users(self) -> np.ndarray:
        return self.first_user + np.arange(len(self.offsets) - 1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EventLog:
    """What `read_events` returns. A large log keeps its events on disk, and holds one shard in memory at a time."""

    schema: Schema
    parsing: Parsing
    """With what the data settled filled in, so that the next export is read in the same way."""
    name: str
    users: pl.Series
    """The distinct ids as text, in the order of the shards."""
    ids: pl.Series
    """The same users in the source's own type, named as the user column."""
    start: int
    """The time of the first event, in microseconds since 1970."""
    end: int
    """The time of the last event."""
    clock: Clock
    partitions: Sequence[Partition]
    shuffled: bool = False
    """Whether the users are in the order of a hash, so that a partition is a random sample, or in that of their ids."""
    digest: str | None = None
    """The fingerprint, if it was stored."""
    listed: np.ndarray | None = None
    """For a log that was given as one list per user: each list's index into `users`."""
    sources: Sequence[Source] = ()
    """Its tables, for columns that are not fields, such as a label."""
    dimensions: Sequence[Dimension] = ()
    """The joined tables, in the order of `parsing.joins`."""
    time_type: pl.DataType | None = None
    """That of the source's times, if outputs can keep it."""
    skipped_share: float | None = None
    """The share of the source's rows that were left out as unreadable."""

    def __repr__(self) -> str:
        return f"EventLog({self.name}: {self.num_events:,} events of {len(self.users):,} users)"

    @property
    def zoned(self) -> bool:
        """Whether the times had a zone, and so are in UTC."""
        return self.clock == "zoned"

    @property
    def num_events(self) -> int:
        return sum(int(each.offsets[-1]) for each in self.partitions)

    @property
    def counts(self) -> np.ndarray:
        """The number of each user's events."""
        return np.concatenate([np.diff(each.offsets) for each in self.partitions])

    def table_number(self, name: str | None, key: str) -> int:
        """The number of the table that the config names with this key. A log of one table needs no name."""
        names = list[str | None](self.parsing.tables) or [None]
        if name not in names:
            remedy = f"Set it to one of: {', '.join(self.parsing.tables)}" if self.parsing.tables else "Remove it"
            raise InputError(f"{key} is {name or 'not set'}, which is not one of events.tables. {remedy}.")
        return names.index(name)

    def shards(self) -> Iterator[Shard]:
        """One at a time, in order."""
        return (each.load() for each in self.partitions)

    def map(self, title: str, function: Callable[..., Result], *shared: Any) -> Iterator[Result]:
        """`function(shard, *shared)` for each shard in order, on a cluster if there is one."""
        return workers.each(title, lambda each, *shared: function(each.load(), *shared), self.partitions, *shared)

    def with_shards(self, shards: Iterable[Shard]) -> Self:
        """A log in memory with the same users and these events."""
        return dataclasses.replace(self, partitions=list(map(Partition.of, shards)), digest=None)

    def only(self, users: np.ndarray) -> Self:
        """A log in memory, in one shard, of these users in rising order. It starts and ends when this one does."""
        shards = []
        counts = []
        for partition in self.partitions:
            if (wanted := np.isin(partition.users, users)).any():
                shard = partition.load()
                shards.append(shard.filter(wanted[shard.owners]))
                counts.append(np.diff(partition.offsets)[wanted])
        events = pl.concat([shard.to_frame() for shard in shards], how="vertical_relaxed")
        shard = Shard.of(0, np.append(0, np.cumsum(np.concatenate(counts))), events, list(self.schema.fields))
        names: dict[str, Any] = {"users": self.users.gather(users), "ids": self.ids.gather(users)}
        return dataclasses.replace(self, **names, listed=None, sources=(), shuffled=False).with_shards([shard])

    def fingerprint(self) -> str:
        """A digest of the parsed content: the same for any file format and, unless `shuffled`, any size of shard."""
        return self.digest or self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        hashes = [hashlib.sha256() for _ in range(2 + len(self.schema.fields))]
        for shard in self.shards():
            for running, column in zip(hashes, shard.contents(), strict=True):
                running.update(column)
        return digest([self.schema.model_dump(), checksum(self.users), [each.hexdigest() for each in hashes]])


def in_table(fields: pl.DataFrame, table: str | None) -> np.ndarray:
    """Which events are of this table. All are of None."""
    return np.ones(len(fields), bool) if table is None else (fields[TABLE] == table).to_numpy()


def as_bytes(column: pl.Series) -> bytes:
    """A column's values, such that the bytes of its pieces add up to those of the whole."""
    column = column.alias("")
    if column.is_empty():
        return b""
    if column.dtype == pl.String:
        return column.fill_null("").str.join("\0").cast(pl.Binary).item() + b"\0"
    return column.to_numpy().tobytes()


def checksum(column: pl.Series) -> str:
    return hashlib.sha256(as_bytes(column)).hexdigest()
