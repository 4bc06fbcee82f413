"""Every summary against a plain computation on one example's events."""

import numpy as np
import polars as pl
import pytest

from jaxdomain.config.durations import DAY
from jaxdomain.features.derived import derive
from jaxdomain.labels import read_examples
from jaxdomain.tables import read_events

NAN = float("nan")


def mean(values):
    return np.mean(values) if len(values) else NAN


def back(values, places=1):
    return values[-places] if len(values) >= places else NAN


def levels(values, name):
    return {
        f"last {name}": back(values),
        f"mean of {name}": mean(values),
        f"min of {name}": min(values, default=NAN),
        f"max of {name}": max(values, default=NAN),
        f"std of {name}": np.std(values) if len(values) > 1 else NAN,
    }


def number(ages, values, name):
    ages, values = ages[~np.isnan(values)], values[~np.isnan(values)]
    return levels(values, name) | {
        f"slope of {name}": np.polyfit(-ages, values - values[0], 1)[0] if len(set(ages)) > 1 else NAN,
        f"mean of {name} in last 168 days": mean(values[ages <= 168]),
    }


def activity(times, now):
    ages = now - times
    days = times[np.unique(times // 1, return_index=True)[1]]
    visits, gaps, tenure = now - days, np.diff(days), ages[0]
    out = {
        "days since last event": ages[-1],
        "events": len(ages),
        "days since first event": tenure,
        "visits": len(visits),
        "share of days with a visit": len(visits) / (tenure + 1),
        "events per visit": len(ages) / len(visits),
        "distinct times per visit": len(set(ages)) / len(visits),
        "mean gap": mean(gaps),
        "variation of gaps": np.std(gaps) / mean(gaps) if len(gaps) > 1 else NAN,
        "longest gap": max(gaps, default=NAN),
        "last gap": back(gaps),
        "current gap over mean gap": visits[-1] / mean(gaps),
        "current gap over longest gap": visits[-1] / max(gaps, default=NAN),
        "share of visits at weekends": mean(~np.is_busday(days.astype(int).astype("datetime64[D]"))),
        "mean hour of visits": mean(days % 1 * 24),
    }
    for places, ordinal in {2: "2nd", 3: "3rd", 5: "5th", 10: "10th", 30: "30th"}.items():
        out[f"days since {ordinal} last visit"] = back(visits, places)
        out[f"days since {ordinal} last event"] = back(ages, places)
    for window in (7, 14, 28, 56, 84, 168, 364):
        count, span = sum(visits <= window), f"{window} days"
        out[f"visits in last {span}"], out[f"events in last {span}"] = count, sum(ages <= window)
        out[f"visits in last {span} over usual"] = (count + 1) / (len(visits) * min(1, window / (tenure + 1)) + 1)
        out[f"visits fading over {span}"] = np.exp(-visits / window).sum()
        quiet = sum(max(gap - window, 0) for gap in [*gaps, visits[-1]])
        out[f"chance of no visit in {span}"] = quiet / (tenure - window) if tenure > window else NAN
        weights = {k: 0.8**k for k in range(12) if k * window < tenure}
        empty = sum(weight for k, weight in weights.items() if k + 1 not in np.ceil(visits / window))
        out[f"share of recent periods of {span} without a visit"] = (empty + 0.3) / (sum(weights.values()) + 1)
        after = 364 - visits
        share = (sum((after >= 0) & (after < window)) + window / 168) / (sum((after >= -84) & (after < 84)) + 1)
        out[f"share of this season's visits in the next {span} of earlier years"] = share if tenure > 364 else NAN
    out["days to the next visit a year ago"] = min(after[after >= 0], default=NAN) if tenure > 364 else NAN
    return out


def amount(times, now, values):
    ages, known, volume = now - times, values[~np.isnan(values)], np.abs(np.nan_to_num(values))
    _, firsts, visit = np.unique(times // 1, return_index=True, return_inverse=True)
    visits, total, name = np.bincount(visit, volume), volume.sum(), "'amount' volume"
    periods = np.array([volume[np.ceil(ages / 28) == k].sum() for k in range(1, 13) if (k - 0.5) * 28 <= ages[0]])
    out = levels(known, "'amount'") | {
        "sum of 'amount'": known.sum(),
        "share of zero 'amount'": mean(known == 0),
        "negative share of 'amount'": -known[known < 0].sum() / total,
        f"{name} per visit": visits.mean(),
        f"{name} of last visit over usual": visits[-1] / visits.mean(),
        f"unevenness of {name} among visits": mean(visits**2) / visits.mean() ** 2,
        f"variation of {name} among periods of 28 days": periods.std(ddof=1) / mean(periods)
        if periods[1:].size
        else NAN,
        f"share of periods of 28 days with low {name}": mean(periods < mean(periods) / 2),
    }
    for window, longer in {7: 14, 14: 28, 28: 56, 56: 84, 84: 168, 168: 364, 364: 728}.items():
        recent, span = volume[ages <= window].sum(), f"in last {window} days"
        out[f"sum of 'amount' {span}"] = np.nansum(values[ages <= window])
        out[f"{name} {span} over usual"] = recent / total / min(1, window / (ages[0] + 1))
        out[f"{name} {span} over last {longer} days"] = recent / volume[ages <= longer].sum()
        within = visits[ages[firsts] <= window]
        out[f"concentration of {name} {span}"] = (within**2).sum() / within.sum() ** 2
    return out


def brute_force(events, cutoff):
    times, now = events["time"].dt.epoch("us").to_numpy() / DAY, np.datetime64(cutoff, "us").astype(int) / DAY
    ages = (now - times).round(9)
    out = activity(times, now) | amount(times, now, events["amount"].to_numpy())
    out |= number(ages, events["size"].to_numpy(), "'size'")
    for field in ("shop", "kind", "unit"):
        values = events[field].to_list()
        first_ages = [ages[values.index(value)] for value in set(values) - {None}]
        out[f"distinct '{field}'"], out[f"distinct '{field}' per event"] = len(first_ages), len(first_ages) / len(ages)
        out[f"new '{field}' in last 56 days"] = sum(age <= 56 for age in first_ages)
    for unit in ("kg", "cm"):
        own, name = events["unit"].to_numpy() == unit, f"'value' for '{unit}'"
        out |= number(ages[own], events["value"].to_numpy()[own], name)
        out[f"events of {name}"], out[f"events of {name} in last 168 days"] = own.sum(), sum(ages[own] <= 168)
    for kind, name in {"a": "'kind' = 'a'", "it's": "'kind' = 'it''s'"}.items():
        own = events["kind"].to_numpy() == kind
        out[f"share of {name}"], out[f"days since {name}"] = own.mean(), back(ages[own])
        out[f"events of {name} in last 56 days"] = sum(ages[own] <= 56)
    return out | {
        "month of cutoff": cutoff.month,
        "weekday of cutoff": cutoff.isoweekday(),
        "day of year of cutoff": cutoff.timetuple().tm_yday,
        "day of month of cutoff": cutoff.day,
        "hour of cutoff": cutoff.hour,
    }


@pytest.fixture(scope="module")
def derived(fitted, schema, events, labels):
    log = read_events(events, schema)
    return pl.DataFrame(derive(fitted[0].plan.replace(newest=False), log, read_examples(labels, log))).cast(pl.Float64)


@pytest.mark.parametrize("user", range(1, 12))
def test_every_summary_matches_its_definition(derived, events, labels, user):
    for row in np.flatnonzero(labels["user"] == user)[1:]:
        history = events.filter(pl.col("user") == user, pl.col("time") < labels["cutoff"][int(row)])
        if history.is_empty():
            continue
        with np.errstate(all="ignore"):
            expected = brute_force(history, labels["cutoff"][int(row)])
        for name, value in derived.row(int(row), named=True).items():
            value = NAN if value is None else value
            assert value == pytest.approx(expected[name], rel=1e-5, abs=1e-6, nan_ok=True), (row, name)


def test_no_events_before_the_cutoff_is_the_same_as_none_at_all(derived):
    before_all, unknown = derived.row(6 * 11, named=True), derived.row(6 * 12, named=True)
    assert before_all == unknown
    assert (unknown["events"], unknown["sum of 'amount'"], unknown["last 'amount'"]) == (0, 0, None)
