"""Scoring a partition at a time: on Ray, on the hosts of a pod, or into a folder that a stopped job goes on filling."""

import dataclasses
import functools
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from etils import epath

from jaxdomain import storage, workers
from jaxdomain.errors import InputError
from jaxdomain.labels import Examples
from jaxdomain.scoring.blocks import by_partition
from jaxdomain.scoring.caveats import with_caveats
from jaxdomain.scoring.loading import load_model
from jaxdomain.scoring.one_table import Workloads, side_by_side
from jaxdomain.scoring.predictor import Predictor
from jaxdomain.scoring.products import Product
from jaxdomain.scoring.workload import in_order
from jaxdomain.tables import EventLog, write_table
from jaxdomain.tables.log import Partition

logger = logging.getLogger(__name__)

_PART = re.compile(r"part-\d+-of-\d+-(\w+)\.parquet")

Models = tuple[tuple[str, str], ...]
"""The name of each question, and the folder of its model."""


class _Part(NamedTuple):
    """Some users' events, the indices of their examples, and the file to write their rows to, if any."""

    partition: Partition
    indices: np.ndarray
    path: epath.Path | None = None


class _Task(NamedTuple):
    """All that a worker needs of one part."""

    partition: Partition
    examples: dict[str, Examples]
    """By their question, as the caveats are."""
    caveats: dict[str, pl.Series]
    path: epath.Path | None


class _Shared(NamedTuple):
    """What all tasks of a job share, which a node is sent once."""

    models: Models
    key: str
    product: Product
    log: EventLog
    """Without its events."""


@dataclasses.dataclass(frozen=True)
class DividedJob:
    """Workloads whose partitions are scored apart, each by a worker that opens the models' folders itself."""

    workloads: Workloads
    models: Models
    key: str
    """A digest of all that decides the result."""

    def table(self) -> pl.DataFrame:
        """The rows of all examples, in order."""
        parts = [_Part(*each) for each in self._partitions()]
        tables, owners = zip(*self._run(parts), strict=True)
        return in_order(tables, [part.indices[own] for part, own in zip(parts, owners, strict=True)])

    def fill(self, folder: epath.Path, done: Collection[str], host: int, num_hosts: int) -> None:
        """Writes this host's share of the files, but for those that are `done`."""
        everything = list(self._partitions())
        left = []
        for number, (partition, indices) in enumerate(everything):
            name = f"part-{number:05}-of-{len(everything):05}-{self.key}.parquet"
            if name not in done:
                left.append(_Part(partition, np.sort(indices), folder / name))
        list(self._run(left[host::num_hosts]))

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

    def _partitions(self) -> Iterator[tuple[Partition, np.ndarray]]:
        first = self.workloads.first
        return by_partition(first.log, first.examples)

    def _run(self, parts: Sequence[_Part]) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
        first = self.workloads.first
        empty_log = dataclasses.replace(first.log, partitions=(), sources=(), dimensions=())
        shared = _Shared(self.models, self.key, first.product, empty_log)
        return workers.each("Scoring", _score, map(self._task, parts), shared, total=len(parts))

    def _task(self, part: _Part) -> _Task:
        each = self.workloads.each
        examples = {name: own.examples.take(part.indices) for name, own in each.items()}
        caveats = {name: own.caveats[part.indices] for name, own in each.items() if own.caveats is not None}
        return _Task(part.partition, examples, caveats, part.path)


def _score(task: _Task, shared: _Shared) -> tuple[pl.DataFrame, np.ndarray]:
    """The task's rows and the example of each, or none if they went to its file."""
    partition = shared.log.with_shards([task.partition.load()])
    tables = {}
    for name, predictor in _predictors(shared.models, shared.key).items():
        examples = task.examples[name]
        results = shared.product.make(predictor, partition, examples)
        owners = results.examples_of_rows(len(examples))  # the same for every question
        tables[name] = with_caveats(results.table, task.caveats.get(name), owners)
    table = side_by_side(tables, examples.keys)
    if task.path is None:
        return table, owners
    write_table(table, task.path)
    return table.clear(), owners[:0]


@functools.lru_cache(maxsize=1)
def _predictors(models: Models, _key: str) -> dict[str, Predictor]:
    """A worker outlives a job, and a folder may hold another model by the next."""
    return {name: load_model(folder) for name, folder in models}
