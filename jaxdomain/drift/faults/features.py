"""Given features whose values were lost, recoded, or given another unit or sign."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from jaxdomain.drift.faults.fault import LARGE_MOVE, LITTLE_LEFT, NEARLY_ALL, RISK, Fault
from jaxdomain.drift.faults.numbers import OTHER_UNIT, UNIT_FACTOR, Binned
from jaxdomain.drift.profile import ColumnProfile, Profile, typical_size
from jaxdomain.drift.shares import Judge, against, effective_users
from jaxdomain.ingest.names import listing, quote


def feature_faults(profile: Profile, features: pl.DataFrame, users: np.ndarray) -> Iterator[Fault]:
    """At most one fault for each of the `features`, which have a row for each of the `users`."""
    for column in features:
        if (old := profile.features.get(column.name)) is None:
            continue
        values = column.alias("")
        _, present = old.assign(values)
        text = _lost(old, float(present.mean()), Judge(profile.num_users, effective_users(users), RISK))
        if text is None and present.any() and any(old.shares):
            check = _other_numbers if old.categories is None else _unknown
            text = check(old, values.filter(present), Judge(old.users, effective_users(users[present]), RISK))
        if text is not None:
            yield Fault(column.name, f"Feature {column.name!r}: {text}")


def _lost(old: ColumnProfile, present: float, judge: Judge) -> str | None:
    before = 1 - old.missing
    if present > LITTLE_LEFT * before or not judge.moved(before, present, LARGE_MOVE + 2 * old.missing_swing):
        return None
    return (
        f"the share of missing values is {against(old.missing, 1 - present)}. Its source may have stopped filling it, "
        "or a join finds no match. Compute it as for training."
    )


def _unknown(old: ColumnProfile, values: pl.Series, judge: Judge) -> str | None:
    """The profile lists only the commonest categories, so this needs a feature that had hardly any others."""
    assert old.categories is not None
    others = values.filter(~values.is_in(old.categories))
    before, after = old.shares[-1], len(others) / len(values)
    was_constant = max(old.shares) == 1  # a model learns nothing from it
    if was_constant or before > 1 - NEARLY_ALL or after < NEARLY_ALL:
        return None
    if not judge.moved(before, after, LARGE_MOVE + 2 * (old.swing or 0)):
        return None
    unknown = listing(map(quote, others.unique().sort()[:3]))
    known = listing(map(quote, old.categories[:3]))
    return (
        f"the share of rare or new values is {against(before, after)}. It has {unknown}, and training had {known}. "
        "They may have been recoded. Spell them as in training."
    )


def _other_numbers(old: ColumnProfile, values: pl.Series, judge: Judge) -> str | None:
    if max(old.shares) == 1:
        return None
    numbers = Binned(values.to_numpy().astype(float), np.array(old.edges), np.array(old.shares), judge)
    typical = typical_size(values)
    if typical is not None and old.typical_range is not None and numbers.has_moved():
        least, greatest = old.typical_range
        if not least / UNIT_FACTOR < typical < greatest * UNIT_FACTOR:
            return f"its typical size is {typical:.4g}, against {old.typical:.4g} in training. {OTHER_UNIT}"
    follows_the_calendar = (old.swing or 0) > LARGE_MOVE  # as a flag for December does
    return None if follows_the_calendar else numbers.placeholder()
