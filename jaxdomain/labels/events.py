"""Examples that are events. Each sees itself and its user's earlier rows, with ties in the order of the files."""

import dataclasses
from typing import Self

import numpy as np
import polars as pl

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import listing
from jaxdomain.ingest.times import show
from jaxdomain.ingest.values import as_text
from jaxdomain.labels.cutoffs import Moment, parse_cutoff
from jaxdomain.labels.examples import NO_CUTOFF, EventExamples, Examples
from jaxdomain.labels.matching import check_keys, times_as_given
from jaxdomain.labels.table import ExampleTable
from jaxdomain.tables.dates import as_written
from jaxdomain.tables.ids import match_ids
from jaxdomain.tables.log import EventLog
from jaxdomain.tables.sources import ROWS_APART

MIN_NEGATIVES = 50_000


@dataclasses.dataclass(frozen=True)
class EventList:
    """Some of a log's events, to be made examples."""

    log: EventLog
    events: pl.DataFrame
    """The `row` in the files, any `event` id, the `user`, the `time`, and the `count` of its user's up to itself."""

    @classmethod
    def of(cls, log: EventLog, since: Moment | None = None, table: int | None = None) -> Self:
        """All events in the order of the files, or those from a time on. One table's keep their own rows' numbers."""
        start = log.start if since is None else parse_cutoff(since, log, "--since")
        if start > log.end:
            raise InputError(f"{log.name} ends at {show(log.end)}, so it has no event since {show(start)}.")
        frames = []
        for shard in log.shards():
            counts = np.arange(len(shard.times)) - shard.offsets[shard.owners] + 1
            frame = shard.keys.with_columns(user=shard.first_user + shard.owners, time=shard.times, count=counts)
            frames.append(frame.filter(shard.times >= start))
        events = pl.concat(frames, how="vertical_relaxed").sort("row")
        if table is not None:
            events = events.filter(pl.col("row") // ROWS_APART == table).with_columns(pl.col("row") % ROWS_APART)
        if events.is_empty():
            raise InputError(f"The table whose events are scored has none since {show(start)}.")
        return cls(log, events)

    @property
    def ids(self) -> pl.Series:
        """Each event's id or, in a log without ids, its row's number."""
        return self.events["row" if self.log.parsing.id is None else "event"].alias("")

    def as_table(self) -> ExampleTable:
        """A table that has only the events' ids."""
        return ExampleTable(self.log.name, self.ids, np.full(len(self.ids), NO_CUTOFF), noun="event")

    def match_rows(self, table: ExampleTable) -> tuple[Self, ExampleTable]:
        """The events that a table names by their rows' numbers, and its own rows that name one."""
        places = table.ids.replace_strict(self.events["row"], np.arange(self.events.height), default=-1).to_numpy()
        if (places < 0).all():
            raise InputError("None of the events that are asked about has a label. Give an earlier --since.")
        return self._paired(table, places)

    def match_ids(self, table: ExampleTable) -> tuple[Self, ExampleTable]:
        """The events that a table names by their ids, and its own rows that name one."""
        ids = as_text(table.ids)
        places = match_ids(ids, as_text(self.ids), table.name, self.log.name)
        repeated = ids.is_duplicated() | (pl.Series(places).is_duplicated() & pl.Series(places >= 0))
        if repeated.any():
            raise InputError(f"{table.name} has more than one row for event '{ids.filter(repeated)[0]}'. Keep one.")

        unknown = ids.filter(places < 0)
        if len(unknown):
            problem = (
                f"{len(unknown):,} of the {len(ids):,} ids in {table.name} name no event of {self.log.name}, such as "
                f"{listing(unknown[:3])}."
            )
            if table.labels is None or len(unknown) == len(ids):
                key = self.log.parsing.id
                raise InputError(f"{problem} Check that both mean the same by '{key}', or remove those rows.")
            table = dataclasses.replace(table, notes=[*table.notes, f"{problem} Their labels are left out."])
        return self._paired(table, places)

    def examples(self, table: ExampleTable | None = None) -> Examples:
        """An example for each event, with the labels and weights of a table that has a row for each."""
        log = self.log
        table = self.as_table() if table is None else table
        check_keys(log, log.parsing.id, log.schema.user, log.schema.time)
        users = self.events["user"].to_numpy()
        times = self.events["time"].to_numpy()
        keys = {} if log.parsing.id is None else {log.parsing.id: self.events["event"]}
        keys[log.schema.user] = log.ids.gather(users)
        keys[log.schema.time] = times_as_given(as_written(times, log.parsing), log.time_type, log)
        return EventExamples(
            keys=pl.DataFrame(keys),
            users=users,
            groups=users,
            cutoffs=times,
            limits=times + 1,
            counts=self.events["count"].to_numpy(),
            labels=table.labels,
            splits=np.full(len(users), "test"),
            weights=table.weights_or_ones,
            features=pl.DataFrame(height=len(users)),
            notes=tuple(table.notes),
        )

    def _paired(self, table: ExampleTable, places: np.ndarray) -> tuple[Self, ExampleTable]:
        rows = np.flatnonzero(places >= 0)
        found = dataclasses.replace(self, events=self.events[places[rows]])
        return found, dataclasses.replace(table.take(rows), ids=found.ids)


def own_fields(examples: Examples, log: EventLog) -> np.ndarray:
    """A hash of the fields of each example's own event."""
    hashes = np.zeros(len(examples), np.uint64)
    for shard in log.shards():
        rows = np.flatnonzero(shard.owns(examples.users))
        _, ends = examples.locate(shard, rows)
        hashes[rows] = shard.to_frame().drop("time", *shard.keys.columns).hash_rows().to_numpy()[ends - 1]
    return hashes


def sample_negatives(examples: Examples, config: LabelsConfig) -> Examples:
    """Thins the train events with the commonest label. Those kept weigh more, so probabilities stay calibrated."""
    assert examples.labels is not None
    train = examples.splits == "train"
    if config.negatives_per_positive is None or not train.any():
        return examples
    label = examples.labels.filter(train).mode().min()
    negatives = np.flatnonzero(train & (examples.labels == label).to_numpy())
    num_positives = train.sum() - len(negatives)
    num_kept = max(config.negatives_per_positive * num_positives, MIN_NEGATIVES)
    if num_kept >= len(negatives):
        return examples

    weights = examples.weights.copy()
    weights[negatives] *= len(negatives) / num_kept
    is_dropped = np.zeros(len(examples), bool)
    is_dropped[np.random.RandomState(0).permutation(negatives)[num_kept:]] = True
    return dataclasses.replace(examples, weights=weights).without(
        is_dropped,
        f"Of {len(negatives):,} train events with the label {label!r}, {num_kept:,} are drawn and weighted to stand "
        "for all.",
    )
