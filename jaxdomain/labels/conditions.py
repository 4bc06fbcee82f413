"""A rule's `where`: which events meet its conditions, and why none does."""

import difflib
from collections.abc import Mapping

import numpy as np
import polars as pl

from jaxdomain.config.labels import Condition, Range
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import fold, listing, quote
from jaxdomain.ingest.values import as_text
from jaxdomain.tables.log import EventLog, Shard

_NUM_NEAREST = 5


def matching(shard: Shard, where: Mapping[str, Condition]) -> Shard:
    """The events that meet all the conditions. A missing value meets none."""
    for name, condition in where.items():
        shard = shard.filter(_meets(_column(shard, name), name, condition).fill_null(False).to_numpy())
    return shard


def check_values(log: EventLog, where: Mapping[str, Condition]) -> None:
    """Refuses a value that no event has, and a range that none lies in, since either is most likely a slip."""
    for name, condition in where.items():
        known = pl.concat(_column(shard, name).unique() for shard in log.shards()).unique().drop_nulls().sort()
        if known.is_empty():
            raise InputError(f"labels.rule.where names '{name}', which is empty throughout {log.name}. Choose another.")
        if isinstance(condition, Range):
            if not _meets(known, name, condition).any():
                raise InputError(
                    f"No event of {log.name} has a '{name}' of {condition}: its values run from {known[0]:g} to "
                    f"{known[-1]:g}. Change the range in labels.rule.where."
                )
            continue
        for value in _listed(condition, name, known.dtype):
            if value not in known:
                raise InputError(
                    f"No event of {log.name} has the '{name}' {_show(value)}. The nearest values are "
                    f"{listing(map(_show, _nearest(value, known)))}. Correct it in labels.rule.where."
                )


def in_words(where: Mapping[str, Condition]) -> str:
    """The conditions as a clause.

    >>> in_words({"department": ("FUEL", "DELI"), "amount": Range(min=20)})
    'department is FUEL or DELI and amount is at least 20'
    """
    return " and ".join(
        f"{name} is {' or '.join(condition) if isinstance(condition, tuple) else condition}"
        for name, condition in where.items()
    )


def _column(shard: Shard, name: str) -> pl.Series:
    return shard.fields.get_column(name).alias("")


def _meets(values: pl.Series, name: str, condition: Condition) -> pl.Series:
    if not isinstance(condition, Range):
        return values.is_in(_listed(condition, name, values.dtype).implode())
    if not values.dtype.is_numeric():
        raise InputError(
            f"labels.rule.where gives '{name}' a range, but it is no amount or number. List its values, as in [a, b]."
        )
    least = -np.inf if condition.min is None else condition.min
    most = np.inf if condition.max is None else condition.max
    return values.is_between(least, most)


def _listed(condition: str | tuple[str, ...], name: str, dtype: pl.DataType) -> pl.Series:
    """The values that a condition lists, as the log would hold them."""
    given = pl.Series([condition] if isinstance(condition, str) else condition)
    values = as_text(given).cast(dtype, strict=False)
    if values.has_nulls():
        expected = "numbers, or a range such as {min: 20}" if dtype.is_numeric() else "values that are not empty"
        wrong = given.filter(values.is_null())[0]
        raise InputError(f"labels.rule.where gives '{name}' {quote(wrong)}. Give it {expected}.")
    return values


def _nearest(value: str | float, known: pl.Series) -> list[str | float]:
    if not isinstance(value, str):
        return known.gather((known - value).abs().arg_sort()[:_NUM_NEAREST]).to_list()
    by_folded = {fold(each): each for each in known}
    containing = sorted((each for each in by_folded if fold(value) in each), key=len)
    similar = difflib.get_close_matches(fold(value), by_folded, _NUM_NEAREST, cutoff=0)
    return [by_folded[each] for each in dict.fromkeys(containing + similar)][:_NUM_NEAREST]


def _show(value: str | float) -> str:
    return quote(value) if isinstance(value, str) else f"{value:.12g}"
