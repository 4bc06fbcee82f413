"""Workbooks."""

import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import fastexcel
import numpy as np
import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.ingest.header import HEAD_ROWS, count_named, filled, find_header, name_columns, no_header_error
from jaxdomain.ingest.names import listing
from jaxdomain.ingest.parts import File, Part, Rows, empty_error


def open_workbook(file: File, wanted: Sequence[str]) -> Part:
    try:
        book = fastexcel.read_excel(pathlib.Path(file.path).read_bytes())  # given a path, it trusts the ending
        sheet, head = _choose_sheet(file, book, wanted)
        given = file.parsing.columns
        header = find_header(head, wanted, given)
        if header is None and not given:
            raise no_header_error(file, head)
        skip = 0 if header is None else header + 1
        frame = _load(book, sheet, skip_rows=skip, schema_sample_rows=None)
    except fastexcel.FastExcelError as error:
        reason = str(error).splitlines()[0]
        raise InputError(
            f"Cannot read {file.name} as a workbook: {reason}. Save it again as .xlsx or .csv, or if it is an archive, "
            "unpack it."
        ) from error
    names = list(given or ()) if header is None else name_columns(head[header], frame.width)
    if len(names) != frame.width:
        raise InputError(f"events.columns has {len(names)} names, but {file.name} has {frame.width} columns.")
    used = frame.select(pl.any_horizontal(pl.all().cast(pl.String).str.strip_chars() != "")).to_series()
    used = used.fill_null(False)
    frame = frame.filter(used)
    numbers = skip + 1 + np.flatnonzero(used)

    def read(positions: list[int], _: int) -> Iterator[Rows]:
        yield Rows([frame.to_series(position) for position in positions], numbers)

    return Part(file.name, names, read, typed=False)


def _load(book: fastexcel.ExcelReader, sheet: str, **options: Any) -> pl.DataFrame:
    return pl.DataFrame(book.load_sheet(sheet, header_row=None, **options))


def _choose_sheet(file: File, book: fastexcel.ExcelReader, wanted: Sequence[str]) -> tuple[str, list[list[str]]]:
    """The config's sheet, or the only one that has the wanted columns, with its first rows as text."""
    asked = file.parsing.sheet
    key = f"{file.section}.sheet"
    if asked is not None and asked not in book.sheet_names:
        raise InputError(f"{file.name} has no sheet '{asked}'. Set {key} to one of: {listing(book.sheet_names)}.")
    heads = {}
    for sheet in book.sheet_names if asked is None else [asked]:
        frame = _load(book, sheet, skip_rows=0, n_rows=HEAD_ROWS, dtypes="string")
        rows = [[cell or "" for cell in row] for row in frame.rows()]
        if any(map(filled, rows)):
            heads[sheet] = rows
    if not heads:
        raise empty_error(file.name)
    named = {sheet: max(count_named(row, wanted) for row in rows) for sheet, rows in heads.items()}
    best = [sheet for sheet in heads if named[sheet] == max(named.values())]
    if len(best) > 1:
        raise InputError(f"{file.name} has several sheets. Set {key} to one of: {listing(best)}.")
    return best[0], heads[best[0]]
