"""Which examples are train, valid and test."""

import dataclasses
import logging

import numpy as np
import polars as pl

from jaxdomain.config.durations import microseconds
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.times import show
from jaxdomain.ingest.values import as_text, index_in
from jaxdomain.labels.examples import NO_CUTOFF, Examples
from jaxdomain.tables.ids import hash_texts, without_zeros

logger = logging.getLogger(__name__)

Dates = tuple[int | None, int | None]
"""From when on the examples are valid, and test."""

SPLITS = np.array(["train", "valid", "test"])
SPELLINGS = {name: name for name in SPLITS.tolist()} | {
    "training": "train",
    "val": "valid",
    "validation": "valid",
    "dev": "valid",
    "eval": "valid",
    "tuning": "valid",
    "tune": "valid",
    **dict.fromkeys(
        ["testing", "held_out", "held-out", "held out", "heldout", "holdout", "hold_out", "hold-out"], "test"
    ),
}
_FEW_CLASSES = 20


def with_splits(
    examples: Examples, given: np.ndarray | None, config: LabelsConfig, name: str, dates: Dates = (None, None)
) -> Examples:
    """Completes the given splits or makes them, and leaves out examples whose labels cross a split by time."""
    _, firsts, groups = np.unique(examples.groups, return_index=True, return_inverse=True)
    ids, notes = as_text(examples.ids)[firsts[groups]], []  # one spelling for each user
    key = "valid_from" if config.valid_from else "test_from" if config.test_from else config.split_by and "split_by"
    if given is not None:
        if key:
            raise InputError(f"{name} has the column '{config.split}'. Remove it, or remove labels.{key}.")
        splits, train = given.astype(SPLITS.dtype), given == "train"
        if train.any() and "valid" not in splits and config.valid_share:
            splits[train] = _by_user(ids.filter(train), config.valid_share, 0)
            notes.append(
                f"There are no valid examples in {name}, so {(splits == 'valid').sum():,} of train, by user, are valid."
            )
    elif key and config.split_by != "user":
        splits = _by_time(examples.cutoffs, config, name, dates)
        notes.append(f"The examples are split by time: {_sizes(splits)}.")
    else:
        splits = _by_user(ids, config.valid_share, config.test_share)
        _train_on_every_class(splits, examples)
        notes.append(f"With no split column, the examples are split by a hash of the user: {_sizes(splits)}.")
    split_time = _split_time(examples.cutoffs, splits)
    examples = dataclasses.replace(examples, splits=splits, split_time=split_time)
    if split_time is not None:
        notes.append(f"The split is by time, so nothing is fitted on events from {show(split_time)} on.")
        crossing = (examples.cutoffs < split_time) & (examples.cutoffs > split_time - microseconds(config.horizon))
        examples = examples.take(~crossing)
        if "train" not in examples.splits:
            raise InputError(
                f"Every train label of {name} looks past the split at {show(split_time)}. "
                f"Add earlier cutoffs, or check labels.horizon (now {config.horizon})."
            )
        if crossing.any():
            notes.append(f"Left out {crossing.sum():,} examples whose {config.horizon} horizon crosses that split.")
        elif config.horizon is None:
            notes.append("Set labels.horizon to leave out the train examples whose labels look past that split.")
    examples = dataclasses.replace(examples, notes=(*examples.notes, *notes))
    return _purge_valid(examples, config) if config.purge else examples


def with_given_splits(examples: Examples, given: np.ndarray | None, name: str) -> Examples:
    """To judge a finished model on the test examples. If none is marked so, all are."""
    if given is None or "test" not in given:
        note = (
            f"No row of {name} has the split 'test', so all count. Give only rows that the model has not learned from."
        )
        return dataclasses.replace(examples, notes=(*examples.notes, note))
    note = f"Only the {np.sum(given == 'test'):,} test rows of the {len(given):,} in {name} are used."
    return dataclasses.replace(examples, splits=given, notes=(*examples.notes, note))


