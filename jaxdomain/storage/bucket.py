"""What epath cannot do safely in a `gs://` bucket, done by gcsfs itself."""

import functools
import logging
import os
from collections.abc import Sequence
from typing import Any

from etils import epath

# Where TensorFlow is installed, as on many TPU images, epath would reach buckets through its gfile, which fails in
# other ways. It decides that once, at its first use of any path.
os.environ.setdefault("EPATH_USE_TF", "0")


@functools.cache
def configure() -> None:
    """Sets up the gcsfs that epath and Orbax use too."""
    import fsspec.config

    # gcsfs would remember what a folder held, and miss what TensorStore and the other hosts have written since.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("cache_timeout", 0)
    logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)  # it logs the errors that it raises


def objects(folder: epath.Path) -> dict[str, dict[str, Any]]:
    """What the bucket says of each file below a folder, by its name from there. One request lists thousands."""
    prefix = os.fspath(folder).removeprefix("gs://").rstrip("/") + "/"
    found = _files(_client().find(prefix, detail=True))
    return {name.removeprefix(prefix): facts for name, facts in found.items() if name.startswith(prefix)}


def glob(pattern: str) -> list[str]:
    return [f"gs://{name}" for name in _files(_client().glob(pattern, detail=True))]


def upload(source: os.PathLike[str], target: epath.Path) -> None:
    """The object changes only with the last byte. What epath opens is committed even if an error closes it."""
    _client().put_file(os.fspath(source), os.fspath(target))


def download(source: epath.Path, target: os.PathLike[str]) -> None:
    _client().get_file(os.fspath(source), os.fspath(target))


def read_range(path: epath.Path, start: int, stop: int) -> bytes:
    return _client().cat_file(os.fspath(path), start, stop)


def versions(paths: Sequence[str]) -> list[tuple[int, object]]:
    """One listing serves all files of a folder."""
    folders = dict.fromkeys(map(os.path.dirname, paths))
    found = {f"gs://{facts['name']}": facts for each in folders for facts in _client().ls(each, detail=True)}
    return [(found[path]["size"], found[path].get("generation")) for path in paths]


def _files(entries: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Without the empty `NAME/` objects by which Spark and the console mark a folder."""
    return {name: facts for name, facts in entries.items() if facts["type"] == "file" and not name.endswith("/")}


def _client() -> Any:
    import fsspec

    configure()
    return fsspec.filesystem("gcs", finalize_on_close=True)  # as epath asks for it, so that the two share one
