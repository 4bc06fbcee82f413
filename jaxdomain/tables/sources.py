"""Files, folders, globs, data frames and lists, opened as tables."""

import dataclasses
import glob
import logging
import os
import pathlib
import re
import shutil
import tempfile
import urllib.parse
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from etils import epath

from jaxdomain.config.tables import Parsing
from jaxdomain.errors import InputError
from jaxdomain.storage import is_remote
from jaxdomain.tables.excel import open_workbook
from jaxdomain.tables.json_lines import open_json_lines
from jaxdomain.tables.table import Part, Rows, Table, listing
from jaxdomain.tables.text import File, open_delimited
from jaxdomain.tables.values import from_objects

logger = logging.getLogger(__name__)


def is_table(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | pl.DataFrame | pl.LazyFrame | Mapping) or hasattr(source, "columns")


def open_table(source: Any, parsing: Parsing, section: str, wanted: Sequence[str] = (), role: str = "") -> Table:
    """Opens a path or a frame. `section` is where its keys are in the config, and `wanted` helps to find its header."""
    if not isinstance(source, str | os.PathLike):
        part = _open_frame(f"the {role or section} frame", source)
        return Table(part.name, [part], parsing, section)
    name = os.fspath(source)
    if is_remote(name) and not name.startswith("gs://"):
        raise InputError(f"Cannot read {name}: only local and gs:// paths are supported. Download it first.")
    try:
        paths = _find_files(name if is_remote(name) else os.path.expanduser(name))
        return Table(name, [_open_file(path, name, parsing, section, wanted) for path in paths], parsing, section)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error}. Check the path and its permissions.") from error


def in_memory(name: str, names: Sequence[str], columns: Sequence[Any]) -> Part:
    """Columns of equal length: polars or pandas series, arrays or lists."""

    def read(positions: list[int], size: int) -> Iterator[Rows]:
        chosen = [_as_series(columns[position]) for position in positions]
        for start in range(0, len(chosen[0]), size):
            pieces = [column[start : start + size] for column in chosen]
            yield Rows(pieces, start + 1 + np.arange(len(pieces[0])))

    return Part(name, list(names), read)


def from_records(name: str, records: Sequence[Mapping[str, Any]]) -> Part:
    keys = list(dict.fromkeys(key for record in records for key in record))
    return in_memory(name, list(map(str, keys)), [[record.get(key) for record in records] for key in keys])


def _as_series(column: Any) -> pl.Series:
    if isinstance(column, pl.Series):
        return column
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biufmM":
        array = np.asarray(column)
        return pl.Series(array.astype(f"{dtype.kind}8[us]") if dtype.kind in "mM" else array)
    return from_objects(column.tolist() if hasattr(column, "tolist") else list(column))


def _open_frame(name: str, frame: Any) -> Part:
    if isinstance(frame, pl.LazyFrame):
        return _open_lazy(name, frame)
    if isinstance(frame, pl.DataFrame):
        return in_memory(name, frame.columns, frame.get_columns())
    if isinstance(frame, Mapping):
        lengths = {len(column) if hasattr(column, "__len__") else None for column in frame.values()}
        if len(lengths) > 1 or None in lengths:
            raise InputError(f"The columns of {name} differ in length. Give each a list with one value for each row.")
    elif not hasattr(frame, "iloc"):
        return _open_frame(name, pl.DataFrame(frame))
    elif keys := [key for key in frame.index.names if key is not None and key not in frame.columns]:
        frame = frame.reset_index(keys)
    return in_memory(name, [str(key) for key, _ in frame.items()], [column for _, column in frame.items()])


def _open_lazy(name: str, frame: pl.LazyFrame, height: int | None = None) -> Part:
    def read(positions: list[int], size: int) -> Iterator[Rows]:
        chosen = frame.select(pl.nth(position).alias(str(number)) for number, position in enumerate(positions))
        batches: Iterable[pl.DataFrame]
        try:
            if height is None:
                batches = chosen.collect_batches(chunk_size=size)
            else:  # slices of a file, so that polars does not read ahead
                batches = (chosen.slice(start, size).collect() for start in range(0, height, size))
            first = 1
            for batch in batches:
                yield Rows(batch.get_columns(), first + np.arange(batch.height))
                first += batch.height
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise InputError(f"Cannot read {name}: {error}. Check that it is complete and undamaged.") from error

    return Part(name, frame.collect_schema().names(), read)


