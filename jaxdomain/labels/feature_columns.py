"""Which columns are features, and joining those of a second table to the examples."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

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
from jaxdomain.labels.keyed import Keyed, Kind
from jaxdomain.tables.ids import match_ids
from jaxdomain.tables.log import EventLog

logger = logging.getLogger(__name__)

MAX_FEATURES = 10_000


def choose_features(tables: Sequence[Table], log: EventLog, config: LabelsConfig) -> dict[str, Kind | None]:
    """The features that the config asks for, each with its kind, or None where that is to be inferred."""
    roles = [log.schema.user, config.user, config.cutoff, config.label, config.split, config.weight]
    if config.column is not None:
        roles += [config.column, log.parsing.id, log.schema.time]
    reserved = {fold(name) for name in roles if name is not None}
    if any(not table.has(config.cutoff) for table in tables):  # a table of features may keep the default name
        reserved.add("cutoff")
    listed = [*(config.use_features or ()), *config.ignore_features, *config.categorical_features]
    require_features(tables, listed, "Check the lists of features in labels")
    if taken := [name for name in config.use_features or () if fold(name) in reserved]:
        raise InputError(f"'{taken[0]}' is a key, label, split or weight. Remove it from labels.use_features.")
    names = _other_columns(tables, reserved) if config.use_features is None else config.use_features
    ignored, codes = set(map(fold, config.ignore_features)), set(map(fold, config.categorical_features))
    return {name: "categorical" if fold(name) in codes else None for name in names if fold(name) not in ignored}


def _other_columns(tables: Sequence[Table], reserved: set[str]) -> list[str]:
    names = [name for table in tables for name in table.columns if fold(name) not in reserved]
    if unnamed := list(filter(UNNAMED.fullmatch, names)):
        logger.info("Columns without a name, such as a saved index, are not features: %s.", listing(unnamed))
        names = [name for name in names if name not in unnamed]
    if len(names) > MAX_FEATURES:
        raise InputError(
            f"There are {len(names):,} features in {listing(table.name for table in tables)}, over the limit of "
            f"{MAX_FEATURES:,}. Choose some with labels.use_features."
        )
    return names


def require_features(tables: Sequence[Table], names: Sequence[str], remedy: str) -> None:
    if missing := [name for name in names if not any(table.has(name) for table in tables)]:
        where = " or ".join(table.name for table in tables) or "any table"
        raise InputError(f"These feature columns are not in {where}: {listing(missing)}. {remedy}.")


def features_in(table: Table, kinds: Mapping[str, Kind | None]) -> dict[str, Kind | None]:
    return {name: kind for name, kind in kinds.items() if table.has(name)}


def append_features(keyed: Keyed, extra: Keyed) -> Keyed:
    """Row by row, for an array of features."""
    if len(extra.ids) != len(keyed.ids):
        raise InputError(
            f"The lengths differ: {len(extra.ids):,} rows of features for {len(keyed.ids):,} examples in {keyed.name}. "
            "Give one row for each."
        )
    return dataclasses.replace(keyed, features=keyed.features | extra.features)


def join_features(keyed: Keyed, extra: Keyed) -> Keyed:
    """By user and cutoff. A table of features without cutoffs holds one row for each user, or event."""
    timed, ids = extra.has_cutoffs, as_text(extra.ids)
    if timed and not keyed.has_cutoffs:
        raise InputError(f"{extra.name} has cutoffs and {keyed.name} has none. Add the cutoff column to it.")
    known = ids.unique()
    have = pl.DataFrame({"user": index_in(ids, known), "cutoff": extra.cutoffs})
    if (repeated := have.is_duplicated()).any():
        raise InputError(
            f"{extra.name} has more than one row for {_describe(extra, int(repeated.arg_true()[0]))}. "
            "Remove the repeated rows, so that each has one."
        )
    users = match_ids(as_text(keyed.ids), known, keyed.name, extra.name)
    need = pl.DataFrame({"user": users, "cutoff": keyed.cutoffs if timed else np.full(len(users), NO_CUTOFF)})
    rows = need.join(have.with_row_index(), on=["user", "cutoff"], how="left", maintain_order="left")["index"]
    if rows.has_nulls():
        raise InputError(
            f"{extra.name} has no row for {rows.null_count():,} of the {len(rows):,} examples in {keyed.name}, such as "
            f"{_describe(keyed, int(rows.is_null().arg_true()[0]))}. Add the missing rows; their cells may be empty."
        )
    joined = {name: values[rows] for name, values in extra.features.items()}
    for name in joined.keys() & keyed.features.keys():
        if not as_text(joined[name]).equals(as_text(keyed.features[name])):
            raise InputError(f"{keyed.name} and {extra.name} disagree on '{name}'. Rename or remove it in one of them.")
    return dataclasses.replace(keyed, features=keyed.features | joined, notes=[*keyed.notes, *extra.notes])


def _describe(keyed: Keyed, row: int) -> str:
    cutoff = keyed.cutoffs[row]
    return f"{keyed.whose} '{keyed.ids[row]}'" + ("" if cutoff == NO_CUTOFF else f" at cutoff {show(cutoff)}")
