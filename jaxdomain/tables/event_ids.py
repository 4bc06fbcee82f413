"""The check that no two events have one id."""

import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.ingest.names import quote
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.values import as_text, loosely


def comparable_ids(ids: pl.Series, table: Table) -> pl.Series:
    """Event ids as text in which two spellings of one id are equal, unless the config tells them apart."""
    return as_text(ids) if ids.dtype.is_integer() or table.parsing.id_spelling == "exact" else loosely(as_text(ids))


def refuse_repeated_ids(table: Table, hashes: pl.Series) -> None:
    """Only the hashes of all `comparable_ids` are in memory. The ids behind a repeated one are read again."""
    suspects = hashes.filter(hashes.is_duplicated()).head(1000)
    if suspects.is_empty():
        return
    column = str(table.parsing.id)
    places: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for chunk in table.chunks([column], peek=True):
        ids = comparable_ids(chunk.raw[column], table)
        given = as_text(chunk.raw[column])
        for row in ids.hash().is_in(suspects.implode()).arg_true():
            event = ids[row]
            if event in places:
                message = (
                    f"The event id {quote(event)} is both in {places[event]} and in {chunk.place(row)}. Remove the "
                    "repeated rows, or set events.id to a column that differs in each row, or to ''."
                )
                if spellings[event] != given[row]:
                    message += " If its two spellings are two events, set events.id_spelling to exact."
                raise InputError(message)
            places[event] = chunk.place(row)
            spellings[event] = given[row]
