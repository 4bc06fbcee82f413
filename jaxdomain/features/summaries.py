"""The history summaries: what an analyst would compute as of each cutoff, derived from the schema alone."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import polars as pl

from jaxdomain.features.histories import Histories, changes
from jaxdomain.features.plan import DAY, HOUR, UNITS, YEAR, Plan
from jaxdomain.features.scaling import category_numbers

MAX_SUMMARIES = 500
PERIODS = 12

Columns = Iterator[tuple[str, np.ndarray]]


def summarise(plan: Plan, events: Histories, fields: pl.DataFrame) -> Iterator[tuple[str | None, str, np.ndarray]]:
    """Each summary's field (None for time), name and values, the most important first. Nothing is computed early."""

    def of(source: str | None, columns: Columns) -> Iterator[tuple[str | None, str, np.ndarray]]:
        return ((source, name, values) for name, values in columns)

    visits = np.flatnonzero(events.is_first | changes(np.floor(events.times / plan.unit)))
    yield from of(None, _activity(plan, events, events.only(visits)))
    amounts = [name for name, field in plan.fields.items() if field.type == "amount"]
    for name, field in plan.fields.items():
        if field.type == "amount":
            yield from of(name, _amount(plan, events, fields[name], visits, name == amounts[0]))
        elif not field.is_numeric:
            yield from of(name, _variety(plan, events, fields[name]))
        elif field.per is None:
            values = fields[name].to_numpy()
            rows = np.flatnonzero(np.isfinite(values))
            yield from of(name, _number(plan, events.only(rows), values[rows], quoted(name)))
    for name, categories in plan.per.items():
        values = fields[name].to_numpy()
        numbers = category_numbers(fields[str(plan.fields[name].per)], categories)
        for category, rows in zip(categories, _rows(np.where(np.isfinite(values), numbers, -1), len(categories))):
            yield from of(
                name, _number(plan, events.only(rows), values[rows], f"{quoted(name)} for {quoted(category)}")
            )
    for name, categories in plan.shares.items():
        yield from of(name, _shares(plan, events, fields[name], categories))


def _activity(plan, events, visits):
    unit, active = plan.unit, f"active {UNITS[plan.unit]}s"
    tenure = (events.now - events.first(events.times)) / unit
    idle = (events.now - events.last(events.times)) / unit
    yield "tenure", tenure
    yield active, visits.count
    yield f"share of {active}", visits.count / (tenure + 1)
    yield f"events per active", events.count / visits.count
    moments = events.only(np.flatnonzero(events.is_first | changes(events.times)))
    yield "moments per active", moments.count / visits.count
    later = np.flatnonzero(~visits.is_first)
    gaps, lengths = visits.only(later), (visits.times[later] - visits.times[later - 1]) / unit
    mean, std = _mean_and_std(gaps, lengths)
    longest = gaps.reduce(np.maximum, lengths)
    yield "gap mean", mean
    yield "gap cv", std / mean
    yield "gap max", longest
    yield "gap logmean", gaps.mean(np.log1p(lengths))
    for back in (1, 2, 3):
        yield f"gap {back}", gaps.last(lengths, back)
    for back in (2, 3, 5, 10):
        yield f"age {back}", (events.now - visits.last(visits.times, back)) / unit
    yield "idle / mean", idle / mean
    yield "idle / max", idle / longest
    rates = {}
    for window in plan.windows:
        count = visits.ends - visits.since(window)
        yield f"{active} in {duration(window)}", count
        yield f"events in {duration(window)}", events.ends - events.since(window)
        rates[window] = count
        yield (
            f"trend active {duration(window)}",
            (count + 1) / (visits.count * np.minimum(1, window / unit / (tenure + 1)) + 1),
        )
    for a, b in pairwise(plan.windows):
        yield f"ratio active {duration(a)}", (rates[a] + a / b) / (rates[b] + 1)
    for window in plan.windows[::2]:
        yield f"decay active {duration(window)}", _decayed(visits, np.ones(len(visits.times)), window)
    for window in plan.windows[1:5]:
        quiet = gaps.reduce(np.add, np.maximum(lengths - window / unit, 0))
        quiet = np.nan_to_num(quiet) + np.maximum(idle - window / unit, 0)
        yield f"quiet {duration(window)}", np.where(tenure > window / unit, quiet / (tenure - window / unit), np.nan)
    if plan.span > YEAR:
        for window in (14 * DAY, 28 * DAY, 56 * DAY):
            count = visits.since(YEAR - window) - visits.since(YEAR)
            yield f"season {duration(window)}", np.where(tenure * unit > YEAR, count, np.nan)
        wait = visits.at(visits.times, visits.since(YEAR)) - (events.now - YEAR)
        yield "season wait", np.where(tenure * unit > YEAR, wait / unit, np.nan)
        around = visits.since(YEAR - 84 * DAY) - visits.since(YEAR + 84 * DAY)
        count = visits.since(YEAR - 28 * DAY) - visits.since(YEAR)
        yield "season rel", np.where(tenure * unit > YEAR, (count + 1 / 6) / (around + 1), np.nan)
    if unit == DAY:
        days = np.floor(visits.times / DAY)
        yield "weekend", visits.mean((days + 3) % 7 >= 5)
        yield "hour", visits.mean((visits.times - days * DAY) / HOUR)


