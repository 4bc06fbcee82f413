"""Tables keyed by user and cutoff, or by event: the columns of labels and features, typed."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import polars as pl

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.tables import ORDERS
from jaxdomain.errors import InputError
from jaxdomain.ingest.chunks import Chunk
from jaxdomain.ingest.names import fold, listing
from jaxdomain.ingest.numbers import is_missing, looks_numeric, parse_numbers
from jaxdomain.ingest.parts import empty_error
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.spelling import settle_decimal, settle_time_format
from jaxdomain.ingest.strays import count_days, describe_strays
from jaxdomain.ingest.times import Clock, parse_times
from jaxdomain.ingest.values import TRUTHS, as_text
from jaxdomain.labels.examples import NO_CUTOFF
from jaxdomain.labels.splits import SPELLINGS
from jaxdomain.tables.ids import as_given
from jaxdomain.tables.log import EventLog

logger = logging.getLogger(__name__)

Kind = Literal["numeric", "categorical"]


@dataclasses.dataclass(frozen=True)
class Keyed:
    """A table of examples before it is matched with the log."""

    name: str
    ids: pl.Series
    """In the type that they were given in. For labels in the log itself, its rows' numbers."""
    cutoffs: np.ndarray
    features: dict[str, pl.Series] = dataclasses.field(default_factory=dict)
    labels: pl.Series | None = None
    splits: np.ndarray | None = None
    weights: np.ndarray | None = None
    cutoff_type: pl.DataType | None = None
    notes: Sequence[str] = ()
    whose: Literal["user", "event"] = "user"
    """What the ids name."""

    @property
    def has_cutoffs(self) -> bool:
        return bool(self.cutoffs[0] != NO_CUTOFF)

    def take(self, rows: np.ndarray) -> "Keyed":
        columns = {name: getattr(self, name) for name in ("ids", "cutoffs", "labels", "splits", "weights")}
        taken: dict[str, Any] = {name: each[rows] for name, each in columns.items() if each is not None}
        return dataclasses.replace(self, features={name: each[rows] for name, each in self.features.items()}, **taken)


def check_clock(clock: Clock | None, log: EventLog, name: str, remedy: str) -> list[str]:
    """Refuses to compare times that have a zone with times that have none, and notes where UTC is assumed."""
    if (clock, log.clock) == ("naive", "zoned"):
        raise InputError(f"The times of {log.name} have a time zone and those of {name} have none. {remedy}")
    if (clock, log.clock) == ("zoned", "naive"):
        raise InputError(
            f"The times of {name} have a time zone and those of {log.name} have none. "
            "Set events.time_zone to the zone of the log, such as UTC or Europe/London."
        )
    if {clock, log.clock} == {"naive", "epoch"}:
        return [f"Times with no zone are taken as UTC, to compare {name} with {log.name}. Set time_zone if not."]
    return []


