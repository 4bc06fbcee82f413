"""One table's files to spooled events, with the checks that need all of its rows."""

import collections
import dataclasses
import logging
from typing import NamedTuple

import polars as pl

from jaxdomain import workers
from jaxdomain.config.tables import Join
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import quote
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.strays import count_days, describe_strays
from jaxdomain.ingest.values import as_text, loosely
from jaxdomain.schema import Schema
from jaxdomain.storage import Scratch
from jaxdomain.tables.ids import as_given
from jaxdomain.tables.partitioning import Spool
from jaxdomain.tables.sources import UNTIMED, Source

logger = logging.getLogger(__name__)


class Parsed(NamedTuple):
    """What a task found in its files."""

    table: Table
    spool: Spool
    num_rows: int
    days: list[pl.DataFrame]
    times: list[int]
    """The first and the last of each chunk."""
    hashes: list[pl.Series]
    """Of the event ids."""
    unmatched: list[collections.Counter[str]]
    """For each join, the events of each key that it lacks."""
    time_type: pl.DataType | None


def _parse_files(
    source: Source, whole: Schema, columns: list[str], scratch: Scratch, size: int, spills: bool, has_ids: bool
) -> Parsed:
    table, time = source.table, source.schema.time
    found = Parsed(table, Spool(scratch, size), 0, [], [], [], [collections.Counter() for _ in source.joins], None)
    for chunk in workers.progress(f"Reading {table.name} in blocks", table.chunks(columns, max(size // 2, 1))):
        times = table.times(chunk, time)
        events = {"time": times.fill_null(UNTIMED), **source.users(chunk), "row": chunk.rows}
        if (key := table.parsing.id) is not None:
            table.ids(chunk, key, "event")
        if has_ids:
            events["event"] = as_given(chunk.raw[key]) if key else pl.Series([None]).new_from_index(0, len(times))
        found.spool.add(frame := pl.DataFrame(events | source.fields(chunk, whole)).filter(pl.Series(chunk.keep)))
        found.days.append(count_days(chunk, times))
        if len(known := frame["time"].filter(frame["time"] != UNTIMED).to_numpy()):
            found.times.extend([int(known.min()), int(known.max())])
        if key is not None:
            found.hashes.append(_event_keys(frame["event"], table).hash())
        for (join, dimension), counts in zip(source.joins, found.unmatched, strict=True):
            keys = chunk.raw[join.column or join.key]
            counts.update(dict(as_text(keys.filter(dimension.find(keys) < 0)).drop_nulls().value_counts().rows()))
        time_type = None if table.parsing.time_of_day else table.time_type(chunk, time)
        found = found._replace(num_rows=chunk.first + len(chunk.keep), time_type=time_type)
    found.spool.flush(spills)
    return found


def parse_source(source: Source, whole: Schema, scratch: Scratch, size: int, has_ids: bool) -> list[Parsed]:
    table, columns = source.table, source.settle()
    tasks = [dataclasses.replace(source, table=each) for each in table.divide(workers.width())]
    options = whole, columns, scratch, size, len(tasks) > 1, has_ids
    found = list(workers.each(f"Reading {table.name}", _parse_files, tasks, *options))
    for each in found:
        table.absorb(each.table)
    table.report_skipped()
    if table.clock and (warning := describe_strays([days for each in found for days in each.days], source.schema.time)):
        logger.warning(warning)
    if hashes := [hashes for each in found for hashes in each.hashes]:
        _check_distinct(table, str(table.parsing.id), pl.concat(hashes))
    for (join, _), *counts in zip(source.joins, *(each.unmatched for each in found), strict=True):
        _report_unmatched(table, join, sum(counts, collections.Counter()), sum(each.num_rows for each in found))
    return found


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


def _event_keys(ids: pl.Series, table: Table) -> pl.Series:
    return as_text(ids) if ids.dtype.is_integer() or table.parsing.id_spelling == "exact" else loosely(as_text(ids))


def _check_distinct(table: Table, column: str, hashes: pl.Series) -> None:
    """Only the hashes of all ids are in memory. The ids behind a repeated one are read again."""
    suspects, places = hashes.filter(hashes.is_duplicated()).head(1000).implode(), dict[str, str]()
    spellings = dict[str, str]()
    for chunk in table.chunks([column], peek=True) if suspects.list.len().item() else ():
        ids, given = _event_keys(chunk.raw[column], table), as_text(chunk.raw[column])
        for row in ids.hash().is_in(suspects).arg_true():
            place = chunk.place(row)
            if ids[row] in places:
                exact = " If its two spellings are two events, set events.id_spelling to exact."
                raise InputError(
                    f"The event id {quote(ids[row])} is both in {places[ids[row]]} and in {place}. Remove the repeated "
                    f"rows, or set events.id to a column that differs in each row, or to ''."
                    + exact
                    * (spellings[ids[row]] != given[row])
                )
            places[ids[row]], spellings[ids[row]] = place, given[row]
