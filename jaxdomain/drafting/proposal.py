"""A schema for a log that has none, with a reason for every choice."""

import collections
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY
from jaxdomain.config.tables import ROW_ORDER, EventsConfig, Parsing
from jaxdomain.drafting.roles import (
    ID,
    choose_time,
    choose_time_of_day,
    choose_user,
    has_static_rows,
    holds_times_of_day,
    joined_time,
    other_causes,
    time_evidence,
)
from jaxdomain.drafting.sample import Column, determines, private_share, sample_columns, scale_share
from jaxdomain.errors import InputError
from jaxdomain.ingest.header import UNNAMED
from jaxdomain.ingest.joins import Dimension
from jaxdomain.ingest.names import find_column, fold, listing, quote
from jaxdomain.ingest.opening import open_table
from jaxdomain.ingest.parts import empty_error
from jaxdomain.ingest.reader import Table, time_sources
from jaxdomain.ingest.spelling import settle_decimal, settle_time_format
from jaxdomain.ingest.times import parse_times, parse_times_of_day, show
from jaxdomain.schema import MAX_FIELDS, Field
from jaxdomain.storage import PathLike

_MONEY = (
    "amount amt price cost sale spend spent revenue total fee disc discount balance paid debit credit withdrawal "
    "deposit payment charge refund tax tip fare gross net betrag umsatz montant importe importo valor bedrag částka"
)
_OCCASION = "session basket invoice receipt visit"
_NOT_MONEY = "id code key type method count"
_MEASURE = "quantity qty count unit age duration second minute hour day length size weight distance score rating value"
_KIND = (
    "type category cat class group status kind zip postcode mcc sku upc ean gtin store shop branch merchant "
    "product item channel region country department dept brand terminal currency account"
)


@dataclasses.dataclass(frozen=True)
class Proposal:
    """What `propose_schema` returns."""

    events: EventsConfig
    """With the parsing that the data settled."""
    reasons: dict[str, str]
    """Why the user column, the time column and each field were chosen. One line each."""
    left_out: dict[str, str]
    """Why each other column was not."""


