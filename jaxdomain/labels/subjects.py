"""What a model's examples are: users at cutoffs, or events. `subject_of` decides it, and the rest need not ask."""

import abc
import dataclasses
from typing import ClassVar

import numpy as np

from jaxdomain.config.durations import microseconds
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import fold
from jaxdomain.ingest.reader import Table
from jaxdomain.labels.cutoffs import Moment, limits_of, parse_cutoff, refuse_unnamed_cutoffs
from jaxdomain.labels.events import EventList, own_fields, sample_negatives
from jaxdomain.labels.examples import NO_CUTOFF, EventExamples, Examples
from jaxdomain.labels.feature_columns import other_columns
from jaxdomain.labels.horizons import SET_HORIZON, apart_in_time, apart_within_users, refuse_unknown_overlap
from jaxdomain.labels.matching import everyone_at, match_users
from jaxdomain.labels.repeats import without_contradictions, without_copies
from jaxdomain.labels.rule import apply_rule
from jaxdomain.labels.splits import assign_splits, refuse_unnamed_splits
from jaxdomain.labels.table import ExampleTable, Roles, WantedFeatures, read_table
from jaxdomain.tables.log import EventLog, in_table

Found = tuple[Examples, ExampleTable]
"""Examples that have no features or splits yet, and what their table says of each."""


@dataclasses.dataclass(frozen=True)
class Subject(abc.ABC):
    """How examples of one kind are listed, found in the log and split."""

    config: LabelsConfig
    cutoff: Moment | None = None
    since: Moment | None = None
    needs_history: bool = True
    """Whether users to score are refused if none of them has an event before their cutoff."""

    label_key: ClassVar[str]
    """The key of `labels` that names the label column."""
    needs_event_ids: ClassVar[bool]
    """Whether the log must be read with its ids."""
    takes_cutoffs: ClassVar[bool]
    """Whether a label table may have cutoffs, and so a horizon is worth stating."""

    @abc.abstractmethod
    def key_columns(self, log: EventLog) -> list[str]:
        """The names of the columns that say which example a row is about."""

    @abc.abstractmethod
    def key_roles(self, table: Table, log: EventLog) -> Roles:
        """The columns by which a table without labels is keyed."""

    @abc.abstractmethod
    def labelled(self, table: Table | None, features: WantedFeatures, log: EventLog) -> Found:
        """The examples of a label table, or without one those that the log itself labels."""

    @abc.abstractmethod
    def unlabelled(self, table: Table | None, features: WantedFeatures, log: EventLog) -> Found:
        """The examples that a table lists, or without one all that the log has."""

    @abc.abstractmethod
    def example_of_one(self, log: EventLog) -> Examples:
        """The one example to score in a log of one user."""

    @abc.abstractmethod
    def split(self, examples: Examples, table: ExampleTable, log: EventLog) -> Examples:
        """Assigns the splits, and leaves out the examples by which one would give another away."""

    @abc.abstractmethod
    def without_repeats(self, examples: Examples, name: str, log: EventLog) -> Examples:
        """Leaves out, or refuses, examples that are the same to a model."""

    def reserved_columns(self, log: EventLog) -> list[str]:
        """The names of the columns that have a role, and so are no features."""
        config = self.config
        roles = [log.schema.user, config.user, "cutoff", config.cutoff, config.label, config.label_column, config.split]
        return [name for name in (*self.key_columns(log), *roles, config.weight) if name is not None]

    def check_columns(self, table: Table, found: ExampleTable, log: EventLog) -> None:
        """Refuses a label table with a column that seems to play a role that the config gives to none."""
        if found.splits is None and not self.config.split_key:
            refuse_unnamed_splits(table, self._unexplained_columns(table, log))

    def _unexplained_columns(self, table: Table, log: EventLog) -> list[str]:
        return other_columns(table, [*self.reserved_columns(log), *self.config.named_columns])

    def _with_label_roles(self, roles: Roles, table: Table) -> Roles:
        config = self.config
        split = config.split if table.has(config.split) or config.split != "split" else None
        named = {self.label_key: config.label_column, "split": split, "weight": config.weight}
        for key, column in named.items():
            if column is not None:
                table.require(column, f"Set labels.{key} to the right column.")
        return dataclasses.replace(roles, label=config.label_column, split=split, weight=config.weight)


