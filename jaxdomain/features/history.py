"""The history summaries: what an analyst would compute as of each cutoff, derived from the schema alone."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from jaxdomain.features.activity import PERIODS, activity, period_edges, tenure_share
from jaxdomain.features.newest import Candidates, newest
from jaxdomain.features.plan import MAX_SHARES, SummaryPlan, duration, quoted
from jaxdomain.features.summary import FieldSummaries, Summaries, Summary
from jaxdomain.features.timelines import Timelines, add_rows
from jaxdomain.schema import main_amount
from jaxdomain.tables.coded import Coded
from jaxdomain.tables.columns import Columns

MAX_SUMMARIES = 500


def summarise(
    plan: SummaryPlan, events: Timelines, fields: Columns, candidates: Mapping[str, Candidates]
) -> Iterator[FieldSummaries]:
    """All summaries of one table's events, in order of priority."""
    (visit_starts,) = events.opens(np.floor(events.times / plan.unit)).nonzero()
    coded = {name: fields.coded(name) for name, field in plan.fields.items() if not field.is_numeric}
    main = main_amount(plan.fields)

    yield FieldSummaries(None, activity(plan, events, events.only(visit_starts)))
    if main is not None:
        yield FieldSummaries(main, _volume(plan, events, main, fields.numbers(main), visit_starts))
    for name, field in plan.fields.items():
        if field.type == "amount":
            windows = plan.windows if name == main else [plan.recent]
            yield FieldSummaries(name, _amount(events, fields.numbers(name), quoted(name), windows))
        elif not field.is_numeric:
            yield FieldSummaries(name, _variety(plan, events, coded[name]))
        elif field.per is None:
            yield FieldSummaries(name, _number(plan, events, fields.numbers(name), quoted(name)))
    for name in plan.per:
        units = coded[str(plan.fields[name].per)]
        yield FieldSummaries(name, _per_category(plan, events, name, fields.numbers(name), units))
    for name in plan.shares:
        yield FieldSummaries(name, _shares(plan, events, coded[name]))
    if plan.newest:
        yield from newest(plan, events, fields, coded, candidates)


def _amount(events: Timelines, amounts: np.ndarray, name: str, windows: list[int]) -> Summaries:
    known, values = events.known(amounts)
    sum_before = known.sums(values)
    total = sum_before(known.ends)
    yield from _levels(known, values, name)
    yield Summary(f"sum of {name}", total)
    yield Summary(f"share of zero {name}", known.where(values == 0).count / known.count)
    negative = values < 0
    outflow = known.where(negative).total(-values[negative])
    yield Summary(f"negative share of {name}", outflow / (total + 2 * outflow))
    for window, earlier in zip(windows, sum_before(known.since_each(np.array(windows))), strict=True):
        yield Summary(f"sum of {name} in last {duration(window)}", total - earlier)


def _volume(
    plan: SummaryPlan, events: Timelines, field: str, amounts: np.ndarray, visit_starts: np.ndarray
) -> Summaries:
    """How an amount's volume moves and how steady it is. Signs are dropped: a ratio of net sums would mean little."""
    name = f"{quoted(field)} volume"
    values = np.fmax(np.abs(amounts), 0)  # which makes a missing one 0
    sum_before = events.sums(values)
    total = sum_before(events.ends)
    recent = dict(zip(plan.windows, total - sum_before(events.since_each(np.array(plan.windows))), strict=True))
    for window, volume in recent.items():
        usual = total * tenure_share(plan, events, window)
        yield Summary(f"{name} in last {duration(window)} over usual", volume / usual)
    for short, long in pairwise(recent):
        yield Summary(f"{name} in last {duration(short)} over last {duration(long)}", recent[short] / recent[long])
    yield from _visit_volumes(plan, events, visit_starts, values, name)

    for period in plan.periods[1:2]:
        before = sum_before(period_edges(events, period))
        volumes = before[:-1] - before[1:]
        lived = np.less_equal.outer((np.arange(PERIODS) + 0.5) * period, events.tenure)
        num_lived = add_rows(lived)
        mean = add_rows(volumes * lived) / num_lived
        std = np.sqrt(add_rows((volumes - mean) ** 2 * lived) / (num_lived - 1))
        low = add_rows((volumes < mean / 2) & lived) / num_lived
        yield Summary(f"variation of {name} among periods of {duration(period)}", std / mean)
        yield Summary(f"share of periods of {duration(period)} with low {name}", low)


