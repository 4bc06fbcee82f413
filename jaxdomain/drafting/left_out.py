"""The reasons for which a column is no field."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY
from jaxdomain.drafting import words
from jaxdomain.drafting.field_types import Typed, choose_type
from jaxdomain.drafting.measures import are_equal_numbers, are_one_to_one, determines, private_share
from jaxdomain.drafting.sample import Column
from jaxdomain.ingest.header import UNNAMED

_CATALOGUE_SIZE = 50


def calendar_of(times: pl.Series) -> list[np.ndarray]:
    """The date, hour, weekday, month and day of the month of times in microseconds."""
    times = times.fill_null(0)
    stamps = times.cast(pl.Datetime("us")).dt
    return [part.to_numpy() for part in (times // DAY, stamps.hour(), stamps.weekday(), stamps.month(), stamps.day())]


def why_useless(column: Column, user: Column | None, calendar: list[np.ndarray]) -> str | None:
    """Why there is nothing to learn from a column, or nothing that the user and the time do not say."""
    num_rows = len(column.text)
    if column.distinct.is_empty():
        return "empty"
    if column.holds_times or column.holds_times_of_day:
        return "another time; only one is read"
    if column.counts[0] == num_rows >= 10:
        return f"constant: always {column.examples}"
    if np.bincount(column.codes).max() > 0.999 * num_rows >= 1000:
        return "nearly constant"
    if column.name.lower() in ("label", "target", "split", "cutoff"):
        return "named like a column of the labels, which a model must not see"
    if _is_row_id(column):
        return "a row id: nearly every value is different"
    if column.is_called(words.OCCASION) and column.is_called(words.ID) and column.is_code and column.uniqueness > 0.05:
        return "the id of a basket, session or the like"
    if user is None or len(user.distinct) < 5:
        return None
    if private_share(column, user) > 0.95:
        if determines(user.codes, column.codes) > 0.9:
            return "restates the user"
        if column.is_code and len(column.distinct) > len(user.distinct) and _is_id(column):
            return "the id of a basket, session or the like: no two users share a value"
    if any(_follows_from(part, column, user) for part in calendar):
        return "restates the time"
    return None


def _follows_from(calendar_part: np.ndarray, column: Column, user: Column) -> bool:
    """Only filled rows count, so that a column that was added one day does not seem to restate the date."""
    rows = column.codes > 0
    return determines(calendar_part[rows], column.codes[rows], user.codes[rows]) > 0.9


def _is_id(column: Column) -> bool:
    is_category = choose_type(column).field.type == "category"
    return is_category or (column.uniqueness < 0.5 and not column.is_called(words.MONEY))


def _is_row_id(column: Column) -> bool:
    if column.uniqueness < 0.9 or len(column.distinct) < 10 or not column.is_code:
        return False
    if column.numbers is None or column.is_called(f"{words.ID} index row") or UNNAMED.fullmatch(column.name):
        return True
    is_counting = (np.diff(column.numbers.drop_nulls().to_numpy()) == 1).mean() > 0.9
    return bool(is_counting or column.share(r"^\d{9,}$") > 0.9) and not column.is_called(words.MONEY)


def why_redundant(typed: Mapping[Column, Typed], keeps_catalogues: bool) -> dict[str, str]:
    """The columns that repeat another, each with its reason. Of a code and its description, the latter stays.

    With `keeps_catalogues`, so does a code that has many values, since those are what `recommend` should list.
    """
    reasons = {}
    kept: list[Column] = []
    for column in sorted(typed, key=lambda each: not each.is_wordy):
        is_numeric = typed[column].field.is_numeric
        alike = (other for other in kept if typed[other].field.is_numeric == is_numeric)
        if keeps_catalogues and _is_catalogue(column, typed[column]):
            alike = (other for other in alike if not other.is_wordy)
        if twin := next((other for other in alike if _repeats(column, other, is_numeric)), None):
            reasons[column.name] = f"says the same as '{twin.name}'"
        else:
            kept.append(column)
    return reasons


def _is_catalogue(column: Column, typed: Typed) -> bool:
    return column.is_code and typed.field.type == "category" and len(column.distinct) >= _CATALOGUE_SIZE


def _repeats(column: Column, other: Column, is_numeric: bool) -> bool:
    if not 0.6 < len(column.distinct) / len(other.distinct) < 1 / 0.6:
        return False
    if is_numeric:
        assert column.numbers is not None and other.numbers is not None
        return are_equal_numbers(column.numbers, other.numbers)
    return column.text.equals(other.text) or are_one_to_one(column, other)