def subject_of(config: LabelsConfig, *, cutoff: Moment | None = None, since: Moment | None = None) -> Subject:
    """What a config labels. To score without a table, users take a `cutoff` and events may take a time `since`."""
    if config.column is None:
        return UsersAtCutoffs(config, cutoff=cutoff, since=since)
    if cutoff is not None:
        raise InputError(
            "This model scores events, not users at a cutoff. Leave the cutoff out; `since` takes those from a time on."
        )
    return Events(config, since=since)


def subject_of_table(table: Table | None, log: EventLog, config: LabelsConfig, since: Moment | None = None) -> Subject:
    """As `subject_of`, but a label table that has event ids and no cutoffs labels events, whatever the config says."""
    if table is not None and log.parsing.id and table.has(log.parsing.id) and not table.has(config.cutoff):
        config = config.replace(column=config.label_column)
    return subject_of(config, since=since)


class UsersAtCutoffs(Subject):
    """An example is a user and a cutoff, and sees that user's events before it."""

    label_key = "label"
    needs_event_ids = False
    takes_cutoffs = True

    def key_columns(self, log: EventLog) -> list[str]:
        return [self.config.user or log.schema.user, self.config.cutoff]

    def key_roles(self, table: Table, log: EventLog) -> Roles:
        """A table of features, or of examples to score, need not follow the label table in renaming its keys."""
        return self._roles(table, log, self.config.cutoff if table.has(self.config.cutoff) else "cutoff")

    def labelled(self, table: Table | None, features: WantedFeatures, log: EventLog) -> Found:
        config = self.config
        if table is not None:
            roles = self._with_label_roles(self._roles(table, log, config.cutoff), table)
            found = read_table(table, roles, features, log, config)
        elif config.rule is not None:
            since = None if self.since is None else parse_cutoff(self.since, log, "`since`")
            found = apply_rule(log, config, since)
        else:
            raise InputError("There are no labels. Give a table of them (--labels, labels.path), or set labels.rule.")
        if not found.has_cutoffs and microseconds(config.delay):
            raise InputError(f"labels.delay counts back from a cutoff, and {found.name} has none. Set labels.cutoff.")
        examples = match_users(found, log, config.delay)
        if not found.has_cutoffs and log.listed is None:
            examples = examples.noting(
                f"There is no cutoff column in {found.name}, so each example sees its user's whole history."
            )
        return examples, found

    def unlabelled(self, table: Table | None, features: WantedFeatures, log: EventLog) -> Found:
        if self.since is not None:
            raise InputError("`since` is for a model that scores events. Give this one a `cutoff`.")
        if table is None:
            found = everyone_at(log, self.cutoff)
        elif self.cutoff is None:
            found = read_table(table, self.key_roles(table, log), features, log, self.config)
        else:
            raise InputError("Give either examples or a cutoff, not both.")
        return match_users(found, log, self.config.delay, self.needs_history), found

    def example_of_one(self, log: EventLog) -> Examples:
        if self.cutoff is None:
            return Examples.of_one(NO_CUTOFF, NO_CUTOFF)
        cutoff = parse_cutoff(self.cutoff, log, "the cutoff")
        return Examples.of_one(cutoff, limits_of(np.array([cutoff]), log, self.config.delay).item())

    def check_columns(self, table: Table, found: ExampleTable, log: EventLog) -> None:
        super().check_columns(table, found, log)
        if not found.has_cutoffs:
            refuse_unnamed_cutoffs(table, self._unexplained_columns(table, log))

    def split(self, examples: Examples, table: ExampleTable, log: EventLog) -> Examples:
        config = self.config
        examples = assign_splits(examples, table.splits, log, config, table.name)
        if config.splits_by_time and config.horizon is None:
            raise InputError(f"Under a split by time, the last train labels may tell of the test period. {SET_HORIZON}")
        refuse_unknown_overlap(examples, config, table.name)
        examples = self.without_repeats(examples, table.name, log)
        examples = apart_in_time(examples, config, table.name)
        return apart_within_users(examples, config, table.name)

    def without_repeats(self, examples: Examples, name: str, log: EventLog) -> Examples:
        return without_copies(without_contradictions(examples, self.config, name), name)

    def _roles(self, table: Table, log: EventLog, cutoff: str) -> Roles:
        user = log.schema.user
        if self.config.user is not None and (table.has(self.config.user) or not table.has(user)):
            user = self.config.user
        table.require(user, "Set labels.user to the right column.")
        if cutoff == "cutoff" and not table.has(cutoff):
            return Roles(id=user)
        table.require(cutoff, "Set labels.cutoff to the right column.")
        return Roles(id=user, cutoff=cutoff)


