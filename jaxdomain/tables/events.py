"""Reading an event log: parse it chunk by chunk, sort each chunk by user, and merge the chunks shard by shard."""

import dataclasses
import itertools
import pathlib
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.config.tables import Parsing
from jaxdomain.errors import InputError, RunError
from jaxdomain.schema import Schema
from jaxdomain.tables.log import EventLog, Shard
from jaxdomain.tables.sources import from_records, is_table, open_table
from jaxdomain.tables.table import Chunk, Table, find_column
from jaxdomain.tables.values import as_given, as_text, from_objects, id_order, index_in

SHARD_EVENTS = 1_000_000
DEFAULT_PARSING = Parsing()


def read_events(
    source: Any, schema: Schema, parsing: Parsing = DEFAULT_PARSING, *, shard_events: int = SHARD_EVENTS
) -> EventLog:
    """Reads a file, folder, glob, data frame or list of each user's event dicts.

    A log of more than `shard_events` events is kept in the system's temporary folder for as long as it is in use.

    >>> schema = Schema(user="card", time="date", fields={"amount": "amount"})
    >>> read_events([[{"date": "2024-01-31", "amount": "1,200.50"}], []], schema)
    EventLog(the list of events: 1 events of 2 users)
    """
    if isinstance(source, EventLog):
        return source
    if not is_table(source):
        return _read_lists(source, schema, parsing, shard_events)
    wanted = [schema.time, *schema.fields, schema.user]
    return _read_table(open_table(source, parsing, "events", wanted), schema, shard_events)


def _read_lists(source: Any, schema: Schema, parsing: Parsing, shard_events: int) -> EventLog:
    name = "the list of events"
    if not isinstance(source, Sequence) or not all(isinstance(each, list | tuple) for each in source):
        raise InputError("Events must be a path, a data frame, or a list that holds one list of event dicts per user.")
    if not any(source):
        raise InputError("The list of events is empty. Give at least one user at least one event.")
    if not all(isinstance(event, Mapping) for events in source for event in events):
        raise InputError("Each event in the list of events must be a dict from column names to values.")
    keys = list(dict.fromkeys(key for events in source for event in events for key in event))
    ids = pl.Series(np.arange(len(source)))
    if found := find_column(schema.user, list(map(str, keys))):
        ids = _listed_ids(source, keys[found[0]])
    records = [{**event, schema.user: user} for user, events in zip(ids, source, strict=True) for event in events]
    log = _read_table(Table(name, [from_records(name, records)], parsing, "events"), schema, shard_events, ids)
    return dataclasses.replace(log, listed=index_in(as_text(ids), log.users))


def _listed_ids(source: Sequence[Sequence[Mapping[str, Any]]], key: str) -> pl.Series:
    ids = []
    for position, events in enumerate(source):
        named = list({event.get(key) for event in events} - {None})
        if len(named) > 1:
            raise InputError(f"List {position} holds events of '{named[0]}' and '{named[1]}'. Give one list per user.")
        ids.append(named[0] if named else f"list {position}")
    column = from_objects(ids)
    if (repeated := as_text(column).is_duplicated()).any():
        raise InputError(f"User '{column.filter(repeated)[0]}' has more than one list of events. Join them.")
    return column


