"""Summaries of the newest few events, and of how often and how lately the user had their values."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxdomain.features.plan import SummaryPlan, quoted, what_recurs
from jaxdomain.features.popularity import Popularity
from jaxdomain.features.summary import FieldSummaries, Summaries, Summary
from jaxdomain.features.timelines import Timelines
from jaxdomain.tables.coded import Coded
from jaxdomain.tables.columns import Columns

LAST = {1: "last", 2: "2nd last", 3: "3rd last"}
SPANS = (3, 10)  # in events
MAIN_NUMBERS = 2
SMOOTHED_NUMBERS = 8
MAX_OUTCOMES = 2
MAX_OUTCOME_VALUES = 4
BURSTS_PER_UNIT = 48  # in a log of days, half an hour of silence ends a burst


class _Measure(NamedTuple):
    """What is averaged over the events that share a value: a number, or whether a small category has some value."""

    field: str
    name: str
    values: np.ndarray
    category: str | None = None
    """The value that it asks for, if it is no number."""


class Candidates(NamedTuple):
    """The values that some examples give for a field: each one's code in the column of all examples."""

    column: Coded
    codes: np.ndarray


def newest(
    plan: SummaryPlan,
    events: Timelines,
    fields: Columns,
    coded: Mapping[str, Coded],
    candidates: Mapping[str, Candidates],
) -> Iterator[FieldSummaries]:
    """The summaries of the newest events. `candidates` has each example's value for each of `plan.candidates`."""
    numbers = [name for name, field in plan.fields.items() if field.is_numeric and field.per is None]
    numbers.sort(key=lambda name: plan.fields[name].type != "amount")
    measured = {
        name: _measure(plan, name, fields.numbers(name)) for name in plan.fields if plan.fields[name].is_numeric
    }
    outcomes = list(_outcomes(plan, coded))

    yield FieldSummaries(None, _pace(plan, events))
    for name, popularity in plan.popularity.items():
        own_numbers = [number for number, field in plan.fields.items() if field.per == name]
        measures = [measured[number] for number in (own_numbers + numbers)[:MAIN_NUMBERS]]
        measures += [outcome for outcome in outcomes if outcome.field != name]
        lookup = _Lookup(plan, events, coded[name], popularity, measures)
        if name in candidates:
            yield FieldSummaries(name, lookup.of_candidate(candidates[name], quoted(name)))
        yield FieldSummaries(name, lookup.of_last_event(quoted(name)))
    for name, popularity in plan.recurring.items():
        if plan.fields[name].is_numeric:
            what = quoted(name)
            measures = []
        else:
            what = f"first word of {quoted(name)}"
            measures = [measured[number] for number in numbers[:1]]
        lookup = _Lookup(plan, events, what_recurs(fields, name, plan.fields[name]), popularity, measures)
        yield FieldSummaries(name, lookup.of_last_event(what))
    for name, categories in plan.small.items():
        yield FieldSummaries(name, _last_categories(events, coded[name], categories))
    for outcome in outcomes:
        yield FieldSummaries(outcome.field, _recent_means(events, outcome))
    for place, name in enumerate(numbers):
        yield FieldSummaries(name, _number(plan, events, fields.numbers(name), measured[name], place))


def categories_of(plan: SummaryPlan) -> dict[str, tuple[str, ...]]:
    """The summaries whose values are places in a list of categories, with that list."""
    return {
        f"{part.prefix}{last} {quoted(name)}": categories
        for part in plan.parts
        for name, categories in part.plan.small.items()
        for last in LAST.values()
    }


