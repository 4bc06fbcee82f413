"""A table with a row for each example, read into typed columns."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, Self

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.chunks import Chunk
from jaxdomain.ingest.numbers import is_missing, looks_numeric
from jaxdomain.ingest.parts import empty_error
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.spelling import settle_decimal, settle_time_format
from jaxdomain.ingest.strays import sound_days
from jaxdomain.labels.classes import are_numbers, simplest, words_for_missing
from jaxdomain.labels.cutoffs import check_clock, holds_dates
from jaxdomain.labels.examples import NO_CUTOFF
from jaxdomain.labels.splits import SPELLINGS, splits_of_files
from jaxdomain.tables.ids import as_given
from jaxdomain.tables.log import EventLog

FeatureKind = Literal["numeric", "categorical"]
WantedFeatures = Mapping[str, FeatureKind | None]
"""The columns to read as features, each with its kind, or with None where the values decide it."""


@dataclasses.dataclass(frozen=True)
class Roles:
    """Which column of a table plays each role. None says that no column does."""

    id: str | None = None
    """Without one, the rows go by their numbers."""
    cutoff: str | None = None
    label: str | None = None
    split: str | None = None
    weight: str | None = None
    noun: str = "user"
    """What an id names, for messages."""
    needs_labels: bool = True
    """Whether a row without a label is a fault. Otherwise it is no example."""

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.id, self.cutoff, self.label, self.split, self.weight) if name is not None]


@dataclasses.dataclass(frozen=True)
class ExampleTable:
    """What a table says of each example, before the examples are found in the log."""

    name: str
    ids: pl.Series
    """In the type that they were given in."""
    cutoffs: np.ndarray
    features: dict[str, pl.Series] = dataclasses.field(default_factory=dict)
    labels: pl.Series | None = None
    splits: np.ndarray | None = None
    weights: np.ndarray | None = None
    cutoff_type: pl.DataType | None = None
    notes: Sequence[str] = ()
    noun: str = "user"
    """What an id names, for messages."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def has_cutoffs(self) -> bool:
        return bool(self.cutoffs[0] != NO_CUTOFF)

    @property
    def weights_or_ones(self) -> np.ndarray:
        return np.ones(len(self), np.float32) if self.weights is None else self.weights.astype(np.float32)

    def take(self, rows: np.ndarray) -> Self:
        return dataclasses.replace(
            self,
            ids=self.ids[rows],
            cutoffs=self.cutoffs[rows],
            features={name: values[rows] for name, values in self.features.items()},
            labels=None if self.labels is None else self.labels[rows],
            splits=None if self.splits is None else self.splits[rows],
            weights=None if self.weights is None else self.weights[rows],
        )


def read_table(
    table: Table, roles: Roles, features: WantedFeatures, log: EventLog, config: LabelsConfig
) -> ExampleTable:
    """Reads the columns that have a role, and those of the wanted features that this table has."""
    features = {name: kind for name, kind in features.items() if table.has(name)}
    for name in features:
        table.require(name, "Add it.")
    chunks = list(table.chunks([*roles.columns, *features]))
    if not chunks:
        raise empty_error(table.name, "has no rows")
    if roles.cutoff and _is_empty(chunks, roles.cutoff):
        roles = dataclasses.replace(roles, cutoff=None)
    if roles.label and not roles.needs_labels and _is_empty(chunks, roles.label):
        raise InputError(f"Column '{roles.label}' of {table.name} holds no label. Fill some in, or set labels.column.")

    parser = _Parser.settle(table, chunks, roles, features, config)
    parsed = [parser.parse(chunk) for chunk in chunks]
    if roles.cutoff:
        _reject_stray_cutoffs(table, chunks, roles.cutoff, [each["cutoff"] for each in parsed], log)
    kept = (each.filter(pl.Series(chunk.keep)) for chunk, each in zip(chunks, parsed, strict=True))
    rows = pl.concat(kept, how="vertical_relaxed")

    notes = table.report_skipped()
    notes += check_clock(table.clock, log, table.name, "Set labels.time_zone, such as UTC or Europe/London.")
    if parser.file_splits:
        notes.append(f"The names of the files in {table.name} give the splits.")
    if rows.is_empty():
        raise InputError(f"No row of {table.name} can be read. Remove labels.skip_unreadable to see why.")
    return ExampleTable(
        name=table.name,
        ids=rows["id"].alias(""),
        cutoffs=rows["cutoff"].to_numpy() if roles.cutoff else np.full(rows.height, NO_CUTOFF),
        features={name: rows[str(number)] for number, name in enumerate(features)},
        labels=simplest(rows["label"]) if roles.label else None,
        splits=rows["split"].to_numpy().astype(str) if "split" in rows else None,
        weights=rows["weight"].to_numpy() if roles.weight else None,
        cutoff_type=table.time_type(chunks[0], roles.cutoff) if roles.cutoff else None,
        notes=notes,
        noun=roles.noun,
    )


