"""The tokens of a large log's partitions. They are made once, so that no host tokenizes while its devices wait."""

import collections
from collections.abc import Callable, Mapping

import numpy as np
import safetensors.numpy
from etils import epath

from jaxdomain import storage, workers
from jaxdomain.data.store import Overflow, report_overflow
from jaxdomain.histories import Histories
from jaxdomain.tables import Shard
from jaxdomain.tokenizer import DomainTokenizer

Shards = Mapping[str, Callable[[], Shard]]
"""How any process loads each of some partitions, by its name."""


def write_histories(folder: epath.Path, shards: Shards, tokenizer: DomainTokenizer) -> None:
    """Tokenizes each partition into a file of its own."""
    overflow: Overflow = collections.Counter()
    num_events = 0
    for cut, count in workers.each("Tokenizing", _write, list(shards.items()), tokenizer, folder):
        overflow += cut
        num_events += count
    report_overflow(overflow, num_events, tokenizer)


def read_histories(read: Callable[[str], bytes], name: str) -> Histories:
    """The tokens of the partition of this name. `read` gives the content of a file of the folder."""
    return Histories(**safetensors.numpy.load(read(f"{name}.safetensors")))


def _write(
    partition: tuple[str, Callable[[], Shard]], tokenizer: DomainTokenizer, folder: epath.Path
) -> tuple[Overflow, int]:
    name, load = partition
    overflow: Overflow = collections.Counter()
    histories = tokenizer.encode_shard(load(), overflow)
    arrays = {key: np.ascontiguousarray(array) for key, array in vars(histories).items() if array is not None}
    with storage.write_file(folder / f"{name}.safetensors") as file:
        file.write_bytes(safetensors.numpy.save(arrays))
    return overflow, len(histories.times)
