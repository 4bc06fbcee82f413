"""Which column of a log is the time, and which is the user."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY, SECOND
from jaxdomain.config.tables import EPOCHS, ORDERS, ROW_ORDER
from jaxdomain.drafting.sample import Column, determines
from jaxdomain.errors import InputError
from jaxdomain.ingest.dates import weigh_formats
from jaxdomain.ingest.names import find_column, listing
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.times import DAY_AND_CLOCK, join_times, parse_times, parse_times_of_day

ID = "id no nr num number key code uuid guid ref reference hash token"

_TIME = "time timestamp datetime date ts t dt at when created epoch day step datum data fecha zeit zeitpunkt"
_TIME_OF_DAY = "time hour clock uhrzeit zeit heure hora ora tijd čas"
STANDING_TIME = "birth born dob signup registered registration joined opened expiry expires"
_STAY_TIME = "admit admitted admission admittime intime discharge dischtime outtime"
_OTHER_TIME = (
    f"{STANDING_TIME} {_STAY_TIME} due updated modified end value post posted posting booking booked settled "
    "settlement ship shipped delivery delivered loaded ingested dropoff"
)
_PARTS = {
    "year yr yyyy jahr año ano année anno jaar rok": (1000, 9999),
    "month mo mon mnth mm monat mes mês mois mese maand": (1, 12),
    "day dd tag dia día jour giorno dag": (1, 31),
    "hour hr hh stunde hora heure": (0, 23),
    "minute min": (0, 59),
    "second sec": (0, 59),
}
_DURATION = "duration length elapsed total wait talk hold lap play watch"
_PERSON = (
    "user uid customer cust client household member patient subscriber player visitor person shopper buyer cardholder "
    "student learner employee guest rider entity subject kunde kundennummer cliente usuario utilisateur username"
)
_THING = (
    "account acct acc card cc pan wallet iban msisdn record stay admission device machine vehicle konto conta cuenta"
)
_TRAIT = (
    "type category class group segment tier level status brand network age gender sex city state country region zip "
    "agent score rating balance limit count present counterparty to dest destination recipient"
)
_NOT_A_USER = (
    "event transaction trans txn tx row line order basket invoice receipt session item product sku article store shop "
    "merchant seller page ad campaign movie song track category"
)


def time_evidence(column: Column, time_format: str | None) -> int:
    """3 for dates, 2 for numbers that are named and sized like times, 1 for numbers only named so, or else 0."""
    if isinstance(column.raw.dtype, pl.Date | pl.Datetime):
        return 3 if column.raw.count() and not holds_times_of_day(column) else 0
    text = column.text.drop_nulls()
    text = text.gather_every(len(text) // 500 + 1)
    if text.is_empty() or column.raw.dtype.is_temporal():
        return 0
    if text.cast(pl.Float64, strict=False).count() < len(text) / 2:
        formats = [*ORDERS, *([time_format] if time_format else [])]
        if text.str.contains(DAY_AND_CLOCK).all() and column.is_called(_TIME):
            return 1
        dated = text.str.contains(r"\d.*\d").any()
        return 3 if dated and any(parse_times(text, each, None)[0].count() >= len(text) / 2 for each in formats) else 0
    if not column.is_called(_TIME) or column.is_called(ID):
        return 0
    if weigh_formats(text.unique()) != list(EPOCHS):
        return 2
    return 0 if _goes_round(column) else 1


def _goes_round(column: Column) -> bool:
    """Whether a number is named like one that starts again, as a day of the week does, or like a gap."""
    units = sum(column.is_called(unit) for unit in ("hour", "day", "week", "month"))
    is_gap = column.is_called("since") and column.is_called("prior last prev previous")
    return units > 1 or is_gap or column.is_called("dow weekday")


def joined_time(columns: Sequence[Column], table: Table) -> Column | None:
    """A time that is spread over a year's, a month's and a day's column, and perhaps those of finer parts."""

    def holds(column: Column, names: str, low: int, high: int) -> bool:
        if (
            not column.is_called(names)
            or column.is_called(f"{_OTHER_TIME} {_DURATION} week")
            or not column.text.count()
        ):
            return False
        if column.numbers is None:  # a month may go by its name
            return high == 12
        return column.is_whole and bool(column.numbers.is_between(low, high).all())

    found = [next((each for each in columns if holds(each, names, *span)), None) for names, span in _PARTS.items()]
    parts = list(itertools.takewhile(bool, found))
    if len(parts) < 3:
        return None
    joined = Column("+".join(part.name for part in parts if part), join_times([part.raw for part in parts if part]))
    return joined if time_evidence(joined, None) == 3 and not table.has(joined.name) else None


