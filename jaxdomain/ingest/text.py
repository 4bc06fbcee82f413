"""Delimited text: its layout is found from its first lines, and it is read in blocks."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.ingest.cells import ESCAPED_QUOTE, Dialect, Row
from jaxdomain.ingest.header import (
    HEAD_ROWS,
    count_named,
    filled,
    find_header,
    name_columns,
    no_header_error,
    usual_width,
)
from jaxdomain.ingest.names import counted, quote
from jaxdomain.ingest.parts import File, Part, Rows, block_chars, empty_error

logger = logging.getLogger(__name__)

SEPARATORS = (",", ";", "\t", "|")


@dataclasses.dataclass(frozen=True)
class _Layout:
    dialect: Dialect
    names: list[str]
    skip: int
    """The lines above the first row of values."""


@dataclasses.dataclass(frozen=True)
class _Head:
    """The start of a file, split in one dialect."""

    dialect: Dialect
    rows: list[list[str]]
    starts: list[int]
    """The line at which each row starts, and the one after the last."""
    header: int | None
    num_named: int
    """How many of the wanted columns the header names."""
    fits: bool
    """Whether it has several named columns, or as many columns as the config names."""

    @classmethod
    def of(cls, lines: list[str], dialect: Dialect, wanted: Sequence[str], given: Sequence[str] | None) -> Self:
        """`given` are the config's names for all the columns."""
        split = list(dialect.split(lines))
        rows = [row.cells for row in split]
        header = find_header(rows, wanted, given)
        names = [] if header is None else rows[header]
        return cls(
            dialect=dialect,
            rows=rows,
            starts=[*(row.line for row in split), len(lines)],
            header=header,
            num_named=count_named(names, given or wanted),
            fits=usual_width(rows) == len(given) if given else filled(names) > 1,
        )

    def merit(self) -> tuple[int, bool, int]:
        width = usual_width(self.rows)
        return self.num_named, self.fits, (width - 1) * sum(len(row) == width for row in self.rows)


def open_delimited(file: File, wanted: Sequence[str]) -> Part:
    with file.open() as stream:
        lines = list(itertools.islice(stream, HEAD_ROWS))
    if not any(line.strip() for line in lines):
        raise empty_error(file.name)
    layout = _find_layout(file, _choose_dialect(file, lines, wanted))

    def read(positions: list[int], size: int) -> Iterator[Rows]:
        return _read(file, layout, positions, size)

    return Part(file.name, layout.names, read, layout.dialect.separator, typed=False, hint=_hint(file, layout))


def _hint(file: File, layout: _Layout) -> str:
    hints = []
    names = "".join(layout.names)
    if not (names.isascii() and names.isprintable()):
        hints.append(f"If the names look garbled, check {file.section}.encoding.")
    if file.parsing.separator is not None or len(layout.names) == 1:
        hints.append(f"It was split at {layout.dialect.separator!r}; if that is wrong, set {file.section}.separator.")
    return " ".join(hints)


def _choose_dialect(file: File, lines: list[str], wanted: Sequence[str]) -> _Head:
    """Tries each dialect, and takes the one under which there is a header and rows that fit it."""
    styles = [file.parsing.quotes]
    if file.parsing.quotes is None and any(ESCAPED_QUOTE in line for line in lines):
        styles.append("backslash")

    def split_at(separators: Sequence[str]) -> list[_Head]:
        dialects = (Dialect(each, style, f"{file.section}.quotes") for each in separators for style in styles)
        return [_Head.of(lines, dialect, wanted, file.parsing.columns) for dialect in dialects]

    if file.parsing.separator is None:
        return max(split_at(SEPARATORS), key=_Head.merit)
    heads = split_at([file.parsing.separator])
    if not heads[0].num_named:  # a model keeps the separator of its training files, and a header may prove another
        heads += [head for head in split_at(SEPARATORS) if head.num_named > 1]
    return max(heads, key=_Head.merit)


