"""Cutoffs: reading them on the log's clock, and finding a column of them that the config does not name."""

import datetime
import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from jaxdomain.config.durations import microseconds
from jaxdomain.config.tables import ORDERS
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import listing
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.times import Clock, parse_times, read_plain_iso, show
from jaxdomain.ingest.values import as_text
from jaxdomain.tables.dates import known_before
from jaxdomain.tables.log import EventLog

Moment = str | datetime.date
"""A date or a time, as an object or in ISO's spelling."""

_MONTH_OR_COMPACT_DATE = r"^(?:19|20)\d\d[-/]?(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])?$"
_EPOCH_OR_EXCEL = r"^(?:1\d{9}(?:\d{3}){0,3}|[34]\d{4})(?:\.\d+)?$"
_NAMED_LIKE_A_TIME = re.compile(r"cut|as.?of|snapshot|date|time|stamp|(?<![a-z])(?:ts|at|on)$")
_NAMED_LIKE_A_STANDING_FACT = re.compile(r"birth|born|(?<![a-z])dob|signup|regist|joined|opened|expir")
_SAMPLE_ROWS = 1000


def parse_cutoffs(texts: Sequence[str], log: EventLog, name: str) -> np.ndarray:
    """Reads ISO dates or times as microseconds on the log's clock. `name` is what to call them in a message."""
    if log.clock == "naive" and (plain := read_plain_iso(texts)) is not None:
        return plain
    times, clocks = parse_times(pl.Series(texts), None, log.parsing.time_zone)
    for text, time, clock in zip(texts, times, clocks, strict=True):
        if time is None or not text.strip()[:4].isdigit() or len(text.strip()) < 8:
            raise InputError(f"'{text}' is not a date. Write {name} like 2024-01-31 or 2024-01-31T18:00.")
        check_clock(clock, log, name, f"Add an offset, as in {show(time)[:10]}T00:00Z, or set events.time_zone.")
    return times.to_numpy()


def parse_cutoff(moment: Moment, log: EventLog, name: str) -> int:
    """Reads one date or time as microseconds on the log's clock."""
    return int(parse_cutoffs([str(moment)], log, name)[0])


def limits_of(cutoffs: np.ndarray, log: EventLog, delay: str | datetime.timedelta | None) -> np.ndarray:
    """For each cutoff, the time strictly before which the log's events are known."""
    return known_before(cutoffs - microseconds(delay), log.parsing)


def check_clock(clock: Clock | None, log: EventLog, name: str, remedy: str) -> list[str]:
    """Refuses to compare times that have a zone with times that have none, and notes where UTC is assumed."""
    if (clock, log.clock) == ("naive", "zoned"):
        raise InputError(f"The times of {log.name} have a time zone and those of {name} have none. {remedy}")
    if (clock, log.clock) == ("zoned", "naive"):
        raise InputError(
            f"The times of {name} have a time zone and those of {log.name} have none. "
            "Set events.time_zone to the zone of the log, such as UTC or Europe/London."
        )
    if {clock, log.clock} == {"naive", "epoch"}:
        return [f"Times with no zone are taken as UTC, to compare {name} with {log.name}. Set time_zone if not."]
    return []


def first_rows(table: Table, names: Sequence[str]) -> dict[str, pl.Series]:
    """The start of each of these columns that every file of the table has, and that can be read."""
    shared = [name for name in names if all(name in part.columns for part in table.parts)]
    unusable = table.unusable(shared)
    readable = [name for name in shared if name not in unusable]
    return next(table.chunks(readable, peek=True)).raw if readable else {}


def holds_dates(column: pl.Series, time_format: str | None = None) -> bool:
    """Whether a column is of a type for dates, or is text that mostly spells dates."""
    if column.dtype != pl.String:
        return isinstance(column.dtype, pl.Date | pl.Datetime)
    text = as_text(column.drop_nulls().head(_SAMPLE_ROWS)).drop_nulls()
    if text.is_empty() or text.cast(pl.Float64, strict=False).count():
        return False
    formats = [*ORDERS, time_format] if time_format else ORDERS
    return any(parse_times(text, each, None)[0].count() >= 0.9 * len(text) for each in formats)


def possible_cutoffs(table: Table, unexplained: Sequence[str]) -> list[str]:
    """Those of a table's `unexplained` columns that hold dates and are not named like a standing fact of a user."""
    return _dated_columns(table, [name for name in unexplained if not _NAMED_LIKE_A_STANDING_FACT.search(name.lower())])


def refuse_unnamed_cutoffs(table: Table, unexplained: Sequence[str]) -> None:
    """Stops at a label table that has no cutoffs, if one of its `unexplained` columns may be them."""
    if dates := _dated_columns(table, unexplained):
        raise InputError(
            f"{table.name} has no cutoffs, so each example would see its own future, but it has dates in "
            f"{listing(dates)}. Set labels.cutoff: {dates[0]} if each label is predicted as of that time, or rename "
            "the column to 'cutoff'. If the whole history may be seen, list those columns in labels.ignore_features."
        )


def _dated_columns(table: Table, names: Sequence[str]) -> list[str]:
    columns = first_rows(table, names)
    return [name for name, column in columns.items() if _may_be_cutoffs(name, column, table.parsing.time_format)]


def _may_be_cutoffs(name: str, column: pl.Series, time_format: str | None) -> bool:
    """Dates in any spelling may be, and so may numbers that are named and sized like times."""
    text = as_text(column.drop_nulls().head(_SAMPLE_ROWS)).drop_nulls()
    if text.is_empty():
        return False
    if holds_dates(column, time_format) or text.str.contains(_MONTH_OR_COMPACT_DATE).all():
        return True
    return bool(_NAMED_LIKE_A_TIME.search(name.lower())) and text.str.contains(_EPOCH_OR_EXCEL).all()
