"""log.jsonl: one record a line, for all stages. Each step is in it once, however often a run was killed."""

import json
from collections.abc import Sequence
from typing import Any

from etils import epath

from jaxdomain import storage
from jaxdomain.errors import DamagedError, InputError, RunError

LogRecord = dict[str, Any]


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


def append(output_dir: storage.PathLike, record: LogRecord) -> None:
    path = _path(output_dir)
    if storage.is_remote(path):  # an object in a bucket cannot grow
        _write(path, [*read_log(output_dir), record])
        return
    try:
        with open(path, "ab") as file:
            file.write(_encode([record]))
    except OSError as error:
        raise RunError(f"Could not write {path}: {error}") from error


def rewind(output_dir: storage.PathLike, stage: str, history: Sequence[LogRecord]) -> None:
    """Makes `history` this stage's records, in the place where they were."""
    path, records = _path(output_dir), read_log(output_dir)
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


def _path(output_dir: storage.PathLike) -> epath.Path:
    return storage.as_path(output_dir) / "log.jsonl"


def _encode(records: Sequence[LogRecord]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _write(path: epath.Path, records: Sequence[LogRecord]) -> None:
    with storage.write_file(path) as file:
        file.write_bytes(_encode(records))