def _purge_valid(examples: Examples, config: LabelsConfig) -> Examples:
    """Where test follows valid, no label that chooses the model may look into it."""
    valid, test = (examples.splits == name for name in SPLITS[1:])
    if not (valid.any() and test.any()) or examples.cutoffs[valid].max() >= (start := examples.cutoffs[test].min()):
        return examples
    crossing = valid & (examples.cutoffs > start - microseconds(config.horizon))
    if (crossing == valid).all():
        problem = f"Every valid label's {config.horizon} horizon reaches into test, which starts at {show(start)}"
        if config.valid_from:
            raise InputError(f"{problem}. Set labels.valid_from earlier, or labels.test_from later.")
        logger.warning("%s, so the test figures may flatter. Let valid start earlier.", problem)
    elif crossing.any():
        note = f"Left out {crossing.sum():,} valid examples whose {config.horizon} horizon reaches into test."
        return dataclasses.replace(examples, notes=(*examples.notes, note)).take(~crossing)
    return examples


def _sizes(splits: np.ndarray) -> str:
    return ", ".join(f"{(splits == name).sum():,} {name}" for name in SPLITS)


def _by_user(ids: pl.Series, valid: float, test: float) -> np.ndarray:
    """A user's split depends on their id alone, unless there are so few that a split would be empty."""
    ids = without_zeros(ids)
    distinct = ids.unique()
    draws = hash_texts(distinct) / 2.0**64
    parts = (draws < test + valid).astype(int) + (draws < test)
    if len(set(parts)) < 1 + bool(valid) + bool(test):
        ranks = np.argsort(np.argsort(draws))
        num_valid = min(int(np.ceil(valid * len(draws))), len(draws) - 1)
        num_test = min(int(np.ceil(test * len(draws))), len(draws) - 1 - num_valid)
        parts = (ranks < num_test + num_valid).astype(int) + (ranks < num_test)
    return SPLITS[parts[index_in(ids, distinct)]]


def _train_on_every_class(splits: np.ndarray, examples: Examples) -> None:
    """In a very small table, moves to train the first user of each class that chance has kept out of it."""
    assert examples.labels is not None
    if examples.labels.n_unique() <= _FEW_CLASSES:
        classes = examples.labels.rank("dense").to_numpy()
        for each in np.unique(classes):
            if "train" not in splits[classes == each]:
                splits[examples.groups == examples.groups[np.argmax(classes == each)]] = "train"


def _by_time(cutoffs: np.ndarray, config: LabelsConfig, name: str, dates: Dates) -> np.ndarray:
    distinct, ranks, counts = np.unique(cutoffs, return_inverse=True, return_counts=True)
    needed = 1 + bool(config.valid_share) + bool(config.test_share)
    if len(distinct) < needed or NO_CUTOFF in distinct:
        raise InputError(f"A split by time needs {needed} different cutoffs in {name}. Set labels.split_by: user.")
    later = 1 - (np.cumsum(counts) - counts) / len(cutoffs)  # the share of examples from each cutoff on
    test = max(int(np.abs(later - config.test_share).argmin()), needed - 1) if config.test_share else len(distinct)
    test = test if dates[1] is None else int(np.searchsorted(distinct, dates[1]))
    clear = test  # the first cutoff whose label looks into test
    if config.purge and 0 < test < len(distinct):
        clear = min(test, int(np.searchsorted(distinct, distinct[test] - microseconds(config.horizon), "right")))
        has_train = distinct[0] + microseconds(config.horizon) <= distinct[max(clear - 1, 0)]
        clear = clear if has_train and clear > 1 else test
    held = config.test_share if clear == test and dates[1] is None else np.append(later, 0)[clear]
    valid = int(np.abs(later - held - config.valid_share).argmin())
    if clear < test:  # but not so early that no train label is clear of it
        valid = max(valid, int(np.searchsorted(distinct, distinct[0] + microseconds(config.horizon))))
    valid = min(max(valid, 1), clear - 1) if config.valid_share else test
    valid = valid if dates[0] is None else int(np.searchsorted(distinct, dates[0]))
    is_ordered = 0 < valid <= test - bool(config.valid_share or config.valid_from)
    if not is_ordered or (config.test_from and test == len(distinct)):
        raise InputError(
            f"The cutoffs of {name} run from {show(distinct[0])} to {show(distinct[-1])}. Set labels.valid_from and "
            "labels.test_from so that train, valid and test each get some, in that order."
        )
    return SPLITS[(ranks >= valid).astype(int) + (ranks >= test)]


def _split_time(cutoffs: np.ndarray, splits: np.ndarray) -> int | None:
    """The first cutoff of the first held-out part that lies wholly after train."""
    if "train" not in splits:
        return None
    starts = [int(cutoffs[splits == name].min()) for name in SPLITS[1:] if name in splits]
    return min((start for start in starts if cutoffs[splits == "train"].max() < start < NO_CUTOFF), default=None)
