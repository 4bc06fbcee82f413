"""Data frames, lists and Parquet files: columns that come with their types."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.ingest.parts import File, Part, Rows
from jaxdomain.ingest.values import from_objects

Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)


def in_memory(name: str, names: Sequence[str], columns: Sequence[Any]) -> Part:
    """Columns of equal length: polars or pandas series, arrays or lists."""

    def read(positions: list[int], size: int) -> Iterator[Rows]:
        chosen = [_as_series(columns[position]) for position in positions]
        for start in range(0, len(chosen[0]), size):
            pieces = [column[start : start + size] for column in chosen]
            yield Rows(pieces, start + 1 + np.arange(len(pieces[0])))

    return Part(name, list(names), read)


def from_records(name: str, records: Sequence[Mapping[str, Any]]) -> Part:
    keys = list(dict.fromkeys(key for record in records for key in record))
    return in_memory(name, list(map(str, keys)), [[record.get(key) for record in records] for key in keys])


def _as_series(column: Any) -> pl.Series:
    if isinstance(column, pl.Series):
        return column
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biufmM":
        array = np.asarray(column)
        return pl.Series(array.astype(f"{dtype.kind}8[us]") if dtype.kind in "mM" else array)
    return from_objects(column.tolist() if hasattr(column, "tolist") else list(column))


def open_frame(name: str, frame: Any) -> Part:
    if isinstance(frame, pl.LazyFrame):
        return open_lazy(name, frame)
    if isinstance(frame, pl.DataFrame):
        frame = flatten(frame)
        return in_memory(name, frame.columns, frame.get_columns())
    if isinstance(frame, Mapping):
        lengths = {len(column) if hasattr(column, "__len__") else None for column in frame.values()}
        if len(lengths) > 1 or None in lengths:
            raise InputError(f"The columns of {name} differ in length. Give each a list with one value for each row.")
    elif not hasattr(frame, "iloc"):
        return open_frame(name, pl.DataFrame(frame))
    elif keys := [key for key in frame.index.names if key is not None and key not in frame.columns]:
        frame = frame.reset_index(keys)
    return in_memory(name, [str(key) for key, _ in frame.items()], [column for _, column in frame.items()])


def flatten(frame: Frame) -> Frame:
    """The keys of an object become columns such as `cart.total`, unless a column has that name."""
    schema = frame.collect_schema()
    objects = [
        position
        for position, (name, dtype) in enumerate(schema.items())
        if isinstance(dtype, pl.Struct) and not any(f"{name}.{field.name}" in schema for field in dtype.fields)
    ]
    return flatten(frame.unnest(pl.selectors.by_index(objects), separator=".")) if objects else frame


def open_lazy(name: str, frame: pl.LazyFrame, height: int | None = None) -> Part:
    frame = flatten(frame)
    schema = frame.collect_schema()

    def read(positions: list[int], size: int) -> Iterator[Rows]:
        chosen = frame.select(pl.nth(position).alias(str(number)) for number, position in enumerate(positions))
        batches: Iterable[pl.DataFrame]
        try:
            if height is None:
                batches = chosen.collect_batches(chunk_size=size)
            else:  # slices of a file, so that polars does not read ahead
                batches = (chosen.slice(start, size).collect() for start in range(0, height, size))
            first = 1
            for batch in batches:
                yield Rows(batch.get_columns(), first + np.arange(batch.height))
                first += batch.height
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise InputError(f"Cannot read {name}: {error}. Check that it is complete and undamaged.") from error

    return Part(name, schema.names(), read, types=schema.dtypes())


def open_parquet(file: File, wanted: Sequence[str]) -> Part:
    try:
        frame = pl.scan_parquet(os.path.realpath(file.path), glob=False, hive_partitioning=False)
        return open_lazy(file.name, frame, frame.select(pl.len()).collect().item())
    except pl.exceptions.PolarsError as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{file.name} is not a complete Parquet file ({reason}). Export it again.") from error