def choose_time(columns: Sequence[Column], evidence: dict[str, int], user: Column | None, table: Table) -> Column:
    """Of several, the one that changes from event to event, as an admission's date does not. A tie is refused."""

    def moments(column: Column) -> int:
        rows = pl.DataFrame({"time": column.codes, "user": 0 if user is None else user.codes})
        return rows.filter(pl.col("time") > 0).n_unique()

    def is_fine(column: Column) -> bool:
        if isinstance(column.raw.dtype, pl.Datetime):
            return bool((column.raw.dt.epoch("us") % DAY != 0).any())
        return column.share(r"[1-9]\d?:\d\d|:0?[1-9]" + r"|^\d{9}" * (evidence[column.name] == 2)) > 0

    best = [column for column in columns if evidence[column.name] and column is not user]
    if not best:
        raise InputError(
            f"No column of {table.name} looks like a time. It has: {listing(table.columns)}. Name it with --time, and "
            "if it is spelled in an unusual way give its time_format too. If the rows are in order and have no time, "
            f"give --time {ROW_ORDER}.{other_causes(table)} {table.parts[0].hint}".strip()
        )
    tests: list[Callable[[Column], bool]] = [
        lambda column: user is None or determines(user.codes, column.codes) <= 0.99,
        lambda column: evidence[column.name] > 1,
        lambda column: column.text.count() >= 0.5 * len(column.text),
        lambda column: not column.is_called(_OTHER_TIME),
        lambda column: moments(column) >= 0.8 * max(map(moments, best)),
        lambda column: column.text.count() >= 0.98 * len(column.text),
        is_fine,
        lambda column: column.words <= {*_TIME.split(), "event", "transaction", "trans", "tran"},
    ]
    for test in tests:
        best = list(filter(test, best)) or best
    if rivals := [column.name for column in best[1:] if not _agree(column, best[0])]:
        raise InputError(
            f"{table.name} has several times: {listing([best[0].name, *rivals])}. Name with --time the one at which a "
            "row became known: with an earlier one, the model would see the future."
        )
    time = best[0]
    if evidence[time.name] == 1:
        _refuse_part_of_date(time, columns, table)
    stands = time.is_called(f"{STANDING_TIME} {_STAY_TIME}") or (user and determines(user.codes, time.codes) > 0.99)
    if user and stands and 3 * moments(time) <= len(time.text) and not choose_time_of_day(columns):
        raise InputError(
            f"'{time.name}' of {table.name} hardly changes within a user, so it may be when a history began, and the "
            "model would see later rows too early. Name with --time the column that says when a row became known, "
            f"even if it is this one. If there is none and the rows are in order, give --time {ROW_ORDER}."
        )
    return time


def _agree(column: Column, other: Column) -> bool:
    """Whether two columns give times within a minute of each other for nearly every row."""
    formats = [next(iter(weigh_formats(each.distinct.head(500))), None) for each in (column, other)]
    one, two = (parse_times(each.text, form, None)[0] for each, form in zip((column, other), formats, strict=True))
    return int(((one - two).abs() < 60 * SECOND).sum()) >= 0.9 * len(one)


def _refuse_part_of_date(time: Column, columns: Sequence[Column], table: Table) -> None:
    if time.numbers is None:
        return
    years, months = (
        [each for each in columns if each.is_called(names) and each is not time] for names in [*_PARTS][:2]
    )
    if months and time.numbers.is_between(1, 31).all():
        year = years[0].name if years else "YEAR"
        raise InputError(
            f"The date in {table.name} seems to be spread over columns, such as '{months[0].name}' and '{time.name}'. "
            f"Name them all, as in --time {year}+{months[0].name}+{time.name}"
            + ("." if years else "; if no column has the year, add one.")
        )
    if years and time.numbers.is_between(0, 366).all():
        calendar = pl.DataFrame({"time": time.codes, "year": years[0].codes})
        if calendar.n_unique() > calendar["time"].n_unique():
            raise InputError(
                f"'{time.name}' of {table.name} seems to start again with each '{years[0].name}'. Add a column with "
                "the whole date, or if it does count on, name it with --time."
            )


