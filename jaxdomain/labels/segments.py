"""Segments: the columns by which a report divides the examples. A model never sees them for being segments."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.ingest.names import find_column, listing
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.values import as_text
from jaxdomain.labels.examples import Examples
from jaxdomain.labels.feature_columns import other_columns
from jaxdomain.labels.table import ExampleTable
from jaxdomain.tables.log import EventLog


def segment_columns(names: Sequence[str], tables: Sequence[Table], reserved: Sequence[str], log: EventLog) -> list[str]:
    """The segments that are columns of these tables. Any other must be a field of the log."""
    columns = [column for table in tables for column in other_columns(table, reserved)]
    known = [*columns, *log.schema.fields]
    if unknown := [name for name in names if not find_column(name, known)]:
        raise InputError(
            f"There is no column '{unknown[0]}' to take segments from. Choose among the other columns of the tables of "
            f"labels and features, and the log's fields: {listing(known)}."
        )
    return [name for name in names if find_column(name, columns)]


def with_segments(examples: Examples, names: Sequence[str], table: ExampleTable, log: EventLog) -> Examples:
    """The examples with each segment's values, from their table if it has been read with that column."""
    if not names:
        return examples
    values = {name: table.features[name] if name in table.features else _newest(examples, name, log) for name in names}
    segments = pl.DataFrame({name: as_text(column.alias("")) for name, column in values.items()})
    return dataclasses.replace(examples, segments=segments)


def _newest(examples: Examples, name: str, log: EventLog) -> pl.Series:
    """The last value of a field among the events that each example sees; null if none has one."""
    (position, *_) = find_column(name, list(log.schema.fields))
    newest = pl.repeat(None, len(examples), dtype=pl.String, eager=True)
    for shard in log.shards():
        values = shard.fields.to_series(position).alias("")
        rows = np.flatnonzero(shard.owns(examples.users))
        starts, ends = examples.locate(shard, rows)
        known = np.append(-1, np.flatnonzero(values.is_not_null().to_numpy()))
        places = known[known.searchsorted(ends) - 1]
        has_one = places >= starts
        newest = newest.scatter(rows[has_one], as_text(values.gather(places[has_one])))
    return newest
