"""A sample of a log's columns, and the measures by which a schema is proposed."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from jaxdomain.ingest.numbers import looks_numeric, parse_numbers, weigh_decimals
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.values import as_text, index_in, trim_decimals

SAMPLE_CELLS = 4_000_000
SAMPLE_ROWS = 250_000
RUN_ROWS = 200

# Letters and a space, one long word, a host name or path, or a script that has no spaces.
_WORDS = r"\pL.*\s|\s.*\pL|^\pL{5,}\W*$|\pL\.\pL|^/\pL|[\p{Han}\p{Thai}]"


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """The sampled values of one column."""

    name: str
    raw: pl.Series
    decimal: str | None = None

    def is_called(self, words: str) -> bool:
        """Whether one of these words is in the name, as `id` is in `RecordID` and `record_id` but not in `paid`."""
        return not self.words.isdisjoint(words.split())

    @functools.cached_property
    def words(self) -> frozenset[str]:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", self.name).lower()
        words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z]{4})(?<!val)(?<!pa)(?<!qu)id\b", " id", spaced))
        return frozenset([*words, *(word.removesuffix("s") for word in words)])

    @functools.cached_property
    def text(self) -> pl.Series:
        return trim_decimals(as_text(self.raw)) if self.raw.dtype.is_decimal() else as_text(self.raw)

    @functools.cached_property
    def distinct(self) -> pl.Series:
        return self.text.drop_nulls().unique(maintain_order=True)

    @functools.cached_property
    def codes(self) -> np.ndarray:
        """A number for each distinct value; 0 for a missing one."""
        return index_in(self.text, self.distinct) + 1

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """How often each value occurs, the commonest first."""
        return np.sort(np.bincount(self.codes)[1:])[::-1]

    @functools.cached_property
    def numbers(self) -> pl.Series | None:
        if self.raw.dtype == pl.String:
            if not looks_numeric(self.text.drop_nulls()):
                return None
            numbers = parse_numbers(self.raw, self.decimal or weigh_decimals([self.raw])[0])
        elif self.raw.dtype.is_numeric() or self.raw.dtype == pl.Duration:
            numbers = parse_numbers(self.raw, None)
        else:
            return None
        return numbers if numbers.count() else None

    @property
    def is_whole(self) -> bool:
        return self.numbers is not None and bool((self.numbers == self.numbers.round()).all())

    @property
    def is_wordy(self) -> bool:
        """Whether the values are words, not codes."""
        return self.numbers is None and self.share(_WORDS) >= 0.3

    @property
    def is_code(self) -> bool:
        """Whether the values could be ids."""
        return self.is_whole or (self.numbers is None and not self.is_wordy)

    @property
    def uniqueness(self) -> float:
        return len(self.distinct) / max(self.text.count(), 1)

    def share(self, pattern: str) -> float:
        """The share of distinct values that match."""
        return int(self.distinct.str.contains(pattern).sum()) / max(len(self.distinct), 1)


def sample_columns(table: Table, names: Sequence[str]) -> list[Column]:
    """Runs of rows from all over the table, so that neighbours stay together and no period or user is favoured."""
    most = min(SAMPLE_ROWS, SAMPLE_CELLS // len(names))
    kept: list[pl.DataFrame] = []
    seen, stride, run = 0, 1, pl.col("row") // RUN_ROWS
    for chunk in table.chunks(names, peek=True):
        rows = pl.DataFrame({str(number): chunk.raw[name] for number, name in enumerate(names)})
        kept.append(rows.with_columns(row=seen + pl.int_range(rows.height)).filter(run % stride == 0))
        seen += rows.height
        while sum(map(len, kept)) > most:
            stride *= 2
            kept = [each.filter(run % stride == 0) for each in kept]
    if not kept:
        return []
    sample = pl.concat(kept, how="vertical_relaxed")
    return [Column(name, sample[str(number)].alias(""), table.parsing.decimal) for number, name in enumerate(names)]


def determines(keys: np.ndarray, values: np.ndarray, units: np.ndarray | None = None) -> float:
    """How well one row's value follows from the other rows with its key: 1 if always, 0 if no better than by chance.

    With `units`, rows of one unit (such as a user) that agree count once. Too few repeated keys prove nothing.
    """
    rows = pl.DataFrame({"key": keys, "value": values})
    if units is not None:
        rows = rows.with_columns(unit=units).unique()
    rows = rows.filter(pl.len().over("key") > 1)
    groups = rows.group_by("key", "value").len().group_by("key").agg(top=pl.max("len"), size=pl.sum("len"))
    trials = rows.height - groups.height
    if trials < 20:
        return 0.0
    chance = 1 - rows["value"].unique_counts().to_numpy().max() / rows.height
    return max(1 - (rows.height - groups["top"].sum()) / trials / chance, 0.0) if chance else 0.0


def private_share(values: Column, users: Column) -> float:
    """The share of values, by rows, that only one user has."""
    rows = pl.DataFrame({"value": values.codes, "user": users.codes}).filter(pl.col("value") > 0)
    return rows.select((pl.col("user").n_unique().over("value") == 1).mean()).item()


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
