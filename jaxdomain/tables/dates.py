"""Events that have a date and no time of day. Such an event is known only once its day has ended.

In a log of dates alone, events stay at midnight and a cutoff within a day is moved back to its start. Beside tables
that have times, the dated events are moved to the last microsecond of their day instead.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY, SECOND
from jaxdomain.config.tables import Parsing
from jaxdomain.tables.log import EventLog, Shard, in_table
from jaxdomain.tables.sources import UNTIMED

_ENOUGH_EVENTS = 100_000
"""A table holds dates alone if so many of its events do, so that a large log is not read twice."""


def local_times(times: Sequence[int] | np.ndarray, zone: str | None) -> pl.Series:
    """Microseconds as the calendar of this zone has them."""
    utc = pl.Series(times, dtype=pl.Int64).cast(pl.Datetime("us", "UTC"))
    return utc.dt.convert_time_zone(zone or "UTC")


def are_midnights(times: np.ndarray, zone: str | None) -> np.ndarray:
    return times == _day_starts(times, zone)


def known_before(times: np.ndarray, parsing: Parsing) -> np.ndarray:
    """For each time, that strictly before which the log's events are known by then.

    A time within a second of midnight, such as 00:00:01 or 23:59:59, is the usual way to include its date, and does.
    """
    tables = _tables(parsing).values()
    if not all(table.dates_alone for table in tables):
        return times
    zone = next(iter(tables)).time_zone
    starts = _day_starts(times, zone)
    includes_its_date = (times - starts <= SECOND) | (_day_starts(times + SECOND, zone) > starts)
    return np.where(includes_its_date, times, starts)


def settle_dates(log: EventLog) -> EventLog:
    """Finds which tables hold dates alone, where the config does not say, and puts their events in their place."""
    tables = _tables(log.parsing)
    found = {name: table.dates_alone for name, table in tables.items()}
    undecided = {name: 0 for name, table in tables.items() if table.dates_alone is None}
    for shard in log.shards() if undecided else ():
        for name in list(undecided):
            times = shard.times[in_table(shard.fields, name) & (shard.times != UNTIMED)]
            found[name] = bool(are_midnights(times, tables[name].time_zone).all())
            undecided[name] += len(times)
            if not found[name] or undecided[name] >= _ENOUGH_EVENTS:
                del undecided[name]
        if not undecided:
            break

    if not log.parsing.tables:
        return dataclasses.replace(log, parsing=log.parsing.replace(dates_alone=found[None]))
    settled = {name: table.replace(dates_alone=found[name]) for name, table in log.parsing.tables.items()}
    parsing = log.parsing.replace(tables=settled)
    partitions = [each._replace(load=functools.partial(_load, each.load, parsing)) for each in log.partitions]
    return dataclasses.replace(log, parsing=parsing, partitions=partitions)


def place_dated_events(shard: Shard, parsing: Parsing) -> Shard:
    """Moves dated events behind the rest of their day's, in a log whose other tables have times."""
    moved = _moved_tables(parsing)
    if not moved:
        return shard
    times = shard.times.copy()
    for name, zone in moved.items():
        rows = np.flatnonzero(in_table(shard.fields, name) & (times != UNTIMED))
        rows = rows[are_midnights(times[rows], zone)]
        times[rows] = _day_starts(times[rows] + DAY + DAY // 2, zone) - 1  # a day may have 23 or 25 hours
    order = np.lexsort((times, shard.owners))
    keys = shard.keys[order] if shard.keys.width else shard.keys
    return Shard(shard.first_user, shard.offsets, times[order], shard.fields[order], keys)


def as_written(times: np.ndarray, parsing: Parsing) -> np.ndarray:
    """Events' times as their files have them, with those that `place_dated_events` has moved back at midnight."""
    for zone in set(_moved_tables(parsing).values()):
        times = np.where(are_midnights(times + 1, zone), _day_starts(times, zone), times)
    return times


def _load(load: Callable[[], Shard], parsing: Parsing) -> Shard:
    return place_dated_events(load(), parsing)


def _tables(parsing: Parsing) -> dict[str | None, Parsing]:
    return dict(parsing.tables) or {None: parsing}  # type: ignore[arg-type]


def _moved_tables(parsing: Parsing) -> dict[str, str | None]:
    """The tables whose events stand at the end of their day, each with its zone."""
    dated = {name: table.time_zone for name, table in parsing.tables.items() if table.dates_alone}
    return dated if len(dated) < len(parsing.tables) else {}


def _day_starts(times: np.ndarray, zone: str | None) -> np.ndarray:
    if zone is None:
        return times // DAY * DAY
    return local_times(times, zone).dt.truncate("1d").dt.epoch("us").to_numpy()
