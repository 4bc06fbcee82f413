"""The features that come from the log, for every example, a shard at a time."""

from collections.abc import Container, Iterator
from itertools import islice
from typing import cast

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY, HOUR
from jaxdomain.features.newest import LAST, categories_of
from jaxdomain.features.plan import MAX_FOLLOWED, SummaryPlan, quoted
from jaxdomain.features.summaries import MAX_SUMMARIES, summarise
from jaxdomain.features.timelines import Timelines
from jaxdomain.ingest.numbers import parse_vectors
from jaxdomain.ingest.values import as_text
from jaxdomain.labels import NO_CUTOFF, Examples
from jaxdomain.schema import vector_fields
from jaxdomain.tables import EventLog
from jaxdomain.tables.calendar import calendar_part
from jaxdomain.tables.coded import Coded
from jaxdomain.tables.log import in_table
from jaxdomain.tables.sources import dtype_of

NUM_CUTOFF_FEATURES = 7
CALENDAR_CATEGORIES = ("month of cutoff", "weekday of cutoff")
_NUMERALS = tuple(map(str, range(13)))


def derive(plan: SummaryPlan | None, log: EventLog, examples: Examples) -> tuple[dict[str, pl.Series], dict[str, str]]:
    """The cutoff features and the plan's summaries by name, and the column of the log that each comes from."""
    columns, sources = derive_arrays(plan, log, examples)
    categories = derived_categories(plan)
    return {name: as_series(name, columns.pop(name), categories.get(name)) for name in sources}, sources


def derive_arrays(
    plan: SummaryPlan | None, log: EventLog, examples: Examples, wanted: Container[str] | None = None
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The same in float32, with a category as its place in `derived_categories`, and NaN where missing."""
    columns: dict[str, np.ndarray] = {}
    sources = {}
    candidates = {name: Coded.of(as_text(examples.features[name])) for name in plan.candidates} if plan else {}
    for rows, events, fields in _timelines(log, examples):
        cutoffs = np.where(examples.cutoffs[rows] == NO_CUTOFF, events.now, examples.cutoffs[rows])
        own = {name: values.with_codes(values.codes[rows]) for name, values in candidates.items()}
        with np.errstate(all="ignore"):  # 0 / 0 is how a summary of nothing comes out as missing
            for source, name, values in _features(plan, events, fields, own, cutoffs):
                if wanted is None or name in wanted:
                    if name not in columns:
                        columns[name], sources[name] = np.empty(len(examples), np.float32), source or log.schema.time
                    columns[name][rows] = values
    for values in columns.values():
        values[np.isinf(values)] = np.nan  # a ratio to zero
    return columns, sources


def derived_categories(plan: SummaryPlan | None) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys(CALENDAR_CATEGORIES, _NUMERALS) | (categories_of(plan) if plan else {})


def as_coded(name: str, values: np.ndarray, categories: tuple[str, ...]) -> Coded:
    return Coded(name, np.fmax(values, -1).astype(np.int32), categories)


def as_series(name: str, values: np.ndarray, categories: tuple[str, ...] | None) -> pl.Series:
    return as_coded(name, values, categories).to_series() if categories else pl.Series(name, values, nan_to_null=True)


def _last_values(events: Timelines, column: pl.Series, back: int = 1) -> pl.Series:
    """Each example's value in its last event, or the one `back` from the end; null if there is no such event."""
    places = pl.Series(events.ends - back).scatter(np.flatnonzero(events.count < back), None)
    return column.gather(places)


def newest_fields(log: EventLog, examples: Examples) -> dict[str, pl.Series]:
    """The fields of each example's newest event, and the first few of each kind in the two events before it.

    A vector gives a column for each of its numbers. Also, as text, any given number that has the name of a category
    field, and so is an id.
    """
    numbers = [name for name, field in log.schema.fields.items() if field.is_numeric]
    vectors = vector_fields(log.schema.fields)
    named = [name for name in log.schema.fields if name not in numbers + vectors]
    wanted = [(name, 1) for name in log.schema.fields]
    wanted += [(name, back) for back in (2, 3) for name in named[:MAX_FOLLOWED] + numbers[:MAX_FOLLOWED]]
    places, parts = [], []
    for rows, events, fields in _timelines(log, examples):
        places.append(rows)
        parts.append(
            pl.DataFrame(
                {f"{LAST[back]} {quoted(name)}": _last_values(events, fields[name], back) for name, back in wanted}
            )
        )
    ids = [column for column in examples.features if column.name in named and column.dtype != pl.String]
    columns = pl.concat(parts)[np.argsort(np.concatenate(places))].to_dict()
    for name in (f"{LAST[1]} {quoted(name)}" for name in vectors):
        lists = parse_vectors(columns.pop(name))
        size = cast(int, lists.list.len().max() or 0)
        columns |= {f"{name}[{place}]": lists.list.get(place, null_on_oob=True) for place in range(size)}
    return columns | {f"given {quoted(column.name)}": as_text(column) for column in ids}


def _timelines(log: EventLog, examples: Examples) -> Iterator[tuple[np.ndarray, Timelines, pl.DataFrame]]:
    """Groups of examples with their events: first those of users who have none, then those of each shard."""

    def group(
        rows: np.ndarray, owners: np.ndarray, times: np.ndarray, starts: np.ndarray, ends: np.ndarray
    ) -> Timelines:
        times = times.astype(np.float64)
        last = np.append(times, np.nan)[np.where(ends > starts, ends - 1, -1)]
        now = np.where(examples.cutoffs[rows] == NO_CUTOFF, last, examples.limits[rows])
        return Timelines(owners, times, starts, ends, now)

    rows, none = np.flatnonzero(examples.users < 0), np.zeros(0, np.int64)
    if len(rows) or not len(examples):
        types = {name: dtype_of(field) for name, field in log.schema.fields.items()}
        yield rows, group(rows, none, none, np.zeros_like(rows), np.zeros_like(rows)), pl.DataFrame(schema=types)
    order = examples.in_order()  # searches are much faster in the events' own order
    users = examples.users[order]
    for shard in log.shards():
        if len(rows := order[slice(*users.searchsorted([shard.first_user, shard.first_user + shard.num_users]))]):
            starts, ends = examples.locate(shard, rows)
            yield rows, group(rows, shard.owners, shard.times, starts, ends), shard.fields


def _features(
    plan: SummaryPlan | None,
    events: Timelines,
    fields: pl.DataFrame,
    candidates: dict[str, Coded],
    cutoffs: np.ndarray,
) -> Iterator[tuple[str | None, str, np.ndarray]]:
    yield None, "days since last event", (cutoffs - events.last(events.times)) / DAY
    yield None, "events", events.count
    times = np.nan_to_num(cutoffs).astype(np.int64)
    for name in ("month", "weekday", "day of year", "day of month"):
        yield None, f"{name} of cutoff", np.where(np.isnan(cutoffs), np.nan, calendar_part(times, name))
    yield None, "hour of cutoff", cutoffs % DAY / HOUR
    for table, prefix, own in plan.parts if plan else ():
        rows = np.flatnonzero(in_table(fields, table))
        groups = summarise(own, events.only(rows), fields[rows] if table else fields, candidates)
        named = ((source, prefix + name, values) for source, columns in groups for name, values in columns)
        yield from islice(named, MAX_SUMMARIES)
