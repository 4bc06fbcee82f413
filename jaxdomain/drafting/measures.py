"""What one sampled column says of another."""

import numpy as np
import polars as pl

from jaxdomain.drafting.sample import Column

_ENOUGH_TRIALS = 20


def determines(keys: np.ndarray, values: np.ndarray, units: np.ndarray | None = None) -> float:
    """How well one row's value follows from the other rows with its key: 1 if always, 0 if no better than by chance.

    With `units`, rows of one unit (such as a user) that agree count once. Too few repeated keys prove nothing.
    """
    rows = pl.DataFrame({"key": keys, "value": values})
    if units is not None:
        rows = rows.with_columns(unit=units).unique()
    rows = rows.filter(pl.len().over("key") > 1)
    groups = rows.group_by("key", "value").len().group_by("key").agg(top=pl.max("len"))
    trials = rows.height - groups.height
    if trials < _ENOUGH_TRIALS:
        return 0.0
    misses = (rows.height - groups["top"].sum()) / trials
    misses_by_chance = 1 - rows["value"].unique_counts().to_numpy().max() / rows.height
    return max(1 - misses / misses_by_chance, 0.0) if misses_by_chance else 0.0


def count_pairs(one: Column, other: Column | None) -> int:
    """The distinct pairs of the two columns' values, in the rows where the first is filled."""
    rows = pl.DataFrame({"one": one.codes, "other": 0 if other is None else other.codes})
    return rows.filter(pl.col("one") > 0).n_unique()


def are_one_to_one(one: Column, other: Column) -> bool:
    """Whether each column follows from the other, as a code and its description do.

    That must also hold without the commonest pair, or any two columns that are mostly empty together would pass.
    """

    def follow_each_other(rows: np.ndarray) -> bool:
        left, right = one.codes[rows], other.codes[rows]
        return min(determines(left, right), determines(right, left)) > 0.95

    if not follow_each_other(np.ones(len(one.codes), bool)):
        return False
    pairs = one.codes * (len(other.distinct) + 1) + other.codes
    distinct, counts = np.unique(pairs, return_counts=True)
    is_exact = len(distinct) == len(np.unique(one.codes)) == len(np.unique(other.codes))
    return is_exact or follow_each_other(pairs != distinct[counts.argmax()])


def are_equal_numbers(one: pl.Series, other: pl.Series) -> bool:
    """Whether they agree in nearly all rows but those where both are empty, 0 or their commonest value."""
    default = one.mode().min()
    are_blank = one.fill_null(0).eq(0) & other.fill_null(0).eq(0)
    is_telling = ~are_blank & (one.ne_missing(default) | other.ne_missing(default))
    return one.equals(other) or int(one.eq_missing(other).filter(is_telling).sum()) > 0.98 * int(is_telling.sum())


def private_share(values: Column, users: Column) -> float:
    """The share of values, by rows, that only one user has."""
    rows = pl.DataFrame({"value": values.codes, "user": users.codes}).filter(pl.col("value") > 0)
    return rows.select((pl.col("user").n_unique().over("value") == 1).mean()).item() or 0.0


def roughness(numbers: pl.Series) -> float:
    """The share of rows by which whole numbers are commoner than both of their neighbours.

    It is near 0 for a quantity, whose neighbours are about as common, and near 1 for codes, which have no order.
    The commonest number does not count, since it is often a default.
    """
    values, counts = np.unique(numbers.drop_nulls().to_numpy().astype(np.int64), return_counts=True)
    steps = np.diff(values)
    touch = steps == np.gcd.reduce(steps)
    below = np.append(0, counts[:-1] * touch)
    above = np.append(counts[1:] * touch, 0)
    excess = (counts - np.maximum(below, above)).clip(min=0)
    return float(np.delete(excess, counts.argmax()).sum() / np.delete(counts, counts.argmax()).sum())


def scale_share(numbers: pl.Series, category: Column) -> float:
    """The share of the variance of the numbers' ranks that the category explains, if it also changes their size."""
    rows = pl.DataFrame({"rank": numbers.rank(), "size": numbers.abs(), "key": category.codes}).drop_nulls()
    rows = rows.filter(pl.len().over("key") >= 10)
    sizes = rows.group_by("key").agg(pl.median("size"))["size"].to_numpy()
    if len(sizes) < 2 or sizes.max() <= 2 * sizes.min():
        return 0.0
    most, second = rows["key"].unique_counts().top_k(2).sort(descending=True)
    views = [rows]
    if most > rows.height / 2:  # ranks would vary mostly within that one value, so it is thinned
        kept = (pl.len().over("key") < most) | (pl.int_range(pl.len()).over("key") % (most // second) == 0)
        views.append(rows.filter(kept).with_columns(pl.col("rank").rank()))
    explained = pl.col("rank").mean().over("key").var() / pl.col("rank").var()
    return max(view.select(explained.fill_nan(0)).item() for view in views)
