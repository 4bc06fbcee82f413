"""Reading examples: labels and features, matched with each other and with the log."""

import dataclasses
import datetime
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.config.tables import LabelsConfig, microseconds
from jaxdomain.errors import InputError
from jaxdomain.tables.examples import NO_CUTOFF, Examples
from jaxdomain.tables.header import UNNAMED
from jaxdomain.tables.keyed import Keyed, Kind, read_keyed
from jaxdomain.tables.log import EventLog
from jaxdomain.tables.rule import apply_rule, parse_cutoffs
from jaxdomain.tables.sources import in_memory, is_table, open_table
from jaxdomain.tables.splits import with_splits
from jaxdomain.tables.table import Table, fold, listing
from jaxdomain.tables.times import show
from jaxdomain.tables.values import as_text, index_in, match_ids

logger = logging.getLogger(__name__)

MAX_FEATURES = 10_000
DEFAULT_LABELS = LabelsConfig()


def read_examples(
    source: Any,
    log: EventLog,
    config: LabelsConfig = DEFAULT_LABELS,
    *,
    features: Any = None,
    labelled: bool = True,
    feature_names: Mapping[str, Kind] | None = None,
) -> Examples:
    """Reads a table of examples and finds their users in the log.

    Args:
        source: A path or data frame; one label for each list of a log that was given as lists; or None for the
            config's `path` or `rule`.
        features: A path or data frame keyed by user and cutoff, or a 2-D array with a row for each example. With
            labels, the config's `features` by default.
        labelled: False for scoring, which ignores labels, splits and weights.
        feature_names: The features to read from either table, and their kinds. By default all other columns.
    """
    if isinstance(source, Examples):
        return source
    source = config.path if source is None else source
    features = config.features if features is None and labelled else features
    table = _open_labels(source, log, config) if source is not None or config.rule is None else None
    extra = None if features is None else _open_features(features, log, config)
    own, others = _choose_features(table, extra, log, config, feature_names)
    keyed = apply_rule(log, config) if table is None else read_keyed(table, log, config, own, labelled=labelled)
    if extra is not None and not is_table(features):
        keyed = _append_features(keyed, read_keyed(extra, log, config, others, labelled=False))
    elif extra is not None and others:
        keyed = _join_features(keyed, read_keyed(extra, log, config, others, labelled=False))
    if feature_names is not None:
        keyed = dataclasses.replace(keyed, features={name: keyed.features[name] for name in feature_names})
    examples = _match(keyed, log, config.delay, labelled)
    if labelled:
        examples = with_splits(examples, keyed.splits, config, keyed.name)
    for note in examples.notes:
        logger.info(note)
    return dataclasses.replace(examples, time_format=None if table is None else table.parsing.time_format)


def examples_at(
    log: EventLog, cutoff: str | datetime.date | None = None, delay: str | datetime.timedelta | None = None
) -> Examples:
    """An example for every user of the log, at an ISO date or time, or with None for the whole history."""
    time = NO_CUTOFF if cutoff is None else parse_cutoffs([str(cutoff)], log, "the cutoff")[0]
    return _match(Keyed(log.name, log.ids.alias(""), np.full(len(log.users), time)), log, delay, labelled=False)


def _open(source: Any, log: EventLog, config: LabelsConfig, role: str) -> Table:
    parsing = config.to_parsing().replace(time_zone=config.time_zone or log.parsing.time_zone)
    return open_table(source, parsing, "labels", [config.user or log.schema.user, config.cutoff, config.label], role)


def _open_labels(source: Any, log: EventLog, config: LabelsConfig) -> Table:
    if source is None:
        raise InputError("There are no labels. Set labels.path to a table, or labels.rule to make them from the log.")
    if is_table(source):
        return _open(source, log, config, "labels")
    labels = np.asarray(source, dtype=object)
    if log.listed is None or labels.ndim != 1:
        raise InputError(
            f"Labels must be a table with the columns '{log.schema.user}' and '{config.label}'. "
            "A flat list of labels goes only with events that are given as one list per user."
        )
    if len(labels) != len(log.listed):
        raise InputError(
            f"The lengths differ: {len(labels):,} labels for {len(log.listed):,} lists of events. Give one for each."
        )
    name, columns = "the list of labels", [log.ids.alias("")[log.listed], labels]
    return Table(name, [in_memory(name, [log.schema.user, config.label], columns)], config.to_parsing(), "labels")


def _open_features(source: Any, log: EventLog, config: LabelsConfig) -> Table:
    if is_table(source):
        return _open(source, log, config, "features")
    array = np.asarray(source, dtype=object) if isinstance(source, Sequence) else np.asarray(source)
    if array.ndim != 2:
        raise InputError(f"The features have the shape {array.shape}. Give rows of equal length, one for each example.")
    columns = list(array.T)
    names = [log.schema.user, *(f"feature_{number}" for number in range(len(columns)))]
    part = in_memory("the array of features", names, [pl.Series(np.arange(len(array))), *columns])
    return Table(part.name, [part], config.to_parsing().replace(skip_unreadable=False), "labels")


