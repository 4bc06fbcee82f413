"""Which examples are train, valid and test."""

import dataclasses
import os
import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from jaxdomain.config.durations import microseconds
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.times import show
from jaxdomain.ingest.values import as_text, index_in
from jaxdomain.labels.cutoffs import first_rows, parse_cutoff
from jaxdomain.labels.examples import NO_CUTOFF, Examples
from jaxdomain.tables.ids import hash_texts, without_zeros
from jaxdomain.tables.log import EventLog

SPLITS = np.array(["train", "valid", "test"])
SPELLINGS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "val", "validation", "dev", "eval", "tuning", "tune"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["held_out", "held-out", "held out", "heldout", "holdout", "hold_out", "hold-out"], "test"),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPELLINGS)})(?:set|data)?(?![a-z])")
_FEW_CLASSES = 20


def split_numbers(splits: np.ndarray) -> np.ndarray:
    """Numbers the splits in their order: 0 for train, 1 for valid and 2 for test."""
    return (splits != "train").astype(np.int8) + (splits == "test")


def splits_of_files(paths: Sequence[str]) -> dict[str, str]:
    """The split of each file of a table, from names such as `train.csv` or `val/part-0.parquet`; or none of them."""
    shared_folder = os.path.dirname(os.path.commonprefix(paths))  # noqa: RUF071 (commonpath would respell a URL)
    named = {}
    for path in paths:
        words = _SPLIT_WORD.findall(path.removeprefix(shared_folder).lower())
        if words:
            named[path] = SPELLINGS[words[-1]]
    if len(set(named.values())) < 2:
        return {}
    if unnamed := [path for path in paths if path not in named]:
        raise InputError(
            f"The names of the other files say which split they hold, and that of {unnamed[0]} does not. Rename or "
            "remove it, or set labels.split_by to pool the files and split them anew."
        )
    return named


def refuse_unnamed_splits(table: Table, unexplained: Sequence[str]) -> None:
    """Stops at a label table that has no splits, if one of its `unexplained` columns holds them."""
    for name, column in first_rows(table, unexplained).items():
        words = as_text(column.unique()).drop_nulls().str.to_lowercase()
        splits = set(words.replace_strict(SPELLINGS, default=None))
        if splits == {"train"} or {"train", "test"} <= splits or {"train", "valid"} <= splits:
            raise InputError(
                f"Column '{name}' of {table.name} seems to hold the splits, and without them test examples would be "
                f"trained on. Set labels.split: {name}, or rename the column to 'split'. To split anew, set "
                "labels.split_by."
            )


def assign_splits(
    examples: Examples, given: np.ndarray | None, log: EventLog, config: LabelsConfig, name: str
) -> Examples:
    """Completes the given splits, or makes them by time or by user."""
    if given is not None:
        if config.split_key:
            raise InputError(f"{name} has the column '{config.split}'. Remove it, or remove labels.{config.split_key}.")
        splits = given.astype(SPLITS.dtype)
        train = splits == "train"
        if train.any() and "valid" not in splits and config.valid_share:
            splits[train] = by_user(user_names(examples).filter(train), config.valid_share, 0)
            count = (splits == "valid").sum()
            examples = examples.noting(
                f"There are no valid examples in {name}, so {count:,} of train, by user, are valid."
            )
    elif config.splits_by_time:
        splits = _by_time(examples.cutoffs, log, config, name)
        examples = examples.noting(f"The examples are split by time: {describe_sizes(splits)}.")
    else:
        splits = by_user(user_names(examples), config.valid_share, config.test_share)
        train_on_every_class(splits, examples)
        examples = examples.noting(
            f"With no split column, the examples are split by a hash of the user: {describe_sizes(splits)}."
        )

    split_time = _split_time(examples.cutoffs, splits)
    if split_time is not None:
        examples = examples.noting(f"The split is by time, so nothing is fitted on events from {show(split_time)} on.")
    return dataclasses.replace(examples, splits=splits, split_time=split_time)


def with_given_splits(examples: Examples, given: np.ndarray | None, name: str) -> Examples:
    """Marks the examples on which to judge a finished model as test. If the table marks none, all are."""
    if given is None or "test" not in given:
        return examples.noting(f"No row of {name} has the split 'test', so all count.")
    note = f"Only the {np.sum(given == 'test'):,} test rows of the {len(given):,} in {name} are used."
    return dataclasses.replace(examples, splits=given, is_marked=True).noting(note)


def describe_sizes(splits: np.ndarray) -> str:
    return ", ".join(f"{(splits == name).sum():,} {name}" for name in SPLITS)


