"""The user, the time and the fields of one table of events, with a reason for every choice."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from jaxdomain.config.durations import DAY
from jaxdomain.config.tables import Join, Parsing
from jaxdomain.drafting.field_types import Typed, choose_type, with_descriptions, with_scales
from jaxdomain.drafting.hints import Hints
from jaxdomain.drafting.left_out import calendar_of, why_redundant, why_useless
from jaxdomain.drafting.sample import Column, column_named, other_causes, readable_columns, sample_columns
from jaxdomain.drafting.time_column import choose_time, choose_time_of_day, has_static_rows, joined_time
from jaxdomain.drafting.undated import why_undated
from jaxdomain.drafting.user_column import choose_user
from jaxdomain.errors import InputError
from jaxdomain.ingest.joins import Dimension
from jaxdomain.ingest.names import find_column, fold, quote
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.spelling import settle_decimal, settle_time_format
from jaxdomain.ingest.times import parse_times, parse_times_of_day, show
from jaxdomain.schema import MAX_FIELDS, Field


@dataclasses.dataclass(frozen=True)
class Proposal:
    """What `init` would write for one table of events."""

    path: str
    parsing: Parsing
    """With what the data settled, and with the joins that are needed."""
    user: str
    time: str
    fields: dict[str, Field]
    withheld: dict[str, Field]
    """Fields that are safe only if they never change, which the user must say."""
    spare_joins: list[Join]
    """Those that give nothing but withheld fields."""
    reasons: dict[str, str]
    """Why the user, the time and each field were chosen or withheld. One line each."""
    left_out: dict[str, str]
    """Why each other column was not."""

    def to_keys(self) -> dict[str, Any]:
        """As keys of the config's `events`, or of one of its tables."""
        keys = {"path": self.path, "user": self.user, "time": self.time, "fields": self.fields}
        return keys | self.parsing.model_dump(exclude_defaults=True)


@dataclasses.dataclass(frozen=True)
class _Time:
    """The columns that give the time, and what they give."""

    column: Column
    parts: list[str]
    """The table's columns that it is made of. There are none for the order of the rows."""
    time_of_day: Column | None
    stamps: pl.Series
    """The sampled rows' microseconds."""

    @property
    def has_dates_alone(self) -> bool:
        return bool((self.stamps % DAY == 0).all())

    def uses(self, column: Column) -> bool:
        return column in (self.column, self.time_of_day) or fold(column.name) in map(fold, self.parts)


def propose_table(own: Table, hints: Hints, label_columns: Sequence[str], is_main: bool = True) -> Proposal:
    """Proposes from a sample of a table with its joins. The label table's columns help to find the user."""
    table, lent = _with_joins(own)
    _check_hints(table, hints)
    names, left_out = _candidates(table, hints)
    is_made = hints.time is not None and not table.has(hints.time)
    columns = sample_columns(table, [*names, str(hints.time)] if is_made else names)
    if hints.time is None and (joined := joined_time(columns, table)):
        columns.append(joined)

    user, why_user = _choose_user(columns, hints, label_columns, table)
    unjoined = [column for column in columns if own.has(column.name) or not table.has(column.name)]
    time_column = column_named(columns, hints.time) or choose_time(unjoined, user, table)
    time = _settle_time(time_column, user, columns, table)
    if len(time.parts) > 1:
        left_out |= dict.fromkeys(time.parts, "a part of the time")

    rest = [column for column in columns if column is not user and table.has(column.name) and not time.uses(column)]
    undated = why_undated(columns, user, time.stamps, lent, hints.unchanging, is_main)
    left_out |= _why_no_fields(rest, user, time, hints.event_label)
    typed = {column: choose_type(column) for column in rest if column.name not in left_out}
    withheld = {column.name: typed.pop(column).field for column in list(typed) if column.name in undated}
    typed = _best_fields(typed, left_out, hints)
    if not typed and (is_main or not withheld):
        reasons = left_out | {name: undated[name] for name in withheld}
        why = "; ".join(f"'{name}': {reason}" for name, reason in reasons.items()) or "it has no other column"
        raise InputError(f"{table.name} has no field to learn from ({why}). Add one, such as the kind of event.")

    settle_decimal(table, [column.name for column in typed if typed[column].field.is_numeric])
    user_name = user.name if user else hints.user or next(name for name in ("user", "user_") if not table.has(name))
    used = [user_name, *time.parts, *(column.name for column in [*typed, time.time_of_day] if column)]
    joins = _needed_joins(lent, used)
    reasons = {user_name: why_user} | _explain_time(time, hints, table)
    reasons |= {column.name: each.reason for column, each in typed.items()}
    reasons |= {name: undated[name] for name in withheld}
    return Proposal(
        path=own.name,
        parsing=_settled_parsing(table, joins),
        user=user_name,
        time=time.column.name,
        fields={column.name: each.field for column, each in typed.items()},
        withheld=withheld,
        spare_joins=[join for join in _needed_joins(lent, [*used, *withheld]) if join not in joins],
        reasons=reasons,
        left_out=left_out,
    )


def _with_joins(table: Table) -> tuple[Table, dict[Join, list[str]]]:
    """The table with the columns of its joins, and those that each join lends it."""
    lent = {}
    for join in table.parsing.join:
        dimension = Dimension.read(join.path, join, table)
        lent[join] = [name for name in dimension.frame.columns[1:] if not table.has(name)]
        table = dimension.attach(table, join.column or join.key)
    return table, lent