class _Lookup(NamedTuple):
    """Looks one value for each example up in its user's earlier events."""

    plan: SummaryPlan
    events: Timelines
    column: Coded
    popularity: Popularity
    measures: list[_Measure]

    def of_candidate(self, given: Candidates, name: str) -> Summaries:
        """The past of a value that the example gives, among all of its events."""
        code_of = dict(zip(self.column.distinct, itertools.count()))
        codes = given.column.map_codes(lambda value: code_of.get(value, -1), given.codes, missing=-1)
        popularity = self.popularity.share(given.column, given.codes)
        yield from self._past(f"given {name}", codes, popularity, is_last_event=False)

    def of_last_event(self, name: str) -> Summaries:
        """The past of the last event's value, among the events before it."""
        events, column = self.events, self.column
        codes = events.last_code(column.codes)
        yield from self._past(f"same {name}", codes, self.popularity.share(column, codes), is_last_event=True)
        yield Summary(f"run of same {name}", events.choose(codes >= 0, events.run(events.opens(column.codes))))

    def _past(self, what: str, codes: np.ndarray, popularity: np.ndarray, is_last_event: bool) -> Summaries:
        """`codes` has each example's value as the column codes it. A missing value has no `popularity`."""
        events = self.events
        stops = events.before_newest(1) if is_last_event else events.ends
        same, rows = events.with_code(self.column.codes, codes, stops)
        num_earlier = stops - events.starts
        count = events.choose(popularity > 0, same.count)
        yield Summary(f"earlier events with {what}", count)
        yield Summary(f"share of earlier events with {what}", count / num_earlier)
        yield Summary(f"events since earlier {what}", stops - same.last(rows))
        yield Summary(f"events since 3rd earlier {what}", stops - same.last(rows, 3))
        yield Summary(f"{self.plan.units} since earlier {what}", same.age() / self.plan.unit)
        yield Summary(f"popularity of {what}", popularity)
        yield Summary(f"rate of {what} over popularity", (count + 0.1) / (num_earlier + 1) / popularity)
        for measure in self.measures:
            known, measured = same.known(measure.values[rows])
            yield Summary(f"mean of {measure.name} with earlier {what}", known.mean(measured))
            if is_last_event and measure.category is None:
                change = events.last(measure.values) - known.last(measured)
                yield Summary(f"change in {measure.name} since earlier {what}", change)
            else:
                yield Summary(f"last {measure.name} with earlier {what}", known.last(measured))


def _pace(plan: SummaryPlan, events: Timelines) -> Summaries:
    times = events.times
    for back, last in LAST.items():
        gap = events.last(times, back) - events.last(times, back + 1)
        yield Summary(f"{plan.units} before {last} event", gap / plan.unit)
    mean_gap = (events.last(times) - events.last(times, 11)) / 10
    yield Summary(f"mean {plan.units} before last 10 events", mean_gap / plan.unit)

    opens_burst = events.is_first.copy()
    opens_burst[1:] |= times[1:] - times[:-1] > plan.unit / BURSTS_PER_UNIT
    length = events.run(opens_burst)
    first = np.fmax(events.ends - length, -1).astype(np.int64)
    start = events.at(times, first)
    yield Summary("events in last burst", length)
    yield Summary(f"{plan.units} in last burst", (events.last(times) - start) / plan.unit)
    yield Summary(f"{plan.units} before last burst", (start - events.at(times, first - 1)) / plan.unit)


def _last_categories(events: Timelines, column: Coded, categories: tuple[str, ...]) -> Summaries:
    places = column.places(categories)
    for back, last in LAST.items():
        found = events.last(places, back)
        yield Summary(f"{last} {quoted(column.name)}", events.choose(found >= 0, found))


def _number(plan: SummaryPlan, events: Timelines, numbers: np.ndarray, measure: _Measure, place: int) -> Summaries:
    """Summarises a number's newest values. One that has a later `place` in a wide schema gets fewer summaries."""
    name = quoted(measure.field)
    known, values = events.known(measure.values)
    mean, std = known.mean_and_std(values)
    yield Summary(f"last {measure.name} against usual", (known.last(values) - mean) / std)
    yield Summary(f"last change in {measure.name}", known.last(values) - known.last(values, 2))
    yield Summary(f"share of events with {name}", known.count / events.count)
    yield Summary(f"{plan.units} from last {name} to last event", (known.age() - events.age()) / plan.unit)
    if place < SMOOTHED_NUMBERS:
        yield from _recent_means(known, measure._replace(values=values))
    if place < MAIN_NUMBERS:
        known, values = events.known(numbers)
        for back in (2, 3):
            yield Summary(f"{LAST[back]} {name}", known.last(values, back))


def _recent_means(events: Timelines, measure: _Measure) -> Summaries:
    known, values = events.known(measure.values)
    starts = [known.before_newest(span) for span in SPANS]
    for span, mean in zip(SPANS, known.means_from(values, starts), strict=True):
        yield Summary(f"mean of {measure.name} in last {span} events", mean, measure.category)


def _measure(plan: SummaryPlan, field: str, values: np.ndarray) -> _Measure:
    """Amounts are compared by ratio, and the inverse hyperbolic sine is a logarithm that takes zero and signs."""
    if plan.fields[field].type == "amount":
        return _Measure(field, f"log {quoted(field)}", np.arcsinh(values))
    return _Measure(field, quoted(field), values)


def _outcomes(plan: SummaryPlan, coded: Mapping[str, Coded]) -> Iterator[_Measure]:
    """For the first fields with very few values, such as right or wrong: whether an event has the commonest."""
    names = [name for name, categories in plan.small.items() if len(categories) <= MAX_OUTCOME_VALUES]
    for name in names[:MAX_OUTCOMES]:
        commonest = plan.small[name][0]
        has_it = coded[name].map(commonest.__eq__, np.nan).astype(float)
        yield _Measure(name, f"{quoted(name)} = {quoted(commonest)}", has_it, commonest)