def user_names(examples: Examples) -> pl.Series:
    """Each example's user, always in the spelling of their first example."""
    _, firsts, groups = np.unique(examples.groups, return_index=True, return_inverse=True)
    return as_text(examples.ids)[firsts[groups]]


def by_user(ids: pl.Series, valid_share: float, test_share: float) -> np.ndarray:
    """A user's split depends on their id alone, unless there are so few that a split would be empty."""
    ids = without_zeros(ids)
    distinct = ids.unique()
    draws = hash_texts(distinct) / 2.0**64
    numbers = (draws < test_share + valid_share).astype(int) + (draws < test_share)
    if len(set(numbers)) < 1 + bool(valid_share) + bool(test_share):
        ranks = np.argsort(np.argsort(draws))
        num_valid = min(int(np.ceil(valid_share * len(draws))), len(draws) - 1)
        num_test = min(int(np.ceil(test_share * len(draws))), len(draws) - 1 - num_valid)
        numbers = (ranks < num_test + num_valid).astype(int) + (ranks < num_test)
    return SPLITS[numbers[index_in(ids, distinct)]]


def train_on_every_class(splits: np.ndarray, examples: Examples) -> None:
    """In a very small table, moves to train the first user of each class that chance has kept out of it."""
    assert examples.labels is not None
    if examples.labels.n_unique() <= _FEW_CLASSES:
        classes = examples.labels.rank("dense").to_numpy()
        for each in np.unique(classes):
            if "train" not in splits[classes == each]:
                splits[examples.groups == examples.groups[np.argmax(classes == each)]] = "train"


def _by_time(cutoffs: np.ndarray, log: EventLog, config: LabelsConfig, name: str) -> np.ndarray:
    """The last cutoffs are test and those before them valid, from the config's dates on or by its shares."""
    distinct, places, counts = np.unique(cutoffs, return_inverse=True, return_counts=True)
    num_splits = 1 + bool(config.valid_share) + bool(config.test_share)
    if len(distinct) < num_splits or NO_CUTOFF in distinct:
        raise InputError(f"A split by time needs {num_splits} different cutoffs in {name}. Set labels.split_by: user.")
    shares_from = 1 - (np.cumsum(counts) - counts) / len(cutoffs)

    if config.test_from:
        first_test = int(distinct.searchsorted(parse_cutoff(config.test_from, log, "labels.test_from")))
    elif config.test_share:
        first_test = max(int(np.abs(shares_from - config.test_share).argmin()), num_splits - 1)
    else:
        first_test = len(distinct)

    if config.valid_from:
        first_valid = int(distinct.searchsorted(parse_cutoff(config.valid_from, log, "labels.valid_from")))
    elif config.valid_share:
        first_valid = _first_valid(distinct, shares_from, first_test, config)
    else:
        first_valid = first_test

    wants_valid = bool(config.valid_share or config.valid_from)
    is_ordered = 0 < first_valid <= first_test - wants_valid
    if not is_ordered or (config.test_from and first_test == len(distinct)):
        raise InputError(
            f"The cutoffs of {name} run from {show(distinct[0])} to {show(distinct[-1])}. Set labels.valid_from and "
            "labels.test_from so that train, valid and test each get some, in that order."
        )
    return SPLITS[(places >= first_valid).astype(int) + (places >= first_test)]


def _first_valid(cutoffs: np.ndarray, shares_from: np.ndarray, first_test: int, config: LabelsConfig) -> int:
    """Where valid starts among the distinct cutoffs, so that it keeps its share once those that look into test go."""
    horizon = microseconds(config.horizon)
    end = first_test
    if 0 < first_test < len(cutoffs):
        first_crossing = min(first_test, int(cutoffs.searchsorted(cutoffs[first_test] - horizon, "right")))
        if first_crossing > 1 and cutoffs[0] + horizon <= cutoffs[first_crossing - 1]:
            end = first_crossing

    later_share = config.test_share if end == first_test and not config.test_from else np.append(shares_from, 0)[end]
    start = int(np.abs(shares_from - later_share - config.valid_share).argmin())
    if end < first_test:  # but not so early that every train label looks into it
        start = max(start, int(cutoffs.searchsorted(cutoffs[0] + horizon)))
    return min(max(start, 1), end - 1)


def _split_time(cutoffs: np.ndarray, splits: np.ndarray) -> int | None:
    """The first cutoff of the first held-out part that lies wholly after train."""
    if "train" not in splits:
        return None
    last_train = cutoffs[splits == "train"].max()
    starts = [int(cutoffs[splits == name].min()) for name in SPLITS[1:] if name in splits]
    return min((start for start in starts if last_train < start < NO_CUTOFF), default=None)
