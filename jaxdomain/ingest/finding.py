"""The files that a path, a folder or a glob names, and which of them are tables."""

import fnmatch
import logging
import os
import re
from collections.abc import Sequence

from jaxdomain.errors import InputError
from jaxdomain.ingest.formats import SUPPORTED, has_table_ending
from jaxdomain.ingest.lakes import DELTA_LOG, refuse_lakes
from jaxdomain.ingest.names import listing
from jaxdomain.storage import as_path, digest, glob_files, is_remote, list_files, versions

logger = logging.getLogger(__name__)

SKIPPED = (".", "_", "~$")
"""How the names start that macOS, Spark and Excel leave in a folder."""

_WILDCARD = re.compile(r"[*?[]")
# An archive, a table in another format, a rotated log such as events.csv.1, or a part such as 000000_0.
_MAY_HOLD_ROWS = re.compile(r"\.(zip|gz|bz2|xz|zst|7z|snappy|lz4|orc|avro|arrow|feather|\d+)$|^[^.]*\d$", re.I)


def expand_home(source: str) -> str:
    return source if is_remote(source) else os.path.expanduser(source)


def is_delta_table(source: str) -> bool:
    return bool(source) and (as_path(source) / DELTA_LOG).is_dir()


def version_of(source: str) -> str | None:
    """A digest of the names, sizes and times of change of a table's files. None if there are none."""
    place = expand_home(source)
    paths = _named_files(os.path.join(place, DELTA_LOG) if is_delta_table(place) else place)
    return digest([paths, versions(paths)]) if paths else None


def find_tables(source: str) -> list[str]:
    """The files to read, sorted. A file that is named is read whatever its ending."""
    paths = _named_files(source)
    if paths == [source]:
        return paths
    if not paths and not _WILDCARD.search(source) and not _is_folder(source):
        raise InputError(f"{source} does not exist. Check the path; a relative one starts at {os.getcwd()}.")
    refuse_lakes(source, paths)
    asks_for_an_ending = re.search(r"\*\.\w+$", source)
    if paths and asks_for_an_ending:
        return paths
    tables = sorted(filter(has_table_ending, paths))
    if not tables:
        raise InputError(f"There are no tables at {source}. Supported are {SUPPORTED}.")
    if others := sorted(set(paths) - set(tables)):
        _refuse_unread_rows(source, others, tables)
        logger.warning("Passed over files that are not tables: %s.", listing(map(os.path.basename, others), 5))
    return tables


def _refuse_unread_rows(source: str, others: Sequence[str], tables: Sequence[str]) -> None:
    """Refuses to pass over files that may hold rows. An archive beside the table that came out of it holds no more."""
    unpacked = {*tables, *(os.path.splitext(path)[0] for path in tables)}
    unread = [path for path in others if _MAY_HOLD_ROWS.search(os.path.basename(path))]
    unread = [path for path in unread if path[-1].isdigit() or os.path.splitext(path)[0] not in unpacked]
    if unread:
        ending = os.path.splitext(tables[0])[1]
        raise InputError(
            f"{source} also has {listing(map(os.path.basename, unread), 5)}, whose rows would be left out. "
            f"Supported are {SUPPORTED}. Unpack, convert or rename such files. If they hold no rows, give a glob as "
            f"the path, such as FOLDER/*{ending}."
        )


def _is_folder(source: str) -> bool:
    return bool(source) and as_path(source).is_dir()


def _named_files(source: str) -> list[str]:
    """The files that a path names, sorted. A path that exists is never taken for a pattern."""
    if _is_folder(source):
        return [os.path.join(source, name) for name in list_files(source, SKIPPED)]
    if source and as_path(source).exists():
        return [source]
    if not _WILDCARD.search(source):
        return []
    asked = [part for part in source.split("/") if part.startswith(SKIPPED)]
    return [path for path in glob_files(source) if not _is_skipped(path, asked)]


def _is_skipped(path: str, asked: Sequence[str]) -> bool:
    hidden = (part for part in path.split("/") if part.startswith(SKIPPED))
    return not all(any(fnmatch.fnmatchcase(part, pattern) for pattern in asked) for part in hidden)
