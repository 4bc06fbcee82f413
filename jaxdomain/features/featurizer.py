"""All tabular features of an example: those that the user gives, and those derived from its history."""

import functools
import hashlib
import logging
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import polars as pl

from jaxdomain.batch import Features
from jaxdomain.config.tokenizer import MIN_USERS
from jaxdomain.errors import InputError
from jaxdomain.features.derived import (
    as_coded,
    as_series,
    derive,
    derive_arrays,
    derive_one,
    derived_categories,
    describe,
    newest_fields,
)
from jaxdomain.features.history import MAX_SUMMARIES
from jaxdomain.features.plan import SummaryPlan
from jaxdomain.features.scaling import MAX_CATEGORIES, MAX_ITEMS, RowScaler, Scaler, Vocabulary
from jaxdomain.features.summary import Description
from jaxdomain.labels import NO_CUTOFF, Examples, FeatureKind, Holdout
from jaxdomain.record import Record
from jaxdomain.tables import EventLog
from jaxdomain.tables.coded import Coded

logger = logging.getLogger(__name__)


class Featurizer(Record):
    """Computes raw features, and encodes them for the head."""

    given: dict[str, FeatureKind]
    """The user's own features."""
    sources: dict[str, str]
    """The derived features, each with the field that it summarises, or the time column."""
    prefix: str
    """What the derived features' names start with: underscores, if a given feature has taken one of them."""
    plan: SummaryPlan | None
    """None if the history summaries are off."""
    scalers: dict[str, Scaler]
    vocabularies: dict[str, Vocabulary]

    @classmethod
    def fit(
        cls,
        log: EventLog,
        examples: Examples,
        holdout: Holdout,
        summaries: bool = True,
        min_users: int = MIN_USERS,
        newest: bool = True,
    ) -> tuple[Self, pl.DataFrame]:
        """Plans on the events that `holdout` allows and scales on the train examples; also returns `compute`'s result.

        A category is named only if `min_users` users have it, or half of them if they are that few. `newest` adds
        the summaries of the newest events, and lets a given category keep as many values as a catalogue has.
        """
        train = _train_rows(examples, holdout)
        plan = SummaryPlan.of_log(log, holdout, min_users, newest, examples.features.columns) if summaries else None
        descriptions = describe(plan)
        _warn_if_cut(descriptions)
        derived = derive(plan, log, examples)
        names = _informative(derived, train)

        given = kinds_of(examples)
        prefix = ""
        while any(prefix + name in given for name in names):
            prefix += "_"
        raw = pl.DataFrame(examples.features.to_dict() | {prefix + name: derived[name] for name in names})

        users = examples.groups[train]
        limit = MAX_ITEMS if newest else MAX_CATEGORIES
        scalers = {}
        vocabularies = {}
        for column in raw:
            if column.dtype == pl.String:
                least_users = min_users if column.name in given else 1
                vocabularies[column.name] = Vocabulary.fit(column[train], users, least_users, limit)
            else:
                scalers[column.name] = Scaler.fit(column[train].to_numpy())
        featurizer = cls(
            given=given,
            sources={prefix + name: descriptions[name].field or log.schema.time for name in names},
            prefix=prefix,
            plan=plan,
            scalers=scalers,
            vocabularies=vocabularies,
        )
        return featurizer, raw

    def refit(self, log: EventLog, examples: Examples, holdout: Holdout, min_users: int) -> tuple[Self, pl.DataFrame]:
        """Fits as `fit` does, but keeps the features that it has, and the ids of their categories."""
        train = _train_rows(examples, holdout)
        plan = self.plan
        if plan is not None and plan.newest:
            plan = plan.with_popularity(SummaryPlan.of_log(log, holdout, min_users, True, examples.features.columns))
        replanned = self.replace(plan=plan)
        raw = replanned.compute(log, examples)

        users = examples.groups[train]
        vocabularies = {}
        for name, old in self.vocabularies.items():
            least_users = min_users if name in self.given else 1
            found = Vocabulary.fit(raw.get_column(name)[train], users, least_users, MAX_ITEMS)
            vocabularies[name] = Vocabulary(categories=tuple(dict.fromkeys(old.categories + found.categories)))
        scalers = {name: Scaler.fit(raw.get_column(name)[train].to_numpy()) for name in self.scalers}
        return replanned.replace(scalers=scalers, vocabularies=vocabularies), raw

    @functools.cached_property
    def descriptions(self) -> dict[str, Description]:
        """What each derived feature is about."""
        described = describe(self.plan)
        return {self.prefix + name: described[name] for name in self._derived}

    @property
    def groups(self) -> list[list[str]]:
        """The features' names, with those that say much the same together. A given feature stands alone."""
        first_table = next(iter(self.plan.tables), None) if self.plan else None
        alike: dict[Description, list[str]] = {}
        for name, about in self.descriptions.items():
            # The times of all events mostly repeat those of the first table, which is usually the largest.
            alike.setdefault(about._replace(table=about.table or first_table), []).append(name)
        return [*([name] for name in self.given), *alike.values()]

    @property
    def numeric_names(self) -> list[str]:
        return [name for name in (*self.given, *self.sources) if name in self.scalers]

    @property
    def categorical_names(self) -> list[str]:
        return [name for name in (*self.given, *self.sources) if name in self.vocabularies]

    @property
    def cardinalities(self) -> tuple[int, ...]:
        """The number of ids of each categorical feature."""
        return tuple(self.vocabularies[name].size for name in self.categorical_names)

    def compute(self, log: EventLog, examples: Examples) -> pl.DataFrame:
        """A row per example: the given features, then the derived ones (Float32, or String if categorical)."""
        columns = self._given_columns(examples)
        derived = derive_arrays(self.plan, log, examples, self._derived)
        categories = derived_categories(self.plan)
        for name in self._derived:
            columns[self.prefix + name] = as_series(name, derived.pop(name), categories.get(name))
        return pl.DataFrame(columns)

    def features(self, log: EventLog, examples: Examples) -> Features:
        """Gives what `encode(compute(...))` does, without the frame in between."""
        columns = {name: self._plain(name, column) for name, column in self._given_columns(examples).items()}
        if len(examples) == 1:
            return self._of_one(columns, log, examples)
        categories = derived_categories(self.plan)
        for name, values in derive_arrays(self.plan, log, examples, self._derived).items():
            columns[self.prefix + name] = as_coded(name, values, categories[name]) if name in categories else values
        return self._encode(columns.__getitem__, len(examples))

    def for_trees(self, log: EventLog, examples: Examples) -> pl.DataFrame:
        """More raw columns, for a model that has no Transformer to read the events: the newest ones' own fields.

        A row per example, with none of the columns that `compute` gives.
        """
        columns = newest_fields(log, examples)
        new = {name: each for name, each in columns.items() if self.prefix + name not in self.sources}
        return pl.DataFrame(new) if new else pl.DataFrame(height=len(examples))

    def encode(self, raw: pl.DataFrame) -> Features:
        """Normal scores within ±3 (float32, NaN where missing), and category ids (int32)."""
        return self._encode(lambda name: self._plain(name, raw.get_column(name)), raw.height)

    def _plain(self, name: str, column: pl.Series) -> np.ndarray | Coded:
        return Coded.of(column) if name in self.vocabularies else column.to_numpy()

    def _encode(self, column: Callable[[str], Any], count: int) -> Features:
        numeric = np.empty((count, len(self.scalers)), np.float32)
        for place, name in enumerate(self.numeric_names):
            numeric[:, place] = self.scalers[name].encode(column(name))
        categorical = np.empty((count, len(self.vocabularies)), np.int32)
        for place, name in enumerate(self.categorical_names):
            categorical[:, place] = self.vocabularies[name].encode(column(name))
        return Features(numeric, categorical)

    def _of_one(self, given: dict[str, Any], log: EventLog, example: Examples) -> Features:
        """Scales all numbers of one example at once, since a call for each would take longer than deriving them."""
        derived = derive_one(self.plan, log, example, self._numbers_first)
        num_numbers = len(derived) - len(self._ids_by_place)
        numbers = [column for name, column in given.items() if name in self.scalers]
        numeric = self._row_scaler.encode(np.concatenate([*numbers, derived[:num_numbers]]))

        ids = [self.vocabularies[name].encode(column)[0] for name, column in given.items() if name in self.vocabularies]
        places = np.fmax(derived[num_numbers:], -1).astype(int).tolist()
        ids += [table[place] for table, place in zip(self._ids_by_place.values(), places, strict=True)]
        return Features(numeric[None], np.array([ids], np.int32))

    @functools.cached_property
    def _row_scaler(self) -> RowScaler:
        return RowScaler([self.scalers[name] for name in self.numeric_names])

    @functools.cached_property
    def _ids_by_place(self) -> dict[str, list[int]]:
        """For each derived categorical feature, the id of each of its categories, and last that of a missing one."""
        categories = derived_categories(self.plan)
        return {
            name: self.vocabularies[self.prefix + name].encode(Coded.of_list(name, [*categories[name], None])).tolist()
            for name in self._derived
            if name in categories
        }

    @functools.cached_property
    def _numbers_first(self) -> list[str]:
        """The derived features' names, with the categorical ones last."""
        return sorted(self._derived, key=self._ids_by_place.__contains__)

    @functools.cached_property
    def _derived(self) -> dict[str, None]:
        """The derived features' names without the prefix, as an ordered set."""
        return dict.fromkeys(name.removeprefix(self.prefix) for name in self.sources)

    def _given_columns(self, examples: Examples) -> dict[str, pl.Series]:
        return {name: _given(examples.features, name, kind) for name, kind in self.given.items()}


