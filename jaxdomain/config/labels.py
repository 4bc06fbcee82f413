"""Where the labels come from, and how they are split."""

import datetime
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator

from jaxdomain.config.durations import Duration, Period, Span, microseconds
from jaxdomain.config.tables import Parsing, Spelling
from jaxdomain.record import Record


def _as_text(value: Any) -> Any:
    """YAML turns some words into dates and booleans."""
    if isinstance(value, bool):
        return str(value).lower()
    return value.isoformat() if isinstance(value, datetime.date) else value


def _list_or_all(value: Any) -> Any:
    """Says what is expected once, where pydantic would say it for each of the two types."""
    if not isinstance(value, list | tuple | None) and value != "all":
        raise ValueError("must be a list, such as [a, b], or the word all")
    return value


TaskName = Literal["binary", "multiclass", "regression", "total"]
Text = Annotated[str, BeforeValidator(_as_text)]
Share = Annotated[float, pydantic.Field(ge=0, lt=1)]


class Range(Record):
    """The numbers from `min` to `max`, both included."""

    min: pydantic.FiniteFloat | None = None
    max: pydantic.FiniteFloat | None = None

    def __str__(self) -> str:
        if self.min is None:
            return f"at most {self.max:,.12g}"
        return f"at least {self.min:,.12g}" if self.max is None else f"{self.min:,.12g} to {self.max:,.12g}"

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a range needs `min`, `max` or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`; swap them")
        return self


def _as_condition(value: Any) -> Any:
    """Says what is wrong once, where pydantic would say it for each of the three forms."""
    if isinstance(value, dict) and value.keys() <= Range.model_fields.keys():
        return Range(**value)
    values = value if isinstance(value, list | tuple) else [value]
    if isinstance(value, Range) or (values and all(isinstance(_as_text(each), str | int | float) for each in values)):
        return value
    raise ValueError("must be a value, a list such as [a, b], or a range such as {min: 20, max: 50}")


Condition = Annotated[Text | tuple[Text, ...] | Range, BeforeValidator(_as_condition)]
"""What a column must be: this value, one of these, or in this range."""


class LabelRule(Record):
    """Labels made from what the log holds in the `horizon` from each cutoff."""

    target: Literal["any_event", "no_event", "count", "sum"]
    """What to predict: whether there is an event, whether there is none, how many, or the sum of `field`."""
    table: str | None = None
    """Of several tables, the one whose events count. `field` and `where` then name its columns."""
    field: str | None = None
    """For `sum`: the amount or number field to add up."""
    where: dict[str, Condition] = pydantic.Field(default_factory=dict)
    """Count only events that meet all of these, such as {department: [FUEL, DELI], amount: {min: 20}}."""
    cutoffs: tuple[Text, ...] = ()
    """The cutoffs, as ISO dates or times."""
    every: Period | None = None
    """In place of `cutoffs`: the time between them, such as 28d or 1mo."""
    start: Text | None = None
    """With `every`: the first cutoff. By default the first midnight with `active_within` of the log before it."""
    end: Text | None = None
    """With `every`: no cutoff is later than this. By default as late as the log allows."""
    active_within: Span | None = None
    """A user counts at a cutoff if they had an event this recently, such as 90d. By default, at any time before."""
    active_in: tuple[str, ...] = ()
    """Of several tables, those whose events make a user active. With `active_within`, by default `table` alone."""
    max_silence: Span | None = None
    """The longest that the whole log may be silent, as over a holiday. A longer silence is a gap in the data."""
    max_examples: pydantic.PositiveInt | None = 20_000_000
    """A rule that would make more examples than this is refused at once."""

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.cutoffs) == (self.every is not None):
            raise ValueError("give either `cutoffs` (a list of dates) or `every` (such as 28d or 1mo)")
        if self.cutoffs and (self.start or self.end):
            raise ValueError("`start` and `end` go with `every`, not with `cutoffs`")
        if (self.target == "sum") != (self.field is not None):
            raise ValueError("`target: sum` needs a `field`, and no other target takes one")
        return self


class _Labels(Record):
    path: str | None = None
    """The label table: the user column, cutoff, label and split. Other columns count only in `use_features`."""
    rule: LabelRule | None = None
    """In place of `path`: how to make labels from the log."""
    column: str | None = None
    """A label for each event, empty where unknown: a column of the log, or of a `path` keyed by `events.id`."""
    table: str | None = None
    """With `column` and several tables of events: the one whose events are labelled and scored."""
    features: str | None = None
    """A table of more features, keyed by the user column and cutoff or, for events, by their id."""
    task: TaskName | None = None
    """By default it is inferred from the labels."""
    positive: Text | None = None
    """In a binary task, the label whose chance is scored. By default the greater: 1, true, the later in sort order."""
    classes: tuple[Text, ...] = ()
    """Names of classes that would otherwise stand for a missing label, such as NA."""
    user: str | None = None
    """The user column, if its name is not the same as in the log."""
    cutoff: str = "cutoff"
    """The cutoff column. Without one, each example sees its user's whole history."""
    label: str = "label"
    """The label column."""
    split: str = "split"
    """The column that says train, valid or test."""
    weight: str | None = None
    """A column of example weights."""
    use_features: Annotated[tuple[str, ...] | Literal["all"] | None, BeforeValidator(_list_or_all)] = None
    """The columns of the two tables to use as features, or `all`. By default, those of `features` alone."""
    ignore_features: tuple[str, ...] = ()
    """Columns not to use as features, such as another outcome."""
    categorical_features: tuple[str, ...] = ()
    """Features that look like numbers but are codes, such as a store's number."""
    split_by: Literal["user", "time"] | None = None
    """How to split a table that has no split column. By default, by a stable hash of the user."""
    valid_share: Share = 0.15
    """The share of users, or under a split by time of examples, that goes to valid."""
    test_share: Share = 0.15
    """The same for test."""
    valid_from: Text | None = None
    """In place of the share: split by time, with valid from this ISO date or time on."""
    test_from: Text | None = None
    """The same for test."""
    horizon: Duration | None = None
    """How far a label looks ahead of its cutoff, such as 28d, or 0. A rule and a split by time need it."""
    delay: Duration | None = None
    """How long events take to be booked, such as 2d. Those this close before a cutoff are hidden."""
    negatives_per_positive: pydantic.PositiveInt | None = 50
    """Train on so many events of the commonest label for each other one (at least 50,000), weighted up."""
    description: str | None = None
    """The question in a sentence, with which the report opens. By default it follows the rule or the label's name."""
    segments: tuple[str, ...] = ()
    """Columns of the two tables, or fields of the log, within whose values the report measures the model."""


class LabelsConfig(Spelling, _Labels):
    """The examples to fine-tune on: a label table, a rule that makes one from the log, or a label for each event."""

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.rule is not None and self.path is not None:
            raise ValueError("give either `path` or `rule`, not both")
        if self.rule is not None and self.column is not None:
            raise ValueError("give either `column` or `rule`, not both")
        if self.rule is not None and not microseconds(self.horizon):
            raise ValueError("a `rule` needs a `horizon` beside it, such as 28d")
        if self.split_by == "user" and (self.valid_from or self.test_from):
            raise ValueError("valid_from and test_from split by time; remove them or `split_by: user`")
        if self.valid_share + self.test_share >= 1:
            raise ValueError("valid_share and test_share leave nothing to train on")
        return self

    @property
    def label_column(self) -> str:
        """The name of the column of labels, for cutoffs or for events."""
        return self.column or self.label

    @property
    def is_in_log(self) -> bool:
        """Whether the labels are a column of the log's own files."""
        return self.column is not None and self.path is None

    @property
    def named_columns(self) -> list[str]:
        """The columns that the lists of features name."""
        used = self.use_features if isinstance(self.use_features, tuple) else ()
        return [*used, *self.ignore_features, *self.categorical_features]

    @property
    def split_key(self) -> str | None:
        """The key that asks for a split of our own making, if any does."""
        return next((key for key in ("valid_from", "test_from", "split_by") if getattr(self, key)), None)

    @property
    def asks_for_split(self) -> bool:
        """Whether any key says how to split, or in what shares."""
        return self.split_key is not None or bool(self.model_fields_set & {"valid_share", "test_share"})

    @property
    def splits_by_time(self) -> bool:
        return self.split_key is not None and self.split_by != "user"

    def to_parsing(self) -> Parsing:
        return Parsing(**{key: getattr(self, key) for key in Spelling.model_fields})
