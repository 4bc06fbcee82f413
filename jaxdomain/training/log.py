"""log.jsonl: one record a line, for all stages. Each step is in it once, however often a run was killed."""

import concurrent.futures
import contextlib
import json
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath

from jaxdomain import storage
from jaxdomain.errors import DamagedError, InputError, RunError

logger = logging.getLogger(__name__)

LogRecord = dict[str, Any]
Sink = Callable[[LogRecord], None]
BUCKET_SECONDS = 10.0
"""Between uploads of the log. An object takes one write a second at most."""


def read_log(output_dir: storage.PathLike) -> list[LogRecord]:
    """The records of all stages, or none if there is no log yet."""
    path = _path(output_dir)
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # a kill may have cut the last line short
    try:
        records = [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise DamagedError(f"{path} is damaged. Move it away and run again: checkpoints hold its records.") from error
    if not all(isinstance(record, dict) and {"stage", "step"} <= record.keys() for record in records):
        raise InputError(f"{path} is not a run's log. Choose another output, or move that file.")
    return records


def appending(output_dir: storage.PathLike) -> contextlib.AbstractContextManager[Sink]:
    """Gives the function that adds a record. All are in the file when the block ends."""
    path = _path(output_dir)

    def append(record: LogRecord) -> None:
        with storage.writing(path), open(path, "ab") as file:
            file.write(_encode([record]))

    return _uploading(path, read_log(output_dir)) if storage.is_remote(path) else contextlib.nullcontext(append)


def rewind(output_dir: storage.PathLike, stage: str, history: Sequence[LogRecord]) -> None:
    """Makes `history` this stage's records, in the place where they were."""
    path = _path(output_dir)
    records = read_log(output_dir)
    first = next((i for i, record in enumerate(records) if record["stage"] == stage), len(records))
    records[first:] = [*history, *(record for record in records[first:] if record["stage"] != stage)]
    if _encode(records) != (path.read_bytes() if path.exists() else b""):
        _write(path, records)


def set_aside(output_dir: storage.PathLike, stage: str) -> None:
    """Moves this stage's records to `log.STAGE.old-N.jsonl`."""
    if records := [record for record in read_log(output_dir) if record["stage"] == stage]:
        copy = _path(output_dir).with_name(f"log.{stage}.jsonl")
        _write(copy, records)
        storage.move_aside(copy)
        rewind(output_dir, stage, [])


@contextlib.contextmanager
def _uploading(path: epath.Path, records: list[LogRecord]) -> Iterator[Sink]:
    """An object cannot grow, so a thread replaces it now and then. Training neither waits for that nor fails by it."""
    over = threading.Event()
    stored = len(records)

    def upload() -> None:
        nonlocal stored
        count = len(records)
        if count > stored:
            _write(path, records[:count])
            stored = count

    def keep_uploading() -> None:
        while not over.wait(BUCKET_SECONDS):
            try:
                upload()
            except RunError as error:
                logger.warning("Training goes on, though %s is behind: %s", path, error.__cause__)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        thread = pool.submit(keep_uploading)
        try:
            yield records.append
        finally:
            over.set()
            thread.result()
            upload()


def _path(output_dir: storage.PathLike) -> epath.Path:
    return storage.as_path(output_dir) / "log.jsonl"


def _encode(records: Sequence[LogRecord]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _write(path: epath.Path, records: Sequence[LogRecord]) -> None:
    with storage.write_file(path) as file:
        file.write_bytes(_encode(records))