def _read_table(table: Table, schema: Schema, shard_events: int, everyone: pl.Series | None = None) -> EventLog:
    named = table.has(schema.user) or (table.parsing.constant_user is None and not table.parsing.user_from_file_name)
    table.require(schema.time, "Set events.time to the column of times.")
    for name in schema.fields:
        table.require(name, "Rename or remove it in events.fields.")
    if named:
        table.require(
            schema.user,
            "Set events.user to the column of user ids. If a file holds one account and has no such column, "
            "set events.constant_user to an id, or events.user_from_file_name: true.",
        )
    table.settle_time_format(schema.time)
    table.settle_decimal([name for name, field in schema.fields.items() if field.is_numeric])

    runs = _Runs(shard_events)
    for chunk in table.chunks([schema.time, *schema.fields, *[schema.user] * named], max(shard_events // 2, 1)):
        runs.add(_parse(table, chunk, schema))
    table.report_skipped()
    if not runs.num_events:
        raise InputError(f"{table.name} holds no events. Check that it is the right file, and a complete one.")
    users, ids = runs.finish(everyone)
    assert table.clock is not None
    return EventLog(
        schema=schema,
        parsing=table.parsing,
        name=table.name,
        users=users,
        ids=ids.alias(schema.user),
        num_events=runs.num_events,
        start=runs.start,
        end=runs.end,
        clock=table.clock,
        shards=lambda: runs.shards(list(schema.fields)),
    )


def _parse(table: Table, chunk: Chunk, schema: Schema) -> pl.DataFrame:
    """The columns `user`, `id` and `time`, then the fields by their numbers."""
    if schema.user not in chunk.raw:
        stem = pathlib.PurePath(chunk.part.name.removesuffix(".gz")).stem
        chunk.raw[schema.user] = pl.repeat(table.parsing.constant_user or stem, len(chunk.keep), eager=True).alias("")
    columns = {"time": table.times(chunk, schema.time), "user": table.users(chunk, schema.user)}
    columns["id"] = as_given(chunk.raw[schema.user])
    for number, (name, field) in enumerate(schema.fields.items()):
        columns[str(number)] = table.numbers(chunk, name) if field.is_numeric else table.texts(chunk, name)
    return pl.DataFrame(columns).filter(pl.Series(chunk.keep))


@dataclasses.dataclass
class _Run:
    """Events sorted by user, in memory or in a file."""

    events: pl.DataFrame | pathlib.Path
    users: pl.DataFrame
    """The distinct users: `user` (text, and in the end an index into the log's), `id` and `len`."""

    def read(self, first: int, last: int) -> tuple[np.ndarray, pl.DataFrame]:
        """The events of a range of the log's users, and whose each is."""
        users, counts = self.users["user"].to_numpy(), self.users["len"].to_numpy()
        low, high = np.searchsorted(users, [first, last])
        owners, start = np.repeat(users[low:high], counts[low:high]), int(counts[:low].sum())
        if isinstance(self.events, pl.DataFrame):
            return owners, self.events.slice(start, len(owners))
        return owners, pl.scan_parquet(self.events, glob=False).slice(start, len(owners)).collect()


class _Runs:
    """An external merge sort, whose last step runs as the shards are first read."""

    def __init__(self, shard_events: int) -> None:
        self.shard_events = shard_events
        self.num_events, self.start, self.end = 0, np.iinfo(np.int64).max, np.iinfo(np.int64).min
        self._runs: list[_Run] = []
        self._pending: list[pl.DataFrame] = []
        self._folder: pathlib.Path | None = None
        self._offsets = np.zeros(1, np.int64)
        self._only: Shard | None = None
        self._merged: dict[int, pathlib.Path] = {}

    def add(self, events: pl.DataFrame) -> None:
        if events.is_empty():
            return
        times = events["time"].to_numpy()
        self.start, self.end = min(self.start, int(times.min())), max(self.end, int(times.max()))
        self.num_events += events.height
        self._pending.append(events)
        if sum(map(len, self._pending)) >= self.shard_events // 2:  # many small files make one run
            self._close_run()

    def _close_run(self) -> None:
        events, self._pending = pl.concat(self._pending, how="vertical_relaxed"), []
        users = events.group_by("user").agg(pl.col("id").first(), pl.len())
        users = users[id_order(users["user"])]
        owners = index_in(events["user"], users["user"])
        events = events.drop("user", "id")
        if (np.diff(owners) < 0).any():
            events = events.rechunk()[np.argsort(owners, kind="stable")]
        self._runs.append(_Run(events, users))
        if self.num_events > self.shard_events:
            for number, run in enumerate(self._runs):
                if isinstance(run.events, pl.DataFrame):
                    run.events = self._spill(run.events, f"run-{number}")

    def _spill(self, events: pl.DataFrame, name: str) -> pathlib.Path:
        try:
            if self._folder is None:
                self._folder = pathlib.Path(tempfile.mkdtemp(prefix="jaxdomain-events-"))
                weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
            path = self._folder / f"{name}.parquet"
            events.write_parquet(path, compression="lz4", statistics=False, row_group_size=32_768)
        except (OSError, pl.exceptions.PolarsError) as error:
            raise RunError(f"Could not sort the log on disk: {error}. Set TMPDIR to a folder with room.") from error
        return path

    def finish(self, everyone: pl.Series | None) -> tuple[pl.Series, pl.Series]:
        """Numbers the users, and returns their ids as text and as they were given."""
        if self._pending:
            self._close_run()
        users = pl.concat([run.users.drop("len") for run in self._runs], how="vertical_relaxed")
        if everyone is not None:
            users = pl.DataFrame({"user": as_text(everyone), "id": everyone})
        users = users.unique("user", keep="first")
        users = users[id_order(users["user"])]
        indices = index_in(pl.concat([run.users["user"] for run in self._runs]), users["user"])
        counts = np.zeros(users.height, np.int64)
        for run in self._runs:
            own, indices = np.split(indices, [run.users.height])
            run.users = pl.DataFrame({"user": own, "len": run.users["len"]})
            counts[own] += run.users["len"].to_numpy()
        self._offsets = np.concatenate([[0], np.cumsum(counts)])
        return users["user"], users["id"]

    def shards(self, names: list[str]) -> Iterator[Shard]:
        num_users = len(self._offsets) - 1
        if self.num_events <= self.shard_events:
            if self._only is None:
                self._only, self._runs = self._shard(0, num_users, names), []
            yield self._only
            return
        targets = np.linspace(0, self.num_events, -(-self.num_events // self.shard_events) + 1)[1:-1]
        bounds = np.unique([0, *np.searchsorted(self._offsets, targets), num_users]).tolist()
        for first, last in itertools.pairwise(bounds):
            yield self._shard(first, last, names)

    def _shard(self, first: int, last: int, names: list[str]) -> Shard:
        events = pl.read_parquet(self._merged[first], glob=False) if first in self._merged else self._merge(first, last)
        fields = events.drop("time")
        fields.columns = names
        return Shard(first, self._offsets[first : last + 1] - self._offsets[first], events["time"].to_numpy(), fields)

    def _merge(self, first: int, last: int) -> pl.DataFrame:
        pieces = [run.read(first, last) for run in self._runs]
        owners, events = np.concatenate([each for each, _ in pieces]), pl.concat([each for _, each in pieces])
        del pieces
        step, times = np.diff(owners), events["time"].to_numpy()
        if ((step < 0) | ((step == 0) & (np.diff(times) < 0))).any():
            events = events.rechunk()
            events = events[np.lexsort((times, owners))]  # stable: equal times stay in the order of files and rows
            if self._folder is not None:
                self._merged[first] = self._spill(events, f"shard-{first}")
        return events
