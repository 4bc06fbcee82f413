"""Which columns of a log give the time. Where a wrong choice would show the model the future, `init` asks."""

import dataclasses
from collections.abc import Callable, Sequence

import polars as pl

from jaxdomain.config.durations import DAY, SECOND
from jaxdomain.config.tables import ROW_ORDER
from jaxdomain.drafting import words
from jaxdomain.drafting.measures import count_pairs, determines
from jaxdomain.drafting.sample import Column, TimeEvidence, other_causes
from jaxdomain.errors import InputError
from jaxdomain.ingest.dates import weigh_formats
from jaxdomain.ingest.names import listing
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.times import join_times, parse_times, parse_times_of_day

_PARTS = {  # the names of each part of a time, and its lowest and highest value
    words.YEAR: (1000, 9999),
    words.MONTH: (1, 12),
    words.DAY: (1, 31),
    words.HOUR: (0, 23),
    "minute min": (0, 59),
    "second sec": (0, 59),
}


def joined_time(columns: Sequence[Column], table: Table) -> Column | None:
    """A time that is spread over a year's, a month's and a day's column, and perhaps those of finer parts."""
    parts: list[Column] = []
    for names in _PARTS:
        part = next((column for column in columns if _holds_part(column, names)), None)
        if part is None:
            break
        parts.append(part)
    if len(parts) < 3:
        return None
    joined = Column("+".join(part.name for part in parts), join_times([part.raw for part in parts]))
    return joined if joined.time_evidence == TimeEvidence.DATES and not table.has(joined.name) else None


def _holds_part(column: Column, names: str) -> bool:
    is_named = column.is_called(names) and not column.is_called(f"{words.OTHER_TIME} {words.DURATION} week")
    if not is_named or not column.text.count():
        return False
    if column.numbers is None:  # a month may go by its name
        return names == words.MONTH
    return column.is_whole and bool(column.numbers.is_between(*_PARTS[names]).all())


def choose_time(columns: Sequence[Column], user: Column | None, table: Table) -> Column:
    """Of several times, the one that changes from event to event, as an admission's date does not."""
    candidates = [column for column in columns if column.time_evidence and column is not user]
    if not candidates:
        causes = f"{other_causes(table)} {table.parts[0].hint}"
        raise InputError(
            f"No column of {table.name} looks like a time. It has: {listing(table.columns)}. Name it with --time, and "
            "if it is spelled in an unusual way, give a pattern too, as in --time-format '%d.%m.%Y %Hh%M'. If the rows "
            f"are in order and have no time, give --time {ROW_ORDER}.{causes}".strip()
        )
    time, *tied = _likeliest(candidates, user)
    rivals = [column for column in tied if not _agree(column, time)]
    if time.filled_share < 1 and not (user and has_static_rows(time, user)):
        complete = (each for each in candidates if each.filled_share == 1 and each.holds_times)
        rivals += [each for each in complete if not each.is_called(words.STANDING_TIME)]
    if rivals:
        raise InputError(
            f"{table.name} has several times: {listing(column.name for column in [time, *rivals])}. Name with --time "
            "the one at which a row became known: with an earlier one, the model would see the future."
        )
    if time.time_evidence == TimeEvidence.NAME:
        _refuse_part_of_date(time, columns, table)
    if user and _may_be_a_beginning(time, user, candidates) and not choose_time_of_day(columns):
        raise InputError(
            f"'{time.name}' of {table.name} hardly changes within a user, so it may be when a history began, and the "
            "model would see later rows too early. Name with --time the column that says when a row became known, "
            f"even if it is this one. If there is none and the rows are in order, give --time {ROW_ORDER}."
        )
    return time


def _likeliest(candidates: list[Column], user: Column | None) -> list[Column]:
    """Those that are left after a series of tests, of which each counts only if some pass it."""
    moments = {column: count_pairs(column, user) for column in candidates}
    best = candidates

    def changes_most(column: Column) -> bool:
        return moments[column] >= 0.8 * max(moments[each] for each in best)

    tests: list[Callable[[Column], bool]] = [
        lambda column: user is None or changes_most(column) or not _is_fixed(column, user),
        lambda column: column.holds_times,
        lambda column: column.filled_share >= 0.5,
        lambda column: not column.is_called(words.OTHER_TIME),
        changes_most,
        lambda column: column.filled_share == 1,
        _has_times_of_day,
        lambda column: column.words <= {*words.TIME.split(), "event", "transaction", "trans", "tran"},
    ]
    for test in tests:
        best = list(filter(test, best)) or best
    return best


