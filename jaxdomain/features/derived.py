"""The features that come from the log, for every example, a shard at a time."""

from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY, HOUR
from jaxdomain.features.history import MAX_SUMMARIES, summarise
from jaxdomain.features.newest import LAST, Candidates, categories_of
from jaxdomain.features.one_timeline import OneTimeline
from jaxdomain.features.plan import MAX_FOLLOWED, SummaryPlan, quoted
from jaxdomain.features.summary import Description, Summaries, Summary, Topic
from jaxdomain.features.timelines import Timelines
from jaxdomain.ingest.numbers import parse_vectors
from jaxdomain.ingest.values import as_text
from jaxdomain.labels import NO_CUTOFF, Examples
from jaxdomain.schema import Field, vector_fields
from jaxdomain.tables import EventLog
from jaxdomain.tables.calendar import calendar_part
from jaxdomain.tables.coded import Coded
from jaxdomain.tables.columns import Columns
from jaxdomain.tables.log import in_table
from jaxdomain.tables.sources import dtype_of

CALENDAR_CATEGORIES = ("month of cutoff", "weekday of cutoff")
_NUMERALS = tuple(map(str, range(13)))


class _Block(NamedTuple):
    """Some of the examples, with the events that they see."""

    rows: Any
    """Their indices, or the index of the one example of a `OneTimeline`."""
    events: Timelines
    fields: Columns

    @classmethod
    def without_events(cls, rows: np.ndarray, now: np.ndarray, fields: Mapping[str, Field]) -> "_Block":
        nowhere = np.zeros_like(rows)
        events = Timelines(owners=np.zeros(0, np.int64), times=np.zeros(0), starts=nowhere, ends=nowhere, now=now)
        frame = pl.DataFrame(schema={name: dtype_of(field) for name, field in fields.items()})
        return cls(rows, events, Columns(frame))

    def alone(self) -> "_Block":
        """A block of one example in the form that is quickest to summarise."""
        own = slice(self.events.starts[0], self.events.ends[0])
        times = self.events.times[own]
        fields = self.fields if len(times) == len(self.events.times) else Columns(self.fields.frame[own])
        return _Block(self.rows[0], OneTimeline(times, self.events.now[0]), fields)


_Derived = tuple[str, Summary, str | None, str | None]
"""A summary's full name, the summary, and the table and the field that it is of."""


def derive(plan: SummaryPlan | None, log: EventLog, examples: Examples) -> dict[str, pl.Series]:
    """The features of the cutoff and the plan's summaries, by their names."""
    columns = derive_arrays(plan, log, examples)
    categories = derived_categories(plan)
    return {name: as_series(name, columns.pop(name), categories.get(name)) for name in list(columns)}


def derive_arrays(
    plan: SummaryPlan | None, log: EventLog, examples: Examples, wanted: Container[str] | None = None
) -> dict[str, np.ndarray]:
    """The derived features in float32, with a category as its place in `derived_categories`, and NaN where missing."""
    columns: dict[str, np.ndarray] = {}
    with np.errstate(all="ignore"):  # 0 / 0 is how a summary of nothing comes out as missing
        for rows, derived in _derive_all(plan, log, examples):
            for name, summary, _, _ in derived:
                if wanted is None or name in wanted:
                    if name not in columns:
                        columns[name] = np.empty(len(examples), np.float32)
                    columns[name][rows] = summary.values
    return {name: _without_infinities(values) for name, values in columns.items()}


def derive_one(plan: SummaryPlan | None, log: EventLog, example: Examples, names: Iterable[str]) -> np.ndarray:
    """What `derive_arrays` gives for a single example, as one row with these features."""
    with np.errstate(all="ignore"):
        ((_, derived),) = _derive_all(plan, log, example)
        found = {name: summary.values for name, summary, _, _ in derived}
        return _without_infinities(np.fromiter(map(found.__getitem__, names), np.float64).astype(np.float32))


def _derive_all(
    plan: SummaryPlan | None, log: EventLog, examples: Examples
) -> Iterator[tuple[Any, Iterator[_Derived]]]:
    """For one block after another: its rows, and its features, which are computed as they are read."""
    candidates = {name: Coded.of(as_text(examples.features[name])) for name in plan.candidates} if plan else {}
    for block in _blocks(log, examples):
        block = block.alone() if len(block.rows) == 1 else block
        cutoffs = examples.cutoffs[block.rows]
        cutoffs = block.events.choose(cutoffs == NO_CUTOFF, block.events.now, cutoffs.astype(np.float64))
        own = {name: Candidates(column, column.codes[block.rows]) for name, column in candidates.items()}
        yield block.rows, _derive_block(plan, block, own, cutoffs)


def _without_infinities(values: np.ndarray) -> np.ndarray:
    values[np.isinf(values)] = np.nan  # a ratio to zero
    return values


