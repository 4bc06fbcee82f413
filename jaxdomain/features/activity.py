"""Summaries of when a user was active.

Many events share a time (the lines of a basket, a day's transactions), so most of these count visits: the days, or
for a short log the hours, minutes or seconds, in which anything happened.
"""

import numpy as np

from jaxdomain.config.durations import DAY, HOUR, YEAR
from jaxdomain.features.plan import SummaryPlan, duration
from jaxdomain.features.summary import Summaries, Summary, Topic
from jaxdomain.features.timelines import Timelines, add_rows
from jaxdomain.tables.calendar import calendar_part

PERIODS = 12
PERIOD_DECAY = 0.8
SEASON = 84 * DAY
_BACKS = np.arange(PERIODS)
_PERIOD_WEIGHTS = PERIOD_DECAY**_BACKS
_YEARS_AGO = np.arange(1, 4) * YEAR
_AHEAD = (14 * DAY, 28 * DAY, 56 * DAY)


def activity(plan: SummaryPlan, events: Timelines, visits: Timelines) -> Summaries:
    """Summarises the times of a history. `visits` has the first event of each visit."""
    units = plan.units
    moments = events.where(events.opens(events.times))
    yield Summary(f"{units} since first event", events.tenure / plan.unit, topic=Topic.RECENCY)
    yield Summary("visits", visits.count)
    yield Summary(f"share of {units} with a visit", visits.count / (events.tenure / plan.unit + 1))
    yield Summary("events per visit", events.count / visits.count)
    yield Summary("distinct times per visit", moments.count / visits.count)
    for back, ordinal in ((2, "2nd"), (3, "3rd"), (5, "5th"), (10, "10th")):
        yield Summary(f"{units} since {ordinal} last visit", visits.age(back) / plan.unit, topic=Topic.RECENCY)
    for back, ordinal in ((3, "3rd"), (30, "30th")):
        yield Summary(f"{units} since {ordinal} last event", events.age(back) / plan.unit, topic=Topic.RECENCY)
    yield from _gaps(plan, visits)
    yield from _windows(plan, events, visits)
    yield from _empty_periods(plan, visits)
    if plan.span > YEAR:
        yield from _seasons(visits)
    if plan.unit == DAY:
        times = visits.times.astype(np.int64)
        yield Summary("share of visits at weekends", visits.mean(calendar_part(times, "weekday") > 5))
        yield Summary("mean hour of visits", visits.mean(times % DAY / HOUR))


def tenure_share(plan: SummaryPlan, events: Timelines, window: int) -> np.ndarray:
    """The part of each history's time that lies in the window, and so the part of a steady activity."""
    share = window / (events.tenure + plan.unit)
    return events.choose(share > 1, 1.0, share)


def period_edges(events: Timelines, period: int) -> np.ndarray:
    """Where each history ends, and then where each of its last periods starts, from the newest back."""
    edges = events.since_each(np.arange(PERIODS + 1) * period)
    edges[0] = events.ends
    return edges


def _gaps(plan: SummaryPlan, visits: Timelines) -> Summaries:
    (later,) = (~visits.is_first).nonzero()
    gaps = visits.only(later)
    lengths = (visits.times[later] - visits.times[later - 1]) / plan.unit
    mean, std = gaps.mean_and_std(lengths)
    longest = gaps.reduce(np.maximum, lengths)
    current = visits.age() / plan.unit
    yield Summary("mean gap", mean)
    yield Summary("variation of gaps", std / mean)
    yield Summary("longest gap", longest)
    yield Summary("last gap", gaps.last(lengths))
    yield Summary("current gap over mean gap", current / mean, topic=Topic.RECENCY)
    yield Summary("current gap over longest gap", current / longest, topic=Topic.RECENCY)

    tenure = visits.tenure / plan.unit
    for window in plan.periods:
        # How often a cutoff placed anywhere in this history would have been followed by such a silence.
        length = window / plan.unit
        quiet = gaps.total(np.maximum(lengths - length, 0)) + visits.choose(current > length, current - length, 0.0)
        possible = visits.choose(tenure > length, tenure - length)
        yield Summary(f"chance of no visit in {duration(window)}", quiet / possible)


def _windows(plan: SummaryPlan, events: Timelines, visits: Timelines) -> Summaries:
    counts = visits.ends - visits.since_each(np.array(plan.windows))
    for window, count in zip(plan.windows, counts, strict=True):
        usual = visits.count * tenure_share(plan, visits, window)
        yield Summary(f"visits in last {duration(window)}", count)
        yield Summary(f"visits in last {duration(window)} over usual", (count + 1) / (usual + 1))
    times = visits.from_first(visits.times)
    for window in plan.windows[::2]:
        yield Summary(f"events in last {duration(window)}", events.count_within(window))
        logs = visits.reduce(np.logaddexp, times / window)
        yield Summary(f"visits fading over {duration(window)}", np.exp(logs - visits.tenure / window))


def _empty_periods(plan: SummaryPlan, visits: Timelines) -> Summaries:
    for period in plan.periods:
        edges = period_edges(visits, period)
        is_lived = np.less.outer(_BACKS * period, visits.tenure)
        weights = (is_lived.T * _PERIOD_WEIGHTS).T
        empty = add_rows(weights * (edges[1:] == edges[:-1]))
        share = (0.3 + empty) / (1 + add_rows(weights))  # a prior keeps a short history away from 0 and 1
        yield Summary(f"share of recent periods of {duration(period)} without a visit", share)


def _seasons(visits: Timelines) -> Summaries:
    """Summarises what followed this date in up to three earlier years."""
    edges = visits.since_each(np.subtract.outer(_YEARS_AGO, [-SEASON, 0, *_AHEAD, SEASON]))
    is_lived = np.less.outer(_YEARS_AGO, visits.tenure)
    # For each edge, the visits before it, added up over the years that the history reaches.
    before_season, before_date, *before_ahead, after_season = add_rows(edges * is_lived[:, None])

    known = visits.choose(visits.tenure > YEAR, 1.0)
    around = after_season - before_season
    for ahead, before in zip(_AHEAD, before_ahead, strict=True):
        share = (before - before_date + ahead / (2 * SEASON)) / (around + 1)
        yield Summary(f"share of this season's visits in the next {duration(ahead)} of earlier years", share * known)
    wait = visits.at(visits.times, visits.since(YEAR)) - (visits.now - YEAR)
    yield Summary("days to the next visit a year ago", wait / DAY * known)
