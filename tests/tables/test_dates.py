"""An event that has only a date is known once its day has ended."""

from datetime import date, datetime

import polars as pl
import pytest

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.tables import EventsConfig, Parsing
from jaxdomain.labels import examples_at, read_examples, subject_of
from jaxdomain.tables import read_events

TABLES = {
    "visits": pl.DataFrame({"user": 1, "time": [datetime(2024, 3, 31, 9), datetime(2024, 4, 2, 9)]}),
    "returns": pl.DataFrame({"user": 1, "time": [date(2024, 3, 31), date(2024, 4, 2)], "late": [0, 1]}),
}


def both_tables(**keys):
    events = EventsConfig(user="user", tables={name: {"path": name, "time": "time"} for name in TABLES}, **keys)
    return read_events(TABLES, events.to_schema(), events.to_parsing())


def seen_at(log, cutoff, delay=None):
    """The events that the first user sees, which must be the same alone and among others."""
    (shard,) = log.shards()
    examples = examples_at(log, cutoff, delay)
    assert subject_of(LabelsConfig(delay=delay), cutoff=cutoff).example_of_one(log).limits[0] == examples.limits[0]
    (start,), (end,) = examples.locate(shard, [0])
    return shard.fields[int(start) : int(end)]


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])  # where the 31st has 23 hours
def test_a_dated_event_follows_the_timed_ones_of_its_day(zone):
    log = both_tables(time_zone=zone)
    assert seen_at(log, "2024-03-31T23:30")["table"].to_list() == ["visits"]
    assert seen_at(log, "2024-04-01")["table"].to_list() == ["visits", "returns"]


def test_a_model_that_was_trained_on_midnights_keeps_them():
    assert seen_at(both_tables(dates_alone=False), "2024-03-31T12:00")["table"].to_list() == ["returns", "visits"]


@pytest.mark.parametrize(
    ("cutoff", "delay", "count"),
    [
        ("2024-01-10", None, 9),
        ("2024-01-10T12:00", None, 9),
        ("2024-01-10", "6h", 8),
        ("2024-01-10T00:00:01", None, 10),
        ("2024-01-10T23:59:59", None, 10),
    ],
)
def test_a_cutoff_within_a_day_does_not_see_it_in_a_log_of_dates(log, cutoff, delay, count):
    assert len(seen_at(log, cutoff, delay)) == count


def test_a_log_of_times_is_not_taken_for_one_of_dates_when_it_is_scored(schema):
    events = pl.DataFrame(
        {"user": 1, "time": [datetime(2024, 1, 1, hour) for hour in (0, 1)], "amount": 1, "shop": "a"}
    )
    stored = Parsing.from_json(read_events(events, schema).parsing.to_json())
    assert len(seen_at(read_events(events[:1], schema, stored), "2024-01-01T00:30")) == 1


def test_a_rule_counts_the_dated_events_that_its_cutoff_does_not_see(log):
    rule = {"target": "count", "table": "returns", "cutoffs": ["2024-03-31T12:00"]}
    assert read_examples(None, both_tables(), LabelsConfig(rule=rule, horizon="1d")).labels.to_list() == [1]
    rule = {"target": "count", "where": {"shop": "a"}, "cutoffs": ["2024-01-10T12:00"]}
    assert set(read_examples(None, log, LabelsConfig(rule=rule, horizon="1d")).labels) == {1}


def test_results_give_a_dated_event_its_own_date():
    examples = read_examples(None, both_tables(), LabelsConfig(column="late", table="returns"))
    assert examples.keys["time"].to_list() == [datetime(2024, 3, 31), datetime(2024, 4, 2)]
