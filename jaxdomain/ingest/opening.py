"""Files, folders, globs and data frames, opened as tables."""

import dataclasses
import functools
import os
import pathlib
import re
import shutil
import tempfile
import urllib.parse
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from jaxdomain.config.tables import Parsing
from jaxdomain.errors import InputError
from jaxdomain.ingest.finding import expand_home, find_tables, is_delta_table
from jaxdomain.ingest.formats import choose_opener
from jaxdomain.ingest.frames import open_frame
from jaxdomain.ingest.lakes import open_delta
from jaxdomain.ingest.parts import File, Part, Rows
from jaxdomain.ingest.reader import Table
from jaxdomain.storage import download, is_io_failure, is_remote
from jaxdomain.workers import progress


def is_table(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | pl.DataFrame | pl.LazyFrame | Mapping) or hasattr(source, "columns")


def open_table(source: Any, parsing: Parsing, section: str, wanted: Sequence[str] = (), role: str = "") -> Table:
    """Opens a path or a frame. `section` is where its keys are in the config, and `wanted` helps to find its header."""
    if not isinstance(source, str | os.PathLike):
        part = source if isinstance(source, Part) else open_frame(f"the {role or section} frame", source)
        return Table(part.name, [part], parsing, section)
    name = os.fspath(source)
    if is_remote(name) and not name.startswith("gs://"):
        raise InputError(f"Cannot read {name}: only local and gs:// paths are supported. Download it first.")
    try:
        return Table(name, _open_parts(name, parsing, section, wanted), parsing, section)
    except Exception as error:
        if isinstance(error, InputError) or not is_io_failure(error):
            raise
        raise InputError(f"Cannot read {name}: {error}. Check the path and its permissions.") from error


def _open_parts(source: str, parsing: Parsing, section: str, wanted: Sequence[str]) -> list[Part]:
    place = expand_home(source)
    if is_delta_table(place):
        return [_portable(functools.partial(open_delta, place, _absolute(place)))]
    paths = find_tables(place)
    parts = []
    for path in progress(f"Opening {source}", paths, len(paths)):
        file = File(pathlib.Path(path), path, parsing, section)
        folder_columns = _folder_columns(path.removeprefix(source))
        parts.append(_portable(functools.partial(_open_file, file, _absolute(path), wanted, folder_columns)))
    return parts


def _absolute(path: str) -> str:
    """The path as a process with another working directory finds it."""
    return path if is_remote(path) else os.path.realpath(path)


def _folder_columns(path: str) -> dict[str, str | None]:
    """The columns that folders named `KEY=VALUE` give, as Spark writes them."""
    values = {key: urllib.parse.unquote(value) for key, value in re.findall(r"([^/=]+)=([^/]*)(?=/)", path)}
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in values.items()}


def _open_file(file: File, place: str, wanted: Sequence[str], folder_columns: Mapping[str, str | None]) -> Part:
    file = dataclasses.replace(file, path=_Download(place) if is_remote(place) else pathlib.Path(place))
    part = choose_opener(file)(file, wanted)
    added = {key: value for key, value in folder_columns.items() if key not in part.columns}

    def read(positions: list[int], size: int, _keep_alive: File = file) -> Iterator[Rows]:
        own = [position for position in positions if position < len(part.columns)] or [0]
        for rows in part.read(own, size):
            columns = dict(zip(own, rows.columns, strict=True))
            for position, value in enumerate(added.values(), len(part.columns)):
                columns[position] = pl.repeat(value, len(rows.numbers), dtype=pl.String, eager=True)
            yield dataclasses.replace(rows, columns=[columns[position] for position in positions])

    return dataclasses.replace(part, columns=[*part.columns, *added], read=read)


def _portable(open_part: Callable[[], Part]) -> Part:
    """The opened part, in a form that can be sent to another process."""
    part = open_part()
    return dataclasses.replace(part, read=_PortableRead(open_part, part))


class _PortableRead:
    """A part's `read`. Sent to another process, it opens the part again when it is called."""

    def __init__(self, open_part: Callable[[], Part], part: Part | None = None) -> None:
        self._open_part = open_part
        self._part = part

    def __call__(self, positions: list[int], size: int) -> Iterator[Rows]:
        return (self._part or self._open_part()).read(positions, size)

    def __reduce__(self) -> tuple[Any, ...]:
        return _PortableRead, (self._open_part,)


class _Download(os.PathLike[str]):
    """A local copy of a remote file, which lasts as long as this object."""

    def __init__(self, path: str) -> None:
        folder = tempfile.mkdtemp(prefix="jaxdomain-download-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._path = os.path.join(folder, os.path.basename(path))
        download(path, self._path)

    def __fspath__(self) -> str:
        return self._path
