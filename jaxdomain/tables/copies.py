"""Finding files that repeat each other's rows: a copy, a total beside its parts, or exports whose periods overlap.

Each file is known by a sample of its parsed rows, those with the smallest hashes. So a row that two files have is in
both samples or in neither, whatever the files' formats and order.
"""

from collections.abc import Sequence

import polars as pl

from jaxdomain.config.durations import SECOND
from jaxdomain.errors import InputError
from jaxdomain.ingest.reader import Table

_ENOUGH_ROWS = 5
"""So many repeated rows are no accident, even where they are not all that a file has."""


def sample_size(table: Table) -> int:
    """The rows to sample of each file. It is 0 where there is nothing to find, or where event ids tell."""
    if len(table.parts) == 1 or table.parsing.keep_copies or table.parsing.id:
        return 0
    return min(max(1_000_000 // len(table.parts), 64), 4096)


def sample_rows(events: pl.DataFrame, files: pl.Series, size: int) -> pl.DataFrame:
    """The `file`, `hash` and `time` of the sampled events. What formats round differently does not count."""
    content = events.with_columns(pl.col("time") // SECOND, pl.col(pl.Float64).cast(pl.Float32))
    return _smallest(pl.DataFrame({"file": files, "hash": content.hash_rows(), "time": content["time"]}), size)


def refuse_copies(table: Table, samples: Sequence[pl.DataFrame]) -> None:
    """Refuses two files if, in the period that both cover, nearly every row of one is just as often in the other."""
    rows = _smallest(pl.concat(samples), sample_size(table))
    rows = rows.group_by("file", "hash", "time").len().sort("file")
    pairs = rows.select("file", earlier=pl.col("file").shift().over("hash", "len")).drop_nulls()
    suspects = pairs.group_by("earlier", "file").len().sort("len", "file", descending=[True, False])
    by_file = rows.partition_by("file", as_dict=True)
    for one, other, _ in suspects.head(100).rows():
        if _repeat_each_other(by_file[one,], by_file[other,], sample_size(table)):
            raise InputError(
                f"{one} and {other} hold the same rows, which would count twice. Remove them from one file, or set "
                f"{table.section}.path to a file or glob that has each row once. If they are different events, set "
                f"{table.section}.keep_copies: true."
            )


def _smallest(rows: pl.DataFrame, size: int) -> pl.DataFrame:
    return rows.filter(pl.col("hash") <= pl.col("hash").bottom_k(size).max().over("file"))


def _repeat_each_other(one: pl.DataFrame, other: pl.DataFrame, size: int) -> bool:
    both = pl.concat([one, other])
    ends = both.group_by("file").agg(
        first=pl.min("time"), last=pl.max("time"), limit=pl.when(pl.sum("len") >= size).then(pl.max("hash"))
    )
    is_comparable = pl.col("time").is_between(ends["first"].max(), ends["last"].min())
    if ends["limit"].count():
        is_comparable &= pl.col("hash") <= ends["limit"].min()
    num_comparable = min(one.filter(is_comparable).height, other.filter(is_comparable).height)
    num_repeated = one.join(other, on=["hash", "len"]).height
    is_whole_file = num_repeated == min(one.height, other.height) > 1
    return num_repeated >= 0.9 * num_comparable and (num_repeated >= _ENOUGH_ROWS or is_whole_file)