def has_static_rows(times: Column, users: Column) -> bool:
    """Whether many users begin with rows that have no time, and have none later."""
    rows = pl.DataFrame({"user": users.codes, "time": parse_times(times.raw, None, None)[0], "empty": times.codes == 0})
    empty, time = pl.col("empty"), pl.col("time")
    begins = rows.group_by("user").agg(
        has=empty.any(), late=(empty & ~empty.cum_min()).any(), falls=time.drop_nulls().diff().min() < 0
    )
    return begins["has"].sum() >= max(2, begins.height / 4) and not (begins["late"].any() or begins["falls"].any())


def holds_times_of_day(column: Column) -> bool:
    sample = column.distinct.head(500)
    return parse_times_of_day(sample).count() > 0.9 * len(sample)


def choose_time_of_day(columns: Sequence[Column]) -> Column | None:
    """The column to join to one of dates, if just one is complete and named like the time of an event."""
    candidates = [
        column
        for column in columns
        if column.is_called(_TIME_OF_DAY) and not column.is_called(f"{_OTHER_TIME} {_DURATION}")
        if not parse_times_of_day(column.raw).has_nulls()
    ]
    return candidates[0] if len(candidates) == 1 else None


def choose_user(columns: Sequence[Column], label_columns: Sequence[str], table: Table) -> tuple[Column, str]:
    """The user column, and why. A column that is neither named nor ordered like one is not guessed at."""
    usable = [
        column
        for column in columns
        if column.numbers is None or column.is_whole or (column.raw.dtype == pl.String and column.is_called("id"))
        if column.text.count() >= 0.5 * len(column.text)
    ]
    shared = [column for column in usable if find_column(column.name, label_columns) and len(column.distinct) > 2]
    if shared:
        return max(shared, key=lambda column: (_rank(column) > 0, len(column.distinct))), "the labels have it too"
    if named := sorted(filter(_rank, usable), key=_rank, reverse=True):
        others = f" (as are {listing(column.name for column in named[1:])})" if named[1:] else ""
        return named[0], f"named like a user{others}"
    repeated = [
        column
        for column in usable
        if column.is_code and len(column.distinct) > 2 and column.uniqueness <= 0.5
        if not column.is_called(f"{_NOT_A_USER} {_TRAIT}")
    ]
    if grouped := [column for column in repeated if _is_grouped(column)]:
        return max(grouped, key=lambda column: len(column.distinct)), "the rows are grouped by it; check this"
    if len(ids := [column for column in repeated if column.is_called("id uuid guid")]) == 1:
        return ids[0], "the only id that repeats; check this"
    raise InputError(
        f"{table.name} seems to have no user column. It has: {listing(table.columns)}. Name it with "
        "--user. If a file holds one account, set events.constant_user to an id, or events.user_from_file_name: true."
        + other_causes(table)
    )


def other_causes(table: Table) -> str:
    if nested := [name for name, problem in table.unusable(table.columns).items() if "lists" in problem]:
        return f" If the events are in the lists of '{nested[0]}', flatten the file to a row for each event."
    if table.parts[0].separator is None:
        return ""
    return " If those are values and not names, the file has no header: name its columns in events.columns."


def _rank(column: Column) -> int:
    """How much the name says that this is a user's id, from 0."""
    if not column.is_called(f"{_PERSON} {_THING}") or column.is_called(f"{_TRAIT} {_NOT_A_USER}"):
        return 0
    if column.uniqueness == 1 and len(column.distinct) > 20 and not column.is_called(_PERSON):
        return 0
    known = f"{_PERSON} {_THING} {ID}".split()
    plain = column.is_called(ID) or all(word in known or word[:-1] in known for word in column.words)
    if not plain and not (len(column.distinct) > 10 and (column.is_code or column.is_called("name email"))):
        return 0
    return 1 + column.is_called(_PERSON) + 2 * plain + 4 * (len(column.distinct) > 1)


def _is_grouped(column: Column) -> bool:
    return int(np.count_nonzero(np.diff(column.codes))) < 1.2 * len(column.distinct)
