"""Which columns of a label table are the label, the cutoff and the split, where they go by other names."""

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.drafting.roles import STANDING_TIME, time_evidence
from jaxdomain.drafting.sample import Column, sample_columns
from jaxdomain.errors import InputError
from jaxdomain.ingest.header import UNNAMED
from jaxdomain.ingest.names import fold, listing
from jaxdomain.ingest.opening import open_table
from jaxdomain.labels.splits import SPELLINGS
from jaxdomain.tables.log import EventLog

_LABEL = "label target outcome y"
_MEDS_LABELS = ("boolean_value", "integer_value", "float_value", "categorical_value")
_CUTOFF = "cutoff cut prediction predict asof as snapshot index reference ref observation scoring"


def propose_columns(config: LabelsConfig, log: EventLog, has_cutoffs: bool = True) -> LabelsConfig:
    """Fills in the keys that were not set. Dates that may be the cutoff are never passed over without asking."""
    user = config.user or log.schema.user
    keys = [user, config.cutoff, config.column or config.label, config.split, log.parsing.id or user]
    table = open_table(config.path, config.to_parsing(), "labels", keys)
    names = [name for name in dict.fromkeys(table.columns) if fold(name) not in map(fold, keys)]
    names = [
        name for name in names if not UNNAMED.fullmatch(name) and all(name in each.columns for each in table.parts)
    ]
    unusable = table.unusable(names)
    names = [name for name in names if name not in unusable]
    columns = sample_columns(table, names) if names else []
    dates = [column for column in columns if time_evidence(column, config.time_format) > 1 or _is_dated(column)]
    by_event = config.column is not None or (log.parsing.id is not None and table.has(log.parsing.id))

    def is_open(key: str) -> bool:
        return key not in config.model_fields_set and not table.has(key)

    likely = [column for column in dates if not column.is_called(STANDING_TIME)]
    if likely and is_open("cutoff") and has_cutoffs and not by_event:
        named = [column for column in likely if column.is_called(_CUTOFF)]
        if len(named) != 1:
            raise InputError(
                f"{table.name} has no column 'cutoff', but has dates in {listing(each.name for each in likely)}. "
                "Name with --cutoff the time as of which each label is predicted. With --cutoff '' there is none, "
                "and each example sees its user's whole history."
            )
        config = config.replace(cutoff=named[0].name)
    if is_open("split") and len(splits := list(filter(_holds_splits, columns))) == 1:
        config = config.replace(split=splits[0].name)
    rest = [each for each in columns if each not in dates and each.name != config.split and each.text.count()]
    if is_open("label") and config.column is None:
        named = [column for column in rest if column.is_called(_LABEL) or column.name in _MEDS_LABELS] or rest
        config = config.replace(label=named[0].name) if len(named) == 1 else config
    unused = [each.name for each in dates if each.raw.dtype.is_temporal() and each.name != config.cutoff]
    return config.replace(ignore_features=[name for name in unused if not by_event or name != log.schema.time])


def _holds_splits(column: Column) -> bool:
    names = column.distinct.str.to_lowercase().replace_strict(SPELLINGS, default=None)
    return "train" in names and (not names.has_nulls() or "test" in names or "valid" in names)


def _is_dated(column: Column) -> bool:
    """Whether it holds months or compact dates, such as 2024-01 or 20240131, whatever its name."""
    dated = column.distinct.str.contains(r"^(?:19|20)\d\d(?:[-/]?(?:0[1-9]|1[0-2]))(?:0[1-9]|[12]\d|3[01])?$")
    return bool(len(dated) and dated.all())
