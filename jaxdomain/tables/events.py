"""Reading an event log."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from jaxdomain import workers
from jaxdomain.config.durations import DAY, SECOND
from jaxdomain.config.partitions import SHARD_EVENTS
from jaxdomain.config.tables import ROW_ORDER, Parsing
from jaxdomain.errors import InputError
from jaxdomain.ingest.joins import Dimension
from jaxdomain.ingest.opening import is_table
from jaxdomain.ingest.parts import empty_error
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.strays import sound_days
from jaxdomain.ingest.times import Clock
from jaxdomain.ingest.values import as_text, index_in
from jaxdomain.schema import Schema
from jaxdomain.storage import Scratch
from jaxdomain.tables.dates import settle_dates
from jaxdomain.tables.lists import from_lists
from jaxdomain.tables.log import EventLog, Shard
from jaxdomain.tables.parsing import Parsed, parse_source
from jaxdomain.tables.partitioning import Piece, count_users, order_users, partition
from jaxdomain.tables.sources import ROWS_APART, UNTIMED, Source, open_sources, settled
from jaxdomain.tables.split_users import check_shared_users, refuse_twins
from jaxdomain.tables.stored import spill

DEFAULT_PARSING = Parsing()


def read_events(
    source: Any,
    schema: Schema,
    parsing: Parsing = DEFAULT_PARSING,
    *,
    shard_events: int = SHARD_EVENTS,
    dimensions: Sequence[Dimension] = (),
) -> EventLog:
    """Reads a file, folder, glob, data frame or list of each user's event dicts; or a dict of tables by their names.

    `dimensions` are a saved model's joined tables.
    A log of more than `shard_events` events is kept in the system's temporary folder for as long as it is in use.

    >>> schema = Schema(user="card", time="date", fields={"amount": "amount"})
    >>> read_events([[{"date": "2024-01-31", "amount": "1,200.50"}], []], schema)
    EventLog(the list of events: 1 events of 2 users)
    """
    if isinstance(source, EventLog):
        return source
    scratch = Scratch(workers.shared_folder())
    ids = None
    if not is_table(source):
        source, ids = from_lists(source, schema)
        if parsing.id_spelling == "loose":  # each list is a user, however their ids are spelled
            parsing = parsing.replace(id_spelling="exact")
    sources = open_sources(source, schema, parsing, dimensions)
    log = scatter_events(sources, schema, parsing, scratch, shard_events, everyone=ids)
    if ids is not None:
        log = dataclasses.replace(log, listed=index_in(as_text(ids), log.users))
    return log if len(log.partitions) == 1 else spill(log)


def scatter_events(
    sources: Sequence[Source],
    schema: Schema,
    parsing: Parsing,
    scratch: Scratch,
    shard_events: int,
    shuffle_from: int | None = None,
    everyone: pl.Series | None = None,
) -> EventLog:
    """Parses and checks a log. Its partitions are gathered from `scratch` each time that they are loaded.

    With more events than `shuffle_from`, it is `shuffled`.
    """
    name = " and ".join(each.table.name for each in sources)
    has_ids = any(each.table.parsing.id for each in sources)
    by_table = [parse_source(source, schema, scratch, shard_events, has_ids) for source in sources]
    found = [each for own in by_table for each in own]
    counted_users = [users for each in found for users in each.spool.users]
    times = [time for each in found for time in each.times]
    if not times:
        raise empty_error(name, "holds no events with a time" if any(map(len, counted_users)) else "holds no events")
    if len(sources) > 1:
        check_shared_users(sources, list(map(_users_of, by_table)))

    users = count_users(counted_users)
    shuffled = shuffle_from is not None and users["count"].sum() > shuffle_from
    users = order_users(users, everyone, shuffled)
    if everyone is None:  # where each list is a user, there is no doubt
        refuse_twins(sources, name, users["user"])
    time_types = {each.time_type for each in found if each.num_rows}
    num_skipped = sum(each.table.num_skipped for each in sources)
    log = EventLog(
        schema=schema,
        parsing=settled(sources, parsing),
        name=name,
        users=users["user"],
        ids=users["id"].alias(schema.user),
        start=min(times),
        end=max(times),
        clock=one_clock([each.table for each in sources]),
        partitions=partition(_numbered_pieces(by_table), users, shard_events, list(schema.fields), scratch),
        shuffled=shuffled,
        sources=sources,
        dimensions=[dimension for each in sources for dimension in each.dimensions],
        time_type=time_types.pop() if len(time_types) == 1 else None,
        skipped_share=num_skipped / (num_skipped + int(users["count"].sum())),
    )
    return _with_final_times(log)


def _users_of(found: Sequence[Parsed]) -> pl.Series:
    users = [frame["user"] for each in found for frame in each.spool.users]
    return pl.concat([pl.Series(dtype=pl.String), *users]).unique()


def _numbered_pieces(by_table: Sequence[Sequence[Parsed]]) -> list[tuple[Piece, int]]:
    """Each spooled piece, with the number in the whole log of its task's first row."""
    pieces = []
    for number, found in enumerate(by_table):
        first_row = number * ROWS_APART
        for each in found:
            pieces += [(piece, first_row) for piece in each.spool.pieces]
            first_row += each.num_rows
    return pieces