class Events(Subject):
    """An example is an event, and sees itself and its user's earlier ones."""

    label_key = "column"
    needs_event_ids = True
    takes_cutoffs = False

    def key_columns(self, log: EventLog) -> list[str]:
        return [name for name in (log.parsing.id, log.schema.time) if name is not None]

    def key_roles(self, table: Table, log: EventLog) -> Roles:
        key = log.parsing.tables.get(self.config.table or "", log.parsing).id
        if key is None:
            raise InputError("A table with a row for each event needs a key. Set events.id to the column of event ids.")
        table.require(key, "Set events.id to the right column.")
        return Roles(id=key, noun="event", needs_labels=False)

    def labelled(self, table: Table | None, features: WantedFeatures, log: EventLog) -> Found:
        self._check_config(log)
        events = self._events(table, log)
        if table is None:
            source = log.sources[self._table_number(log)].table
            own = Table(source.name, source.parts, source.parsing, source.section)
            roles = self._with_label_roles(Roles(noun="event", needs_labels=False), own)
            events, found = events.match_rows(read_table(own, roles, {}, log, self.config))
        else:
            roles = self._with_label_roles(self.key_roles(table, log), table)
            events, found = events.match_ids(read_table(table, roles, features, log, self.config))
        return events.examples(found), found

    def unlabelled(self, table: Table | None, features: WantedFeatures, log: EventLog) -> Found:
        events = self._events(table, log)
        if table is None:
            found = events.as_table()
        else:
            events, found = events.match_ids(read_table(table, self.key_roles(table, log), features, log, self.config))
        return events.examples(found), found

    def example_of_one(self, log: EventLog) -> Examples:
        (shard,) = log.shards()
        scored = np.flatnonzero(in_table(shard.fields, self.config.table))
        if not len(scored):
            raise InputError(f"This model scores the newest event of {self.config.table or 'a user'}. Give one.")
        time = shard.times[scored[-1]]
        return EventExamples.of_one(time, time + 1, count=scored[-1] + 1)

    def split(self, examples: Examples, table: ExampleTable, log: EventLog) -> Examples:
        """An event's label is mostly about that event alone, so only labels that seem to overlap need a horizon."""
        examples = assign_splits(examples, table.splits, log, self.config, table.name)
        if examples.split_time is not None:
            refuse_unknown_overlap(examples, self.config, table.name)
        examples = apart_in_time(examples, self.config, table.name)
        examples = self.without_repeats(examples, table.name, log)
        return sample_negatives(examples, self.config)

    def without_repeats(self, examples: Examples, name: str, log: EventLog) -> Examples:
        """Two equal purchases on one day may well be two purchases, so their labels may differ."""
        return without_copies(examples, name, own_fields(examples, log))

    def _table_number(self, log: EventLog) -> int:
        return log.table_number(self.config.table, "labels.table")

    def _events(self, table: Table | None, log: EventLog) -> EventList:
        if table is not None and self.since is not None:
            raise InputError("Give either a table of events or `since`, not both. Remove rows from the table instead.")
        return EventList.of(log, self.since, self._table_number(log))

    def _check_config(self, log: EventLog) -> None:
        config = self.config
        field = f"{config.table}.{config.label_column}" if config.table else config.label_column
        if fold(field) in map(fold, (*log.schema.fields, log.schema.user, log.schema.time)):
            raise InputError(
                f"'{config.column}' is the label, which a model must never see. Remove it from events.fields, or set "
                "labels.column to another column."
            )
        if microseconds(config.delay):
            raise InputError("labels.delay hides the events just before a cutoff, but an event sees itself. Remove it.")
