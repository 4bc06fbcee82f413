"""Examples in blocks that fit into memory, each with its rows."""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from jaxdomain.labels import Examples
from jaxdomain.rows.sharing import Sharing
from jaxdomain.rows.windows import WindowRows
from jaxdomain.saved import SavedModel
from jaxdomain.tables import EventLog, Shard
from jaxdomain.tables.log import Partition

_PART = 131_072  # examples whose features are in memory at once, unless one user has more
_BLOCK = 32_768  # examples whose embeddings are
READOUTS = 32  # the same for every block, so that one compilation serves them all


def by_partition(log: EventLog, examples: Examples) -> Iterator[tuple[Partition, np.ndarray]]:
    """Some users' events at a time, and their examples in order. The first also takes the users with no events."""
    order = examples.in_order()
    users = np.maximum(examples.users[order], 0)
    for partition in log.partitions:
        first, last = users.searchsorted([partition.first_user, partition.users[-1] + 1]).tolist()
        starts = users.searchsorted(users[first:last:_PART])  # a part begins with a user's first example
        for start, stop in itertools.pairwise(sorted({*starts.tolist(), last})):
            load = functools.partial(_of_users, partition.load, users[start:stop])
            yield partition._replace(load=load), order[start:stop]


def _of_users(load: Callable[[], Shard], users: np.ndarray) -> Shard:
    shard = load()
    is_wanted = np.zeros(shard.num_users, bool)
    is_wanted[users - shard.first_user] = True
    return shard.filter(is_wanted[shard.owners])


def rows_of(
    saved: SavedModel, log: EventLog, examples: Examples, shared: bool = True, pooled: bool = True
) -> Iterator[tuple[np.ndarray, WindowRows]]:
    """Blocks of examples and their rows. Unless `shared`, each has its own; `Sharing` explains `pooled`."""
    shape = saved.config.transformer
    windowing = saved.config.windowing
    stride = examples.least_stride(windowing.max_length)
    if stride > windowing.stride:
        windowing = windowing.replace(stride=stride)
    capacity = max(READOUTS, stride * (1 if pooled else shape.kind.visit_size))  # room for every event in a stride
    sharing = Sharing(capacity, pooled) if shared else None
    for partition, indices in by_partition(log, examples):
        histories = saved.tokenizer.encode_shard(partition.load())
        for start in range(0, len(indices), _BLOCK):
            block = indices[start : start + _BLOCK]
            users = examples.users[block] - partition.first_user
            limits = examples.limits[block]
            counts = examples.count_in(histories, block, partition.first_user)
            yield block, windowing.rows(histories, shape.anchoring, users, limits, counts=counts, sharing=sharing)
