"""The split of a run with questions. One question fixes it, and each that has no split of its own takes it."""

import dataclasses
from typing import Self

import numpy as np
import polars as pl

from jaxdomain.config.durations import microseconds
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.values import as_text
from jaxdomain.labels.examples import NO_CUTOFF, Examples
from jaxdomain.labels.horizons import SET_HORIZON
from jaxdomain.labels.splits import SPLITS, by_user, describe_sizes, split_numbers, train_on_every_class, user_names
from jaxdomain.labels.table import ExampleTable
from jaxdomain.storage import digest
from jaxdomain.tables.log import EventLog, checksum

_UNDECIDED = -1


@dataclasses.dataclass(frozen=True, eq=False)
class RunSplit:
    """Who is valid or test, and from when on everyone is."""

    users: np.ndarray
    """int8, for each of the log's users: 0 for train, 1 for valid and 2 for test."""
    periods: dict[str, int]
    """For `valid` and `test`, if that split is by time: its first cutoff."""

    @classmethod
    def of(cls, log: EventLog, examples: Examples, config: LabelsConfig) -> Self:
        """Extends the split of these examples to all users and times. A hash decides where they do not."""
        periods = _periods_of(examples)
        decided = splits_of_users(log, examples)
        hashed = split_numbers(_hashed(as_text(log.ids), config, periods))
        return cls(np.where(decided == _UNDECIDED, hashed, decided).astype(np.int8), periods)

    def offer(self, examples: Examples, table: ExampleTable, config: LabelsConfig) -> tuple[Examples, ExampleTable]:
        """Gives the table this split, unless it has its own, or this would leave nothing to train or judge on."""
        if table.splits is not None or config.asks_for_split:
            return examples, table
        splits = self._splits_of(examples, config)
        is_train = splits == "train"
        if is_train.all() or not is_train.any():
            return examples, table
        if not self.periods:
            train_on_every_class(splits, examples)
        elif config.horizon is None and not examples.are_events:
            raise InputError(f"The run is split by time, so train labels may tell of the test period. {SET_HORIZON}")
        how = "the run's split"
        if not _has_valid_and_test(splits, examples.cutoffs, microseconds(config.horizon)):
            splits[~is_train] = _halves(examples.groups[~is_train])
            how += ", but what it holds out is divided by user, so that they have both valid and test"
        note = f"The examples take {how}: {describe_sizes(splits)}."
        return examples.noting(note), dataclasses.replace(table, splits=splits)

    def fingerprint(self) -> str:
        return digest([checksum(pl.Series(self.users)), self.periods])

    def _splits_of(self, examples: Examples, config: LabelsConfig) -> np.ndarray:
        numbers = self.users[examples.users]
        if (is_stranger := examples.users < 0).any():
            numbers[is_stranger] = split_numbers(_hashed(user_names(examples), config, self.periods))[is_stranger]
        for number, name in enumerate(SPLITS):
            if name in self.periods:
                is_later = examples.cutoffs >= self.periods[name]
                numbers[is_later] = np.maximum(numbers[is_later], number)
        return SPLITS[numbers]


def splits_of_users(log: EventLog, examples: Examples) -> np.ndarray:
    """Numbers the split of each user whose examples all have the same, apart from those that a period decides.

    Any other user gets -1.
    """
    rows = (examples.users >= 0) & ~np.isin(examples.splits, list(_periods_of(examples)))
    users, numbers = examples.users[rows], split_numbers(examples.splits[rows])
    lowest = np.full(len(log.users), len(SPLITS), np.int8)
    highest = np.full(len(log.users), _UNDECIDED, np.int8)
    np.minimum.at(lowest, users, numbers)
    np.maximum.at(highest, users, numbers)
    return np.where(lowest == highest, highest, _UNDECIDED)


def _periods_of(examples: Examples) -> dict[str, int]:
    """The first cutoff of each held-out split that lies wholly after train."""
    last_train = examples.cutoffs[examples.splits == "train"].max(initial=np.iinfo(np.int64).min)
    starts = {name: examples.cutoffs[examples.splits == name].min(initial=NO_CUTOFF) for name in ("valid", "test")}
    return {name: int(start) for name, start in starts.items() if last_train < start < NO_CUTOFF}


def _has_valid_and_test(splits: np.ndarray, cutoffs: np.ndarray, horizon: int) -> bool:
    """Whether both keep some examples, once the valid ones whose horizon reaches into a later test are left out."""
    valid, test = cutoffs[splits == "valid"], cutoffs[splits == "test"]
    if not len(valid) or not len(test):
        return False
    is_test_later = valid.max() < test.min()
    return bool(not is_test_later or valid.min() + horizon <= test.min())


def _halves(users: np.ndarray) -> np.ndarray:
    """Makes every other one of these users valid, and the rest test."""
    _, places = np.unique(users, return_inverse=True)
    return np.where(places % 2, "test", "valid")


def _hashed(ids: pl.Series, config: LabelsConfig, periods: dict[str, int]) -> np.ndarray:
    """The splits of these users by a hash, which fills only those that no period does."""
    valid_share = 0 if "valid" in periods else config.valid_share
    test_share = 0 if "test" in periods else config.test_share
    return by_user(ids, valid_share, test_share)
