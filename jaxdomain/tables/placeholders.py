"""The number that a table writes where it has no user, as for a guest. It would pass for the busiest one."""

from collections.abc import Sequence

import polars as pl

from jaxdomain.config.tables import Parsing
from jaxdomain.tables.partitioning import count_users

_NEIGHBOURS = {"0": r"^[1-9]$", "-1": r"^-[0-9]+$"}
"""For each such number, the ids that a table would also have if it were an ordinary one."""
_ENOUGH_USERS = 10


def placeholder_ids(counted: Sequence[pl.DataFrame], parsing: Parsing) -> list[str]:
    """0 or -1, if it has over twice the events of any user and no other id is like it. `counted` is a spool's."""
    suspects = [each for each in _NEIGHBOURS if each not in parsing.literal_ids]
    if not any(frame["user"].is_in(suspects).any() for frame in counted):
        return []
    users = count_users(counted)
    if users.height < _ENOUGH_USERS:
        return []
    busiest, runner_up = users.top_k(2, by="count").sort("count", descending=True).rows(named=True)
    suspect = busiest["user"]
    if suspect not in suspects or busiest["count"] <= 2 * runner_up["count"]:
        return []
    others = users["user"].filter(users["user"] != suspect)
    return [] if others.str.contains(_NEIGHBOURS[suspect]).any() else [suspect]