def describe(plan: SummaryPlan | None) -> dict[str, Description]:
    """What each derived feature is about. It is found by deriving them all for no examples."""
    parts = plan.parts if plan else []
    fields = {name: field for part in parts for name, field in part.plan.fields.items()}
    block = _Block.without_events(np.zeros(0, np.int64), np.zeros(0), fields)
    candidates = {name: Candidates(Coded.of_list(name, []), block.rows) for name in (plan.candidates if plan else ())}
    with np.errstate(all="ignore"):
        return {
            name: Description(table, field, summary.category, summary.topic)
            for name, summary, table, field in _derive_block(plan, block, candidates, np.zeros(0))
        }


def derived_categories(plan: SummaryPlan | None) -> dict[str, tuple[str, ...]]:
    """The derived features that are categorical, each with its categories."""
    return dict.fromkeys(CALENDAR_CATEGORIES, _NUMERALS) | (categories_of(plan) if plan else {})


def as_coded(name: str, values: np.ndarray, categories: tuple[str, ...]) -> Coded:
    return Coded(name, np.fmax(values, -1).astype(np.int32), categories)


def as_series(name: str, values: np.ndarray, categories: tuple[str, ...] | None) -> pl.Series:
    return as_coded(name, values, categories).to_series() if categories else pl.Series(name, values, nan_to_null=True)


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

    rows = []
    frames = []
    for block in _blocks(log, examples):
        found = {f"{LAST[back]} {quoted(name)}": _last_values(block, name, back) for name, back in wanted}
        rows.append(block.rows)
        frames.append(pl.DataFrame(found))
    columns = pl.concat(frames)[np.argsort(np.concatenate(rows))].to_dict()

    for field in vectors:
        name = f"{LAST[1]} {quoted(field)}"
        lists = parse_vectors(columns.pop(name))
        size = cast(int, lists.list.len().max() or 0)
        columns |= {f"{name}[{place}]": lists.list.get(place, null_on_oob=True) for place in range(size)}
    ids = [column for column in examples.features if column.name in named and column.dtype != pl.String]
    return columns | {f"given {quoted(column.name)}": as_text(column) for column in ids}


def _last_values(block: _Block, field: str, back: int) -> pl.Series:
    """Each example's value in the event that is `back` from its end; null if there is no such event."""
    places = pl.Series(block.events.ends - back).scatter(np.flatnonzero(block.events.count < back), None)
    return block.fields.frame[field].gather(places)


def _blocks(log: EventLog, examples: Examples) -> Iterator[_Block]:
    """First the examples of users who have no events, then those of each shard."""

    def now(rows: np.ndarray, last_times: np.ndarray | float) -> np.ndarray:
        return np.where(examples.cutoffs[rows] == NO_CUTOFF, last_times, examples.limits[rows])

    rows = (examples.users < 0).nonzero()[0]
    if len(rows) or not len(examples):
        yield _Block.without_events(rows, now(rows, np.nan), log.schema.fields)

    order = examples.in_order()  # searches are much faster in the events' own order
    users = examples.users[order]
    for shard in log.shards():
        first, stop = users.searchsorted([shard.first_user, shard.first_user + shard.num_users])
        rows = order[first:stop]
        if len(rows):
            starts, ends = examples.locate(shard, rows)
            times = shard.times.astype(np.float64)
            last_times = np.concatenate([times, [np.nan]])[np.where(ends > starts, ends - 1, -1)]
            yield _Block(rows, Timelines(shard.owners, times, starts, ends, now(rows, last_times)), shard.columns)


def _derive_block(
    plan: SummaryPlan | None, block: _Block, candidates: Mapping[str, Candidates], cutoffs: np.ndarray
) -> Iterator[_Derived]:
    for summary in _of_cutoffs(block.events, cutoffs):
        yield summary.name, summary, None, None
    for part in plan.parts if plan else ():
        events, fields = block.events, block.fields
        if part.table is not None:
            rows = np.flatnonzero(in_table(fields.frame, part.table))
            events, fields = events.only(rows), Columns(fields.frame[rows])
        prefix, table = part.prefix, part.table
        derived = (
            (prefix + summary.name, summary, table, field)
            for field, summaries in summarise(part.plan, events, fields, candidates)
            for summary in summaries
        )
        yield from islice(derived, MAX_SUMMARIES)


def _of_cutoffs(events: Timelines, cutoffs: np.ndarray) -> Summaries:
    """The features that every model has, with or without a plan."""
    yield Summary("days since last event", (cutoffs - events.last(events.times)) / DAY, topic=Topic.RECENCY)
    yield Summary("events", events.count)
    is_known = ~np.isnan(cutoffs)
    times = np.asarray(events.choose(is_known, cutoffs, 0), np.int64)
    for part in ("month", "weekday", "day of year", "day of month"):
        values = events.choose(is_known, calendar_part(times, part))
        yield Summary(f"{part} of cutoff", values, topic=Topic.CALENDAR)
    yield Summary("hour of cutoff", cutoffs % DAY / HOUR, topic=Topic.CALENDAR)
