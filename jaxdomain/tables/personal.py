"""Tells a joined table of people, or of their cards or orders, from one of things that many share, such as products."""

import polars as pl

from jaxdomain.config.tables import Join
from jaxdomain.ingest.joins import Dimension
from jaxdomain.ingest.names import find_column

_FEW_USERS = 5
"""A key that fewer users have could single one of them out."""

_FEW_KEYS = 3
_NEARLY_ALL = 0.9


def names_users(join: Join, dimension: Dimension, user: str) -> bool:
    """Whether a joined table is keyed by the user column, or supplies it."""
    return bool(find_column(user, [join.column or join.key, *dimension.frame.columns[1:]]))


def are_personal(events: pl.DataFrame) -> bool:
    """Whether keys belong to users, by how they are shared among some events, each with its `user` and `key`.

    They do if nearly every key has one user, as orders do; or if a user keeps to a few keys that few others have, as
    with cards, devices and households. A catalogue with a long tail is neither.
    """
    pairs = events.drop_nulls().unique()
    num_users = pairs["user"].n_unique()
    if num_users < 2:
        return False
    users_of_key = pl.len().over("key")
    keys_of_user = pl.len().over("user")
    is_exclusive = (users_of_key == 1).mean() >= _NEARLY_ALL
    is_kept_to = (users_of_key.median() < min(_FEW_USERS, num_users)) & (keys_of_user.median() <= _FEW_KEYS)
    return pairs.select(is_exclusive | is_kept_to).item()