def _find_layout(file: File, head: _Head) -> _Layout:
    if head.header is None:
        return _layout_without_header(file, head)
    if above := sum(1 for row in head.rows[: head.header] if filled(row)):
        line = head.starts[head.header] + 1
        logger.info("%s: the header is in row %d; passed over %d rows above it.", file.name, line, above)
    header, *body = head.rows[head.header :]
    return _Layout(head.dialect, name_columns(header, _width(header, body)), head.starts[head.header + 1])


def _layout_without_header(file: File, head: _Head) -> _Layout:
    given = file.parsing.columns
    if given is None:
        raise no_header_error(file, head.rows)
    if usual_width(head.rows) != len(given):
        raise InputError(
            f"events.columns has {len(given)} names, but {file.name} has {usual_width(head.rows)} columns when it is "
            f"split at {head.dialect.separator!r}. Name every column, or set events.separator."
        )
    return _Layout(head.dialect, list(given), skip=0)


def _width(header: list[str], body: list[list[str]]) -> int:
    """The header's width, unless most rows differ from it only in the separators that they, or it, end in."""
    width = usual_width(body)
    usual = [row for row in body if len(row) == width]
    mostly_fits = 2 * sum(len(row) == len(header) for row in body) >= len(usual)
    differs_in_content = any(filled(row[min(width, len(header)) :]) for row in [header, *usual])
    return len(header) if mostly_fits or differs_in_content else width


def _read(file: File, layout: _Layout, positions: list[int], size: int) -> Iterator[Rows]:
    with file.open() as stream:
        first = 1 + len(list(itertools.islice(stream, layout.skip)))
        if file.parsing.join_continued_rows:
            rows = _join_continued(layout.dialect.split(stream.readlines()), layout)
            yield _to_columns(rows, first, file, layout, positions)
            return
        while lines := stream.readlines(block_chars(size)):
            columns = layout.dialect.split_flawless(lines, len(layout.names), positions)
            if columns is None:
                yield _to_columns(layout.dialect.split(lines, more=stream), first, file, layout, positions)
            else:
                yield Rows(columns, first + np.arange(len(lines)))
            first += len(lines)


def _continues(cells: list[str], layout: _Layout) -> bool:
    return 0 < len(cells) <= len(layout.names) and not cells[0].strip() and filled(cells) > 0


def _join_continued(rows: Iterable[Row], layout: _Layout) -> list[Row]:
    joined: list[Row] = []
    for row in rows:
        above = joined[-1].cells if joined else []
        if above and _continues(row.cells, layout):
            pairs = itertools.zip_longest(above, row.cells, fillvalue="")
            above[:] = [f"{old.strip()} {new.strip()}".strip() for old, new in pairs]
        elif row.problem or filled(row.cells):
            joined.append(row)
    return joined


def _to_columns(rows: Iterable[Row], first: int, file: File, layout: _Layout, positions: list[int]) -> Rows:
    """The rows' cells at these positions. `first` is the number in the file of the first line that was split."""
    width = len(layout.names)
    sound: list[Row] = []
    ragged: list[tuple[int, str]] = []
    for row in rows:
        if row.problem:
            ragged.append((first + row.line, row.problem))
        elif not "".join(row.cells).strip():
            continue
        elif len(row.cells) == width:
            sound.append(row)
        else:
            shown = quote(layout.dialect.separator.join(row.cells))
            problem = f"has {counted(len(row.cells), 'cell')}, not {width}: {shown}"
            if file.section == "events" and _continues(row.cells, layout):
                problem += ". If it continues the row above, set events.join_continued_rows: true"
            ragged.append((first + row.line, problem))
    columns = [pl.Series([row.cells[position] or None for row in sound], dtype=pl.String) for position in positions]
    return Rows(columns, first + np.array([row.line for row in sound], np.int64), ragged)
