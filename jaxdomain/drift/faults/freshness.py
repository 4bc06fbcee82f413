"""A log, or one of its tables, that ends long before the cutoff, so that its users look idle."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY, LONG_WEEKEND, SECOND
from jaxdomain.drift.faults.fault import MANY_USERS, STALE_LOG, Fault
from jaxdomain.drift.profile import Profile
from jaxdomain.drift.shares import span
from jaxdomain.ingest.times import show
from jaxdomain.labels import NO_CUTOFF
from jaxdomain.tables import EventLog, Shard
from jaxdomain.tables.log import in_table

_HOLIDAY = 3 * DAY
"""The silence to allow a log that is open every day. One that rests at weekends is allowed twice as long as those."""
_LATEST_SHARE, _MIN_LATEST, _MAX_LATEST = 0.01, 200, 10_000
_MAX_STRAGGLERS = 10


class LogEnd(NamedTuple):
    """The last events of a log before a limit, whoever's they are."""

    limit: int
    latest: Shard
    by_table: dict[str, Shard]
    """The same for each of several tables."""
    empty_tables: set[str]
    """The tables that have no event at any time."""

    @classmethod
    def of(cls, log: EventLog, limit: int) -> "LogEnd":
        count = int(np.clip(_LATEST_SHARE * log.num_events, _MIN_LATEST, _MAX_LATEST))
        found: dict[str | None, list[Shard]] = {table: [] for table in (None, *log.parsing.tables)}
        empty = set(log.parsing.tables)
        for shard in log.shards():
            empty -= {table for table in empty if in_table(shard.fields, table).any()}
            for table, pieces in found.items():
                pieces.append(_last(shard.of_table(table), limit, count))
        merged = {table: _last(_merge(pieces), limit, count) for table, pieces in found.items()}
        return cls(limit, merged[None], {table: merged[table] for table in log.parsing.tables}, empty)


def stale_faults(profile: Profile, end: LogEnd) -> Iterator[Fault]:
    """The log must reach the latest cutoff, and each table that was live in training must reach the log's end."""
    if not len(end.latest.times):
        return
    age = np.inf if profile.log_start is None else end.limit - profile.log_start
    allowed = max(min(_HOLIDAY, age / 2), 2 * profile.typical_silence * SECOND)  # some logs last only hours
    allowed += profile.usual_lag * SECOND
    if end.limit != NO_CUTOFF and (last := _stops(end.latest, end.limit, allowed)):
        yield Fault(
            STALE_LOG,
            f"The log stops at {show(last)}, {span((end.limit - last) / SECOND)} before the latest cutoff, so its "
            f"users would look idle. In training it was seldom quiet for more than {span(profile.typical_silence)}. "
            "The export may be stale, or have a gap. Give one that reaches the cutoff, or an earlier cutoff.",
        )
        return
    log_end = int(end.latest.times.max())
    for table, usual in profile.table_silences.items():
        if table in end.empty_tables and end.latest.num_users >= MANY_USERS:
            yield Fault(STALE_LOG, f"The table {table} has no events, unlike in training. Check its export.")
        elif last := _stops(end.by_table[table], log_end, max(LONG_WEEKEND, 2 * usual * SECOND)):
            yield Fault(
                STALE_LOG,
                f"The table {table} stops at {show(last)}, {span((log_end - last) / SECOND)} before the others. In "
                f"training it was seldom quiet for more than {span(usual)}. Its export may be stale. Give a newer one.",
            )


def _stops(events: Shard, until: int, allowed: float) -> int | None:
    """The time at which these events stop, if that is too long ago and many users came in as long a time before it.

    A few events that were booked late do not count.
    """
    if not len(events.times):
        return None
    stragglers = min(len(events.times) // 50, _MAX_STRAGGLERS)
    last = int(np.sort(events.times)[-1 - stragglers])
    silence = until - last
    users_before = np.unique(events.owners[events.times > last - silence])
    return last if silence > allowed and len(users_before) >= MANY_USERS else None


def _last(shard: Shard, limit: int, count: int) -> Shard:
    """So many of the last events before the limit, and only their users."""
    earlier = np.flatnonzero(shard.times < limit)
    if len(earlier) > count:
        earlier = np.sort(earlier[np.argpartition(shard.times[earlier], -count)[-count:]])
    counts = np.unique(shard.owners[earlier], return_counts=True)[1]
    fields = shard.fields[earlier] if len(earlier) else shard.fields.clear()
    return Shard(0, np.append(0, counts.cumsum()), shard.times[earlier], fields)


def _merge(shards: list[Shard]) -> Shard:
    counts = np.concatenate([np.diff(shard.offsets) for shard in shards])
    times = np.concatenate([shard.times for shard in shards])
    return Shard(0, np.append(0, counts.cumsum()), times, pl.concat(shard.fields for shard in shards))
