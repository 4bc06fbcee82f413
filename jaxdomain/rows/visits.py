"""Whether events are pooled into visits, and into which: a rule on the log and the task.

A visit is the longest of a day, an hour, a minute and a second of which a long history has many, which shortens
histories enough, and which the cutoffs seldom split. Pooling loses the order within a visit. A task whose cutoffs fall
inside visits asks about that order, and so gets none; nor does a log whose histories fit the context anyway.
"""

import math

import numpy as np

from jaxdomain.config.durations import DAY, HOUR, MINUTE, SECOND
from jaxdomain.config.model import Anchoring
from jaxdomain.histories import Histories
from jaxdomain.labels.examples import Examples
from jaxdomain.labels.holdout import Holdout

_SAMPLE_USERS = 2000
_MIN_VISITS_IN_SPAN = 20
_MAX_SHARE = 0.1  # of histories that may be too long without visits, and of cutoffs that may fall inside one
_MIN_SIZE, _MAX_SIZE = 1.5, 32  # events in a visit, on average


def fit_visits(anchoring: Anchoring, histories: Histories, holdout: Holdout, context: int) -> Anchoring:
    """With its visits and its unit of time, from the events that may be fitted on of some users all over the log."""
    counts = histories.count_before(np.arange(histories.num_users), holdout.limits)
    users = np.flatnonzero(counts)
    users = users[:: max(math.ceil(len(users) / _SAMPLE_USERS), 1)]
    times = [histories.times[histories.offsets[user] :][: counts[user]] for user in users]
    spans = [span for each in times if (span := int(each[-1] - each[0]))]
    span = int(np.quantile(spans, 0.9, method="higher")) if spans else DAY
    units = [unit for unit in (DAY, HOUR, MINUTE) if span >= _MIN_VISITS_IN_SPAN * unit] + [SECOND]

    def size(visit: int) -> float:
        return sum(map(len, times)) / max(sum(len(np.unique(each // visit)) for each in times), 1)

    visit = units[0] if anchoring.visit == "always" else anchoring.visit
    if visit == "auto":
        is_long = sum(len(each) >= context for each in times) > _MAX_SHARE * len(times)
        before, after = _around_cutoffs(histories, holdout.examples, counts)
        whole = (unit for unit in units if np.sum(before // unit == after // unit) <= _MAX_SHARE * len(before))
        visit = next((unit for unit in whole if is_long and size(unit) >= _MIN_SIZE), 0)
    visit_size = min(max(math.ceil(size(int(visit))), 1), _MAX_SIZE) if visit else 1
    return anchoring.replace(visit=visit, visit_size=visit_size, span=span)


def _around_cutoffs(
    histories: Histories, examples: Examples | None, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The times of the events just before and after each train cutoff that has both among its user's `counts`."""
    if examples is None:
        return np.zeros(0), np.zeros(0)
    train = examples.take((examples.splits == "train") & (examples.users >= 0))
    firsts = histories.offsets[train.users]
    following = firsts + train.count_in(histories)
    following = following[(firsts < following) & (following < firsts + counts[train.users])]
    return histories.times[following - 1], histories.times[following]