@dataclasses.dataclass(frozen=True)
class _Parser:
    """Parses a table's chunks, once all of them have settled how."""

    table: Table
    roles: Roles
    features: list[str]
    numeric: list[str]
    """The columns to read as numbers."""
    no_label: list[str]
    """The words that stand for a missing label."""
    file_splits: dict[str, str]
    """The split of each file, where their names give it."""

    @classmethod
    def settle(
        cls, table: Table, chunks: list[Chunk], roles: Roles, features: WantedFeatures, config: LabelsConfig
    ) -> Self:
        if roles.cutoff:
            settle_time_format(table, roles.cutoff)
        numeric = [name for name, kind in features.items() if (kind or _infer_kind(chunks, name)) == "numeric"]
        if roles.weight:
            numeric.append(roles.weight)
        no_label = []
        if roles.label:
            labels = [chunk.raw[roles.label] for chunk in chunks]
            if are_numbers(labels, config):
                numeric.append(roles.label)
            else:
                no_label = words_for_missing(labels, config)
        settle_decimal(table, numeric)

        lacks_splits = roles.label and not roles.split and not config.split_key
        file_splits = splits_of_files([part.name for part in table.parts]) if lacks_splits else {}
        return cls(table, roles, list(features), numeric, no_label, file_splits)

    def parse(self, chunk: Chunk) -> pl.DataFrame:
        """A column named for each role, and the features under their numbers, since they may have any name."""
        roles = self.roles
        columns = {"id": self._ids(chunk, roles.id) if roles.id else chunk.rows}
        if roles.cutoff:
            columns["cutoff"] = self.table.times(chunk, roles.cutoff)
        if roles.label:
            columns["label"] = self._labels(chunk, roles.label)
        if roles.split:
            columns["split"] = self._splits(chunk, roles.split)
        elif self.file_splits:
            columns["split"] = chunk.files(slice(None)).replace_strict(self.file_splits)
        if roles.weight:
            columns["weight"] = self._weights(chunk, roles.weight)
        columns |= {str(number): self._values(chunk, name) for number, name in enumerate(self.features)}
        return pl.DataFrame(columns)

    def _values(self, chunk: Chunk, column: str) -> pl.Series:
        return self.table.numbers(chunk, column) if column in self.numeric else self.table.texts(chunk, column)

    def _ids(self, chunk: Chunk, column: str) -> pl.Series:
        self.table.ids(chunk, column, self.roles.noun)
        return as_given(chunk.raw[column])

    def _labels(self, chunk: Chunk, column: str) -> pl.Series:
        raw = chunk.raw[column]
        labels = self._values(chunk, column)
        missing = labels.is_null()
        remedy = "Fill it in, remove the row"
        if self.no_label:
            missing |= labels.is_in(self.no_label)
            remedy += ", list it in labels.classes if it names a class"
        if self.roles.needs_labels:
            self.table.reject(chunk, column, missing, "is a missing label", remedy)
        chunk.keep &= ~missing.to_numpy()
        return raw if raw.dtype.is_integer() else labels

    def _splits(self, chunk: Chunk, column: str) -> pl.Series:
        splits = self.table.texts(chunk, column).str.to_lowercase().replace_strict(SPELLINGS, default=None)
        self.table.reject(chunk, column, splits.is_null(), "is not train, valid or test")
        return splits

    def _weights(self, chunk: Chunk, column: str) -> pl.Series:
        weights = self._values(chunk, column)
        is_sound = weights.is_between(0, 1e30).fill_null(False)
        self.table.reject(chunk, column, ~is_sound, "is not a weight of 0 or more")
        return weights


def _is_empty(chunks: list[Chunk], column: str) -> bool:
    return all(is_missing(chunk.raw[column]).all() for chunk in chunks)


def _reject_stray_cutoffs(
    table: Table, chunks: list[Chunk], column: str, cutoffs: list[pl.Series], log: EventLog
) -> None:
    """A placeholder such as 9999-12-31 would show an example its whole future, and 1970-01-01 would show it nothing."""
    days, counts = np.unique(pl.concat(cutoffs).drop_nulls().to_numpy() // DAY, return_counts=True)
    if not len(days):
        return
    sound = days[sound_days(days, counts)]
    first_day = min(sound[0], log.start // DAY)
    last_day = max(sound[-1], log.end // DAY + 1)
    for chunk, times in zip(chunks, cutoffs, strict=True):
        is_stray = ~(times // DAY).is_between(first_day, last_day)
        table.reject(chunk, column, is_stray, "lies far from the other cutoffs, and outside the log")


def _infer_kind(chunks: list[Chunk], name: str) -> FeatureKind:
    """A typed column keeps its type. In a text file, a column that is nearly all numbers is numeric."""
    filled = [chunk for chunk in chunks if chunk.raw[name].count()] or chunks
    if any(holds_dates(chunk.raw[name]) or chunk.raw[name].dtype == pl.Time for chunk in filled):
        raise InputError(
            f"Column '{name}' of {filled[0].parts[0].name} holds dates, which cannot be a feature. If it is the "
            "cutoff, set labels.cutoff to it. If not, list it in labels.ignore_features or turn it into a number, such "
            "as an age."
        )
    texts = [chunk for chunk in filled if chunk.raw[name].dtype == pl.String]
    if any(chunk.parts[0].typed for chunk in texts):
        return "categorical"
    return "numeric" if all(looks_numeric(chunk.raw[name]) for chunk in texts) else "categorical"
