"""Folders that are one table with a log of changes, and so also hold rows that were deleted or overwritten."""

import os
import re
from collections.abc import Iterable

import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.ingest.frames import open_lazy
from jaxdomain.ingest.parts import Part
from jaxdomain.storage import as_path

DELTA_LOG = "_delta_log"

_MARKS = {
    "Delta": (DELTA_LOG, "*"),
    "Iceberg": ("metadata", "*.metadata.json*"),
    "Hudi": (".hoodie", "*"),
    "Paimon": ("snapshot", "snapshot-[0-9]*"),
    "Lance": ("_versions", "*.manifest"),
}


def refuse_lakes(source: str, paths: Iterable[str]) -> None:
    """Refuses files that lie in such a table."""
    folders = {
        folder for each in set(map(os.path.dirname, paths)) for folder in as_path(each or ".").joinpath("_").parents
    }
    for folder in sorted(folders, key=str, reverse=True):
        if "=" in folder.name or re.fullmatch(r"/|gs:/*|/gs/?", str(folder)):  # a partition, or no folder at all
            continue
        for name, (mark, files) in _MARKS.items():
            if (folder / mark).is_dir() and any((folder / mark).glob(files)):
                remedy = "Give that folder itself" if name == "Delta" else "Export its current rows to Parquet"
                raise InputError(
                    f"{source} reaches into the {name} table {folder} (see its {mark}), whose files also hold deleted "
                    f"and overwritten rows. {remedy}."
                )


def open_delta(name: str, place: str) -> Part:
    """Opens the version that is current now, however often it is read. In a bucket, it is read where it lies."""
    try:
        import deltalake
    except ImportError:
        raise InputError(
            f"{name} is a Delta table (it has a {DELTA_LOG}). To read it: pip install 'jaxdomain[delta]'"
        ) from None
    try:
        return open_lazy(name, pl.scan_delta(deltalake.DeltaTable(place)))
    except (deltalake.exceptions.DeltaError, pl.exceptions.PolarsError, OSError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"Cannot read the Delta table {name}: {reason}. Check it, or export it.") from error