def propose_schema(
    path: PathLike,
    user: str | None = None,
    time: str | None = None,
    parsing: Parsing = Parsing(),  # noqa: B008 (frozen)
    *,
    labels: Any = None,
    event_label: str | None = None,
    split: str | None = None,
) -> Proposal:
    """Proposes the user, the time and the fields from a sample of a log. A label table helps to find the user."""
    table = open_table(path, parsing, "events", [name for name in (time, *time_sources(time or ""), user) if name])
    if len(table.columns) == 1 and table.parts[0].separator:
        raise InputError(
            f"{table.name} seems to have one column: {quote(table.columns[0])}. Give what stands between its columns "
            "as --separator, and if it has no header, their names as --columns."
        )
    own = set(table.columns)
    for join in parsing.join:
        table = Dimension.read(join.path, join, table).attach(table, join.column or join.key)
    if time is not None:
        table.require_time(time, f"Give one of those as --time.{other_causes(table)}")
    flags = {"--time-of-day": parsing.time_of_day, "--user": None if parsing.supplies_user else user}
    flags |= {"--event-id": parsing.id, "--event-label": event_label if labels is None else None}
    for flag, name in flags.items():
        if name is not None:
            table.require(name, f"Give one of those as {flag}.")
    names, left_out = readable_columns(table)
    taken = ((parsing.id, "the event's id"), (event_label, "the label"), (split, "the split"))
    roles = {fold(name): why for name, why in taken if name}
    left_out |= {name: roles[fold(name)] for name in names if fold(name) in roles}
    names = [name for name in names if name not in left_out]
    columns = sample_columns(table, names if time is None or table.has(time) else [*names, time]) if names else []
    if not columns:
        raise empty_error(table.name, "holds no events")
    if time is None and (joined := joined_time(columns, table)):
        columns.append(joined)
    evidence = {column.name: time_evidence(column, parsing.time_format) for column in columns}

    users, times = _named(columns, user), _named(columns, time)
    why_user = "as given" if users else "not a column: the id comes from the config or the file's name"
    if users is None and not parsing.supplies_user:
        label_columns = [] if labels is None else open_table(labels, Parsing(), "labels", [*names, "label"]).columns
        others = [column for column in columns if evidence[column.name] < 2 and column is not times]
        users, why_user = choose_user(others, label_columns, table)
    times = times or choose_time(
        [each for each in columns if each.name in own or not table.has(each.name)], evidence, users, table
    )
    sources = table.require_time(times.name, "Give one of those as --time.")
    left_out |= {name: "a part of the time" for name in sources if name != times.name and len(sources) > 1}
    if users and "static_rows" not in parsing.model_fields_set and has_static_rows(times, users):
        table.parsing = table.parsing.replace(static_rows=True)
    settle_time_format(table, times.name)
    stamps = parse_times(times.raw, table.time_format, None)[0]
    rest = [each for each in columns if each not in (users, times) and table.has(each.name)]
    rest = [column for column in rest if fold(column.name) not in map(fold, sources)]
    time_of_day = _named(columns, parsing.time_of_day)
    has_only_dates = bool((stamps % DAY == 0).all())
    if has_only_dates and sources and "time_of_day" not in parsing.model_fields_set:
        time_of_day = choose_time_of_day(rest)
    if time_of_day is not None:
        table.parsing = table.parsing.replace(time_of_day=time_of_day.name)
        stamps += parse_times_of_day(time_of_day.raw)
        rest = [column for column in rest if column is not time_of_day]

    calendar = _calendar(stamps)
    for column in rest:
        if has_only_dates and time_of_day is None and holds_times_of_day(column):
            left_out[column.name] = f"times of day; if they go with '{times.name}', set events.time_of_day to it"
        elif reason := _why_not(column, users, calendar, evidence[column.name]):
            left_out[column.name] = reason
    typed = {column: _choose_type(column) for column in rest if column.name not in left_out}
    left_out |= _redundant(typed)
    typed = {column: choice for column, choice in typed.items() if column.name not in left_out}
    left_out |= {column.name: f"over the limit of {MAX_FIELDS} fields" for column in list(typed)[MAX_FIELDS:]}
    typed = _with_per(dict(list(typed.items())[:MAX_FIELDS]))
    if not typed:
        why = "; ".join(f"'{name}': {reason}" for name, reason in left_out.items()) or "it has no other column"
        raise InputError(f"{table.name} has no field to learn from ({why}). Add one, such as the kind of event.")

    settle_decimal(table, [column.name for column, (field, _) in typed.items() if field.is_numeric])
    settled = table.parsing
    if len(separators := {part.separator for part in table.parts}) == 1:
        settled = settled.replace(separator=separators.pop())
    user = users.name if users else user or next(name for name in ("user", "user_") if not table.has(name))
    events = EventsConfig(
        path=os.fspath(path),
        user=user,
        time=times.name,
        fields={column.name: field for column, (field, _) in typed.items()},
        **settled.model_dump(exclude_defaults=True),
    )
    why_time = "as given" if time else "holds times"
    if times.name == ROW_ORDER and not sources:
        why_time = "each user's rows, in the order of the file, are a second apart from 1970 on"
    elif stamps.count():
        first = stamps.is_not_null().arg_true()[0]
        why_time += f"; the first is read as {show(stamps[first])}"
    if table.parsing.static_rows:
        why_time += "; a row without one goes at the start of its user's history"
    reasons = {user: why_user, times.name: why_time}
    if time_of_day is not None:
        reasons[times.name] += f", with the time of day from '{time_of_day.name}'"
        reasons[time_of_day.name] = f"the time of day of '{times.name}'"
    return Proposal(events, reasons | {column.name: why for column, (_, why) in typed.items()}, left_out)


def _named(columns: Sequence[Column], name: str | None) -> Column | None:
    found = [] if name is None else find_column(name, [column.name for column in columns])
    return columns[found[0]] if found else None


def readable_columns(table: Table) -> tuple[list[str], dict[str, str]]:
    left_out = {}
    for name, count in collections.Counter(table.columns).items():
        if count > 1:
            left_out[name] = f"{count} columns have this name"
        elif lacking := [part.name for part in table.parts if len(find_column(name, part.columns)) != 1]:
            left_out[name] = f"not in {listing(lacking, 1)}"
    names = [name for name in table.columns if name not in left_out]
    left_out |= table.unusable(names)
    return [name for name in names if name not in left_out], left_out


