"""A sample of a table's columns, and what each says of itself."""

import collections
import dataclasses
import enum
import functools
import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from jaxdomain.config.tables import EPOCHS, ORDERS, Parsing
from jaxdomain.drafting import words
from jaxdomain.ingest.dates import weigh_formats
from jaxdomain.ingest.names import find_column, listing, quote
from jaxdomain.ingest.numbers import looks_numeric, parse_numbers, weigh_decimals
from jaxdomain.ingest.parts import empty_error
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.times import DAY_AND_CLOCK, parse_times, parse_times_of_day
from jaxdomain.ingest.values import as_text, index_in, trim_decimals
from jaxdomain.ingest.zones import without_zone_names

SAMPLE_CELLS = 4_000_000
SAMPLE_ROWS = 250_000
RUN_ROWS = 200

# Letters and a space, one long word, a host name or path, or a script that has no spaces.
_WORDS = r"\pL.*\s|\s.*\pL|^\pL{5,}\W*$|\pL\.\pL|^/\pL|[\p{Han}\p{Thai}]"


class TimeEvidence(enum.IntEnum):
    """How much speaks for a column's holding times."""

    NONE = 0
    NAME = 1
    """It holds numbers, and is named like a time."""
    NAME_AND_SIZE = 2
    """They are also of the size of a count since 1970, or of a compact date."""
    DATES = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """The sampled values of one column."""

    name: str
    raw: pl.Series
    parsing: Parsing = dataclasses.field(default_factory=Parsing)

    def is_called(self, names: str) -> bool:
        """Whether one of these words is in the name, as `id` is in `RecordID` and `record_id` but not in `paid`."""
        return not self.words.isdisjoint(names.split())

    def is_named_after(self, name: str) -> bool:
        """Whether its name has all the longer words of another, as `fraud_reason` has those of `is_fraud`."""
        telling = {word for word in _words_of(name) if len(word) > 3}
        return bool(telling) and telling <= self.words

    @functools.cached_property
    def words(self) -> frozenset[str]:
        return _words_of(self.name)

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
            numbers = parse_numbers(self.raw, self.parsing.decimal or weigh_decimals([self.raw])[0])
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

    @property
    def filled_share(self) -> float:
        return self.text.count() / len(self.text)

    @property
    def examples(self) -> str:
        return ", ".join(quote(value[:30]) for value in self.distinct[:2])

    @property
    def holds_times(self) -> bool:
        return self.time_evidence > TimeEvidence.NAME

    @functools.cached_property
    def holds_times_of_day(self) -> bool:
        some = self.distinct.head(500)
        return parse_times_of_day(some).count() > 0.9 * len(some)

    @functools.cached_property
    def time_evidence(self) -> TimeEvidence:
        if isinstance(self.raw.dtype, pl.Date | pl.Datetime):
            return TimeEvidence.DATES if self.raw.count() and not self.holds_times_of_day else TimeEvidence.NONE
        text = self.text.drop_nulls()
        text = text.gather_every(len(text) // 500 + 1)
        if text.is_empty() or self.raw.dtype.is_temporal():
            return TimeEvidence.NONE
        if text.cast(pl.Float64, strict=False).count() < len(text) / 2:
            if text.str.contains(DAY_AND_CLOCK).all() and self.is_called(words.TIME):
                return TimeEvidence.NAME
            return TimeEvidence.DATES if _are_dates(text, self.parsing.time_format) else TimeEvidence.NONE
        if not self.is_called(words.TIME) or self.is_called(words.ID):
            return TimeEvidence.NONE
        if weigh_formats(text.unique()) != list(EPOCHS):
            return TimeEvidence.NAME_AND_SIZE
        return TimeEvidence.NONE if self._goes_round() else TimeEvidence.NAME

    def _goes_round(self) -> bool:
        """Whether it is named like a number that starts again, as a day of the week does, or like a gap."""
        num_units = sum(self.is_called(unit) for unit in ("hour", "day", "week", "month"))
        is_gap = self.is_called("since") and self.is_called("prior last prev previous")
        return num_units > 1 or is_gap or self.is_called("dow weekday")

    def share(self, pattern: str) -> float:
        """The share of distinct values that match."""
        return int(self.distinct.str.contains(pattern).sum()) / max(len(self.distinct), 1)


def _words_of(name: str) -> frozenset[str]:
    """The words of a name in lower case, each also without a plural's s."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    spaced = re.sub(r"(?<=[a-z]{4})(?<!val)(?<!pa)(?<!qu)id\b", " id", spaced)  # as in userid, but not in prepaid
    found = re.findall(r"[^\W\d_]+", spaced)
    return frozenset([*found, *(word.removesuffix("s") for word in found)])


def _are_dates(text: pl.Series, time_format: str | None) -> bool:
    """Whether half of the texts read as times, whatever zone they name."""
    if not text.str.contains(r"\d.*\d").any():
        return False
    if time_format and parse_times(text, time_format.replace("%Z", "%-Z"), None)[0].count() >= len(text) / 2:
        return True
    local = without_zone_names(text)
    return any(parse_times(local, order, None)[0].count() >= len(text) / 2 for order in ORDERS)


def column_named(columns: Sequence[Column], name: str | None) -> Column | None:
    found = [] if name is None else find_column(name, [column.name for column in columns])
    return columns[found[0]] if found else None


def readable_columns(table: Table) -> tuple[list[str], dict[str, str]]:
    """The columns that every file has once and that can be read, and what is wrong with each of the others."""
    problems = {}
    for name, count in collections.Counter(table.columns).items():
        if count > 1:
            problems[name] = f"{count} columns have this name"
        elif lacking := [part.name for part in table.parts if len(find_column(name, part.columns)) != 1]:
            problems[name] = f"not in {listing(lacking, 1)}"
    problems |= table.unusable([name for name in table.columns if name not in problems])
    return [name for name in table.columns if name not in problems], problems


def sample_columns(table: Table, names: Sequence[str]) -> list[Column]:
    """Runs of rows from all over the table, so that neighbours stay together and no period or user is favoured."""
    if not names:
        raise empty_error(table.name, "has no column that can be read")
    most = min(SAMPLE_ROWS, SAMPLE_CELLS // len(names))
    run = pl.col("row") // RUN_ROWS
    stride = 1
    kept: list[pl.DataFrame] = []
    for chunk in table.chunks(names, peek=True):
        rows = pl.DataFrame({str(number): chunk.raw[name] for number, name in enumerate(names)})
        kept.append(rows.with_columns(row=chunk.rows).filter(run % stride == 0))
        while sum(map(len, kept)) > most:
            stride *= 2
            kept = [each.filter(run % stride == 0) for each in kept]
    if not kept:
        next(table.chunks(names), None)  # says why, if there are rows and none can be split
        raise empty_error(table.name, "has no rows")
    sample = pl.concat(kept, how="vertical_relaxed")
    return [Column(name, sample[str(number)].alias(""), table.parsing) for number, name in enumerate(names)]


def other_causes(table: Table) -> str:
    """What else may be wrong if a column is not found, to follow a message."""
    if nested := [name for name, problem in table.unusable(table.columns).items() if "lists" in problem]:
        return f" If the events are in the lists of '{nested[0]}', flatten the file to a row for each event."
    if table.parts[0].separator is None:
        return ""
    return " If those are values and not names, the file has no header: name its columns in events.columns."
