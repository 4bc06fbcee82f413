"""Writing tables of scores and embeddings."""

import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.storage import PathLike, as_path, write_file
from jaxdomain.storage.runs import METRICS, PREDICTIONS

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"


def check_output(path: PathLike) -> None:
    """Refuses a path that `write_table` would refuse, before any work is done."""
    if as_path(path).is_dir():
        raise InputError(f"{path} is a folder. Name a file to write, such as scores.parquet or scores.csv.")
    if as_path(path).suffix.lower() not in (".parquet", ".csv"):
        raise InputError(f"Cannot tell which format to write to {path}. End its name with .parquet or .csv.")
    if as_path(path).name == PREDICTIONS and (as_path(path).parent / METRICS).exists():
        raise InputError(f"{path} belongs to the report of a run or a backtest. Name another file to write.")


def write_table(frame: pl.DataFrame, path: PathLike) -> None:
    """Writes Parquet or CSV, by the ending, whole or not at all.

    In CSV a list is one cell of JSON, a duration is like P28D, and text that a spreadsheet would run as a formula
    gets a leading apostrophe.
    """
    check_output(path)
    with write_file(path) as draft:
        if draft.suffix.lower() == ".parquet":
            frame.write_parquet(draft)
        else:
            names = _inert(pl.Series(frame.columns))
            columns = {name: _cells(column.alias("")) for name, column in zip(names, frame, strict=True)}
            pl.DataFrame(columns).write_csv(draft)


def _cells(column: pl.Series) -> pl.Series:
    if isinstance(column.dtype, pl.Array | pl.List):
        return "[" + column.cast(pl.List(pl.String)).list.join(", ") + "]"
    if isinstance(column.dtype, pl.Datetime):
        offset = "%:z" if column.dtype.time_zone else ""
        return column.dt.to_string(f"%Y-%m-%d %H:%M:%S%.f{offset}")
    if isinstance(column.dtype, pl.Duration):
        return column.dt.to_string("iso")
    return _inert(column.cast(pl.String)) if isinstance(column.dtype, pl.String | pl.Categorical | pl.Enum) else column


def _inert(text: pl.Series) -> pl.Series:
    return text.str.replace(_FORMULA, "'${1}")
