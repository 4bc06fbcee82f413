"""JSON Lines, read in blocks."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.ingest.frames import flatten
from jaxdomain.ingest.names import find_column, quote
from jaxdomain.ingest.parts import File, Part, Rows, block_chars, empty_error

_BLOCK_ROWS = 250_000


def open_json_lines(file: File, wanted: Sequence[str]) -> Part:
    names: dict[str, None] = {}
    for frame, _, ragged in _json_blocks(file, _BLOCK_ROWS):
        if ragged and not frame.width:
            raise InputError(f"{file.name}, row {ragged[0][0]} {ragged[0][1]}. Save it with one object on each line.")
        names |= dict.fromkeys(frame.columns)
        if file.section == "events" and all(find_column(name, list(names)) for name in wanted):
            break
    if not names:
        raise empty_error(file.name)
    columns = list(names)

    def read(positions: list[int], size: int) -> Iterator[Rows]:
        for frame, numbers, ragged in _json_blocks(file, size):
            absent = pl.Series(dtype=pl.Null).extend_constant(None, len(numbers))
            yield Rows([frame.get_column(columns[each], default=absent) for each in positions], numbers, ragged)

    return Part(file.name, columns, read)


def _json_blocks(file: File, size: int) -> Iterator[tuple[pl.DataFrame, np.ndarray, list[tuple[int, str]]]]:
    with file.open() as stream:
        first = 1
        while lines := stream.readlines(block_chars(size)):
            rows = {number: line for number, line in enumerate(lines, first) if line.strip()}
            first += len(lines)
            ragged = []
            frame = _json_frame(rows.values())
            if frame is None or frame.height != len(rows):
                mended = {number: _json_object(line) for number, line in rows.items()}
                ragged = [(at, f"is not a JSON object: {quote(rows[at].strip())}") for at in rows if not mended[at]]
                rows = {number: line for number, line in mended.items() if line}
                frame = _json_frame(rows.values())
            if frame is None:
                raise InputError(
                    f"{file.name} has a key that holds both plain values and lists or objects. Flatten it."
                )
            yield flatten(frame), np.array(list(rows), np.int64), ragged


def _json_frame(lines: Iterable[str]) -> pl.DataFrame | None:
    block = "".join(lines).encode()
    try:
        return pl.read_ndjson(io.BytesIO(block), infer_schema_length=None) if block else pl.DataFrame()
    except pl.exceptions.PolarsError:
        return None


def _json_object(line: str) -> str | None:
    """The line as strict JSON. Python writes NaN for a missing number, which polars refuses."""
    try:
        value = json.loads(line, parse_constant=lambda word: None if word == "NaN" else word)
    except (ValueError, RecursionError):
        return None
    return json.dumps(value) + "\n" if isinstance(value, dict) else None
