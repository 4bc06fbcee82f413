"""What a model is asked about: pairs of a user and a cutoff, or events."""

import dataclasses
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.histories import Histories
from jaxdomain.storage import digest
from jaxdomain.tables.log import Shard, checksum

NO_CUTOFF = int(np.iinfo(np.int64).max)
_FIRST_USER = pl.DataFrame({"user": [0]})  # made once, since a service cannot wait for them
_NO_FEATURES = pl.DataFrame(height=1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Examples:
    """Pairs of a user and a cutoff, in their table's order, with what is known about each.

    To the rest of the package an example is an anchor: a user, a time, and the events that it sees.
    """

    keys: pl.DataFrame
    """The user column in its given type, and `cutoff` (null if there is none). For events: any id, user and time."""
    users: np.ndarray
    """int64: an index into the log's users, or -1 for a user who is not in the log."""
    groups: np.ndarray
    """int64: a number for each distinct user, in the log or not."""
    cutoffs: np.ndarray
    """int64 microseconds, or `NO_CUTOFF`. For an event, its time."""
    limits: np.ndarray
    """An example sees the events strictly before its limit: its cutoff, less any delay or unfinished day."""
    labels: pl.Series | None
    """Numeric, Boolean or String."""
    splits: np.ndarray
    """train, valid or test. Examples without labels are all test."""
    weights: np.ndarray
    """float32."""
    features: pl.DataFrame
    """Float64 and String columns, null where missing."""
    segments: pl.DataFrame = dataclasses.field(default_factory=pl.DataFrame)
    """String columns by which a report divides them. They are no part of the fingerprint, since no model sees them."""
    counts: np.ndarray | None = None
    """If set, how many of its user's events each sees. A limit cannot part events that share a time."""
    split_time: int | None = None
    """Under a split by time, the first cutoff after those of train."""
    notes: tuple[str, ...] = ()
    """What was decided or left out while reading."""
    time_format: str | None = None
    """How the cutoffs were spelled, if that had to be settled."""
    is_marked: bool = False
    """For a finished model: whether the table itself marked them as its test rows."""

    are_events: ClassVar[bool] = False
    per_pass: ClassVar[int] = 1
    """About how many examples are scored for the cost of one pass of the Transformer."""

    def __len__(self) -> int:
        return len(self.users)

    def __repr__(self) -> str:
        return f"Examples({len(self):,} examples, {self.features.width} features)"

    @classmethod
    def of_one(cls, cutoff: int, limit: int, count: int | None = None) -> Self:
        """One example of a log's first user, with no label and no features."""
        return cls(
            keys=_FIRST_USER,
            users=np.zeros(1, np.int64),
            groups=np.zeros(1, np.int64),
            cutoffs=np.array([cutoff], np.int64),
            limits=np.array([limit], np.int64),
            labels=None,
            splits=np.array(["test"]),
            weights=np.ones(1, np.float32),
            features=_NO_FEATURES,
            counts=None if count is None else np.array([count], np.int64),
        )

    @property
    def ids(self) -> pl.Series:
        """The id of each example's user, as given."""
        return self.keys.to_series(-2).alias("")

    @property
    def asked_from(self) -> np.ndarray:
        """The time of the first events that could give each label away."""
        return self.limits

    def least_stride(self, max_length: int) -> int:
        """How far apart the windows of so many positions must start, for the time to score them to be linear."""
        return 1

    def settle(self, config: LabelsConfig) -> LabelsConfig:
        """The config that they were read by, with what their table settled, so that later ones are read alike."""
        return config.replace(time_format=self.time_format)

    def in_order(self) -> np.ndarray:
        """The examples' indices by user, and then by how much they see."""
        return np.lexsort((self.limits if self.counts is None else self.counts, self.users))

    def locate(self, shard: Shard, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For these examples, whose users the shard owns: the start and end of the events that each sees."""
        starts, ends = shard.locate(self.users[rows], self.limits[rows])
        if self.counts is not None:
            ends = np.minimum(ends, starts + self.counts[rows])
        return starts, ends

    def count_in(self, histories: Histories, rows: np.ndarray | slice = slice(None), first_user: int = 0) -> np.ndarray:
        """How many events each of these examples sees, in the histories of the users from `first_user` on."""
        if self.counts is not None:
            return self.counts[rows]
        return histories.count_before(self.users[rows] - first_user, self.limits[rows])

    def take(self, which: Any) -> Self:
        """The examples at these indices, or where this mask is true."""
        which = which if isinstance(which, slice) or len(which) else slice(0)
        is_indices = isinstance(which, np.ndarray) and which.dtype.kind == "i"
        rows = which if is_indices else np.arange(len(self))[which]
        return dataclasses.replace(
            self,
            keys=self.keys[rows],
            users=self.users[rows],
            groups=self.groups[rows],
            cutoffs=self.cutoffs[rows],
            limits=self.limits[rows],
            labels=None if self.labels is None else self.labels[rows],
            splits=self.splits[rows],
            weights=self.weights[rows],
            features=self.features[rows] if self.features.width else pl.DataFrame(height=len(rows)),
            segments=self.segments[rows] if self.segments.width else self.segments,
            counts=None if self.counts is None else self.counts[rows],
        )

    def noting(self, note: str) -> Self:
        """The same examples with one more note."""
        return dataclasses.replace(self, notes=(*self.notes, note))

    def without(self, dropped: np.ndarray, note: str) -> Self:
        """The examples where this mask is false. If any is left out, the note says why."""
        return self.take(~dropped).noting(note) if dropped.any() else self

    def sample(self, indices: np.ndarray, count: int) -> np.ndarray:
        """At most so many of these examples, in order: those of random users, since a user's examples share rows."""
        ranks = np.random.default_rng(0).permutation(self.groups.max() + 1)
        return np.sort(indices[np.argsort(ranks[self.groups[indices]], kind="stable")[:count]])

    def fingerprint(self) -> str:
        arrays = (self.users, self.groups, self.cutoffs, self.limits, self.splits, self.weights)
        columns = [*map(pl.Series, arrays), *self.features]
        if self.counts is not None:
            columns.append(pl.Series(self.counts))
        if self.labels is not None:
            columns.append(self.labels if self.labels.dtype == pl.String else self.labels.cast(pl.Float64))
        return digest([self.features.columns, self.split_time, [checksum(column) for column in columns]])


class EventExamples(Examples):
    """Examples that are events. Each one's cutoff is its own time, and its count includes itself."""

    are_events = True
    per_pass = 4

    @property
    def asked_from(self) -> np.ndarray:
        """An event could give its own label away."""
        return self.cutoffs

    def least_stride(self, max_length: int) -> int:
        """A window moves on by half its length, and every event in that half is read out of it."""
        return max_length // 2

    def settle(self, config: LabelsConfig) -> LabelsConfig:
        return super().settle(config).replace(column=config.label_column)
