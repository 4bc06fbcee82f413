"""Delimited text, read in blocks."""

import contextlib
import csv
import dataclasses
import gzip
import io
import itertools
import logging
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np
import polars as pl

from jaxdomain.config.tables import Parsing
from jaxdomain.errors import InputError
from jaxdomain.tables.header import HEAD_ROWS, count_named, filled, find_header, name_columns, no_header, usual_width
from jaxdomain.tables.table import Part, Rows, quote
from jaxdomain.tables.values import MAX_TEXT_BYTES

logger = logging.getLogger(__name__)

BLOCK_CHARS = 1 << 24
SEPARATORS = (",", ";", "\t", "|")


@dataclasses.dataclass(frozen=True)
class File:
    """A local file, and what to call it and its config keys in messages."""

    path: os.PathLike[str]
    name: str
    parsing: Parsing
    section: str

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[str]]:
        opener = gzip.open if self.name.lower().endswith(".gz") else open
        encoding = self.parsing.encoding
        try:
            with opener(self.path, "rt", encoding="utf-8-sig" if encoding == "utf-8" else encoding) as stream:
                yield stream
        except UnicodeError as error:
            raise InputError(
                f"{self.name} is not {encoding} text ({error}). Set {self.section}.encoding to what it was saved in, "
                "such as cp1252 (Western Windows), cp1250, latin-1 or utf-16."
            ) from None
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"Cannot read {self.name}: {error}. Check that the file is complete.") from error


@dataclasses.dataclass(frozen=True)
class _Layout:
    separator: str
    names: list[str]
    skip: int
    """The lines above the first row of values."""


def open_delimited(file: File, wanted: Sequence[str]) -> Part:
    with file.open() as stream:
        head = [line.lstrip("\ufeff") for line in itertools.islice(stream, HEAD_ROWS)]
    if not any(line.strip() for line in head):
        raise InputError(f"{file.name} is empty. Check that it is the right file, and a complete one.")
    if "\0" in head[0]:
        raise InputError(f"{file.name} is not text, or is in utf-16. If it is, set {file.section}.encoding: utf-16.")
    layout = _find_layout(file, head, wanted)
    hint = ""
    if file.parsing.separator is not None or len(layout.names) == 1:
        hint = f"It was split at {layout.separator!r}; if that is wrong, set {file.section}.separator."
    elif not "".join(layout.names).isascii():
        hint = f"If the names look garbled, check {file.section}.encoding."
    return Part(
        file.name, layout.names, lambda positions, _: _read(file, layout, positions), layout.separator, False, hint
    )


def _find_layout(file: File, head: list[str], wanted: Sequence[str]) -> _Layout:
    """Tries each separator, and takes the one under which there is a header and rows that fit it."""
    given = file.parsing.columns

    def attempt(separator: str) -> tuple[tuple[int, ...], str, list[int], list[list[str]], int | None]:
        records = list(_records(head, iter(()), separator))
        rows = [cells or [] for _, cells in records]
        header, width = find_header(rows, given or wanted), usual_width(rows)
        if given and header is not None and count_named(rows[header], given) < len(set(given)):
            header = None
        named = 0 if header is None else count_named(rows[header], given or wanted)
        fits = width == len(given) if given else header is not None and filled(rows[header]) > 1
        score = (named, fits, (width - 1) * sum(len(row) == width for row in rows))
        return score, separator, [*(line for line, _ in records), len(head)], rows, header

    attempts = [attempt(file.parsing.separator)] if file.parsing.separator else []
    if not attempts:
        attempts = list(map(attempt, SEPARATORS))
    elif attempts[0][0][0] == 0:  # a model keeps the separator of its training files, and a header may prove another
        attempts += [each for each in map(attempt, SEPARATORS) if each[0][0] > 1]
    _, separator, lines, rows, header = max(attempts, key=lambda each: each[0])
    if header is None:
        if given is None:
            raise InputError(no_header(file.name, file.section, next((row for row in rows if filled(row)), [])))
        if usual_width(rows) != len(given):
            raise InputError(
                f"events.columns has {len(given)} names, but {file.name} has {usual_width(rows)} columns when it is "
                f"split at {separator!r}. Name every column, or set events.separator."
            )
        return _Layout(separator, list(given), 0)
    if above := sum(1 for row in rows[:header] if filled(row)):
        logger.info("%s: the header is in row %d; passed over %d rows above it.", file.name, lines[header] + 1, above)
    # The header or the rows may end in separators that the other lacks.
    cells, body = rows[header], rows[header + 1 :]
    width = usual_width(body)
    usual, fitting = ([row for row in body if len(row) == each] for each in (width, len(cells)))
    if 2 * len(fitting) >= len(usual) or any(filled(row[min(width, len(cells)) :]) for row in [cells, *usual]):
        width = len(cells)
    return _Layout(separator, name_columns(cells, width), lines[header + 1])