def _calendar(times: pl.Series) -> list[np.ndarray]:
    stamps = times.fill_null(0).cast(pl.Datetime("us"))
    parts = (times.fill_null(0) // DAY, stamps.dt.hour(), stamps.dt.weekday(), stamps.dt.month(), stamps.dt.day())
    return [part.to_numpy() for part in parts]


def _examples(column: Column) -> str:
    return ", ".join(quote(value[:30]) for value in column.distinct[:2])


def _why_not(column: Column, users: Column | None, calendar: list[np.ndarray], evidence: int) -> str | None:
    rows = len(column.text)
    if column.distinct.is_empty():
        return "empty"
    if evidence > 1 or holds_times_of_day(column):
        return "another time; only one is read"
    if column.counts[0] == rows >= 10:
        return f"constant: always {_examples(column)}"
    if np.bincount(column.codes).max() > 0.999 * rows >= 1000:
        return "nearly constant"
    if column.name.lower() in ("label", "target", "split", "cutoff"):
        return "named like a column of the labels, which a model must not see"
    if _is_row_id(column):
        return "a row id: nearly every value is different"
    if column.is_called(_OCCASION) and column.is_called(ID) and column.is_code and column.uniqueness > 0.05:
        return "the id of a basket, session or the like"
    if users is None or len(users.distinct) < 5:
        return None
    if private_share(column, users) > 0.95:
        if determines(users.codes, column.codes) > 0.9:
            return "restates the user"
        if column.is_code and len(column.distinct) > len(users.distinct) and _is_id(column):
            return "the id of a basket, session or the like: no two users share a value"
    if any(determines(part, column.codes, users.codes) > 0.9 for part in calendar):
        return "restates the time"
    return None


def _is_id(column: Column) -> bool:
    return _choose_type(column)[0].type == "category" or (column.uniqueness < 0.5 and not column.is_called(_MONEY))


def _is_row_id(column: Column) -> bool:
    if column.uniqueness < 0.9 or len(column.distinct) < 10 or not column.is_code:
        return False
    if column.numbers is None or column.is_called(f"{ID} index row") or UNNAMED.fullmatch(column.name):
        return True
    counting = (np.diff(column.numbers.drop_nulls().to_numpy()) == 1).mean() > 0.9
    return bool(counting or column.share(r"^\d{9,}$") > 0.9) and not column.is_called(_MONEY)


def _choose_type(column: Column) -> tuple[Field, str]:
    count, rows = len(column.distinct), column.text.count()
    values = f"{count:,} value{'s' * (count > 1)} seen, such as {_examples(column)}"
    if column.numbers is None:
        open_ended = (column.counts == 1).sum() >= 0.02 * rows and (count > 50 or column.uniqueness > 0.5)
        if column.is_wordy and open_ended:
            return Field(type="text"), f"free text, such as {_examples(column)}"
        return Field(type="category"), values
    numbers = column.numbers.drop_nulls().to_numpy()
    span = f"from {numbers.min():g} to {numbers.max():g}"
    flag = count <= 2 and rows >= 20
    if column.share(r"\p{Sc}") > 0.5 or (column.is_called(_MONEY) and not column.is_called(_NOT_MONEY) and not flag):
        return Field(type="amount"), f"money, {span}"
    if column.is_whole and _holds_codes(column):
        return Field(type="category"), f"codes, not quantities: {values}"
    if numbers.min() < 0 and column.share(r"[.,]\d\d\D*$") > 0.5 and column.share(r"[.,]\d{3,}$") == 0:
        return Field(type="amount"), f"signed, with two decimals, {span}"
    return Field(type="number"), f"numbers {span}"


def _holds_codes(column: Column) -> bool:
    """Whether whole numbers name things, as a store's number does, and do not measure them."""
    if column.is_called("id code key"):
        return True
    if column.is_called(_MEASURE) or column.name.lower().startswith(("num", "n_")):
        return False
    lengths = column.distinct.str.len_bytes().to_numpy()
    fixed_width = lengths.min() == lengths.max() >= 4 and column.uniqueness < 0.2
    return column.is_called(f"{ID} {_KIND}") or len(lengths) <= 12 or fixed_width or lengths.max() >= 13


def _redundant(typed: dict[Column, tuple[Field, str]]) -> dict[str, str]:
    """Columns that repeat another."""
    left_out: dict[str, str] = {}
    kept: list[Column] = []
    for column in sorted(typed, key=lambda each: not each.is_wordy):  # of a code and its description, keep the latter
        numeric = typed[column][0].is_numeric
        alike = (other for other in kept if typed[other][0].is_numeric == numeric)
        if twin := next((other for other in alike if _repeats(column, other, numeric)), None):
            left_out[column.name] = f"says the same as '{twin.name}'"
        else:
            kept.append(column)
    return left_out


def _repeats(column: Column, other: Column, numeric: bool) -> bool:
    if not 0.6 < len(column.distinct) / len(other.distinct) < 1 / 0.6:
        return False
    if numeric:
        assert column.numbers is not None and other.numbers is not None
        telling = column.numbers.fill_null(0).ne(0) | other.numbers.fill_null(0).ne(0)
        return int(column.numbers.eq_missing(other.numbers).filter(telling).sum()) > 0.98 * int(telling.sum())
    if column.text.equals(other.text):
        return True
    return min(determines(column.codes, other.codes), determines(other.codes, column.codes)) > 0.95


def _with_per(typed: dict[Column, tuple[Field, str]]) -> dict[Column, tuple[Field, str]]:
    categories = [each for each, (field, _) in typed.items() if field.type == "category" and len(each.distinct) <= 500]
    for column, (field, _) in typed.items():
        if field.type == "number" and column.numbers is not None and categories:
            shares = [scale_share(column.numbers, category) for category in categories]
            if max(shares) > 0.6:
                per = categories[int(np.argmax(shares))].name
                typed[column] = Field(type="number", per=per), f"its scale depends on '{per}'"
    return typed
