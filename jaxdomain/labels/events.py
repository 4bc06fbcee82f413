"""Examples that are events. Each sees itself and its user's earlier rows, with ties in the order of the files."""

import dataclasses
import datetime

import numpy as np
import polars as pl

from jaxdomain.config.durations import microseconds
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import fold, listing
from jaxdomain.ingest.times import show
from jaxdomain.ingest.values import as_text
from jaxdomain.labels.examples import NO_CUTOFF, Examples
from jaxdomain.labels.keyed import Keyed
from jaxdomain.labels.matching import check_keys, times_as_given
from jaxdomain.labels.rule import parse_cutoffs
from jaxdomain.tables.ids import match_ids
from jaxdomain.tables.log import EventLog
from jaxdomain.tables.sources import ROWS_APART

MIN_NEGATIVES = 50_000


@dataclasses.dataclass(frozen=True)
class Listed:
    """A log's events in the order of its files: the `row`, any `event` id, the `user`, the `time` and the `count`."""

    log: EventLog
    events: pl.DataFrame

    @classmethod
    def of(cls, log: EventLog, since: str | datetime.date | None = None, table: int | None = None) -> "Listed":
        """All of them, or those from an ISO date or time on. Of one table, they have its own rows' numbers."""
        start, frames = log.start if since is None else parse_cutoffs([str(since)], log, "--since")[0], []
        if start > log.end:
            raise InputError(f"{log.name} ends at {show(log.end)}, so it has no event since {show(start)}.")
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

    def keyed(self) -> Keyed:
        """As a table of examples that has only their ids."""
        ids = self.events["row" if self.log.parsing.id is None else "event"].alias("")
        return Keyed(self.log.name, ids, np.full(len(ids), NO_CUTOFF), whose="event")

    def match(self, keyed: Keyed, by_row: bool) -> tuple["Listed", Keyed]:
        """The events that a table names, by their ids or their rows' numbers, and its own rows that name one."""
        ids, notes = self.events["row" if by_row else "event"].alias(""), list(keyed.notes)
        if by_row:
            places = keyed.ids.replace_strict(ids, np.arange(len(ids)), default=-1).to_numpy()
            if (places < 0).all():
                raise InputError("None of the events that are asked about has a label. Give an earlier --since.")
        else:
            places = match_ids(as_text(keyed.ids), as_text(ids), keyed.name, self.log.name)
            notes += self._check(keyed, places)
        rows = np.flatnonzero(places >= 0)
        found = Listed(self.log, self.events[places[rows]])
        return found, dataclasses.replace(keyed.take(rows), ids=found.keyed().ids, notes=notes)

    def examples(self, keyed: Keyed | None = None) -> Examples:
        """With what a table that has a row for each of them says."""
        log, keyed = self.log, keyed or self.keyed()
        check_keys(log, log.parsing.id, log.schema.user, log.schema.time)
        users, times = self.events["user"].to_numpy(), self.events["time"].to_numpy()
        keys = {} if log.parsing.id is None else {log.parsing.id: self.events["event"]}
        keys |= {log.schema.user: log.ids.gather(users), log.schema.time: times_as_given(times, log.time_type, log)}
        return Examples(
            keys=pl.DataFrame(keys),
            users=users,
            groups=users,
            cutoffs=times,
            limits=times + 1,
            counts=self.events["count"].to_numpy(),
            labels=keyed.labels,
            splits=np.full(len(users), "test"),
            weights=np.ones(len(users), np.float32) if keyed.weights is None else keyed.weights.astype(np.float32),
            features=pl.DataFrame(keyed.features or None, height=len(users)),
            notes=tuple(keyed.notes),
        )

    def _check(self, keyed: Keyed, places: np.ndarray) -> list[str]:
        name, key, unknown = self.log.name, self.log.parsing.id, keyed.ids.filter(places < 0)
        repeated = as_text(keyed.ids).is_duplicated() | (pl.Series(places).is_duplicated() & pl.Series(places >= 0))
        if repeated.any():
            raise InputError(
                f"{keyed.name} has more than one row for event '{keyed.ids.filter(repeated)[0]}'. Keep one."
            )
        if unknown.is_empty():
            return []
        problem = f"{len(unknown):,} of the {len(places):,} ids in {keyed.name} name no event of {name}, such as"
        problem += f" {listing(as_text(unknown[:3]))}."
        if keyed.labels is None or len(unknown) == len(places):
            raise InputError(f"{problem} Check that both mean the same by '{key}', or remove those rows.")
        return [f"{problem} Their labels are left out."]


def check_event_labels(log: EventLog, config: LabelsConfig, has_tables: bool) -> None:
    """Refuses a config with which events would see their labels, or could not be matched with a table."""
    assert config.column is not None
    column = f"{config.table}.{config.column}" if config.table else config.column
    if fold(column) in map(fold, (*log.schema.fields, log.schema.user, log.schema.time)):
        raise InputError(
            f"'{config.column}' is the label, which a model must never see. Remove it from events.fields, or set "
            "labels.column to another column."
        )
    if microseconds(config.delay):
        raise InputError("labels.delay hides the events just before a cutoff, but an event sees itself. Remove it.")
    if has_tables and log.parsing.tables.get(config.table or "", log.parsing).id is None:
        raise InputError("A table with a row for each event needs a key. Set events.id to the column of event ids.")


def sample_negatives(examples: Examples, config: LabelsConfig) -> Examples:
    """Thins the train events with the commonest label. Those kept weigh more, so probabilities stay calibrated."""
    assert examples.labels is not None
    train = examples.splits == "train"
    if config.negatives_per_positive is None or not train.any():
        return examples
    label = examples.labels.filter(train).mode().min()
    common = np.flatnonzero(train & (examples.labels == label).to_numpy())
    count = max(config.negatives_per_positive * (train.sum() - len(common)), MIN_NEGATIVES)
    if count >= len(common):
        return examples
    kept, weights = np.ones(len(examples), bool), examples.weights.copy()
    kept[np.random.RandomState(0).permutation(common)[count:]] = False
    weights[common] *= len(common) / count
    note = (
        f"Of {len(common):,} train events with the label {label!r}, {count:,} are drawn and weighted to stand for all."
    )
    return dataclasses.replace(examples, weights=weights, notes=(*examples.notes, note)).take(kept)
