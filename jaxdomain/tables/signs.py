"""Amounts of which some have a plus sign and none a minus, as on card statements that leave spending unsigned."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.ingest.chunks import Chunk
from jaxdomain.ingest.numbers import has_plus
from jaxdomain.ingest.reader import Table


class Sign(NamedTuple):
    """A way in which some value of a column is signed."""

    column: str
    mark: Literal["+", "-", ""]


def find_signs(chunk: Chunk, column: str, amounts: pl.Series) -> dict[Sign, str]:
    """The signs that a chunk's amounts are written with, each with the first place that has it."""
    is_plus = has_plus(chunk.raw[column])
    rows = {
        Sign(column, "+"): is_plus & (amounts != 0),
        Sign(column, "-"): ~is_plus & (amounts < 0),
        Sign(column, ""): ~is_plus & (amounts > 0),
    }
    kept = {sign: mask.fill_null(False).to_numpy() & chunk.keep for sign, mask in rows.items()}
    return {sign: chunk.cite(column, mask) for sign, mask in kept.items() if mask.any()}


def refuse_unclear_signs(table: Table, places: Mapping[Sign, str]) -> None:
    """Refuses a plus sign whose meaning the config leaves open, or that the file contradicts."""
    key = f"{table.section}.plus_sign"
    for column in (sign.column for sign in places if sign.mark == "+"):
        place = places[Sign(column, "+")]
        has_minus = Sign(column, "-") in places
        if table.parsing.plus_sign is None and Sign(column, "") in places and not has_minus:
            raise InputError(
                f"{place} has a plus sign, while other amounts have no sign and none has a minus. If the plus marks "
                f"money that goes the other way, set {key} to negative. If it means nothing, set it to positive."
            )
        if table.parsing.plus_sign == "negative" and has_minus:
            raise InputError(
                f"{place} has a plus sign, which is set to mean a negative amount, but others have a minus. Give the "
                f"amounts the signs that they had in training, or set {key} to positive."
            )
