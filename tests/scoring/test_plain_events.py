"""The short cut of `score_one` reads a request as the readers of tables do, or leaves it to them."""

import datetime
import random

import numpy as np
import pytest
from polars.testing import assert_frame_equal

import jaxdomain as jd
from jaxdomain.scoring.plain_events import plain_shard

SCHEMA = jd.Schema(user="card", time="at", fields={"amount": "amount", "shop": "category", "note": "text"})
EVENTS = [
    {"card": 7, "at": "2024-03-02T10:30:00.25", "amount": 12.5, "shop": "bakery", "note": "Café 東京"},
    {"card": 7, "at": "2024-03-01", "amount": -3, "shop": None, "note": "rent", "unused": [1]},
    {"card": 7, "at": "2024-03-01 00:00", "amount": None, "shop": "garage", "note": None},
]
DAY = datetime.datetime(2024, 3, 1)


def with_values(key, values):
    return [event | {key: value} for event, value in zip(EVENTS, values, strict=True)]


@pytest.mark.parametrize(
    "events",
    [
        EVENTS,
        EVENTS[:1],
        with_values("at", [DAY.replace(microsecond=7), DAY.replace(year=1969), DAY.replace(year=1969)]),
        with_values("amount", [float("nan"), 0.1, 10**15]),
        with_values("shop", [5, None, -12]),
        with_values("note", [None] * 3),
    ],
)
def test_plain_events_are_read_as_a_log_of_them_is(events):
    found = plain_shard(events, SCHEMA, jd.Parsing())
    (expected,) = jd.read_events([events], SCHEMA).shards()
    np.testing.assert_array_equal(found.times, expected.times, strict=True)
    assert_frame_equal(found.fields, expected.fields, check_exact=True)


def test_whatever_mixture_it_takes_it_reads_as_a_log_does():
    choices = {
        "at": ["2024-03-01", "2024-03-01 00:00", "2023-12-31T23:59:59.5", "2024-03-02T10:30", DAY],
        "amount": [1, 1.0, -0.0, 0.1, 2**40, float("nan"), None, True, "3"],
        "shop": ["1", "a", "A", "a b", "東京", 1, 0, -5, None, 1.0, True, " a"],
        "note": ["rent", "null", "NA", "007", "1e3", "-", None, ""],
    }
    rng = random.Random(0)
    num_taken = 0
    for _ in range(150):
        pairs = {key: rng.sample(values, 2) for key, values in choices.items()}
        events = [{"card": 7} | {key: rng.choice(pair) for key, pair in pairs.items()} for _ in range(4)]
        if plain_shard(events, SCHEMA, jd.Parsing()) is not None:
            test_plain_events_are_read_as_a_log_of_them_is(events)
            num_taken += 1
    assert 15 < num_taken < 135


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("at", each) for each in ("2024-03-01T10:00Z", "01/03/2024", "2024-02-30", 20240301, None, DAY)),
        *(("amount", each) for each in ("12,5", float("inf"), True, 10**400, [1.0])),
        *(("shop", each) for each in (" bakery", "", "7.0", "TRUE", "e\u0301", "\ud83d", "x" * 10**5, 7.0, {"a": 1})),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_any_other_value_is_left_to_the_readers(key, value):
    assert plain_shard([*EVENTS, EVENTS[0] | {key: value}], SCHEMA, jd.Parsing()) is None


def test_so_are_zones_patterns_and_missing_keys():
    assert plain_shard(with_values("at", [DAY.replace(tzinfo=datetime.UTC)] * 3), SCHEMA, jd.Parsing()) is None
    assert plain_shard(EVENTS, SCHEMA, jd.Parsing(time_zone="Europe/London")) is None
    assert plain_shard(EVENTS, SCHEMA, jd.Parsing(time_format="%Y-%d-%m")) is None
    assert plain_shard([*EVENTS, {"at": "2024-03-04"}], SCHEMA, jd.Parsing()) is None