def _needed_joins(lent: Mapping[Join, list[str]], used: Sequence[str]) -> list[Join]:
    """Those that lend one of the used columns, or the key of a later join that does."""
    needed: list[Join] = []
    for join in reversed(list(lent)):
        wanted = [*used, *(later.column or later.key for later in needed)]
        if any(find_column(name, lent[join]) for name in wanted):
            needed.insert(0, join)
    return needed


def _check_hints(table: Table, hints: Hints) -> None:
    if len(table.columns) == 1 and table.parts[0].separator:
        raise InputError(
            f"{table.name} seems to have one column: {quote(table.columns[0])}. Give what stands between its columns "
            "as --separator, and if it has no header, their names as --columns."
        )
    if hints.time is not None:
        table.require_time(hints.time, f"Give one of those as --time.{other_causes(table)}")
    flags = {
        "--time-of-day": table.parsing.time_of_day,
        "--user": None if table.parsing.supplies_user else hints.user,
        "--event-id": table.parsing.id,
        "--event-label": hints.event_label if hints.labels is None else None,
    }
    for flag, name in flags.items():
        if name is not None:
            table.require(name, f"Give one of those as {flag}.")


def _candidates(table: Table, hints: Hints) -> tuple[list[str], dict[str, str]]:
    """The columns that can be read and have no role yet, and why each of the others is left out."""
    names, left_out = readable_columns(table)
    roles = {"the event's id": table.parsing.id, "the label": hints.event_label, "the split": hints.log_split}
    for role, taken in roles.items():
        left_out |= {name: role for name in names if taken and fold(name) == fold(taken)}
    return [name for name in names if name not in left_out], left_out


def _choose_user(
    columns: Sequence[Column], hints: Hints, label_columns: Sequence[str], table: Table
) -> tuple[Column | None, str]:
    if given := column_named(columns, hints.user):
        return given, "says whose event it is"
    if table.parsing.supplies_user:
        return None, "not a column: the id comes from the config or the file's name"
    time = column_named(columns, hints.time)
    return choose_user([each for each in columns if each is not time or each.holds_times], label_columns, table)


def _settle_time(column: Column, user: Column | None, columns: Sequence[Column], table: Table) -> _Time:
    """Records in the table's parsing how its times are spelled, and what goes with them."""
    given_keys = table.parsing.model_fields_set
    parts = table.require_time(column.name, "Give one of those as --time.")
    if user and "static_rows" not in given_keys and has_static_rows(column, user):
        table.parsing = table.parsing.replace(static_rows=True)
    settle_time_format(table, column.name)
    time = _Time(column, parts, None, parse_times(column.raw, table.time_format, None)[0])
    rest = [each for each in columns if each is not user and table.has(each.name) and not time.uses(each)]
    time_of_day = column_named(columns, table.parsing.time_of_day)
    if time.has_dates_alone and parts and "time_of_day" not in given_keys:
        time_of_day = choose_time_of_day(rest)
    if time_of_day is None:
        return time
    table.parsing = table.parsing.replace(time_of_day=time_of_day.name)
    return _Time(column, parts, time_of_day, time.stamps + parse_times_of_day(time_of_day.raw))


def _why_no_fields(columns: Sequence[Column], user: Column | None, time: _Time, label: str | None) -> dict[str, str]:
    reasons = {}
    calendar = calendar_of(time.stamps)
    for column in columns:
        if time.has_dates_alone and time.time_of_day is None and column.holds_times_of_day:
            reasons[column.name] = f"times of day; if they go with '{time.column.name}', set events.time_of_day to it"
        elif label and column.is_named_after(label):
            reasons[column.name] = f"named after the label '{label}', which it may give away"
        elif reason := why_useless(column, user, calendar):
            reasons[column.name] = reason
    return reasons


def _best_fields(typed: Mapping[Column, Typed], left_out: dict[str, str], hints: Hints) -> dict[Column, Typed]:
    """Those that repeat no other and are within the limit. The rest are added to `left_out`."""
    left_out |= why_redundant(typed, keeps_catalogues=not hints.has_labels)
    distinct = [column for column in typed if column.name not in left_out]
    left_out |= {column.name: f"over the limit of {MAX_FIELDS} fields" for column in distinct[MAX_FIELDS:]}
    best = with_scales({column: typed[column] for column in distinct[:MAX_FIELDS]})
    return best if hints.has_labels else with_descriptions(best)


def _settled_parsing(table: Table, joins: list[Join]) -> Parsing:
    separators = {part.separator for part in table.parts}
    parsing = table.parsing.replace(join=joins)
    return parsing.replace(separator=separators.pop()) if len(separators) == 1 else parsing


def _explain_time(time: _Time, hints: Hints, table: Table) -> dict[str, str]:
    """The reasons for the time column, and for that of the time of day."""
    name = time.column.name
    reason = "as given" if hints.time else "holds times"
    if not time.parts:
        reason = "each user's rows, in the order of the file, are a second apart from 1970 on"
    elif time.stamps.count():
        reason += f"; the first is read as {show(time.stamps.drop_nulls()[0])}"
    if table.parsing.static_rows:
        reason += "; a row without one goes at the start of its user's history"
    if time.time_of_day is None:
        return {name: reason}
    return {
        name: f"{reason}, with the time of day from '{time.time_of_day.name}'",
        time.time_of_day.name: f"the time of day of '{name}'",
    }