def _open_parquet(file: File, wanted: Sequence[str]) -> Part:
    try:
        frame = pl.scan_parquet(os.path.abspath(file.path), glob=False, hive_partitioning=False)
        return _open_lazy(file.name, frame, frame.select(pl.len()).collect().item())
    except pl.exceptions.PolarsError as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{file.name} is not a complete Parquet file ({reason}). Export it again.") from error


_TEXT_FORMATS: dict[str, Callable[[File, Sequence[str]], Part]] = {
    **dict.fromkeys([".csv", ".tsv", ".psv", ".txt", ".tab", ".dat"], open_delimited),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], open_json_lines),
}
_FORMATS = {
    **dict.fromkeys([".parquet", ".pq"], _open_parquet),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], open_workbook),
    **_TEXT_FORMATS,
    **{f"{ending}.gz": opener for ending, opener in _TEXT_FORMATS.items()},
}


def _opener(path: str) -> Callable[[File, Sequence[str]], Part] | None:
    return next((opener for ending, opener in _FORMATS.items() if path.lower().endswith(ending)), None)


def _find_files(source: str) -> list[str]:
    """The tables that a path names, sorted by name. A path that exists is never taken for a pattern."""
    endings = "Parquet (.parquet), text (.csv, .tsv, .txt), JSON Lines (.jsonl) and Excel (.xlsx); text may be .gz"
    if epath.Path(source).exists() and not epath.Path(source).is_dir():
        if _opener(source) is None:
            raise InputError(f"Cannot tell the format of {source} from its ending. Supported are {endings}.")
        return [source]
    if source and epath.Path(source).is_dir():
        paths = list(_walk(epath.Path(source)))
    elif not (match := re.search(r"[^/]*[*?[]", source)):
        raise InputError(f"{source} does not exist. Check the path; a relative one starts at {os.getcwd()}.")
    elif is_remote(source):
        paths = [os.fspath(path) for path in epath.Path(source[: match.start()]).glob(source[match.start() :])]
    else:
        paths = [path for path in glob.glob(source, recursive=True) if os.path.isfile(path)]
    if others := sorted(path for path in paths if _opener(path) is None):
        logger.warning("Passed over files that are not tables: %s.", listing(others, 5))
    if len(others) == len(paths):
        raise InputError(f"There are no tables at {source}. Supported are {endings}.")
    return sorted(set(paths) - set(others))


def _walk(folder: epath.Path) -> Iterator[str]:
    for path in folder.iterdir():
        if not path.name.startswith((".", "_", "~$")):  # as left by macOS, Spark and Excel
            yield from _walk(path) if path.is_dir() else [os.fspath(path)]


class _Download(os.PathLike[str]):
    """A local copy of a remote file, which lasts as long as this object."""

    def __init__(self, path: str) -> None:
        folder = tempfile.mkdtemp(prefix="jaxdomain-download-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._path = os.path.join(folder, epath.Path(path).name)
        with epath.Path(path).open("rb") as remote, open(self._path, "wb") as local:
            shutil.copyfileobj(remote, local)

    def __fspath__(self) -> str:
        return self._path


def _open_file(path: str, source: str, parsing: Parsing, section: str, wanted: Sequence[str]) -> Part:
    """Folders named `KEY=VALUE`, as Spark writes them, give columns too."""
    file, opener = (
        File(_Download(path) if is_remote(path) else pathlib.Path(path), path, parsing, section),
        _opener(path),
    )
    assert opener is not None
    part = opener(file, wanted)
    pairs = re.findall(r"([^/=]+)=([^/]*)(?=/)", path.removeprefix(source))
    extra = {key: urllib.parse.unquote(value) for key, value in pairs if key not in part.columns}
    values = [None if value == "__HIVE_DEFAULT_PARTITION__" else value for value in extra.values()]

    def read(positions: list[int], size: int, _keep_alive: File = file) -> Iterator[Rows]:
        own = [position for position in positions if position < len(part.columns)] or [0]
        for rows in part.read(own, size):
            columns = dict(zip(own, rows.columns, strict=True))
            for position, value in enumerate(values, len(part.columns)):
                columns[position] = pl.repeat(value, len(rows.numbers), dtype=pl.String, eager=True)
            yield dataclasses.replace(rows, columns=[columns[position] for position in positions])

    return dataclasses.replace(part, columns=[*part.columns, *extra], read=read)