def _is_fixed(time: Column, user: Column) -> bool:
    return determines(user.codes, time.codes) > 0.99


def _has_times_of_day(column: Column) -> bool:
    if isinstance(column.raw.dtype, pl.Datetime):
        return bool((column.raw.dt.epoch("us") % DAY != 0).any())
    counts_seconds = column.time_evidence == TimeEvidence.NAME_AND_SIZE and column.share(r"^\d{9}") > 0
    return counts_seconds or column.share(r"[1-9]\d?:\d\d|:0?[1-9]") > 0


def _agree(column: Column, other: Column) -> bool:
    """Whether two columns give times within a minute of each other for nearly every row."""

    def read(each: Column) -> pl.Series:
        time_format = next(iter(weigh_formats(each.distinct.head(500))), None)
        return parse_times(each.text, time_format, None)[0]

    is_close = (read(column) - read(other)).abs() < 60 * SECOND
    return int(is_close.sum()) >= 0.9 * len(is_close)


def _may_be_a_beginning(time: Column, user: Column, times: Sequence[Column]) -> bool:
    """Whether many rows share a time that stands for a whole history or stay.

    The lines of an order share one too. They are known by another time that only the first of them has.
    """
    moments = count_pairs(time, user)
    stands = time.is_called(f"{words.STANDING_TIME} {words.STAY_TIME}") or _is_fixed(time, user)
    are_lines = any(other.text.count() == moments and _agree_where_filled(other, time) for other in times)
    return stands and 3 * moments <= len(time.text) and not are_lines


def _agree_where_filled(gappy: Column, complete: Column) -> bool:
    rows = gappy.text.is_not_null()
    return _agree(*(dataclasses.replace(each, raw=each.raw.filter(rows)) for each in (gappy, complete)))


def _refuse_part_of_date(time: Column, columns: Sequence[Column], table: Table) -> None:
    if time.numbers is None:
        return
    others = [column for column in columns if column is not time]
    year = next((column for column in others if column.is_called(words.YEAR)), None)
    month = next((column for column in others if column.is_called(words.MONTH)), None)
    if month and time.numbers.is_between(1, 31).all():
        parts = f"{year.name if year else 'YEAR'}+{month.name}+{time.name}"
        ending = "." if year else "; if no column has the year, add one."
        raise InputError(
            f"The date in {table.name} seems to be spread over columns, such as '{month.name}' and '{time.name}'. "
            f"Name them all, as in --time {parts}{ending}"
        )
    if year and time.numbers.is_between(0, 366).all() and count_pairs(time, year) > len(time.distinct):
        raise InputError(
            f"'{time.name}' of {table.name} seems to start again with each '{year.name}'. Add a column with "
            "the whole date, or if it does count on, name it with --time."
        )


def has_static_rows(time: Column, user: Column) -> bool:
    """Whether many users begin with rows that have no time, and have none later."""
    rows = pl.DataFrame({"user": user.codes, "time": parse_times(time.raw, None, None)[0], "empty": time.codes == 0})
    is_empty = pl.col("empty")
    users = rows.group_by("user").agg(
        has_some=is_empty.any(),
        has_late=(is_empty & ~is_empty.cum_min()).any(),
        is_unsorted=pl.col("time").drop_nulls().diff().min() < 0,
    )
    are_first = not (users["has_late"].any() or users["is_unsorted"].any())
    return are_first and users["has_some"].sum() >= max(2, users.height / 4)


def choose_time_of_day(columns: Sequence[Column]) -> Column | None:
    """The column to join to one of dates, if just one is complete and named like the time of an event."""
    candidates = [
        column
        for column in columns
        if column.is_called(words.TIME_OF_DAY) and not column.is_called(f"{words.OTHER_TIME} {words.DURATION}")
        if not parse_times_of_day(column.raw).has_nulls()
    ]
    return candidates[0] if len(candidates) == 1 else None
