"""Keeping the periods that labels look ahead to apart between the splits.

If a train label and a test label tell of the same period, a model can pass the test by remembering the user.
"""

import math

import numpy as np
import polars as pl

from jaxdomain.config.durations import microseconds
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.times import show
from jaxdomain.labels.examples import Examples
from jaxdomain.labels.splits import split_numbers

SET_HORIZON = (
    "Set labels.horizon to how far a label looks ahead, such as 90d, so that those that overlap are left out; or to 0 "
    "if it is known at once."
)

_MUCH_AGREEMENT = 0.4
_STANDARD_ERRORS = 3


def refuse_unknown_overlap(examples: Examples, config: LabelsConfig, name: str) -> None:
    """Asks for the horizon where a user's label in one split largely gives away their next, in another."""
    if config.horizon is not None:
        return
    rows = pl.DataFrame({"user": examples.groups, "cutoff": examples.cutoffs, "label": examples.labels})
    rows = rows.with_columns(split=split_numbers(examples.splits)).sort("user", "cutoff", maintain_order=True)
    pairs = rows.with_columns(pl.all().shift().name.prefix("last_")).filter(
        pl.col("user") == pl.col("last_user"),
        pl.col("split") != pl.col("last_split"),
        pl.col("cutoff") != pl.col("last_cutoff"),
    )
    if pairs.is_empty():
        return
    beyond_chance = _STANDARD_ERRORS / math.sqrt(pairs.height)
    if _agreement(pairs["last_label"], pairs["label"]) > max(_MUCH_AGREEMENT, beyond_chance):
        raise InputError(
            f"In {name}, a user's label in one split largely gives away their next, in another. If both tell of the "
            f"same period, the test would flatter. {SET_HORIZON}"
        )


def apart_in_time(examples: Examples, config: LabelsConfig, name: str) -> Examples:
    """Where one split follows another in time, leaves out the examples whose labels look into the later one."""
    horizon = microseconds(config.horizon)
    if (start := examples.split_time) is not None:
        crossing = (examples.cutoffs < start) & (examples.cutoffs > start - horizon)
        if crossing[examples.splits == "train"].all():
            raise InputError(
                f"Every train label of {name} looks past the split at {show(start)}. Add earlier cutoffs, check "
                f"labels.horizon (now {config.horizon}), or {_by_user(config)}."
            )
        note = f"Left out {crossing.sum():,} examples whose {config.horizon} horizon crosses that split."
        examples = examples.without(crossing, note)

    valid = examples.splits == "valid"
    test = examples.splits == "test"
    if not valid.any() or not test.any():
        return examples
    start = examples.cutoffs[test].min()
    if examples.cutoffs[valid].max() >= start:
        return examples
    crossing = valid & (examples.cutoffs > start - horizon)
    if crossing[valid].all():
        raise InputError(
            f"Every valid label's {config.horizon} horizon reaches into test, which starts at {show(start)}. Let valid "
            f"start earlier or test later, or {_by_user(config)}."
        )
    note = f"Left out {crossing.sum():,} valid examples whose {config.horizon} horizon reaches into test."
    return examples.without(crossing, note)


def apart_within_users(examples: Examples, config: LabelsConfig, name: str) -> Examples:
    """Leaves out the examples whose horizon overlaps that of the same user's example in a later split."""
    horizon = microseconds(config.horizon)
    if not horizon:
        return examples
    rows = pl.DataFrame({"user": examples.groups, "cutoff": examples.cutoffs, "split": split_numbers(examples.splits)})
    rows = rows.with_row_index().filter(pl.col("split").n_unique().over("user") > 1).sort("cutoff")
    dropped = np.zeros(len(examples), bool)
    for number, split in enumerate(("train", "valid")):
        later = rows.filter(pl.col("split") > number).select("user", later="cutoff")
        nearest = rows.filter(pl.col("split") == number).join_asof(
            later, left_on="cutoff", right_on="later", by="user", strategy="nearest", check_sortedness=False
        )
        overlapping = nearest.filter((pl.col("cutoff") - pl.col("later")).abs() < horizon)
        dropped[overlapping["index"].to_numpy()] = True
        if overlapping.height and dropped[examples.splits == split].all():
            raise InputError(
                f"Every {split} label of {name} overlaps one of the same user in a later split, by a horizon of "
                f"{config.horizon}. Check labels.horizon, or {_by_user(config)}."
            )
    note = f"Left out {dropped.sum():,} examples whose horizon overlaps that of the same user in a later split."
    return examples.without(dropped, note)


def _by_user(config: LabelsConfig) -> str:
    """The step that splits the examples by user instead."""
    if config.valid_from or config.test_from:
        return "remove labels.valid_from and labels.test_from to split by user"
    if config.split_by:
        return "set labels.split_by: user"
    return f"remove any column '{config.split}' and set labels.split_by: user"


def _agreement(before: pl.Series, after: pl.Series) -> float:
    """1 if the labels always agree and 0 if by chance: Cohen's kappa for classes, Spearman's rho for numbers."""
    if before.n_unique() == 1 or after.n_unique() == 1:
        return 0.0
    if before.dtype.is_numeric():
        return float(np.corrcoef(before.rank(), after.rank())[0, 1])
    shares = [each.alias("label").value_counts(normalize=True, name="share") for each in (before, after)]
    both = shares[0].join(shares[1], on="label")
    by_chance = float((both["share"] * both["share_right"]).sum())
    return ((before == after).to_numpy().mean() - by_chance) / (1 - by_chance)