def _choose_features(
    table: Table | None, extra: Table | None, log: EventLog, config: LabelsConfig, kinds: Mapping[str, Kind] | None
) -> tuple[dict[str, Kind | None], dict[str, Kind | None]]:
    """The features to read from the label table, and those to read from the other."""
    tables = [each for each in (table, extra) if each is not None]
    roles = (log.schema.user, config.user, config.cutoff, config.label, config.split, config.weight)
    reserved = {fold(name) for name in roles if name is not None}
    columns = [name for each in tables for name in each.columns if fold(name) not in reserved]
    if kinds is None and config.use_features is None and (unnamed := list(filter(UNNAMED.fullmatch, columns))):
        logger.info("Columns without a name, such as a saved index, are not features: %s.", listing(unnamed))
        columns = [name for name in columns if name not in unnamed]
    if len(columns) > MAX_FEATURES and kinds is None and config.use_features is None:
        raise InputError(
            f"There are {len(columns):,} features in {listing(each.name for each in tables)}, over the limit of "
            f"{MAX_FEATURES:,}. Choose some with labels.use_features."
        )
    asked = (
        [*(config.use_features or ()), *config.ignore_features, *config.categorical_features]
        if kinds is None
        else list(kinds)
    )
    if missing := [name for name in asked if not any(each.has(name) for each in tables)]:
        where = " or ".join(each.name for each in tables) or "any table"
        remedy = "Check the lists of features in labels" if kinds is None else "The model needs them"
        raise InputError(f"These feature columns are not in {where}: {listing(missing)}. {remedy}.")
    if kinds is None and (taken := [name for name in config.use_features or () if fold(name) in reserved]):
        raise InputError(f"'{taken[0]}' is a key, label, split or weight. Remove it from labels.use_features.")
    ignored, codes = set(map(fold, config.ignore_features)), set(map(fold, config.categorical_features))
    chosen: dict[str, Kind | None] = dict(kinds or {})
    for name in () if kinds is not None else columns if config.use_features is None else config.use_features:
        if fold(name) not in ignored:
            chosen[name] = "categorical" if fold(name) in codes else None
    own, others = ({name: kind for name, kind in chosen.items() if each and each.has(name)} for each in (table, extra))
    return own, others


def _append_features(keyed: Keyed, extra: Keyed) -> Keyed:
    if len(extra.ids) != len(keyed.ids):
        raise InputError(
            f"The lengths differ: {len(extra.ids):,} rows of features for {len(keyed.ids):,} examples in {keyed.name}. "
            "Give one row for each."
        )
    return dataclasses.replace(keyed, features=keyed.features | extra.features)


def _join_features(keyed: Keyed, extra: Keyed) -> Keyed:
    """A table of features without cutoffs holds one row for each user."""
    timed, ids = extra.cutoffs[0] != NO_CUTOFF, as_text(extra.ids)
    if timed and keyed.cutoffs[0] == NO_CUTOFF:
        raise InputError(f"{extra.name} has cutoffs and {keyed.name} has none. Add the cutoff column to it.")
    known = ids.unique()
    have = pl.DataFrame({"user": index_in(ids, known), "cutoff": extra.cutoffs})
    if (repeated := have.is_duplicated()).any():
        raise InputError(
            f"{extra.name} has more than one row for {_describe(extra, int(repeated.arg_true()[0]))}. "
            "Remove the repeated rows, so that each user and cutoff has one."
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
    return f"user '{keyed.ids[row]}'" + ("" if cutoff == NO_CUTOFF else f" at cutoff {show(cutoff)}")


def _match(keyed: Keyed, log: EventLog, delay: str | datetime.timedelta | None, labelled: bool) -> Examples:
    if (user := log.schema.user) in ("cutoff", "label", "split", "score", "prediction", "embedding"):
        raise InputError(f"The user column of {log.name} is called '{user}', as a column of the results is. Rename it.")
    ids, cutoffs, notes = as_text(keyed.ids), keyed.cutoffs, list(keyed.notes)
    users, timed = match_ids(ids, log.users, keyed.name, log.name), cutoffs[0] != NO_CUTOFF
    limits = cutoffs - microseconds(delay) if timed else cutoffs
    problem = None
    if (users < 0).all():
        problem = (
            f"No user id in {keyed.name} matches any event in {log.name}: it has {listing(ids.unique().sort()[:3])}, "
            f"and the log has {listing(log.users[:3])}. Check that both mean the same by '{log.schema.user}'."
        )
    elif limits.max() <= log.start:
        problem = (
            f"No example of {keyed.name} sees any event: the last cutoff is {show(cutoffs.max())} and {log.name} "
            f"starts at {show(log.start)}. Check the cutoffs, the delay and each table's time_format."
        )
    elif (users < 0).any():
        notes.append(f"{(users < 0).sum():,} of {len(users):,} examples are of users with no event in {log.name}.")
    if problem and labelled:
        raise InputError(problem)
    if problem:
        logger.warning(problem)
    if labelled and not timed:
        if microseconds(delay):
            raise InputError(f"labels.delay counts back from a cutoff, and {keyed.name} has none. Set labels.cutoff.")
        if log.listed is None:
            notes.append(f"There is no cutoff column in {keyed.name}, so each example sees its user's whole history.")

    times = pl.Series(cutoffs if timed else [None] * len(ids), dtype=pl.Int64).cast(pl.Datetime("us"))
    given = keyed.cutoff_type
    if isinstance(given, pl.Datetime) and given.time_zone:
        times = times.dt.replace_time_zone("UTC").dt.convert_time_zone(given.time_zone)
    elif log.zoned:
        times = times.dt.replace_time_zone("UTC")
    if isinstance(given, pl.Date | pl.Datetime):
        times = times.cast(given)
    return Examples(
        keys=pl.DataFrame({log.schema.user: keyed.ids, "cutoff": times}),
        users=users,
        groups=index_in(ids, ids.unique(maintain_order=True)),
        cutoffs=cutoffs,
        limits=limits,
        labels=keyed.labels if labelled else None,
        splits=np.full(len(ids), "test"),
        weights=np.ones(len(ids), np.float32) if keyed.weights is None else keyed.weights.astype(np.float32),
        features=pl.DataFrame(keyed.features or None, height=len(ids)),
        notes=tuple(notes),
    )