def kinds_of(examples: Examples) -> dict[str, FeatureKind]:
    return {
        name: "categorical" if dtype == pl.String else "numeric" for name, dtype in examples.features.schema.items()
    }


def _train_rows(examples: Examples, holdout: Holdout) -> np.ndarray:
    """The train examples, without any that a given split places after a valid or test example of the same user."""
    is_train = examples.splits == "train"
    if not is_train.any():
        raise InputError("There are no train examples. Give some examples the split 'train'.")
    allowed = is_train & (examples.limits <= np.append(holdout.limits, NO_CUTOFF)[examples.users])
    return np.flatnonzero(allowed if allowed.any() else is_train)


def _informative(derived: dict[str, pl.Series], train: np.ndarray) -> list[str]:
    """The features that vary among the train examples and repeat no earlier one."""
    names: dict[bytes, str] = {}
    rows = pl.Series(train, dtype=pl.get_index_type())
    for name, column in derived.items():
        values = column.gather(rows)
        if values.n_unique() > 1:
            names.setdefault(hashlib.sha256(values.hash().to_numpy().tobytes()).digest(), name)
    return list(names.values()) or list(derived)[:1]  # a frame without columns would lose its number of rows


def _given(features: pl.DataFrame, name: str, kind: FeatureKind) -> pl.Series:
    if name not in features:
        raise InputError(f"The model needs the feature '{name}'. Add that column, and list it in labels.use_features.")
    column = features.get_column(name)
    dtype = pl.String if kind == "categorical" else pl.Float64
    if column.dtype == dtype:
        return column
    if (column.dtype == pl.String) != (kind == "categorical") and column.count():
        raise InputError(
            f"The feature '{name}' was {kind} in training, but now holds {column.drop_nulls()[0]!r}. "
            f"Give it as {'text' if kind == 'categorical' else 'numbers'}."
        )
    return column.cast(dtype)


def _warn_if_cut(descriptions: dict[str, Description]) -> None:
    """The whole log has a limit, and so has each of its tables. The cutoff's own features do not count."""
    of_cutoff = describe(None)
    by_table: dict[str | None, list[str]] = {}
    for name, about in descriptions.items():
        if name not in of_cutoff:
            by_table.setdefault(about.table, []).append(name)
    for names in by_table.values():
        if len(names) == MAX_SUMMARIES:
            logger.warning(
                "The history summaries stop at %d, with %s. List the fields that matter most first.",
                MAX_SUMMARIES,
                names[-1],
            )
