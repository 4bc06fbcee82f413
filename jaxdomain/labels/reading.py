"""Reading examples: labels and features, matched with each other and with the log."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import polars as pl

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.frames import in_memory
from jaxdomain.ingest.names import listing
from jaxdomain.ingest.opening import is_table, open_table
from jaxdomain.ingest.reader import Table
from jaxdomain.labels.cutoffs import Moment
from jaxdomain.labels.examples import Examples
from jaxdomain.labels.feature_columns import (
    append_features,
    choose_features,
    join_features,
    other_columns,
    require_features,
)
from jaxdomain.labels.outcomes import refuse_giveaways
from jaxdomain.labels.run_split import RunSplit
from jaxdomain.labels.segments import segment_columns, with_segments
from jaxdomain.labels.splits import assign_splits, with_given_splits
from jaxdomain.labels.subjects import Found, Subject, subject_of, subject_of_table
from jaxdomain.labels.table import FeatureKind, Roles, WantedFeatures, read_table
from jaxdomain.tables.log import EventLog

logger = logging.getLogger(__name__)

FeatureKinds = Mapping[str, FeatureKind]
"""A trained model's given features, in its order."""

DEFAULT_LABELS = LabelsConfig()
DEFAULT_SUBJECT = subject_of(DEFAULT_LABELS)
NO_FEATURES: FeatureKinds = {}


def read_examples(
    source: Any,
    log: EventLog,
    config: LabelsConfig = DEFAULT_LABELS,
    *,
    features: Any = None,
    feature_kinds: FeatureKinds | None = None,
    run_split: RunSplit | None = None,
) -> Examples:
    """Reads labelled examples to train on, finds them in the log and splits them.

    Args:
        source: A path or data frame, whose other columns are features unless the config chooses some; one label for
            each list of a log that was given as lists; or None for the config's `path`, `rule` or `column`.
        log: What `read_events` returns.
        config: The names of the columns, how to split, and the like.
        features: A path or data frame keyed as the labels are, or a 2-D array with a row for each example. By default
            the config's `features`.
        feature_kinds: In place of the config's choice, the features of a model that is trained already.
        run_split: The split to take if neither the table nor the config gives one.
    """
    if isinstance(source, Examples):
        return source
    if source is not None and config.use_features is None:
        config = config.replace(use_features="all")
    tables = _Tables.labelled(source, features, log, config)
    subject = tables.subject
    if feature_kinds is None:
        wanted = choose_features(tables.examples, tables.features, subject.reserved_columns(log), subject.config)
        examples, found = tables.read(subject.labelled, wanted)
        if tables.examples is not None:
            subject.check_columns(tables.examples, found, log)
            examples = tables.noting_unused_columns(examples)
        is_array = tables.features is not None and not tables.features_are_keyed
        if not isinstance(config.use_features, tuple) and not is_array:
            refuse_giveaways(examples, found.name)
    else:
        examples, found = tables.read_for_model(subject.labelled, feature_kinds)
    if run_split is not None:
        examples, found = run_split.offer(examples, found, subject.config)
    return _announced(subject.split(examples, found, log))


def read_test_examples(
    source: Any,
    log: EventLog,
    config: LabelsConfig,
    *,
    features: Any = None,
    feature_kinds: FeatureKinds,
    since: Moment | None = None,
) -> Examples:
    """Reads labelled examples to judge a finished model on: the test rows of a table that has splits, or else all.

    The arguments are those of `read_examples`. Of examples that the log labels, `since` takes those from a time on.
    """
    if isinstance(source, Examples):
        return source
    tables = _Tables.labelled(source, features, log, config, since)
    examples, found = tables.read_for_model(tables.subject.labelled, feature_kinds)
    if tables.examples is not None or config.rule is None:
        examples = with_given_splits(examples, found.splits, found.name)
    examples = tables.subject.without_repeats(examples, found.name, log)
    return _announced(examples.take(examples.splits == "test"))


def read_unlabelled(
    source: Any,
    log: EventLog,
    subject: Subject = DEFAULT_SUBJECT,
    *,
    features: Any = None,
    feature_kinds: FeatureKinds = NO_FEATURES,
) -> Examples:
    """Reads examples to score: those of a table, whose labels, splits and weights are ignored, or with None all.

    `subject` is the model's, with any cutoff at which to score everyone: see `subject_of`.
    """
    if isinstance(source, Examples):
        return source
    if source is None and features is None and feature_kinds:
        raise InputError(f"The model needs the features {listing(feature_kinds, 5)}. Give examples that have them.")
    table = None if source is None else open_labels(source, log, subject.config)
    examples, _ = _Tables.open(subject, log, table, features).read_for_model(subject.unlabelled, feature_kinds)
    return _announced(examples)


def read_splits(source: Any, log: EventLog) -> Examples:
    """Reads only as much of a label table as tells which users are held out, and from when on."""
    tables = _Tables.labelled(source, None, log, DEFAULT_LABELS)
    assert tables.examples is not None
    examples, found = tables.read(tables.subject.labelled, {})
    tables.subject.check_columns(tables.examples, found, log)
    return assign_splits(examples, found.splits, log, DEFAULT_LABELS, found.name)


