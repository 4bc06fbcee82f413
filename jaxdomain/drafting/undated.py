"""Columns that tell how things stood at the export. As fields, today's status would be known at every old event."""

from collections.abc import Mapping, Sequence

import polars as pl

from jaxdomain.config.durations import DAY
from jaxdomain.config.tables import Join
from jaxdomain.drafting import words
from jaxdomain.drafting.sample import Column, column_named
from jaxdomain.ingest.names import find_column
from jaxdomain.ingest.times import parse_times

_ENOUGH = 10
"""So many keys and users tell whose a table is."""
_SOME = 0.05
_COUNTED_FROM_ZERO = 10 * 365 * DAY
"""Times before this are steps or places in an order, which no date can be compared with."""


def why_undated(
    columns: Sequence[Column],
    user: Column | None,
    stamps: pl.Series,
    lent: Mapping[Join, Sequence[str]],
    unchanging: Sequence[str],
    is_main: bool,
) -> dict[str, str]:
    """Those of a table's columns, each with its reason, that are not said to be `unchanging`.

    `stamps` are the rows' times, and `lent` has the columns that each join adds. A table beside the main one may itself
    be a list of users.
    """
    if user is None:
        return {}
    reasons: dict[str, str] = {}

    def withhold(names: Sequence[str], why: str) -> None:
        changing = (name for name in names if not find_column(name, unchanging) and name != user.name)
        reasons.update(dict.fromkeys(changing, f"left out: {why}, so a later value may give the future away"))

    if not is_main and user.uniqueness == 1 and len(user.distinct) >= _ENOUGH:
        withhold([column.name for column in columns], "the table has one row for each user")
    statuses = [column for column in columns if column.is_called(words.AS_OF_TODAY)]
    withhold([each.name for each in statuses if _is_one_for_each(each, user, stamps)], "it is the same at all times")
    for join, names in lent.items():
        key = column_named(columns, join.column or join.key)
        if key is not None and (key is user or key.name in reasons or _belongs_to_users(key, user, stamps)):
            withhold(names, f"{join.title} has no time")
        elif later := [each.name for each in columns if each.name in names and _comes_later(each, stamps)]:
            withhold(names, f"the times in '{later[0]}' of {join.title} come after the events")
        else:
            withhold([each.name for each in statuses if each.name in names], f"{join.title} has no time")
    return reasons


def _is_one_for_each(column: Column, user: Column, stamps: pl.Series) -> bool:
    """Whether no user has two of its values, although many have one at several times."""
    rows = pl.DataFrame({"user": user.codes, "value": column.codes, "time": stamps}).filter(pl.col("value") > 0)
    users = rows.group_by("user").agg(pl.n_unique("value", "time"))
    return (users["time"] > 1).sum() >= _ENOUGH and (users["value"] == 1).all()


def _comes_later(column: Column, stamps: pl.Series) -> bool:
    """Whether it holds times of things that happened after their rows' events, as an order's return does."""
    if not column.holds_times or column.is_called(words.PLANNED_TIME):
        return False
    lags = (parse_times(column.raw, column.parsing.time_format, None)[0] - stamps).filter(stamps > _COUNTED_FROM_ZERO)
    return (lags > DAY).sum() > _SOME * lags.count()


def _belongs_to_users(key: Column, user: Column, stamps: pl.Series) -> bool:
    """Whether the keys are lasting things that each have one user, as accounts and cards are.

    A product belongs to no one user, and an order does not last.
    """
    rows = pl.DataFrame({"key": key.codes, "user": user.codes, "time": stamps}).filter(pl.col("key") > 0)
    keys = rows.group_by("key").agg(pl.n_unique("user", "time"), pl.len())
    lasting = keys.filter(pl.col("time") > 1)
    private = lasting.filter(pl.col("user") == 1)
    is_evidence = min(private.height, len(user.distinct)) >= _ENOUGH
    return is_evidence and private.height >= 0.9 * lasting.height and private["len"].sum() > rows.height / 2
