"""Any source of rows, read in chunks, with messages that say where a bad value is."""

import collections
import copy
import difflib
import functools
import logging
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY, MINUTE
from jaxdomain.config.tables import EPOCHS, ROW_ORDER, Parsing
from jaxdomain.errors import InputError
from jaxdomain.ingest.chunks import Chunk, batched, may_exceed, plain, unreadable
from jaxdomain.ingest.names import counted, find_column, fold, listing
from jaxdomain.ingest.numbers import has_plus, is_missing, parse_numbers, parse_vectors, show_vectors
from jaxdomain.ingest.parts import Part, Rows
from jaxdomain.ingest.times import Clock, are_plain, parse_times, parse_times_of_day
from jaxdomain.ingest.values import MAX_TEXT_BYTES, as_text, per_distinct, trim_decimals
from jaxdomain.ingest.zones import without_zone_names, zone_names
from jaxdomain.schema import Field

logger = logging.getLogger(__name__)

CHUNK_ROWS = 500_000
_ENOUGH_ROWS = 100_000


class Table:
    """The parts of one table, and the state of reading them: what was settled, and what was skipped."""

    def __init__(self, name: str, parts: Sequence[Part], parsing: Parsing, section: str) -> None:
        self.name = name
        self.parts = parts
        self.parsing = parsing
        self.section = section
        self.clock: Clock | None = None
        self.time_format = parsing.time_format
        """As in `parsing`, or else one of several formats that read this table alike."""
        self.vectors: Collection[str] = ()
        """The columns that may hold lists."""
        self.impossible_days: Collection[int] = ()
        """The days, counted from 1970, whose rows are unreadable."""
        self.placeholder_ids: Collection[str] = ()
        """The numbers that stand for no user."""
        self._vector_sizes: dict[str, Any] = {}
        self._made: dict[str, list[str]] = {}
        self._skipped: collections.Counter[str] = collections.Counter()
        self._first_skipped: dict[str, str] = {}

    @functools.cached_property
    def columns(self) -> list[str]:
        """Those of the first part, then any that only a later one has."""
        columns = list(self.parts[0].columns)
        for part in self.parts[1:]:
            known = set(map(fold, columns))
            columns += [name for name in part.columns if fold(name) not in known]
        return columns

    def has(self, name: str) -> bool:
        return bool(find_column(name, self.columns))

    def require(self, name: str, remedy: str) -> None:
        for part in self.parts:
            found = find_column(name, part.columns)
            if len(found) > 1:
                raise InputError(f"{part.name} has {len(found)} columns named '{name}'. Rename all but one of them.")
            if not found:
                close = difflib.get_close_matches(name, part.columns, n=1, cutoff=0.75)
                guess = f" Did you mean '{close[0]}'?" if close else ""
                raise InputError(
                    f"Column '{name}' is not in {part.name}, which has: {listing(part.columns)}.{guess} "
                    f"{remedy} {part.hint}".strip()
                )

    def require_time(self, name: str, remedy: str) -> list[str]:
        """The columns that the time comes from. If no column has its name, `chunks` will make one."""
        sources = [name] if self.has(name) else time_sources(name)
        for source in sources:
            self.require(source, remedy)
        if sources != [name]:
            self._made[name] = sources
        return sources

    def chunks(
        self,
        names: Sequence[str],
        size: int = CHUNK_ROWS,
        *,
        peek: bool = False,
        parts: Sequence[Part] | None = None,
        passed: Collection[str] = (),
    ) -> Iterator[Chunk]:
        """The named columns of every part. A `peek` passes over ragged rows in silence.

        Once the caller has added a part's name to `passed`, no more of it is read.
        """
        made = {name: self._made[name] for name in names if name in self._made}
        names = list(dict.fromkeys(source for name in names for source in made.get(name, [name]))) or self.columns[:1]

        def read() -> Iterator[tuple[Part, Rows]]:
            for part in self.parts if parts is None else parts:
                for rows in part.read([find_column(name, part.columns)[0] for name in names], size):
                    for number, problem in () if peek else rows.ragged:
                        self._skip("ragged", 1, f"{part.name}, row {number} {problem}.", "Mend the row")
                    if len(rows.numbers):
                        columns = [plain(*each, part, self.vectors) for each in zip(rows.columns, names, strict=True)]
                        yield part, Rows(columns, rows.numbers)
                    if part.name in passed:
                        break

        first = 0
        for batch in batched(read(), min(size, _ENOUGH_ROWS)):
            chunk = Chunk.of(batch, names, made, first)
            yield chunk
            first += len(chunk.numbers)

    def divide(self, count: int) -> list[Self]:
        """Tables of consecutive parts, to be read apart from each other and then `absorb`ed."""
        tables = []
        size = math.ceil(len(self.parts) / count)
        for start in range(0, len(self.parts), size):
            table = copy.copy(self)
            table.parts = self.parts[start : start + size]
            table._skipped = collections.Counter()
            table._first_skipped = {}
            tables.append(table)
        return tables

    def absorb(self, other: Self) -> None:
        if other.clock is not None:
            self._note_clock(other.clock, other.parts[0].name)
        self._skipped = self._skipped + other._skipped
        self._first_skipped = other._first_skipped | self._first_skipped

    def reject(self, chunk: Chunk, column: str, mask: pl.Series, problem: str, remedy: str = "Mend it") -> None:
        """Stops at the first of these rows, or skips them all if the config says so."""
        bad = mask.fill_null(False).to_numpy() & chunk.keep
        if bad.any():
            self._skip(f"{column} {problem}", int(bad.sum()), f"{chunk.cite(column, bad)} {problem}.", remedy)
            chunk.keep &= ~bad

    def _skip(self, kind: str, count: int, message: str, remedy: str) -> None:
        if not self.parsing.skip_unreadable:
            raise InputError(f"{message} {remedy}, or set {self.section}.skip_unreadable: true to leave such rows out.")
        self._skipped[kind] += count
        self._first_skipped.setdefault(kind, message)

    @property
    def num_skipped(self) -> int:
        return self._skipped.total()

    def report_skipped(self) -> list[str]:
        notes = [
            f"Skipped {counted(count, 'unreadable row')}. The first: {self._first_skipped[kind]}"
            for kind, count in self._skipped.items()
        ]
        for note in notes:
            logger.warning(note)
        return notes

    def texts(self, chunk: Chunk, column: str) -> pl.Series:
        values = as_text(chunk.raw[column])
        if chunk.raw[column].dtype.is_decimal() and self.parsing.trim_decimals:
            values = trim_decimals(values)
        if may_exceed(chunk.raw[column], MAX_TEXT_BYTES):
            too_long = values.str.len_bytes() > MAX_TEXT_BYTES
            self.reject(chunk, column, too_long, f"is over the limit of {MAX_TEXT_BYTES:,} bytes", "Shorten it")
        return values

    def ids(self, chunk: Chunk, column: str, whose: str = "user") -> pl.Series:
        raw = chunk.raw[column]
        values = self.texts(chunk, column)
        self.reject(chunk, column, values.is_null(), f"names no {whose}", "Fill it in")
        if raw.dtype.is_decimal() and self.parsing.trim_decimals and not values.str.contains(r"\.").any():
            chunk.raw[column] = raw.cast(pl.Decimal(38, 0))
        if raw.dtype.is_float():
            rounded = raw.abs() >= (2**24 if raw.dtype == pl.Float32 else 2**53)
        elif raw.dtype == pl.String:
            rounded = values.str.contains(r"^[0-9][.,][0-9]+[eE]\+[0-9]+$")
        else:
            return values
        self.reject(chunk, column, rounded, "is an id that was rounded as a number", "Export the ids as text")
        return values

    def numbers(self, chunk: Chunk, column: str) -> pl.Series:
        raw = chunk.raw[column]
        values = parse_numbers(raw, self.parsing.decimal)
        if values.null_count() > raw.null_count():
            remedy = "Mend it"
            if raw.dtype == pl.String:
                remedy += f", check {self.section}.decimal (now '{self.parsing.decimal or '.'}') and the column's type"
            self.reject(chunk, column, values.is_null() & ~is_missing(raw), "is not a finite number", remedy)
        return values

    def values(self, chunk: Chunk, column: str, field: Field | None) -> pl.Series:
        """The column's values as those of this field, or without one as text."""
        if field is None or field.type in ("category", "text"):
            return self.texts(chunk, column)
        if field.type == "vector":
            return self._vectors(chunk, column)
        numbers = self.numbers(chunk, column)
        if field.type == "amount" and self.parsing.plus_sign == "negative":
            return (-numbers).zip_with(has_plus(chunk.raw[column]), numbers)
        return numbers

    def _vectors(self, chunk: Chunk, column: str) -> pl.Series:
        def rewritten(texts: pl.Series) -> pl.Series:
            vectors = parse_vectors(texts)
            is_sound = vectors.list.eval(pl.element().is_finite().fill_null(False)).list.all()
            return show_vectors(vectors).set(~is_sound.fill_null(False), None)

        texts = self.texts(chunk, column)
        values = per_distinct(texts, rewritten)
        remedy = "Write it like [0.5, -1]"
        is_given = ~is_missing(texts) & (texts != "[]")
        self.reject(chunk, column, values.is_null() & is_given, "is not a list of finite numbers", remedy)
        if self.parsing.decimal != ".":
            is_unclear = texts.str.contains(r"\d,\d") & texts.str.contains(r"\d,?\s+[-+]?\d")
            self.reject(chunk, column, is_unclear, "may have decimal commas", remedy)
        sizes = values.str.count_matches(",", literal=True) + 1
        if sizes.count():
            size = self._vector_sizes.setdefault(column, sizes.drop_nulls().mode().min())
            self.reject(chunk, column, sizes != size, f"does not have {size} numbers, as others do", "Give all as many")
        return values

    def times(self, chunk: Chunk, column: str) -> pl.Series:
        """Int64 microseconds since 1970, null for a static row."""
        raw = chunk.raw[column]
        is_converted = self.parsing.time_zone or self.parsing.time_of_day or self.clock == "zoned"
        if not is_converted and not self.impossible_days and chunk.keep.any() and are_plain(raw):
            self.clock = "naive"
            return raw.to_physical()
        values, clocks = parse_times(raw, self.time_format, self.parsing.time_zone, self._times_of_day(chunk, column))
        self._reject_rounded_times(chunk, column)
        if values.has_nulls():
            self._reject_unread_times(chunk, column, values.is_null())
        if self.impossible_days:
            is_impossible = (values // DAY).is_in(list(self.impossible_days))
            self.reject(chunk, column, is_impossible, "lies years from the rest, so it is a slip or an unknown time")
        for clock in clocks.filter(pl.Series(chunk.keep) & values.is_not_null()).unique(maintain_order=True):
            self._note_clock(clock, chunk.cite(column, (clocks == clock).fill_null(False)))
        return values

    def _reject_rounded_times(self, chunk: Chunk, column: str) -> None:
        raw = chunk.raw[column]
        if raw.dtype == pl.Float32:
            unit = EPOCHS.get(self.time_format or "", DAY)
            is_exact = (raw.abs() < 2**24) & (raw == raw.round()).all()
            is_coarse = pl.Series(np.spacing(raw.abs().fill_null(0).to_numpy()) > MINUTE / unit)
            problem = "is a time that float32 has rounded by minutes, so events may be out of order"
            self.reject(chunk, column, is_coarse & ~is_exact, problem, "Export the times in 64 bits")
        if getattr(raw.dtype, "time_unit", None) == "ns":
            clipped = ~raw.to_physical().is_between(-(2**63) + 1000, 2**63 - 1000)
            self.reject(chunk, column, clipped, "stands for a time beyond the years 1677 to 2262 that its type holds")

    def _reject_unread_times(self, chunk: Chunk, column: str, is_unread: pl.Series) -> None:
        """Rejects them, each for its own cause."""
        raw = chunk.raw[column]
        text = as_text(raw)
        keys = self.section
        if zone := self.parsing.time_zone:
            is_skipped = is_unread & parse_times(raw, self.time_format, None)[0].is_not_null()
            cited = self.parsing.time_of_day or column
            self.reject(chunk, cited, is_skipped, f"does not exist in {zone}", f"Check {keys}.time_zone")

        pattern = self.time_format and self.time_format.replace("%Z", "%-Z")
        local, _ = parse_times(text if "%-Z" in (pattern or "") else without_zone_names(text), pattern, None)
        is_named = is_unread & local.is_not_null() & zone_names(text).is_not_null()
        problem = f"names a zone that is not {zone}" if zone else "names a zone that is unknown or has several meanings"
        remedy = f"Set {keys}.time_zone to the zone that is meant, such as America/Chicago or Asia/Kolkata"
        self.reject(chunk, column, is_named, problem, remedy)

        setting = f"(now {self.time_format})" if self.time_format else "to a pattern such as '%d.%m.%Y %Hh%M'"
        remedy = f"Mend it, set {keys}.time_format {setting}"
        self.reject(chunk, column, is_unread & text.is_not_null(), "is not a time", remedy)

        if not self.parsing.static_rows:
            remedy = "Fill it in"
            if keys.startswith("events"):
                remedy += f", set {keys}.time to a complete column"
                remedy += f", set {keys}.static_rows: true if such rows are standing facts of a user"
            self.reject(chunk, column, text.is_null(), "gives no time", remedy)

    def _note_clock(self, clock: Clock, place: str) -> None:
        if {clock, self.clock} == {"naive", "zoned"}:
            raise InputError(
                f"{place} has {'a' if clock == 'zoned' else 'no'} time zone, unlike the times before it. "
                f"Set {self.section}.time_zone to the zone of the times that have none."
            )
        self.clock = clock if self.clock in (None, "epoch") else self.clock

    def time_type(self, chunk: Chunk, column: str) -> pl.DataType | None:
        """The type in which to write these times back, so that they join to the table that they came from."""
        given = chunk.raw[column].dtype
        return given if getattr(given, "time_zone", None) or self.parsing.time_zone is None else None

    def _times_of_day(self, chunk: Chunk, date_column: str) -> pl.Series | None:
        """The microseconds that the config's `time_of_day` column adds to each date."""
        if (column := self.parsing.time_of_day) is None:
            return None
        timed = parse_times(chunk.raw[date_column], self.time_format, None)[0] % DAY != 0
        self.reject(chunk, date_column, timed, "has a time of day already", f"Set {self.section}.time_of_day to ''")
        values = parse_times_of_day(chunk.raw[column])
        needed = as_text(chunk.raw[date_column]).is_not_null() if self.parsing.static_rows else True
        self.reject(chunk, column, values.is_null() & needed, "is not a time of day", "Write it like 18:30")
        return values.fill_null(0)

    def unusable(self, names: Sequence[str]) -> dict[str, str]:
        """Those of these columns that cannot be read, judging by the start of the table, and what they hold."""
        positions = [find_column(name, self.columns)[0] for name in names]
        rows = next(self.parts[0].read(positions, 1000), None) if names else None
        problems = zip(names, map(unreadable, rows.columns), strict=True) if rows else ()
        return {name: problem for name, problem in problems if problem}


def time_sources(name: str) -> list[str]:
    """The columns of a time such as `Year+Month+Day`."""
    return [] if name == ROW_ORDER else [each.strip() for each in name.split("+")]