def _visit_volumes(
    plan: SummaryPlan, events: Timelines, visit_starts: np.ndarray, values: np.ndarray, name: str
) -> Summaries:
    visits = events.only(visit_starts)
    volumes = np.add.reduceat(values, visit_starts)
    sum_before = visits.sums(volumes)
    squares_before = visits.sums(volumes**2)

    # The last visit may go on after the cutoff, so it is summed only up to there, apart from the finished ones.
    last = visits.before_newest(1)
    last_start = events.choose(visits.count > 0, visits.last_code(visit_starts), events.starts)
    sum_before_event = events.sums(values)
    total = sum_before_event(events.ends)
    latest = total - sum_before_event(last_start)

    yield Summary(f"{name} per visit", total / visits.count)
    yield Summary(f"{name} of last visit over usual", latest * visits.count / total)
    yield Summary(f"unevenness of {name} among visits", (squares_before(last) + latest**2) * visits.count / total**2)
    for window in plan.windows[2:-1:2]:
        start = visits.since(window)
        squares = squares_before(last) - squares_before(start) + latest**2
        volume = sum_before(last) - sum_before(start) + latest
        concentration = visits.choose(start < visits.ends, squares / volume**2)
        yield Summary(f"concentration of {name} in last {duration(window)}", concentration)


def _number(plan: SummaryPlan, events: Timelines, values: np.ndarray, name: str) -> Summaries:
    events, values = events.known(values)
    yield from _levels(events, values, name)
    times = events.from_first(events.times) / plan.unit
    centred = events.from_first(values)
    mean_time = events.mean(times)
    covariance = events.mean(times * centred) - mean_time * events.mean(centred)
    yield Summary(f"slope of {name}", covariance / (events.mean(times**2) - mean_time**2))
    (recent_mean,) = events.means_from(values, [events.since(plan.late)])
    yield Summary(f"mean of {name} in last {duration(plan.late)}", recent_mean)


def _levels(events: Timelines, values: np.ndarray, name: str) -> Summaries:
    mean, std = events.mean_and_std(values)
    yield Summary(f"last {name}", events.last(values))
    yield Summary(f"mean of {name}", mean)
    yield Summary(f"min of {name}", events.reduce(np.minimum, values))
    yield Summary(f"max of {name}", events.reduce(np.maximum, values))
    yield Summary(f"std of {name}", std)


def _per_category(plan: SummaryPlan, events: Timelines, field: str, values: np.ndarray, categories: Coded) -> Summaries:
    """Summarises a number once for each category that gives it its unit."""
    for category in plan.per[field]:
        rows = categories.rows_with(category)
        name = f"{quoted(field)} for {quoted(category)}"
        own = events.only(rows)
        yield Summary(f"events of {name}", own.count, category)
        yield Summary(f"events of {name} in last {duration(plan.late)}", own.count_within(plan.late), category)
        for summary in _number(plan, own, values[rows], name):
            yield Summary(summary.name, summary.values, category)


def _variety(plan: SummaryPlan, events: Timelines, column: Coded) -> Summaries:
    name = quoted(column.name)
    novelties = events.novelties(column.codes)
    yield Summary(f"distinct {name}", novelties.count)
    yield Summary(f"distinct {name} per event", novelties.count / events.count)
    yield Summary(f"new {name} in last {duration(plan.recent)}", novelties.count_within(plan.recent))


def _shares(plan: SummaryPlan, events: Timelines, column: Coded) -> Summaries:
    has_room = sum(map(len, plan.shares.values())) < MAX_SHARES
    for category in plan.shares[column.name]:
        name = f"{quoted(column.name)} = {quoted(category)}"
        own = events.only(column.rows_with(category))
        yield Summary(f"share of {name}", own.count / events.count, category)
        yield Summary(f"{plan.units} since {name}", own.age() / plan.unit, category)
        if has_room:
            yield Summary(f"events of {name} in last {duration(plan.recent)}", own.count_within(plan.recent), category)
