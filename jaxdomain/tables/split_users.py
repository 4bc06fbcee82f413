"""Checks that no user goes by two ids, which would split their history."""

import logging
from collections.abc import Sequence

import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.ingest.names import counted, quote
from jaxdomain.tables.ids import twins
from jaxdomain.tables.sources import Source

logger = logging.getLogger(__name__)

_ENOUGH_USERS = 10
"""Two tables of fewer users may share none by chance."""


def refuse_twins(sources: Sequence[Source], name: str, users: pl.Series) -> None:
    """Refuses ids that differ only in their spelling, unless the config says what they are."""
    if any(each.table.parsing.id_spelling or not each.table.has(each.schema.user) for each in sources):
        return
    pairs = twins(users)
    if pairs.height:
        one, other = pairs["id"][:2]
        raise InputError(
            f"{counted(pairs['loose'].n_unique(), 'user')} of {name} may go by two ids, such as {quote(one)} and "
            f"{quote(other)}, which would split their histories. Set events.id_spelling to loose if they are one user, "
            "or to exact if they are two."
        )


def check_shared_users(sources: Sequence[Source], users: Sequence[pl.Series]) -> None:
    """Refuses a table whose users are in no other. `users` has the distinct ids of each."""
    everyone = pl.concat(users)
    shared = everyone.filter(everyone.is_duplicated()).implode()
    for source, own in zip(sources, users, strict=True):
        table = source.table
        if own.is_empty():
            logger.warning("%s holds no events.", table.name)
        elif len(own) < len(everyone) and not own.is_in(shared).any() and table.parsing.id_spelling != "exact":
            problem = f"No user of {table.name}, such as {quote(own.min())}, is in another table."
            if min(len(own), len(everyone) - len(own)) >= _ENOUGH_USERS:
                raise InputError(
                    f"{problem} Set {table.section}.user to a column with the ids that the others use. If they are "
                    "other people, set events.id_spelling to exact."
                )
            logger.warning("%s Check that all spell their ids alike.", problem)