def _with_final_times(log: EventLog) -> EventLog:
    """Settles the times that depend on a user's other events: those of rows in order, of dates and of static rows."""
    sources = log.sources
    if any(each.schema.time == ROW_ORDER and not each.table.has(ROW_ORDER) for each in sources):
        if len(sources) > 1:
            raise InputError("Several tables are merged by time, so each needs a time column, not `row-order`.")
        log = dataclasses.replace(log, end=int(log.counts.max() - 1) * SECOND)
        return _retimed(log, lambda shard: (np.arange(len(shard.times)) - shard.offsets[shard.owners]) * SECOND)
    log = settle_dates(log)
    has_static_rows = any(each.table.parsing.static_rows for each in sources)
    return _retimed(log, functools.partial(place_static_rows, start=log.start)) if has_static_rows else log


def one_clock(tables: Sequence[Table]) -> Clock:
    """The clock of a log of these tables. Times with a zone and times without one do not go together."""
    clocks = {table.clock: table for table in tables}
    if "naive" in clocks and "zoned" in clocks:
        raise InputError(
            f"The times of {clocks['zoned'].name} have a time zone and those of {clocks['naive'].name} have none. "
            f"Set {clocks['naive'].section}.time_zone, such as UTC or Europe/London."
        )
    return "zoned" if "zoned" in clocks else "naive" if "naive" in clocks else "epoch"


def events_by_day(log: EventLog) -> tuple[np.ndarray, np.ndarray]:
    """The days that have events, in order and counted from 1970, and how many each has."""
    counts = pl.concat(log.map("Counting days", lambda shard: pl.Series("day", shard.times // DAY).value_counts()))
    days = counts.group_by("day").agg(pl.col("count").cast(pl.Int64).sum()).sort("day")
    return days["day"].to_numpy(), days["count"].to_numpy()


def without_strays(log: EventLog) -> EventLog:
    """The same events, with a `start` and an `end` that times far from all others do not set."""
    days, counts = events_by_day(log)
    sound = days[sound_days(days, counts)]
    if len(sound) == len(days):
        return log
    inside = (shard.times[np.isin(shard.times // DAY, sound)] for shard in log.shards())
    ends = np.array([(times.min(), times.max()) for times in inside if len(times)])
    return dataclasses.replace(log, start=int(ends.min()), end=int(ends.max()))


def only_table(log: EventLog, name: str) -> EventLog:
    """One table's events, with its own `start` and `end`. Its partitions' offsets remain the whole log's."""

    def load(load_all: Callable[[], Shard]) -> Shard:
        return load_all().of_table(name)

    log = dataclasses.replace(
        log, partitions=[each._replace(load=functools.partial(load, each.load)) for each in log.partitions]
    )
    ends = [(shard.times.min(), shard.times.max()) for shard in log.shards() if len(shard.times)]
    if not ends:
        raise InputError(f"The table {name} holds no events. Check that it is the right file.")
    return dataclasses.replace(log, name=f"the table {name}", start=int(np.min(ends)), end=int(np.max(ends)))


def _retimed(log: EventLog, times_of: Callable[[Shard], np.ndarray]) -> EventLog:
    """With times that follow from each user's sorted events."""

    def load(load_untimed: Callable[[], Shard]) -> Shard:
        shard = load_untimed()
        return dataclasses.replace(shard, times=times_of(shard))

    partitions = [each._replace(load=functools.partial(load, each.load)) for each in log.partitions]
    return dataclasses.replace(log, partitions=partitions)


def place_static_rows(shard: Shard, start: int) -> np.ndarray:
    """The shard's times, with each static row at its user's first event, or with none at the log's `start`."""
    users = shard.first_user + np.arange(shard.num_users)
    firsts = shard.locate(users, np.asarray(UNTIMED + 1))[1]
    times = np.where(firsts < shard.offsets[1:], np.append(shard.times, start)[firsts], start)
    return np.where(shard.times == UNTIMED, times[shard.owners], shard.times)
