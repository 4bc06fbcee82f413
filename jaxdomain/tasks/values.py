"""A column of labels in one plain type, and its values in messages."""

from collections.abc import Sequence

import polars as pl

from jaxdomain.errors import InputError


def plain_labels(labels: pl.Series) -> pl.Series:
    """Labels as Boolean, String, Float64 or, if all are whole, Int64: a file's format must not decide the task."""
    if labels.dtype.is_numeric() and not labels.dtype.is_integer():
        labels = labels.cast(pl.Float64)
        labels = labels.set(~labels.is_finite().fill_null(True), None)
    if labels.has_nulls():
        raise InputError(
            f"{labels.null_count():,} of the labels are missing or not finite, first that of example "
            f"{labels.is_null().arg_true()[0] + 1:,}. Fill them in, or remove those examples."
        )
    if labels.dtype.is_numeric():
        whole = labels.cast(pl.Int64, strict=False)
        return whole if whole.eq_missing(labels).all() else labels.cast(pl.Float64)
    if labels.dtype == pl.Boolean:
        return labels
    if labels.dtype in (pl.String, pl.Categorical, pl.Enum):
        return labels.cast(pl.String)
    raise InputError(f"The labels are of type {labels.dtype}. Make them numbers, text or true and false.")


def listed(labels: Sequence[object] | pl.Series, most: int = 5) -> str:
    """The first few labels, quoted if they are text."""
    shown = ", ".join(map(repr, labels[:most]))
    return shown if len(labels) <= most else f"{shown}, ..."
