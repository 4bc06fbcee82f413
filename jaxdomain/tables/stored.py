"""A parsed log as Parquet files: one for its users, and one for each partition."""

import dataclasses
import functools
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from etils import epath

from jaxdomain import storage, workers
from jaxdomain.config.tables import Parsing
from jaxdomain.ingest.joins import Dimension
from jaxdomain.schema import Schema
from jaxdomain.tables.log import EventLog, Partition, Shard, checksum
from jaxdomain.tables.partitioning import write_block

Read = Callable[[str], bytes]
"""From a file's name to its content."""


def write_log(log: EventLog, folder: epath.Path, prefix: str = "") -> dict[str, Any]:
    """Returns what `open_log` needs beside the files, as JSON can hold it. Partitions that are there are kept."""
    digests = list(
        workers.each("Storing the log", _write, list(enumerate(log.partitions)), folder, prefix, log.shuffled)
    )
    users = pl.DataFrame({"user": log.users, "id": log.ids, "count": log.counts})
    write_frame(users.with_columns(time=pl.lit(None, log.time_type or pl.Null)), folder / f"{prefix}users.parquet")
    for number, dimension in enumerate(() if prefix else log.dimensions):
        write_frame(dimension.frame, folder / joined_file(number))
    return {key: getattr(log, key) for key in ("name", "start", "end", "clock", "shuffled", "skipped_share")} | {
        "parsing": log.parsing.to_json(),
        "firsts": [each.first_user for each in log.partitions],
        "digest": storage.digest([log.schema.model_dump(), checksum(log.users), digests]) if log.shuffled else None,
    }


def open_log(facts: dict[str, Any], schema: Schema, read: Read, prefix: str = "") -> EventLog:
    """Only the users are read now, unless there is just one partition."""
    users, partitions = pl.read_parquet(read(f"{prefix}users.parquet")), []
    for number, counts in enumerate(np.split(users["count"].to_numpy(), facts["firsts"][1:])):
        place = facts["firsts"][number], np.append(0, np.cumsum(counts))
        partitions.append(Partition(*place, functools.partial(_read, *place, read, _name(prefix, number), schema)))
    log = EventLog(
        schema=schema,
        parsing=(parsing := Parsing.from_json(facts["parsing"])),
        dimensions=() if prefix else read_dimensions(parsing, read),
        users=users["user"],
        ids=users["id"].alias(schema.user),
        partitions=partitions,
        skipped_share=facts.get("skipped_share"),
        time_type=None if users["time"].dtype == pl.Null else users["time"].dtype,
        **{key: facts[key] for key in ("name", "start", "end", "clock", "shuffled", "digest")},
    )
    return dataclasses.replace(log, partitions=[Partition.of(*log.shards())]) if len(partitions) == 1 else log


def joined_file(number: int) -> str:
    return f"joined-{number}.parquet"


def read_dimensions(parsing: Parsing, read: Read) -> list[Dimension]:
    joins = enumerate(parsing.joins)
    return [Dimension(pl.read_parquet(read(joined_file(number))), join.title) for number, join in joins]


def spill(log: EventLog) -> EventLog:
    """The same log in scratch files, which last as long as it is in use."""
    scratch = storage.Scratch(workers.shared_folder())
    stored = open_log(write_log(log, scratch.path), log.schema, scratch.read)
    return dataclasses.replace(log, partitions=stored.partitions)


def write_frame(frame: pl.DataFrame, path: epath.Path) -> None:
    with storage.write_file(path) as draft, io.FileIO(draft, "w") as file:
        write_block(frame, file)


def _name(prefix: str, number: int) -> str:
    return f"{prefix}events-{number:05}.parquet"


def _write(item: tuple[int, Partition], folder: epath.Path, prefix: str, with_digest: bool) -> str | None:
    path, shard = folder / _name(prefix, item[0]), item[1].load()
    if not path.exists():
        write_frame(shard.to_frame(), path)
    return shard.digest() if with_digest else None


def _read(first_user: int, offsets: np.ndarray, read: Read, name: str, schema: Schema) -> Shard:
    return Shard.of(first_user, offsets, pl.read_parquet(read(name)), list(schema.fields))
