"""Which columns of a label table are the label, the cutoff and the split, and which may be features."""

from collections.abc import Collection, Sequence

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.drafting import words
from jaxdomain.drafting.sample import Column, readable_columns, sample_columns
from jaxdomain.errors import InputError
from jaxdomain.ingest.header import UNNAMED
from jaxdomain.ingest.names import fold, listing
from jaxdomain.ingest.reader import Table
from jaxdomain.labels import Examples
from jaxdomain.labels.outcomes import Told
from jaxdomain.labels.splits import SPELLINGS
from jaxdomain.labels.subjects import subject_of_table
from jaxdomain.tables.log import EventLog

_MEDS_LABELS = ("boolean_value", "integer_value", "float_value", "categorical_value")


def propose_columns(
    table: Table, config: LabelsConfig, log: EventLog, has_cutoffs: bool
) -> tuple[LabelsConfig, list[str]]:
    """The config with the keys that were not set filled in, and the other columns but for dates.

    Dates that may be the cutoff are never passed over without asking.
    """
    subject = subject_of_table(table, log, config)
    keys = [*subject.reserved_columns(log), log.parsing.id or log.schema.user]
    names, _ = readable_columns(table)
    names = [name for name in names if fold(name) not in map(fold, keys) and not UNNAMED.fullmatch(name)]
    columns = sample_columns(table, names) if names else []
    dates = [column for column in columns if column.holds_times or _holds_compact_dates(column)]

    def is_open(key: str) -> bool:
        return key not in config.model_fields_set and not table.has(key)

    likely = [column for column in dates if not column.is_called(words.STANDING_TIME)]
    if likely and is_open("cutoff") and has_cutoffs and subject.takes_cutoffs:
        config = config.replace(cutoff=_choose_cutoff(likely, table))
    splits = list(filter(_holds_splits, columns))
    if is_open("split") and len(splits) == 1:
        config = config.replace(split=splits[0].name)
    rest = [each for each in columns if each not in dates and each.name != config.split and each.text.count()]
    if is_open("label") and config.column is None:
        named = [column for column in rest if column.is_called(words.LABEL) or column.name in _MEDS_LABELS] or rest
        if len(named) == 1:
            config = config.replace(label=named[0].name)
    config = config.replace(ignore_features=[column.name for column in dates if column.name != config.cutoff])
    return config, [column.name for column in rest if column.name != config.label]


def why_outcomes(examples: Examples, doubtful: Collection[str], config: LabelsConfig, log: EventLog) -> dict[str, str]:
    """Those of the examples' features that may be outcomes too, each with its reason.

    A `doubtful` one may be from after the cutoff, so it is also left out for its name, or if it tells much. But one
    that is a category of the log names a candidate item, which may well do so.
    """
    assert examples.labels is not None
    reasons = {}
    for feature in examples.features:
        name = feature.name
        column = Column(name, feature)
        told = Told.of(feature, examples.labels)
        is_named_so = column.is_called(words.OUTCOME) or column.is_named_after(config.label_column)
        is_candidate = name in log.schema.fields and not log.schema.fields[name].is_numeric
        if name in doubtful and is_named_so:
            reasons[name] = "named like an outcome"
        elif told.is_nearly_all or (name in doubtful and told.is_much and not is_candidate):
            reasons[name] = "alone it tells much of the label, as another outcome would"
    return reasons


def _choose_cutoff(dates: Sequence[Column], table: Table) -> str:
    named = [column for column in dates if column.is_called(words.CUTOFF)]
    if len(named) != 1:
        raise InputError(
            f"{table.name} has no column 'cutoff', but has dates in {listing(each.name for each in dates)}. "
            "Name with --cutoff the time as of which each label is predicted. With --cutoff '' there is none, "
            "and each example sees its user's whole history."
        )
    return named[0].name


def _holds_splits(column: Column) -> bool:
    names = column.distinct.str.to_lowercase().replace_strict(SPELLINGS, default=None)
    return "train" in names and (not names.has_nulls() or "test" in names or "valid" in names)


def _holds_compact_dates(column: Column) -> bool:
    """Whether it holds months or compact dates, such as 2024-01 or 20240131, whatever its name."""
    return column.share(r"^(?:19|20)\d\d(?:[-/]?(?:0[1-9]|1[0-2]))(?:0[1-9]|[12]\d|3[01])?$") == 1
