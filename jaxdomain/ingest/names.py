"""Finding a column by its name, and showing names and values in messages."""

import functools
import unicodedata
from collections.abc import Iterable, Sequence


def quote(value: object) -> str:
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listing(names: Iterable[object], most: int = 30) -> str:
    names = [str(name)[:60] for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in `1 row` and `1,200 rows`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


@functools.lru_cache(maxsize=1 << 16)
def fold(name: str) -> str:
    """A column's name without its letter case and stray spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_column(name: str, columns: Sequence[str]) -> list[int]:
    """The positions of the columns that go by this name: exactly, or else but for case and spaces."""
    if name in columns:
        return [index for index, column in enumerate(columns) if column == name]
    return [index for index, column in enumerate(columns) if fold(column) == fold(name)]
