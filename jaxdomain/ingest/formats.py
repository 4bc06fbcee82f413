"""The file formats that are read, and which of them a file is in."""

import re
from collections.abc import Callable, Sequence

from jaxdomain.errors import InputError
from jaxdomain.ingest.excel import open_workbook
from jaxdomain.ingest.frames import open_parquet
from jaxdomain.ingest.json_lines import open_json_lines
from jaxdomain.ingest.parts import GZIP, File, Part
from jaxdomain.ingest.text import open_delimited

Opener = Callable[[File, Sequence[str]], Part]
"""Opens a file of one format. The names of the wanted columns help it to find the header."""

SUPPORTED = "Parquet (.parquet), text (.csv, .tsv, .txt), JSON Lines (.jsonl) and Excel (.xlsx); text may be .gz"

_TEXT_ENDINGS: dict[str, Opener] = {
    **dict.fromkeys([".csv", ".tsv", ".psv", ".txt", ".tab", ".dat"], open_delimited),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], open_json_lines),
}
_ENDINGS: dict[str, Opener] = {
    **dict.fromkeys([".parquet", ".pq"], open_parquet),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], open_workbook),
    **_TEXT_ENDINGS,
    **{f"{ending}.gz": opener for ending, opener in _TEXT_ENDINGS.items()},
}
_SIGNATURES: dict[bytes, Opener] = {
    b"PAR1\x15": open_parquet,
    b"PK\x03\x04": open_workbook,
    b"\xd0\xcf\x11\xe0": open_workbook,
}
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_START = 4096  # bytes or characters


def has_table_ending(path: str) -> bool:
    return path.lower().endswith(tuple(_ENDINGS))


def choose_opener(file: File) -> Opener:
    """Goes by what the file holds before its ending, since exports are often misnamed, as text is named .xls."""
    start = file.start(_START)
    for signature, opener in _SIGNATURES.items():
        if start.startswith(signature):
            return opener
    by_ending = next((opener for ending, opener in _ENDINGS.items() if file.name.lower().endswith(ending)), None)
    if _is_text(start, file):
        return _choose_text_opener(file, by_ending)
    if by_ending is None:
        raise InputError(f"Cannot tell the format of {file.name}. Supported are {SUPPORTED}. Unpack or convert it.")
    return by_ending


def _is_text(start: bytes, file: File) -> bool:
    if start.startswith((GZIP, *_UTF16_MARKS)):
        return True
    cells = start.decode(file.parsing.encoding, "replace").split(file.parsing.separator or ",")
    return not re.search(r"[\x00-\x08]|^%PDF", "".join(cells))


def _choose_text_opener(file: File, by_ending: Opener | None) -> Opener:
    with file.open() as stream:
        text = stream.read(_START).lstrip()
    if re.match(r"<(!doctype|\?xml|html|head|meta|style|body|div|table)\b", text, re.I):
        raise InputError(
            f"{file.name} holds HTML or XML, whatever its ending says. If a spreadsheet program shows the table in it, "
            "save that as .xlsx or .csv. If it does not, the download may have failed."
        )
    starts_with_object = re.match(r'\{\s*"', text)
    has_json_line = re.search(r"^\s*[{[]", text, re.M)
    return open_json_lines if starts_with_object or (has_json_line and by_ending is open_json_lines) else open_delimited
