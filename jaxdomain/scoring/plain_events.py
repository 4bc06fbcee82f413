"""A short cut for the usual request of `score_one`, whose values the readers of tables would all leave as they are.

It refuses nothing and mends nothing. At any value of another kind it gives None, and those readers take the request.
"""

import datetime
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.config.tables import ORDERS, Parsing
from jaxdomain.ingest.times import read_plain_iso
from jaxdomain.ingest.values import MAX_TEXT_BYTES, is_tidy
from jaxdomain.schema import Schema
from jaxdomain.tables import Shard
from jaxdomain.tables.coded import Coded
from jaxdomain.tables.columns import Columns, GivenColumns

_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)
_MISSING = type(None)
_EXACT = 2**53  # a float holds every whole number below this


class PlainShard(Shard):
    """One user's events, which enter a data frame only if something asks for one."""

    def __init__(self, times: np.ndarray, columns: GivenColumns) -> None:
        vars(self).update(first_user=0, offsets=np.array([0, len(times)]), times=times, _columns=columns)

    @property
    def columns(self) -> Columns:
        return vars(self)["_columns"]

    @property
    def fields(self) -> pl.DataFrame:
        return self.columns.frame

    @functools.cached_property
    def keys(self) -> pl.DataFrame:
        return pl.DataFrame()


def plain_shard(events: Any, schema: Schema, parsing: Parsing) -> PlainShard | None:
    """The events of a model of one table, if each is a dict with every field, and its time has no zone."""
    if parsing.tables or parsing.join or parsing.time_zone or parsing.time_of_day:
        return None
    if type(events) is not list or set(map(type, events)) != {dict}:
        return None
    try:
        given_times, *given = (list(map(operator.itemgetter(key), events)) for key in (schema.time, *schema.fields))
    except KeyError:
        return None
    if (times := plain_times(given_times, parsing)) is None:
        return None

    if (times[1:] < times[:-1]).any():
        order = np.argsort(times, kind="stable")
        times, pick = times[order], operator.itemgetter(*order.tolist())
        given = list(map(pick, given))
    columns: dict[str, Coded | np.ndarray] = {}
    for (name, field), values in zip(schema.fields.items(), given, strict=True):
        column = plain_numbers(values) if field.is_numeric else plain_texts(name, values)
        if column is None or field.type == "vector":
            return None
        columns[name] = column
    return PlainShard(times, GivenColumns(columns))


def plain_times(values: Sequence[Any], parsing: Parsing) -> np.ndarray | None:
    """Microseconds since 1970, of `datetime` objects or of ISO texts that no pattern may read otherwise."""
    if set(map(type, values)) == {datetime.datetime}:
        try:
            since_epoch = {value: (value - _EPOCH) // _MICROSECOND for value in set(values)}
        except TypeError:  # it has a zone
            return None
        return np.fromiter(map(since_epoch.__getitem__, values), np.int64, len(values))
    return read_plain_iso(values) if parsing.time_format in (None, *ORDERS) else None


def plain_numbers(values: Sequence[Any]) -> np.ndarray | None:
    """float64, with NaN where a value is missing."""
    if not set(map(type, values)) <= {float, int, _MISSING}:
        return None
    try:
        numbers = np.array(values, np.float64)
    except OverflowError:
        return None
    return None if (np.abs(numbers) >= _EXACT).any() else numbers


def plain_texts(name: str, values: Sequence[Any]) -> Coded | None:
    """Of texts that are tidy, or of whole numbers."""
    try:
        column = Coded.of_list(name, values)
    except TypeError:  # a list or a dict is among them
        return None
    if set(map(type, column.distinct)) <= {str}:
        is_short = max(map(len, column.distinct), default=0) <= MAX_TEXT_BYTES // 4  # a character has up to four bytes
        return column if is_short and all(map(is_tidy, column.distinct)) else None
    are_whole = set(map(type, values)) <= {int, _MISSING}  # True and 1.0 would have the code of 1
    if are_whole and max(map(abs, column.distinct)) < _EXACT:
        return Coded(name, column.codes, list(map(str, column.distinct)))
    return None
