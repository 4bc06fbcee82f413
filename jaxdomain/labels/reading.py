"""Reading examples: labels and features, matched with each other and with the log."""

import dataclasses
import datetime
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.frames import in_memory
from jaxdomain.ingest.opening import is_table, open_table
from jaxdomain.ingest.reader import Table
from jaxdomain.labels.events import Listed, check_event_labels, sample_negatives
from jaxdomain.labels.examples import Examples
from jaxdomain.labels.feature_columns import (
    append_features,
    choose_features,
    features_in,
    join_features,
    require_features,
)
from jaxdomain.labels.keyed import Keyed, Kind, read_keyed
from jaxdomain.labels.matching import match_log
from jaxdomain.labels.repeats import check_repeats
from jaxdomain.labels.rule import apply_rule, check_dated_tables, parse_cutoffs
from jaxdomain.labels.splits import with_given_splits, with_splits
from jaxdomain.tables.log import EventLog

logger = logging.getLogger(__name__)

DEFAULT_LABELS = LabelsConfig()


def read_examples(
    source: Any,
    log: EventLog,
    config: LabelsConfig = DEFAULT_LABELS,
    *,
    features: Any = None,
    labelled: bool = True,
    feature_names: Mapping[str, Kind] | None = None,
    since: str | datetime.date | None = None,
    only_test: bool = False,
) -> Examples:
    """Reads a table of examples and finds their users in the log.

    Args:
        source: A path or data frame; one label for each list of a log that was given as lists; or None for the
            config's `path`, `rule` or `column`.
        features: A path or data frame keyed by user and cutoff or by event id, or a 2-D array with a row for each
            example. With labels, the config's `features` by default.
        labelled: False for scoring, which ignores labels, splits and weights.
        feature_names: The features to read from either table, and their kinds. By default all other columns.
        since: Where the examples are events, to be scored with no `source`: only those from this date or time on.
        only_test: To judge a finished model: take the test examples of a table that has splits, or else all.
    """
    if isinstance(source, Examples):
        return source
    source = config.path if source is None else source
    features = config.features if features is None and labelled else features
    has_table = source is not None or (config.rule is None and config.column is None)
    table = open_labels(source, log, config) if has_table else None
    extra = None if features is None else _open_features(features, log, config)
    tables = [each for each in (table, extra) if each is not None]
    if labelled and table is not None and log.parsing.id and table.has(log.parsing.id) and not table.has(config.cutoff):
        config = config.replace(column=config.column or config.label)
    require_features(tables, list(feature_names or {}), "The model needs them")
    kinds = choose_features(tables, log, config) if feature_names is None else feature_names
    events = None
    if config.column is not None:
        check_event_labels(log, config, table is not None or is_table(features))
        events, keyed = _read_events(
            table, Listed.of(log, since, log.table_number(config.table, "labels.table")), config, kinds, labelled
        )
    elif table is None:
        keyed = apply_rule(log, config)
    else:
        keyed = read_keyed(table, log, config, features_in(table, kinds), labelled=labelled)
    if extra is not None and not is_table(features):
        keyed = append_features(
            keyed, read_keyed(extra, log, config.replace(column=None), features_in(extra, kinds), labelled=False)
        )
    elif extra is not None and (wanted := features_in(extra, kinds)):
        keyed = join_features(keyed, read_keyed(extra, log, config, wanted, labelled=False))
    if feature_names is not None:
        keyed = dataclasses.replace(keyed, features={name: keyed.features[name] for name in feature_names})
    examples = match_log(keyed, log, config.delay, labelled=labelled) if events is None else events.examples(keyed)
    if only_test:
        examples = with_given_splits(examples, keyed.splits, keyed.name)
    elif labelled:
        valid, test = (
            None if date is None else int(parse_cutoffs([date], log, f"labels.{key}")[0])
            for key, date in (("valid_from", config.valid_from), ("test_from", config.test_from))
        )
        examples = with_splits(examples, keyed.splits, config, keyed.name, (valid, test))
    if labelled and keyed.has_cutoffs | examples.are_events:
        check_dated_tables(log, examples.cutoffs)
    for note in (said := examples.notes):
        logger.info(note)
    if (
        labelled and (table is not None or examples.are_events) and feature_names != {}
    ):  # without their features, different examples would look alike
        said = (examples := check_repeats(examples, log, config, keyed.name)).notes
    if only_test:
        examples = examples.take(examples.splits == "test")
    elif labelled and examples.are_events:
        examples = sample_negatives(examples, config)
        for note in examples.notes[len(said) :]:
            logger.info(note)
    return dataclasses.replace(examples, time_format=None if table is None else table.parsing.time_format)


def _read_events(
    table: Table | None, events: Listed, config: LabelsConfig, kinds: Mapping[str, Kind | None], labelled: bool
) -> tuple[Listed, Keyed]:
    """The events that are examples, and what is said of them: in a table, in the log itself, or nowhere."""
    log = events.log
    if table is not None:
        return events.match(read_keyed(table, log, config, features_in(table, kinds), labelled=labelled), by_row=False)
    if not labelled:
        return events, events.keyed()
    source = log.sources[log.table_number(config.table, "labels.table")].table
    own = Table(source.name, source.parts, source.parsing, source.section)
    return events.match(read_keyed(own, log, config, {}, labelled=True), by_row=True)


def _open(source: Any, log: EventLog, config: LabelsConfig, role: str) -> Table:
    parsing = config.to_parsing().replace(time_zone=config.time_zone or log.parsing.time_zone)
    keys = [config.user or log.schema.user, config.cutoff, config.column or config.label, log.parsing.id]
    return open_table(source, parsing, "labels", [key for key in keys if key is not None], role)


def open_labels(source: Any, log: EventLog, config: LabelsConfig) -> Table:
    if source is None:
        raise InputError("There are no labels. Set labels.path to a table, labels.column or labels.rule.")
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