def _decayed(events, values, window):
    logs = events.reduce(np.logaddexp, events.from_first(events.times) / window + np.log(values))
    return np.exp(logs - (events.now - events.first(events.times)) / window)


def _amount(plan, events, column, visits, main):
    name, raw = quoted(column.name), column.to_numpy()
    rows = np.flatnonzero(np.isfinite(raw))
    known, values = events.only(rows), raw[rows]
    mean, std = _mean_and_std(known, values)
    yield f"mean {name}", mean
    yield f"negative {name}", known.mean(values < 0)
    yield f"zero {name}", known.mean(values == 0)
    filled = np.where(np.isfinite(raw), raw, 0)
    sums = events.sums(filled)
    total = sums(events.ends)
    yield f"sum {name}", total
    windows = plan.windows if main else [plan.recent]
    recent = {window: total - sums(events.since(window)) for window in windows}
    tenure = events.now - events.first(events.times) + plan.unit
    for window in windows:
        yield f"sum {name} in {duration(window)}", recent[window]
        yield f"trend sum {name} {duration(window)}", recent[window] / (total * np.minimum(1, window / tenure))
    if not main:
        return
    for a, b in pairwise(windows):
        yield f"ratio sum {name} {duration(a)}", recent[a] / recent[b]
    for a, b in zip(windows, windows[2:]):
        yield f"ratio2 sum {name} {duration(a)}", recent[a] / recent[b]
    yield f"std {name}", std
    yield f"min {name}", known.reduce(np.minimum, values)
    yield f"max {name}", known.reduce(np.maximum, values)
    yield f"last {name}", known.last(values)
    yield f"rate {name}", total / tenure * plan.unit
    days = events.only(visits)
    yield f"visit mean {name}", total / days.count
    stop = events.ends
    for back in (1, 2):
        start = days.last(visits, back)
        start = np.where(np.isnan(start), events.starts, start).astype(int)
        yield f"visit {back} {name}", (sums(stop) - sums(start)) / (total / days.count)
        stop = start
    squares = np.add.reduceat(filled, visits) ** 2 if len(visits) else filled
    done = days.sums(squares)(np.maximum(days.ends - 1, days.starts))
    start = days.last(visits)
    tail = (total - sums(np.where(np.isnan(start), events.starts, start).astype(int))) ** 2
    yield f"visit cv {name}", (done + tail) * days.count / total**2
    dsums = days.sums(squares)
    for window in windows[2::2]:
        first = days.since(window)
        yield (
            f"lumpy {name} {duration(window)}",
            (done - dsums(np.minimum(first, np.maximum(days.ends - 1, days.starts))) + tail)
            / np.where(first < days.ends, recent[window] ** 2, np.nan),
        )
    for window in windows[1::2]:
        yield f"decay sum {name} {duration(window)}", _decayed(known, np.abs(values), window)
    period = windows[len(windows) // 2 - 1]
    edges = np.array([sums(events.since(k * period)) if k else total for k in range(PERIODS + 1)])
    parts = edges[:-1] - edges[1:]
    valid = np.arange(1, PERIODS + 1)[:, None] * period <= tenure + period / 2
    n = valid.sum(0)
    m = sum(parts * valid) / n
    yield f"period cv {name}", np.sqrt(sum((parts - m) ** 2 * valid) / (n - 1)) / np.abs(m)
    yield f"period low {name}", sum((parts < m / 2) * valid) / n


def _number(plan, events, values, name):
    mean, std = _mean_and_std(events, values)
    last = events.last(values)
    yield f"count {name}", events.count
    yield f"last {name}", last
    yield f"mean {name}", mean
    yield f"min {name}", events.reduce(np.minimum, values)
    yield f"max {name}", events.reduce(np.maximum, values)
    yield f"std {name}", std
    yield f"first {name}", events.first(values)
    times, centred = events.from_first(events.times) / plan.unit, events.from_first(values)
    mt = events.mean(times)
    yield f"slope {name}", (events.mean(times * centred) - mt * events.mean(centred)) / (events.mean(times**2) - mt**2)
    yield f"recency {name}", (events.now - events.last(events.times)) / plan.unit
    yield f"change {name}", np.where(events.count > 1, last - events.first(values), np.nan)
    sums = events.sums(values)
    yield f"total {name}", sums(events.ends)
    for tag, window in zip("abc", plan.windows[::-1]):
        start = events.since(window)
        yield f"wmean{tag} {name}", (sums(events.ends) - sums(start)) / (events.ends - start)
        if tag == "a":
            yield f"wcount {name}", events.ends - start


def _variety(plan, events, column):
    name = quoted(column.name)
    pairs = column.hash().to_numpy() + events.owners.astype(np.uint64)
    news = events.only(np.flatnonzero((pl.Series(pairs).is_first_distinct() & column.is_not_null()).to_numpy()))
    yield f"distinct {name}", news.count
    yield f"distinctshare {name}", news.count / events.count
    yield f"new {name}", news.ends - news.since(plan.recent)
    yield f"newage {name}", (news.now - news.last(news.times)) / plan.unit
    yield f"switch {name}", events.only(np.flatnonzero(changes(pairs) & ~events.is_first)).count / (events.count - 1)


def _shares(plan, events, column, categories):
    start = events.since(plan.recent)
    for category, rows in zip(categories, _rows(category_numbers(column, categories), len(categories))):
        name = f"{quoted(column.name)} = {quoted(category)}"
        own = events.only(rows)
        yield f"share {name}", own.count / events.count
        yield f"wshare {name}", (own.ends - rows.searchsorted(start)) / (events.ends - start)
        yield f"catage {name}", (own.now - own.last(own.times)) / plan.unit


def _mean_and_std(events: Histories, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centred = events.from_first(values)
    mean = events.mean(centred)
    variance = np.maximum(events.mean(centred**2) - mean**2, 0)
    return mean + events.first(values), np.where(events.count > 1, np.sqrt(variance), np.nan)


def _rows(numbers: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """The indices of the events of each category number."""
    order = np.argsort(numbers, kind="stable")
    return (order[start:stop] for start, stop in pairwise(numbers[order].searchsorted(np.arange(count + 1))))


def quoted(text: str) -> str:
    """In quotes as in SQL, so that no two summaries can share a name."""
    return "'" + text.replace("'", "''") + "'"


def duration(microseconds: int) -> str:
    unit = next(unit for unit in UNITS if microseconds % unit == 0)
    return f"{microseconds // unit} {UNITS[unit]}{'s' if microseconds > unit else ''}"
