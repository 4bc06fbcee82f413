"""Settling a table's decimal mark and date order from its values. What they leave open is refused, not guessed."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from jaxdomain.config.tables import EPOCHS
from jaxdomain.errors import InputError
from jaxdomain.ingest.chunks import Chunk
from jaxdomain.ingest.dates import period_formats, weigh_formats
from jaxdomain.ingest.numbers import weigh_decimals
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.times import parse_times, show
from jaxdomain.ingest.values import as_text
from jaxdomain.ingest.zones import without_zone_names


def settle_decimal(table: Table, columns: Sequence[str]) -> None:
    """Reads on until a value proves the decimal mark."""
    if not columns or table.parsing.decimal is not None:
        return
    doubt = None
    for chunk in _text_chunks(table, columns):
        texts = {name: values for name, values in chunk.raw.items() if values.dtype == pl.String}
        decimal, ambiguous = weigh_decimals(texts.values())
        if decimal is not None:
            table.parsing = table.parsing.replace(decimal=decimal)
            return
        if chunk.parts[0].separator in (",", None):  # here 1.234 is what any program writes for a fraction
            ambiguous = ambiguous.filter(~ambiguous.str.contains(r"^-?[0-9]+\.[0-9]+$"))
        for name, values in texts.items():
            if doubt is None and (mask := values.is_in(ambiguous.implode()).fill_null(False)).any():
                doubt = chunk.cite(name, mask)
    if doubt is not None:
        raise InputError(
            f"{doubt} may have a decimal mark or a thousands separator, and no other value tells which. "
            f"Set {table.section}.decimal to '.' or ','."
        )


def _text_chunks(table: Table, columns: Sequence[str]) -> Iterator[Chunk]:
    parts = [each for each in table.parts if not all(each.type_of(name).is_numeric() for name in columns)]
    passed = set[str]()
    for chunk in table.chunks(columns, peek=True, parts=parts, passed=passed):
        if any(values.dtype == pl.String for values in chunk.raw.values()):
            yield chunk
        else:
            passed.add(chunk.parts[-1].name)


def settle_time_format(table: Table, column: str) -> None:
    """Reads on until the values leave one format. Where several give the same times, none is recorded."""
    if table.parsing.time_format is not None:
        return
    seen = pl.Series(dtype=pl.String)
    formats: list[str] = []
    doubts: list[Chunk] = []
    parts = [part for part in table.parts if not part.type_of(column).is_temporal()]
    passed = set[str]()
    for chunk in table.chunks([column], peek=True, parts=parts, passed=passed):
        dates = _doubtful_dates(chunk.raw[column])
        if not dates.is_in(seen.implode()).all():
            seen = pl.concat([seen, dates]).unique()
            formats = weigh_formats(seen)
            doubts.append(chunk)
        if len(formats) == 1:
            table.parsing = table.parsing.replace(time_format=formats[0])
            table.time_format = formats[0]
            return
        if not formats:
            passed.add(chunk.parts[-1].name)
        elif formats[0] in EPOCHS:
            raise _unknown_unit(chunk, column, table.section)
    if formats:
        for chunk in doubts:
            _refuse_ambiguous(chunk, column, formats, table.section)
        table.time_format = formats[0]


def _unknown_unit(chunk: Chunk, column: str, section: str) -> InputError:
    """Offers the formats that read most of the values, each with what it makes of them."""
    values = as_text(chunk.raw[column]).drop_nulls().unique()

    def offers(formats: Sequence[str], years: tuple[int, int]) -> list[str]:
        found = []
        for each in formats:
            times = np.sort(parse_times(values, each, None)[0].drop_nulls().to_numpy())
            if len(times) > len(values) / 2 and years[0] <= int(show(times[len(times) // 2])[:4]) < years[1]:
                found.append(f"{each} ({show(times[0])} to {show(times[-1])})")
        return found

    calendar = {4: "%Y", 10: "%Y%m%d%H"}
    patterns = [pattern for size, pattern in calendar.items() if (values.str.len_bytes() == size).all()]
    patterns += period_formats(values)
    choices = offers(patterns, (1900, 2100)) + offers(["excel"], (1950, 2100)) + offers(list(EPOCHS), (1, 2300))
    choices = choices or ["a pattern such as %d/%m/%Y"]
    return InputError(
        f"{chunk.cite(column, chunk.raw[column].is_not_null())} is a number of unknown unit. If it is only a part of a "
        f"date, name all the parts as the time, as in Year+Month+Day. Otherwise set {section}.time_format to "
        f"{' or '.join(choices)}."
    )


def _doubtful_dates(values: pl.Series) -> pl.Series:
    """The distinct dates, without their times of day, that do not start with a four-digit year."""
    if values.dtype.is_temporal():
        return pl.Series(dtype=pl.String)
    text = as_text(values.unique()).drop_nulls()
    text = text.filter(~text.str.contains(r"^[0-9]{4}[-/.][0-9]{1,2}[-/.]"))
    return without_zone_names(text).str.replace(r"[T ,]+[0-9]{1,2}:[0-9]{2}.*$", "").unique()


def _refuse_ambiguous(chunk: Chunk, column: str, formats: list[str], section: str) -> None:
    readings = {each: parse_times(chunk.raw[column], each, None)[0] for each in formats}
    differ = np.any([times.ne_missing(readings[formats[0]]) for times in readings.values()], axis=0)
    if differ.any():
        times = {each: times[int(differ.argmax())] for each, times in readings.items()}
        choices = [each if time is None else f"{each} ({show(time)})" for each, time in times.items()]
        raise InputError(
            f"{chunk.cite(column, differ)} is ambiguous, and no other date in the column settles where its day, "
            f"month and year stand. Set {section}.time_format to {' or '.join(choices)}."
        )
