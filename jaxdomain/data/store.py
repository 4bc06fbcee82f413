"""The token store: a whole log's histories, written shard by shard and read through memory maps."""

import collections
import json
import logging
import pathlib
import tempfile
from collections.abc import Iterator

import numpy as np

from jaxdomain import storage
from jaxdomain.histories import Histories
from jaxdomain.tables import EventLog
from jaxdomain.tokenizer import DomainTokenizer

logger = logging.getLogger(__name__)

Overflow = collections.Counter[str]
"""For each text field, the events in which it had more pieces than slots."""


def encode_log(log: EventLog, tokenizer: DomainTokenizer) -> Histories:
    """A log's histories, in memory."""
    chunks = list(_chunks(log, tokenizer))
    return Histories(**{name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]})


def write_store(folder: pathlib.Path, log: EventLog, tokenizer: DomainTokenizer) -> None:
    """Writes each array of the histories as little-endian numbers, and their types and shapes as store.json."""
    layout = {}
    for chunk in _chunks(log, tokenizer):
        for name, values in chunk.items():
            dtype = values.dtype.newbyteorder("<")
            with (folder / f"{name}.bin").open("ab") as file:
                file.write(np.ascontiguousarray(values, dtype).data)
            layout[name] = {"dtype": dtype.str, "shape": [-1, *values.shape[1:]]}
    (folder / "store.json").write_text(json.dumps(layout), encoding="utf-8")


def open_store(folder: storage.PathLike) -> Histories:
    """The histories that `write_store` wrote. Only the parts in use are ever in memory."""
    if not storage.is_remote(folder):
        return _mapped(pathlib.Path(folder))
    source = storage.as_path(folder)
    with tempfile.TemporaryDirectory() as copy:  # a map outlives its file's name
        for name in storage.list_files(source):
            storage.download(source / name, pathlib.Path(copy, name))
        return _mapped(pathlib.Path(copy))


def _mapped(folder: pathlib.Path) -> Histories:
    layout = json.loads((folder / "store.json").read_bytes())
    maps = {name: np.memmap(folder / f"{name}.bin", layout[name]["dtype"], mode="r") for name in layout}
    return Histories(**{name: np.asarray(maps[name]).reshape(layout[name]["shape"]) for name in layout})


def _chunks(log: EventLog, tokenizer: DomainTokenizer) -> Iterator[dict[str, np.ndarray]]:
    """Each shard's arrays, renumbered so that they concatenate into those of the whole log."""
    overflow: Overflow = collections.Counter()
    position = event = 0
    for shard in log.shards():
        histories = tokenizer.encode_shard(shard, overflow)
        skip = int(shard.first_user > 0)  # the first boundary is the previous shard's last
        yield {
            "tokens": histories.tokens,
            "starts": histories.starts[skip:] + position,
            "offsets": histories.offsets[skip:] + event,
            "times": histories.times,
            "ends": histories.ends + position,
        } | ({} if histories.values is None else {"values": histories.values})
        position, event = position + len(histories.tokens), event + len(histories.times)
    report_overflow(overflow, event, tokenizer)


def report_overflow(overflow: Overflow, num_events: int, tokenizer: DomainTokenizer) -> None:
    """Says which texts were cut to their slots."""
    for field, count in (+overflow).items():
        logger.info(
            f"'{field}' has more than {tokenizer.text_slots} pieces in {count / num_events:.1%} of the events; "
            "the first are kept. See tokenizer.text_slots."
        )
