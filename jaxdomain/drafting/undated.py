"""Columns that describe a user as of the export. As fields, today's status would be known at every old event."""

from collections.abc import Mapping, Sequence

import polars as pl

from jaxdomain.config.tables import Join
from jaxdomain.drafting.sample import Column, column_named
from jaxdomain.ingest.names import find_column

_ENOUGH = 10
"""So many keys and users tell whose a table is."""


def why_undated(
    columns: Sequence[Column],
    user: Column | None,
    time: Column,
    lent: Mapping[Join, Sequence[str]],
    unchanging: Sequence[str],
    is_main: bool,
) -> dict[str, str]:
    """Those of a table's columns, each with its reason, that are not said to be `unchanging`.

    `lent` has the columns that each join adds. A table beside the main one may itself be a list of users.
    """
    if user is None:
        return {}
    reasons: dict[str, str] = {}

    def withhold(names: Sequence[str], why: str) -> None:
        changing = (name for name in names if not find_column(name, unchanging) and name != user.name)
        reasons.update(dict.fromkeys(changing, f"left out: {why}, so a later value may give the future away"))

    if not is_main and user.uniqueness == 1 and len(user.distinct) >= _ENOUGH:
        withhold([column.name for column in columns], "the table has one row for each user")
    for join, names in lent.items():
        key = column_named(columns, join.column or join.key)
        if key is not None and (key is user or key.name in reasons or _belongs_to_users(key, user, time)):
            withhold(names, f"{join.title} has no time")
    return reasons


def _belongs_to_users(key: Column, user: Column, time: Column) -> bool:
    """Whether the keys are lasting things that each have one user, as accounts and cards are.

    A product belongs to no one user, and an order does not last.
    """
    rows = pl.DataFrame({"key": key.codes, "user": user.codes, "time": time.codes}).filter(pl.col("key") > 0)
    keys = rows.group_by("key").agg(pl.n_unique("user", "time"), pl.len())
    lasting = keys.filter(pl.col("time") > 1)
    private = lasting.filter(pl.col("user") == 1)
    is_evidence = min(private.height, len(user.distinct)) >= _ENOUGH
    return is_evidence and private.height >= 0.9 * lasting.height and private["len"].sum() > rows.height / 2