def read_keyed(
    table: Table, log: EventLog, config: LabelsConfig, kinds: Mapping[str, Kind | None], *, labelled: bool
) -> Keyed:
    """Reads the keys, the features in `kinds` (inferring the kinds that are None) and, if `labelled`, the labels."""
    roles = _find_roles(table, log, config, labelled)
    for column in kinds:
        table.require(column, "Add it.")
    chunks = list(table.chunks([*roles.values(), *kinds]))
    if not chunks:
        raise empty_error(table.name, "has no rows")
    if "cutoff" in roles and all(is_missing(chunk.raw[roles["cutoff"]]).all() for chunk in chunks):
        del roles["cutoff"]
    if "cutoff" in roles:
        settle_time_format(table, roles["cutoff"])
    inferred = [name for name, kind in kinds.items() if kind is None]
    kinds = {name: kind or _infer_kind(chunks, name) for name, kind in kinds.items()}
    numeric = [name for name, kind in kinds.items() if kind == "numeric"]
    if "weight" in roles:
        numeric.append(roles["weight"])
    if labelled and _has_numeric_labels(chunks, roles["label"], config):
        numeric.append(roles["label"])
    settle_decimal(table, numeric)

    parsed = [_parse(table, chunk, roles, list(kinds), numeric) for chunk in chunks]
    kept = (each.filter(pl.Series(chunk.keep)) for chunk, each in zip(chunks, parsed, strict=True))
    rows = pl.concat(kept, how="vertical_relaxed")
    notes = table.report_skipped()
    notes += check_clock(table.clock, log, table.name, "Set labels.time_zone, such as UTC or Europe/London.")
    notes += [
        f"Column '{name}' of {table.name} holds dates, which are used as categories. If it is the cutoff, set "
        "labels.cutoff to it; if not, list it in labels.ignore_features."
        for name in inferred
        if kinds[name] == "categorical" and _holds_dates(chunks[0].raw[name])
    ]
    if (
        rows.is_empty()
        and config.column
        and labelled
        and all(is_missing(each.raw[config.column]).all() for each in chunks)
    ):
        raise InputError(
            f"Column '{config.column}' of {table.name} holds no label. Fill some in, or set labels.column."
        )
    if rows.is_empty():
        raise InputError(f"No row of {table.name} can be read. Remove labels.skip_unreadable to see why.")
    if "cutoff" in roles:
        days = [count_days(chunk, each["cutoff"]) for chunk, each in zip(chunks, parsed, strict=True)]
        if warning := describe_strays(days, roles["cutoff"]):
            logger.warning(warning)
    guessed = labelled and config.task is None and rows["label"].dtype == pl.String
    if guessed and len(blanks := rows["label"].filter(is_missing(rows["label"]))):
        problem = f"{len(blanks):,} labels of {table.name} are like '{blanks[0]}', which is read as a class"
        logger.warning("%s. If they are missing, remove those rows; if not, set labels.task.", problem)
    return Keyed(
        name=table.name,
        ids=rows["id"].alias(""),
        cutoffs=rows["cutoff"].to_numpy() if "cutoff" in roles else np.full(rows.height, NO_CUTOFF),
        features={name: rows[str(number)] for number, name in enumerate(kinds)},
        labels=_simplest(rows["label"]) if labelled else None,
        splits=rows["split"].to_numpy().astype(str) if "split" in roles else None,
        weights=rows["weight"].to_numpy() if "weight" in roles else None,
        cutoff_type=table.time_type(chunks[0], roles["cutoff"]) if "cutoff" in roles else None,
        notes=notes,
        whose="user" if config.column is None else "event",
    )


def _find_roles(table: Table, log: EventLog, config: LabelsConfig, labelled: bool) -> dict[str, str]:
    """The columns of the user, cutoff, label, split and weight, as far as the table has them or must have them.

    A table of features, or of examples to score, need not follow the label table in renaming the user and the cutoff.
    """
    roles = {"user": log.schema.user, "cutoff": "cutoff"}
    if config.user is not None and (table.has(config.user) or not table.has(log.schema.user)):
        roles["user"] = config.user
    if labelled or table.has(config.cutoff):
        roles["cutoff"] = config.cutoff
    if config.column is not None:
        roles = {} if any(table.parts is each.table.parts for each in log.sources) else {"event": str(log.parsing.id)}
    if labelled:
        roles |= {"label": config.column or config.label, "split": config.split}
        if config.weight is not None:
            roles["weight"] = config.weight
    for optional in ("cutoff", "split"):
        if roles.get(optional) == optional and not table.has(optional):
            del roles[optional]
    for role, column in roles.items():
        key = {"event": "events.id", "label": "labels.column"}.get(role) if config.column else None
        table.require(column, f"Set {key or f'labels.{role}'} to the right column.")
    return roles


