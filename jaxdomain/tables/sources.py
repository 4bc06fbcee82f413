"""Files, folders, globs, data frames and lists, opened as tables."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.config.tables import Parsing
from jaxdomain.errors import InputError
from jaxdomain.tables.table import Part, Rows, Table
from jaxdomain.tables.values import from_objects


def is_table(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | pl.DataFrame | pl.LazyFrame | Mapping) or hasattr(source, "columns")


def open_table(source: Any, parsing: Parsing, section: str, wanted: Sequence[str] = (), role: str = "") -> Table:
    name = f"the {role or section} frame"
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        source = pl.read_csv(name) if name.endswith(".csv") else pl.read_parquet(name)
    if isinstance(source, pl.LazyFrame):
        source = source.collect()
    if not isinstance(source, pl.DataFrame):
        source = pl.from_pandas(source)
    return Table(name, [in_memory(name, source.columns, source.get_columns())], parsing, section)


def in_memory(name: str, names: Sequence[str], columns: Sequence[pl.Series]) -> Part:
    def read(positions: list[int], size: int) -> Iterator[Rows]:
        for start in range(0, len(columns[0]), size):
            chosen = [columns[position][start : start + size] for position in positions]
            yield Rows(chosen, start + 1 + np.arange(len(chosen[0])))

    return Part(name, list(names), read)


def from_records(name: str, records: Sequence[Any]) -> Part:
    if not all(isinstance(record, Mapping) for record in records):
        raise InputError(f"Each event in {name} must be a dict.")
    names = list(dict.fromkeys(key for record in records for key in record))
    return in_memory(name, names, [from_objects([record.get(key) for record in records]) for key in names])
