"""What the reader of each format is given, and what it returns."""

import contextlib
import dataclasses
import gzip
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import numpy as np
import polars as pl

from jaxdomain.config.tables import Parsing
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import find_column

GZIP = b"\x1f\x8b"
"""The first bytes of a compressed file."""


@dataclasses.dataclass(frozen=True)
class File:
    """A local file, and what to call it and its config keys in messages."""

    path: os.PathLike[str]
    name: str
    parsing: Parsing
    section: str

    def start(self, num_bytes: int) -> bytes:
        with open(self.path, "rb") as stream:
            return stream.read(num_bytes)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[str]]:
        encoding = self.parsing.encoding
        try:
            opener = gzip.open if self.start(len(GZIP)) == GZIP else open
            with opener(self.path, "rt", encoding=encoding) as stream:
                if stream.read(1) != "\ufeff":  # a byte-order mark is no part of the text
                    stream.seek(0)
                yield stream
        except UnicodeError as error:
            raise InputError(
                f"{self.name} is not {encoding} text ({error}). Set {self.section}.encoding to what it was saved in, "
                "such as cp1252 (Western Windows), cp1250, latin-1 or utf-16."
            ) from None
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"Cannot read {self.name}: {error}. Check that the file is complete.") from error


@dataclasses.dataclass(frozen=True)
class Rows:
    """Some rows of a file. The columns have no names, since polars takes some names for patterns."""

    columns: list[pl.Series]
    numbers: np.ndarray
    """Where each row is in its file, from 1."""
    ragged: Sequence[tuple[int, str]] = ()
    """The rows that could not be split into columns, and why."""


@dataclasses.dataclass(frozen=True)
class Part:
    """One file or data frame."""

    name: str
    columns: list[str]
    read: Callable[[list[int], int], Iterator[Rows]]
    """Takes the positions of the columns to read, and about how many rows to yield at a time."""
    separator: str | None = None
    typed: bool = True
    """False where a number cannot be told from a text, as in CSV."""
    hint: str = ""
    """What else may be wrong if a column is not found."""
    types: Sequence[pl.DataType] = ()
    """Of the columns, as far as they are known without reading."""

    def type_of(self, name: str) -> pl.DataType:
        """Text, if it is not known."""
        known = [self.types[place] for place in find_column(name, self.columns) if place < len(self.types)]
        return known[0] if known else pl.String()


def block_chars(num_rows: int) -> int:
    """How many characters of a text file to read at a time, for about so many rows."""
    return min(64 * num_rows, 1 << 24)


def empty_error(name: str, problem: str = "is empty") -> InputError:
    return InputError(f"{name} {problem}. Check that it is the right file, and a complete one.")