def _read(file: File, layout: _Layout, positions: list[int]) -> Iterator[Rows]:
    joining = file.parsing.join_continued_rows
    with file.open() as stream:
        first = 1 + len(list(itertools.islice(stream, layout.skip)))
        while lines := stream.readlines(-1 if joining else BLOCK_CHARS):
            columns = None if joining else _split_regular(lines, layout, positions)
            if columns is None:
                records = _records(lines, stream, layout.separator)
                yield _split_irregular(_join(records, layout) if joining else records, first, file, layout, positions)
            else:
                yield Rows(columns, first + np.arange(len(lines)))
            first += len(lines)


def _split_regular(lines: list[str], layout: _Layout, positions: list[int]) -> list[pl.Series] | None:
    """Polars is many times faster, but pads short rows and misreads stray quotes, so it gets only flawless blocks."""
    block, text, width = "".join(lines), pl.Series(lines), len(layout.names)
    separator = rf"\x{ord(layout.separator):02x}"
    if not text.str.contains(rf'[^\s"{separator}]').all():
        return None
    if '"' in block:
        cell = rf'(?:"(?:[^"\n]|"")*"|[^"{separator}\n]*)'
        if not text.str.contains(rf"^{cell}(?:{separator}{cell})*\n?$").all():
            return None
        text = text.str.replace_all('"[^"]*"', "")
    if (text.str.count_matches(layout.separator, literal=True) != width - 1).any():
        return None
    schema = dict.fromkeys(map(str, range(width)), pl.String)
    frame = pl.scan_csv(io.BytesIO(block.encode()), has_header=False, separator=layout.separator, schema=schema)
    frame = frame.select(pl.nth(position).alias(str(number)) for number, position in enumerate(positions))
    return frame.collect().get_columns()


Records = Iterable[tuple[int, list[str] | None]]


def _records(lines: list[str], more: Iterator[str], separator: str) -> Records:
    """Each row's first line and its cells, or None. `lines` grows from `more` while a quoted cell runs on."""

    def feed(start: int) -> Iterator[str]:
        yield from itertools.islice(lines, start, None)
        for line in more:
            lines.append(line)
            yield line

    at = 0
    while at < len(lines):
        start, reader = at, csv.reader(feed(at), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            while at < len(lines):
                yield at, next(reader)
                at = start + reader.line_num
        except csv.Error:  # as from a space after a closing quote, which is harmless
            closed = lines[at].count('"') % 2 == 0 and len(lines[at]) < csv.field_size_limit()
            yield at, next(csv.reader([lines[at]], delimiter=separator, skipinitialspace=True)) if closed else None
            at += 1


def _continues(cells: list[str] | None, layout: _Layout) -> bool:
    return cells is not None and 0 < len(cells) <= len(layout.names) and not cells[0].strip() and filled(cells) > 0


def _join(records: Records, layout: _Layout) -> Records:
    joined: list[tuple[int, list[str] | None]] = []
    for line, cells in records:
        if cells and _continues(cells, layout) and joined and (above := joined[-1][1]):
            pairs = itertools.zip_longest(above, cells, fillvalue="")
            above[:] = [f"{old.strip()} {new.strip()}".strip() for old, new in pairs]
        elif cells is None or filled(cells):
            joined.append((line, cells))
    return joined


def _split_irregular(records: Records, first: int, file: File, layout: _Layout, positions: list[int]) -> Rows:
    rows, numbers, ragged, width = [], [], [], len(layout.names)
    for line, cells in records:
        if cells is None:
            ragged.append((first + line, f"has a quote that is not closed, or a value over {MAX_TEXT_BYTES:,} bytes"))
        elif not "".join(cells).strip():
            continue
        elif len(cells) == width:
            rows.append(cells)
            numbers.append(first + line)
        else:
            problem = (
                f"has {len(cells)} cell{'s' * (len(cells) > 1)}, not {width}: {quote(layout.separator.join(cells))}"
            )
            if file.section == "events" and _continues(cells, layout):
                problem += ". If it continues the row above, set events.join_continued_rows: true"
            ragged.append((first + line, problem))
    columns = [pl.Series([row[position] or None for row in rows], dtype=pl.String) for position in positions]
    return Rows(columns, np.array(numbers, np.int64), ragged)