def _parse(table: Table, chunk: Chunk, roles: dict[str, str], features: list[str], numeric: list[str]) -> pl.DataFrame:
    """A column for each role, then the features by their numbers."""

    def values(name: str) -> pl.Series:
        return table.numbers(chunk, name) if name in numeric else table.texts(chunk, name)

    columns = {"id": chunk.rows}
    for whose in roles.keys() & {"user", "event"}:
        table.ids(chunk, roles[whose], whose)
        columns["id"] = as_given(chunk.raw[roles[whose]])
    if "cutoff" in roles:
        columns["cutoff"] = table.times(chunk, roles["cutoff"])
    if name := roles.get("label"):
        raw, labels = chunk.raw[name], values(name)
        if "user" not in roles:  # an event may go without a label
            chunk.keep &= labels.is_not_null().to_numpy()
        table.reject(chunk, name, labels.is_null(), "is a missing label", "Fill it in, remove the row")
        columns["label"] = raw if raw.dtype.is_integer() else labels
    if name := roles.get("split"):
        columns["split"] = table.texts(chunk, name).str.to_lowercase().replace_strict(SPELLINGS, default=None)
        table.reject(chunk, name, columns["split"].is_null(), "is not train, valid or test")
    if name := roles.get("weight"):
        columns["weight"] = values(name)
        table.reject(
            chunk, name, ~columns["weight"].is_between(0, 1e30).fill_null(False), "is not a weight of 0 or more"
        )
    columns |= {str(number): values(name) for number, name in enumerate(features)}
    return pl.DataFrame(columns)


def _infer_kind(chunks: list[Chunk], name: str) -> Kind:
    """A typed column keeps its type. In a text file, a column that is nearly all numbers is numeric."""
    given = [chunk for chunk in chunks if chunk.raw[name].count()] or chunks
    if any(chunk.raw[name].dtype.is_temporal() and chunk.raw[name].dtype != pl.Duration for chunk in given):
        raise InputError(
            f"Column '{name}' of {given[0].parts[0].name} holds dates, which cannot be a feature. If it is the "
            "cutoff, set labels.cutoff to it. If not, list it in labels.ignore_features or turn it into a number, such "
            "as an age."
        )
    texts = [chunk for chunk in given if chunk.raw[name].dtype == pl.String]
    if any(chunk.parts[0].typed for chunk in texts):
        return "categorical"
    return "numeric" if all(looks_numeric(chunk.raw[name]) for chunk in texts) else "categorical"


def _holds_dates(column: pl.Series) -> bool:
    text = as_text(column.drop_nulls().head(100)).drop_nulls()
    if text.is_empty() or text.str.contains("^[0-9]+$").any():
        return False
    return any(not parse_times(text, order, None)[0].has_nulls() for order in ORDERS)


def _has_numeric_labels(chunks: list[Chunk], name: str, config: LabelsConfig) -> bool:
    columns = [chunk.raw[name] for chunk in chunks]
    if config.task == "regression":
        return True
    texts = [as_text(column).drop_nulls() for column in columns if not column.dtype.is_numeric()]
    if any(text.str.to_lowercase().is_in(["true", "false", "yes", "no"]).any() for text in texts):
        return False
    if config.task == "multiclass":
        return all(looks_numeric(text) and not parse_numbers(text, ".").has_nulls() for text in texts)
    return all(map(looks_numeric, texts))


def _one_spelling(labels: pl.Series) -> pl.Series:
    """Classes that differ only in case or spaces, or in their words for yes and no, are one."""
    names = labels.alias("name").value_counts().sort("count", "name", descending=[True, False])["name"].to_list()
    words = set(map(fold, names))
    # A single letter may be a class of its own, as A and a may be two.
    kin = {"y": {"n", "yes", "no"}, "n": {"y", "yes", "no"}, "t": {"f", "true", "false"}, "f": {"t", "true", "false"}}
    is_truth = words <= TRUTHS.keys() and all(words & kin[letter] for letter in words & kin.keys())
    if is_truth and len(words) > len({TRUTHS[word] for word in words}):
        chosen = {name: str(TRUTHS[fold(name)]).lower() for name in names}
    else:
        first = dict[str, str]()
        chosen = {name: first.setdefault(fold(name) if is_truth or len(name) > 1 else name, name) for name in names}
    if changed := [f"{name!r} as {new!r}" for name, new in chosen.items() if name != new]:
        logger.info("Some labels are spelled in several ways. Reading %s.", listing(changed, 6))
    return labels.replace(chosen) if changed else labels


def _simplest(labels: pl.Series) -> pl.Series:
    """The same labels have the same type in any file format."""
    if labels.dtype == pl.String:
        labels = _one_spelling(labels)
        return labels == "true" if labels.is_in(["true", "false"]).all() else labels
    if labels.dtype.is_float() and ((labels == labels.round()) & (labels.abs() < 2**53)).all():
        return labels.cast(pl.Int64)
    return labels
