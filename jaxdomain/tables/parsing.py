"""One table's files to spooled events, with the checks that need all of its rows."""

import collections
import dataclasses
import logging

import polars as pl

from jaxdomain import workers
from jaxdomain.config.tables import Join
from jaxdomain.errors import InputError
from jaxdomain.ingest.chunks import Chunk
from jaxdomain.ingest.names import quote
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.strays import count_days, describe_strays, impossible_days
from jaxdomain.ingest.values import as_text
from jaxdomain.schema import Schema
from jaxdomain.storage import Scratch
from jaxdomain.tables import copies
from jaxdomain.tables.event_ids import comparable_ids, refuse_repeated_ids
from jaxdomain.tables.ids import as_given
from jaxdomain.tables.partitioning import Spool
from jaxdomain.tables.placeholders import placeholder_ids
from jaxdomain.tables.signs import Sign, find_signs, refuse_unclear_signs
from jaxdomain.tables.sources import UNTIMED, Source

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Reading:
    """What all the tasks that read one table are told."""

    whole: Schema
    """That of the log, of which the table may be one of several."""
    columns: list[str]
    scratch: Scratch
    shard_events: int
    must_spill: bool
    has_ids: bool
    """Whether any table of the log names its events."""
    sample_size: int


@dataclasses.dataclass
class Parsed:
    """What a task found in its files."""

    table: Table
    spool: Spool
    unmatched: list[collections.Counter[str]]
    """For each join, the events of each key that it lacks."""
    num_rows: int = 0
    time_type: pl.DataType | None = None
    times: list[int] = dataclasses.field(default_factory=list)
    """The first and the last of each chunk."""
    days: list[pl.DataFrame] = dataclasses.field(default_factory=list)
    id_hashes: list[pl.Series] = dataclasses.field(default_factory=list)
    samples: list[pl.DataFrame] = dataclasses.field(default_factory=list)
    """Of rows, by which copies of files are found."""
    signs: dict[Sign, str] = dataclasses.field(default_factory=dict)


def parse_source(source: Source, whole: Schema, scratch: Scratch, shard_events: int, has_ids: bool) -> list[Parsed]:
    """Reads a table of the `whole` log, in as many tasks as there are workers, and checks what they found."""
    table = source.table
    columns = source.settle()
    must_spill = len(table.divide(workers.width())) > 1
    reading = _Reading(whole, columns, scratch, shard_events, must_spill, has_ids, copies.sample_size(table))
    found = _parse_in_tasks(source, reading)
    table.impossible_days = impossible_days([days for each in found for days in each.days])
    table.placeholder_ids = placeholder_ids([users for each in found for users in each.spool.users], table.parsing)
    if table.impossible_days or table.placeholder_ids:  # only now can their rows be named, or skipped
        found = _parse_in_tasks(source, reading)
    for each in found:
        table.absorb(each.table)
    table.report_skipped()
    _check(source, found)
    return found


def _parse_in_tasks(source: Source, reading: _Reading) -> list[Parsed]:
    tasks = [dataclasses.replace(source, table=each) for each in source.table.divide(workers.width())]
    return list(workers.each(f"Reading {source.table.name}", _parse_files, tasks, reading))


def _parse_files(source: Source, reading: _Reading) -> Parsed:
    table = source.table
    found = Parsed(table, Spool(reading.scratch, reading.shard_events), [collections.Counter() for _ in source.joins])
    chunks = table.chunks(reading.columns, max(reading.shard_events // 2, 1))
    for chunk in workers.progress(f"Reading {table.name} in blocks", chunks):
        _parse_chunk(source, chunk, reading, found)
    found.spool.flush(reading.must_spill)
    return found


def _parse_chunk(source: Source, chunk: Chunk, reading: _Reading, found: Parsed) -> None:
    """Adds the chunk's events to what was found, and what the checks need to know of them."""
    table = source.table
    times = table.times(chunk, source.schema.time)
    keys = {"time": times.fill_null(UNTIMED), **source.users(chunk), "row": chunk.rows}
    if reading.has_ids:
        keys["event"] = _event_ids(table, chunk)
    fields = source.fields(chunk, reading.whole)
    events = pl.DataFrame(keys | fields).filter(pl.Series(chunk.keep))
    found.spool.add(events)

    found.num_rows = chunk.first + len(chunk.keep)
    found.time_type = None if table.parsing.time_of_day else table.time_type(chunk, source.schema.time)
    found.days.append(count_days(chunk, times))
    known = events["time"].filter(events["time"] != UNTIMED).to_numpy()
    if len(known):
        found.times.extend([int(known.min()), int(known.max())])
    if table.parsing.id is not None:
        found.id_hashes.append(comparable_ids(events["event"], table).hash())
    if reading.sample_size:
        content = events.select("user", "time", *fields)
        found.samples.append(copies.sample_rows(content, chunk.files(chunk.keep), reading.sample_size))
    for name, values in zip(reading.whole.fields, fields.values(), strict=True):
        column = name.removeprefix(f"{source.name}.") if source.name else name
        if column in source.schema.fields and reading.whole.fields[name].type == "amount":
            found.signs = find_signs(chunk, column, values) | found.signs
    for (join, dimension), counts in zip(source.joins, found.unmatched, strict=True):
        join_keys = chunk.raw[join.column or join.key]
        lacking = as_text(join_keys.filter(dimension.find(join_keys) < 0)).drop_nulls()
        counts.update(dict(lacking.value_counts().rows()))


def _event_ids(table: Table, chunk: Chunk) -> pl.Series:
    """As they were given, or nulls if it is another table of the log that has them."""
    if table.parsing.id is None:
        return pl.Series([None]).new_from_index(0, len(chunk.keep))
    table.ids(chunk, table.parsing.id, "event")
    return as_given(chunk.raw[table.parsing.id])


def _check(source: Source, found: list[Parsed]) -> None:
    table = source.table
    refuse_unclear_signs(table, {sign: place for each in reversed(found) for sign, place in each.signs.items()})
    if samples := [sample for each in found for sample in each.samples]:
        copies.refuse_copies(table, samples)
    if hashes := [hashes for each in found for hashes in each.id_hashes]:
        refuse_repeated_ids(table, pl.concat(hashes))
    if table.clock and (warning := describe_strays([days for each in found for days in each.days], source.schema.time)):
        logger.warning(warning)
    num_rows = sum(each.num_rows for each in found)
    for number, (join, _) in enumerate(source.joins):
        unmatched = sum((each.unmatched[number] for each in found), collections.Counter[str]())
        _report_unmatched(table, join, unmatched, num_rows)


def _report_unmatched(table: Table, join: Join, counts: collections.Counter[str], num_rows: int) -> None:
    if not counts:
        return
    problem = (
        f"{counts.total():,} of the {num_rows:,} events of {table.name} have no row in {join.path or join.title}: "
        f"{len(counts):,} keys, such as {quote(min(counts))}."
    )
    if join.path and counts.total() == num_rows:
        raise InputError(f"{problem} Check that both tables mean the same by '{join.key}'.")
    newer = "" if join.path else f" To look them up in a newer table, add {join.title}=FILE to the events."
    logger.warning("%s Their joined fields are missing.%s", problem, newer)
