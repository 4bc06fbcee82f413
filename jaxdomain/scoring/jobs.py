"""Scoring a partition at a time: on Ray, on the hosts of a pod, or into a folder that a stopped job goes on filling."""

import dataclasses
import functools
import logging
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from etils import epath

from jaxdomain import storage, workers
from jaxdomain.errors import InputError
from jaxdomain.labels import Examples
from jaxdomain.scoring.blocks import by_partition
from jaxdomain.scoring.loading import load
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.tables import EventLog, write_table
from jaxdomain.tables.log import Partition

logger = logging.getLogger(__name__)

_PART = re.compile(r"part-\d+-of-\d+-(\w+)\.parquet")


class Job(NamedTuple):
    """What a task needs beside its partition."""

    model: str
    log: EventLog
    options: dict[str, Any]
    """Those of `Scorer.answer`."""
    key: str
    """A digest of all that decides the result."""

    def table(self, examples: Examples) -> pl.DataFrame:
        """A row for each example, in order."""
        parts = list(by_partition(self.log, examples))
        items = ((partition, examples.take(indices), None) for partition, indices in parts)
        tables = workers.each("Scoring", _score, items, self._for_tasks(), total=len(parts))
        return pl.concat(tables)[np.argsort(np.concatenate([indices for _, indices in parts]))]

    def fill(self, folder: epath.Path, examples: Examples, done: Collection[str], host: int, num_hosts: int) -> None:
        """Writes this host's share of the files, but for those that are `done`."""
        parts = list(by_partition(self.log, examples))
        names = (f"part-{number:05}-of-{len(parts):05}-{self.key}.parquet" for number in range(len(parts)))
        left = [(name, *part) for name, part in zip(names, parts, strict=True) if name not in done][host::num_hosts]
        items = ((partition, examples.take(np.sort(indices)), folder / name) for name, partition, indices in left)
        list(workers.each("Scoring", _score, items, self._for_tasks(), total=len(left)))

    def claim(self, folder: epath.Path) -> list[str]:
        """The files that this job has finished. Another job's are moved aside, and any other file is refused."""
        storage.remove_drafts(folder)
        names = storage.list_files(folder) if folder.exists() else []
        keys = {match[1] if (match := _PART.fullmatch(name)) else None for name in names}
        if None in keys:
            raise InputError(f"{folder} holds files that are not scores. Name a new folder to write.")
        if keys - {self.key}:
            logger.info("Moved the results of other inputs to %s.", storage.move_aside(folder))
            return []
        if names:
            logger.info("Kept the %s files that are finished already.", f"{len(names):,}")
        return names

    def _for_tasks(self) -> "Job":
        return self._replace(log=dataclasses.replace(self.log, partitions=(), sources=(), dimensions=()))


def _score(item: tuple[Partition, Examples, epath.Path | None], job: Job) -> pl.DataFrame:
    partition, examples, path = item
    table = _scorer(job.model, job.key).answer(job.log.with_shards([partition.load()]), examples, **job.options).table
    if path is not None:
        write_table(table, path)
    return table if path is None else table.clear()


@functools.lru_cache(maxsize=1)
def _scorer(model: str, _key: str) -> Scorer:
    """A worker outlives a job, and the folder may hold another model by the next."""
    return load(model)
