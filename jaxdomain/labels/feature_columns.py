"""Which columns are features, and joining those of a second table to the examples."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.header import UNNAMED
from jaxdomain.ingest.names import fold, listing
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.times import show
from jaxdomain.ingest.values import as_text, index_in
from jaxdomain.labels.examples import NO_CUTOFF
from jaxdomain.labels.table import ExampleTable, WantedFeatures
from jaxdomain.tables.ids import match_ids

MAX_FEATURES = 10_000


def choose_features(
    labels: Table | None, extra: Table | None, keys: Sequence[str], config: LabelsConfig
) -> WantedFeatures:
    """The features that the config asks for, among the columns of a label table and a table of features.

    A label table often holds other outcomes, so its columns count only if they are named, or with `use_features: all`.
    """
    tables = [table for table in (labels, extra) if table is not None]
    require_features(tables, config.named_columns, "Check the lists of features in labels")
    ignored = set(map(fold, config.ignore_features))
    codes = set(map(fold, config.categorical_features))

    if isinstance(config.use_features, tuple):
        names = list(config.use_features)
        if taken := [name for name in names if fold(name) in map(fold, keys)]:
            raise InputError(f"'{taken[0]}' is a key, label, split or weight. Remove it from labels.use_features.")
    else:
        names = other_columns(labels, [*keys, *config.ignore_features])
        if config.use_features == "all":
            _refuse_other_labels(names, config)
        else:
            names = [name for name in names if fold(name) in codes]
        names += other_columns(extra, keys)

    wanted: WantedFeatures = {
        name: "categorical" if fold(name) in codes else None for name in names if fold(name) not in ignored
    }
    if len(wanted) > MAX_FEATURES:
        raise InputError(
            f"There are {len(wanted):,} features in {listing(table.name for table in tables)}, over the limit of "
            f"{MAX_FEATURES:,}. Choose some with labels.use_features."
        )
    return wanted


def other_columns(table: Table | None, names: Iterable[str]) -> list[str]:
    """A table's columns but for these, and for those without a name, such as a saved index."""
    taken = set(map(fold, names))
    columns = [] if table is None else table.columns
    return [name for name in columns if fold(name) not in taken and not UNNAMED.fullmatch(name)]


def require_features(tables: Sequence[Table], names: Iterable[str], remedy: str) -> None:
    if missing := [name for name in names if not any(table.has(name) for table in tables)]:
        where = " or ".join(table.name for table in tables) or "any table"
        raise InputError(f"These feature columns are not in {where}: {listing(missing)}. {remedy}.")


def append_features(table: ExampleTable, extra: ExampleTable) -> ExampleTable:
    """Adds the features of an array, row by row."""
    if len(extra) != len(table):
        raise InputError(
            f"The lengths differ: {len(extra):,} rows of features for {len(table):,} examples in {table.name}. "
            "Give one row for each."
        )
    return dataclasses.replace(table, features=table.features | extra.features)


def join_features(table: ExampleTable, extra: ExampleTable) -> ExampleTable:
    """Adds the features of a second table, by id and cutoff. One without cutoffs holds a row for each id."""
    if extra.has_cutoffs and not table.has_cutoffs:
        raise InputError(f"{extra.name} has cutoffs and {table.name} has none. Add the cutoff column to it.")
    ids = as_text(extra.ids)
    known = ids.unique()
    offered = pl.DataFrame({"id": index_in(ids, known), "cutoff": extra.cutoffs})
    if (repeated := offered.is_duplicated()).any():
        raise InputError(
            f"{extra.name} has more than one row for {_describe(extra, repeated)}. "
            "Remove the repeated rows, so that each has one."
        )

    needed = pl.DataFrame(
        {
            "id": match_ids(as_text(table.ids), known, table.name, extra.name),
            "cutoff": table.cutoffs if extra.has_cutoffs else np.full(len(table), NO_CUTOFF),
        }
    )
    rows = needed.join(offered.with_row_index(), on=["id", "cutoff"], how="left", maintain_order="left")["index"]
    if rows.has_nulls():
        raise InputError(
            f"{extra.name} has no row for {rows.null_count():,} of the {len(rows):,} examples in {table.name}, such as "
            f"{_describe(table, rows.is_null())}. Add the missing rows; their cells may be empty."
        )

    joined = {name: values[rows] for name, values in extra.features.items()}
    for name in joined.keys() & table.features.keys():
        if not as_text(joined[name]).equals(as_text(table.features[name])):
            raise InputError(f"{table.name} and {extra.name} disagree on '{name}'. Rename or remove it in one of them.")
    return dataclasses.replace(table, features=table.features | joined, notes=[*table.notes, *extra.notes])


def _refuse_other_labels(names: Sequence[str], config: LabelsConfig) -> None:
    """A column that is named like the label, as `churn_90d` is beside `churn_30d`, is most likely another outcome."""
    stems = {_stem(config.label_column), "label", "target"}
    if alike := [name for name in names if _stem(name) in stems or re.match(r"label[\W_]", fold(name))]:
        raise InputError(
            f"These columns are named like a label, and as features would give it away: {listing(alike)}. Remove them "
            "or list them in labels.ignore_features. If they are known at the cutoff, list all features in "
            "labels.use_features."
        )


def _stem(name: str) -> str:
    """A column's name without a number or a duration at its end."""
    return re.sub(r"[\W_]*\d+[\W_]*(?:[dwmyh]|mo|days?|weeks?|months?|years?)?$", "", fold(name))


def _describe(table: ExampleTable, mask: pl.Series) -> str:
    """Names the first example where the mask is true."""
    row = int(mask.arg_true()[0])
    whose = f"{table.noun} '{table.ids[row]}'"
    return f"{whose} at cutoff {show(table.cutoffs[row])}" if table.has_cutoffs else whose
