"""Splitting lines of delimited text into cells."""

import csv
import dataclasses
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import polars as pl

from jaxdomain.ingest.values import MAX_TEXT_BYTES

ESCAPED_QUOTE = '\\"'
_MARK = "\x1f"  # stands in for a separator of several characters


class Row(NamedTuple):
    line: int
    """Where it starts among the lines that were split, from 0."""
    cells: list[str]
    problem: str = ""
    """Why it could not be split. It then has no cells."""


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How a file marks its cells."""

    separator: str
    quotes: Literal["doubled", "backslash", "none"] | None
    """None is read as `doubled`, but a row that speaks against it has a problem."""
    quotes_key: str
    """The config key of `quotes`, for messages."""

    def split_flawless(self, lines: list[str], width: int, positions: list[int]) -> list[pl.Series] | None:
        """The columns at these positions, or None unless each line is plainly a row of `width` cells.

        Polars is many times faster than `split`, but pads short rows and misreads stray quotes.
        """
        if len(self.separator.encode()) > 1:
            return None
        if self.quotes == "backslash":
            lines = list(map(_double_quotes, lines))
        block = "".join(lines)
        text = pl.Series(lines)
        separator = rf"\x{ord(self.separator):02x}"
        if not text.str.contains(rf'[^\s"{separator}]').all():
            return None
        quote = None if self.quotes == "none" else '"'
        if quote and quote in block:
            cell = rf'(?:"(?:[^"\n]|"")*"|[^"{separator}\n]*)'
            if not text.str.contains(rf"^{cell}(?:{separator}{cell})*\n?$").all():
                return None
            text = text.str.replace_all('"[^"]*"', "")
        if (text.str.count_matches(self.separator, literal=True) != width - 1).any():
            return None
        schema = dict.fromkeys(map(str, range(width)), pl.String)
        content = io.BytesIO(block.encode())
        frame = pl.scan_csv(content, has_header=False, separator=self.separator, quote_char=quote, schema=schema)
        frame = frame.select(pl.nth(position).alias(str(number)) for number, position in enumerate(positions))
        return frame.collect().get_columns()

    def split(self, lines: list[str], more: Iterable[str] = ()) -> Iterator[Row]:
        """The rows that start in these lines. `lines` grows from `more` while a quoted cell runs on."""
        feed = _Feed(lines, iter(more))
        rows = self._read(feed, strict=True)
        start = 0
        while start < len(lines):
            feed.place = start
            try:
                row = Row(start, next(rows))
            except csv.Error:
                yield self._split_alone(start, lines[start : feed.place])
                start += 1
                rows = self._read(feed, strict=True)
                continue
            if self.quotes is None and feed.place > start + 1 and self._are_rows(lines[start : feed.place]):
                problem = (
                    f"has a quote that would join {feed.place - start:,} lines, which look like rows, into one. Set "
                    f"{self.quotes_key} to none if the file quotes no cell, or to doubled if they are one row"
                )
                yield Row(start, [], problem)
                start += 1
            else:
                yield row
                start = feed.place

    def _read(self, lines: Iterable[str], strict: bool) -> Iterator[list[str]]:
        if self.quotes == "backslash":
            lines = map(_double_quotes, lines)
        delimiter = self.separator if len(self.separator) == 1 else _MARK
        if delimiter == _MARK:
            lines = (line.replace(self.separator, _MARK) for line in lines)
        quote = None if self.quotes == "none" else '"'
        rows = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=strict)
        if delimiter == _MARK:
            return ([cell.replace(_MARK, self.separator) for cell in cells] for cells in rows)
        return rows

    def _split_alone(self, number: int, lines: Sequence[str]) -> Row:
        """Splits the first of some lines that break the rules. It is harmless if its quotes pair up, as in `"a" ,b`."""
        line = lines[0]
        if self.quotes is None and ESCAPED_QUOTE in "".join(lines):
            return Row(
                number, [], f"has a backslash before a quote. If that escapes it, set {self.quotes_key}: backslash"
            )
        if len(line) >= csv.field_size_limit():
            return Row(number, [], f"has a value over {MAX_TEXT_BYTES:,} bytes")
        if line.count('"') % 2:
            problem = f"has a quote that is not closed. If the file quotes no cell, set {self.quotes_key}: none"
            return Row(number, [], problem)
        return Row(number, next(self._read([line], strict=False)))

    def _are_rows(self, lines: Sequence[str]) -> bool:
        """Whether most of the lines that a quoted cell runs on into would be rows like its first, but for the quote."""
        first, *rest = (line.split(self.separator) for line in lines)
        return len(first) > 1 and 2 * sum(_are_alike(first, cells) for cells in rest) >= len(rest)


class _Feed:
    """The lines from `place` on, which may be set back."""

    def __init__(self, lines: list[str], more: Iterator[str]) -> None:
        self.place = 0
        self._lines = lines
        self._more = more

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if self.place == len(self._lines):
            self._lines.append(next(self._more))
        self.place += 1
        return self._lines[self.place - 1]


def _double_quotes(line: str) -> str:
    """Rewrites the escapes of Spark and MySQL as most programs write them."""
    if '"' not in line:
        return line
    return re.sub(r'\\(["\\])', lambda escape: '""' if escape[1] == '"' else "\\", line)


def _are_alike(cells: Sequence[str], others: Sequence[str]) -> bool:
    """Whether two rows have a long number, such as a time, spelled alike in one column, or half of their cells."""
    if len(cells) != len(others):
        return False
    alike = [cell for cell, other in zip(cells, others, strict=True) if _shape(cell) == _shape(other)]
    most_digits = max((sum(map(str.isdigit, cell)) for cell in alike), default=0)
    return most_digits >= 6 or (most_digits > 0 and 2 * len(alike) >= len(cells))


def _shape(cell: str) -> str:
    """A cell with 9 for each number and a for each run of words."""
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+(?:\s+[^\W\d]+)*", "a", cell.strip()))