def open_labels(source: Any, log: EventLog, config: LabelsConfig) -> Table:
    """Opens a table of examples, or makes one of a flat list of labels."""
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
    users = log.ids.alias("")[log.listed]
    part = in_memory("the list of labels", [log.schema.user, config.label], [users, labels])
    return Table(part.name, [part], config.to_parsing(), "labels")


_Find = Callable[[Table | None, WantedFeatures, EventLog], Found]


@dataclasses.dataclass(frozen=True)
class _Tables:
    """The opened tables that examples are read from. Either may be absent."""

    subject: Subject
    log: EventLog
    examples: Table | None
    features: Table | None
    features_are_keyed: bool
    """False for an array, whose rows are in the order of the examples."""

    @classmethod
    def open(cls, subject: Subject, log: EventLog, examples: Table | None, features: Any) -> Self:
        if features is None:
            return cls(subject, log, examples, None, features_are_keyed=False)
        if is_table(features):
            table = _open(features, log, subject.config, "features")
            return cls(subject, log, examples, table, features_are_keyed=True)
        return cls(subject, log, examples, _array_as_table(features, subject.config), features_are_keyed=False)

    @classmethod
    def labelled(
        cls, source: Any, features: Any, log: EventLog, config: LabelsConfig, since: Moment | None = None
    ) -> Self:
        """The given tables, or else the config's."""
        source = config.path if source is None else source
        features = config.features if features is None else features
        table = None if source is None else open_labels(source, log, config)
        return cls.open(subject_of_table(table, log, config, since), log, table, features)

    @property
    def given(self) -> list[Table]:
        return [table for table in (self.examples, self.features) if table is not None]

    def read(self, find: _Find, wanted: WantedFeatures) -> Found:
        """The examples that `find` gives, with the wanted features and the config's segments from either table."""
        segments = self.subject.config.segments
        in_tables = segment_columns(segments, self.given, self.subject.reserved_columns(self.log), self.log)
        as_categories: WantedFeatures = {name: "categorical" for name in in_tables if name not in wanted}
        columns = {**wanted, **as_categories}
        examples, found = find(self.examples, columns, self.log)
        if self.features is not None and not self.features_are_keyed:
            found = append_features(found, read_table(self.features, Roles(), wanted, self.log, self.subject.config))
        elif self.features is not None and any(map(self.features.has, columns)):
            roles = self.subject.key_roles(self.features, self.log)
            extra = read_table(self.features, roles, columns, self.log, self.subject.config)
            found = join_features(found, extra)
            examples = dataclasses.replace(examples, notes=(*examples.notes, *extra.notes))
        features = {name: values for name, values in found.features.items() if name in wanted}
        return dataclasses.replace(
            with_segments(examples, segments, found, self.log),
            features=pl.DataFrame(features or None, height=len(examples)),
            time_format=None if self.examples is None else self.examples.parsing.time_format,
        ), found

    def read_for_model(self, find: _Find, kinds: FeatureKinds) -> Found:
        """Reads as `read` does, with exactly a trained model's features, in its order."""
        require_features(self.given, kinds, "The model needs them")
        examples, found = self.read(find, kinds)
        features = pl.DataFrame({name: found.features[name] for name in kinds} or None, height=len(examples))
        return dataclasses.replace(examples, features=features), found

    def noting_unused_columns(self, examples: Examples) -> Examples:
        """Says which columns of the label table are no features, if the config has chosen none."""
        config = self.subject.config
        used = [*self.subject.reserved_columns(self.log), *config.named_columns, *examples.features.columns]
        used += config.segments
        unused = other_columns(self.examples, used)
        if config.use_features is not None or self.examples is None or not unused:
            return examples
        return examples.noting(
            f"These columns of {self.examples.name} are not features: {listing(unused)}. List those that are known at "
            "the cutoff in labels.use_features."
        )


def _announced(examples: Examples) -> Examples:
    for note in examples.notes:
        logger.info(note)
    return examples


def _open(source: Any, log: EventLog, config: LabelsConfig, role: str) -> Table:
    parsing = config.to_parsing().replace(time_zone=config.time_zone or log.parsing.time_zone)
    keys = [config.user or log.schema.user, config.cutoff, config.label_column, log.parsing.id]
    return open_table(source, parsing, "labels", [key for key in keys if key is not None], role)


def _array_as_table(source: Any, config: LabelsConfig) -> Table:
    array = np.asarray(source, dtype=object) if isinstance(source, Sequence) else np.asarray(source)
    if array.ndim != 2:
        raise InputError(f"The features have the shape {array.shape}. Give rows of equal length, one for each example.")
    names = [f"feature_{number}" for number in range(array.shape[1])]
    part = in_memory("the array of features", ["", *names], [pl.Series(np.arange(len(array))), *array.T])
    return Table(part.name, [part], config.to_parsing().replace(skip_unreadable=False), "labels")
