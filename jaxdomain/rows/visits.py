"""Whether events are pooled into visits, and into which: a rule on the log and the task.

A visit is the longest of a day, an hour, a minute and a second of which a long history has many, which shortens
histories enough, and which the cutoffs seldom split. Pooling loses the order within a visit. A task whose cutoffs fall
inside visits asks about that order, and so gets none; nor does a log whose histories fit the context anyway.
"""

import math

import numpy as np
from jaxtyping import Int

from jaxdomain.config.anchoring import Anchoring
from jaxdomain.config.durations import DAY, HOUR, MINUTE, SECOND
from jaxdomain.histories import Histories
from jaxdomain.labels.examples import Examples
from jaxdomain.labels.holdout import Holdout

_SAMPLE_USERS = 2000
_MIN_VISITS_IN_SPAN = 20
_MAX_SHARE = 0.1  # of histories that may be too long without visits, and of cutoffs that may fall inside one
_MIN_SIZE, _MAX_SIZE = 1.5, 32  # events in a visit, on average

Times = Int[np.ndarray, " N"]


def fit_visits(anchoring: Anchoring, histories: Histories, holdout: Holdout, context: int) -> Anchoring:
    """Fills in the visits and the unit of time, from a sample of users and only the events that may be fitted on."""
    counts = histories.count_before(np.arange(histories.num_users), holdout.limits)
    sample = _sample_times(histories, counts)
    span = _long_history(sample)
    units = [unit for unit in (DAY, HOUR, MINUTE) if span >= _MIN_VISITS_IN_SPAN * unit] + [SECOND]

    if anchoring.visit == "always":
        visit = units[0]
    elif anchoring.visit == "auto":
        before, after = _around_cutoffs(histories, holdout.examples, counts)
        seldom_split = [unit for unit in units if np.sum(before // unit == after // unit) <= _MAX_SHARE * len(before)]
        visit = _longest_that_helps(seldom_split, sample, context)
    else:
        visit = anchoring.visit

    visit_size = min(max(math.ceil(_mean_size(sample, visit)), 1), _MAX_SIZE) if visit else 1
    return anchoring.replace(visit=visit, visit_size=visit_size, span=span)


def _sample_times(histories: Histories, counts: np.ndarray) -> list[Times]:
    """The times of the first `counts` events of users from all over the log."""
    users = np.flatnonzero(counts)
    step = max(math.ceil(len(users) / _SAMPLE_USERS), 1)
    return [histories.times[histories.offsets[user] :][: counts[user]] for user in users[::step]]


def _long_history(sample: list[Times]) -> int:
    """The ninth decile of the time from a user's first event to their last."""
    spans = [int(times[-1] - times[0]) for times in sample if times[-1] > times[0]]
    return int(np.quantile(spans, 0.9, method="higher")) if spans else DAY


def _longest_that_helps(units: list[int], sample: list[Times], context: int) -> int:
    """The first of these units that shortens histories enough, or 0 if none does or histories fit anyway."""
    num_too_long = sum(len(times) >= context for times in sample)
    if num_too_long <= _MAX_SHARE * len(sample):
        return 0
    return next((unit for unit in units if _mean_size(sample, unit) >= _MIN_SIZE), 0)


def _mean_size(sample: list[Times], visit: int) -> float:
    """How many events a visit of this length has on average."""
    num_visits = sum(len(np.unique(times // visit)) for times in sample)
    return sum(map(len, sample)) / max(num_visits, 1)


def _around_cutoffs(histories: Histories, examples: Examples | None, counts: np.ndarray) -> tuple[Times, Times]:
    """The times of the events just before and after each train cutoff that has both among its user's `counts`."""
    if examples is None:
        return np.zeros(0), np.zeros(0)
    train = examples.take((examples.splits == "train") & (examples.users >= 0))
    firsts = histories.offsets[train.users]
    following = firsts + train.count_in(histories)
    has_both = (firsts < following) & (following < firsts + counts[train.users])
    return histories.times[following[has_both] - 1], histories.times[following[has_both]]
