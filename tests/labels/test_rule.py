from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from jaxdomain.config.labels import LabelsConfig, Range
from jaxdomain.config.run import RunConfig
from jaxdomain.config.tables import EventsConfig
from jaxdomain.errors import InputError
from jaxdomain.labels import read_examples, read_test_examples
from jaxdomain.tables import read_events


@pytest.mark.parametrize("target", ["any_event", "no_event", "count", "sum"])
def test_labels_match_a_plain_loop(target, schema):
    rng = np.random.default_rng(0)
    days = [date(2024, 1, 1) + timedelta(int(number)) for number in rng.integers(0, 60, 150)]
    events = pl.DataFrame({"user": rng.integers(0, 15, 150), "time": days, "amount": rng.integers(-9, 9, 150)})
    events = events.with_columns(shop=rng.choice(["a", "b"], 150))
    cutoffs = [date(2024, 1, 20), date(2024, 2, 5)]
    rule = {"target": target, "cutoffs": cutoffs, "active_within": "10d", "where": {"shop": "a"}}
    config = LabelsConfig(rule=rule | ({"field": "amount"} if target == "sum" else {}), horizon=7, delay="2d")
    examples = read_examples(None, read_events(events, schema, shard_events=80), config)

    expected = []
    for user in range(15):
        for cutoff in cutoffs:
            own = [((time - cutoff).days, amount, shop) for who, time, amount, shop in events.rows() if who == user]
            ahead = [amount for lag, amount, shop in own if 0 <= lag < 7 and shop == "a"]
            label = {"any_event": bool(ahead), "no_event": not ahead, "count": len(ahead), "sum": sum(ahead)}[target]
            if any(-10 <= lag < -2 for lag, _, _ in own):
                expected.append((user, datetime(cutoff.year, cutoff.month, cutoff.day), label))
    assert examples.keys.with_columns(label=examples.labels).rows() == expected


@pytest.fixture(scope="module")
def groceries(tmp_path_factory):
    """One user's purchases, whose amounts are powers of two, so that a sum tells which were counted."""
    folder = tmp_path_factory.mktemp("groceries")
    products = pl.DataFrame({"product": [1, 2, 3, 4], "aisle": ["FUEL", "DELI", "FROZEN FOOD", None]})
    products.with_columns(size=pl.Series([1.5, 2, None, 9])).write_csv(folder / "products.csv")
    days = [date(2024, 1, day) for day in (1, 2, 2, 3, 3, 4)]
    sales = {"user": 1, "time": days, "product": [1, 1, 2, 3, 4, 2], "amount": [0, 1, 2, 4, 8, 16]}
    pl.DataFrame(sales | {"till": [7, 7, 8, 7, 9, 7]}).write_csv(folder / "sales.csv")
    events = EventsConfig(
        path=str(folder / "sales.csv"),
        user="user",
        time="time",
        fields={"amount": "amount", "till": "category", "aisle": "category", "size": "number"},
        join=[{"path": str(folder / "products.csv"), "key": "product"}],
    )
    return read_events(events.source, events.to_schema(), events.to_parsing())


def spend_where(log, where):
    rule = {"target": "sum", "field": "amount", "cutoffs": ["2024-01-02"], "where": where}
    config = LabelsConfig.from_json(LabelsConfig(rule=rule, horizon="3d").to_json())
    return read_examples(None, log, config).labels.item()


@pytest.mark.parametrize(
    ("where", "spend"),
    [
        ({"aisle": ["FUEL", " DELI"]}, 1 + 2 + 16),
        ({"till": [8, 9.0]}, 2 + 8),
        ({"amount": {"min": 2, "max": 8}}, 2 + 4 + 8),
        ({"amount": [1, "16.0"]}, 1 + 16),
        ({"size": {"max": 2}}, 1 + 2 + 16),
        ({"aisle": ["FUEL", "DELI"], "till": 7, "amount": {"min": 2}}, 16),
    ],
)
def test_conditions_choose_the_events_that_count(groceries, where, spend):
    assert spend_where(groceries, where) == spend


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"aisle": ["FUEL", "deli"]}, "'aisle' 'deli'. The nearest values are 'DELI', "),
        ({"aisle": "FROZEN"}, "nearest values are 'FROZEN FOOD', "),
        ({"amount": 7}, "'amount' 7. The nearest values are 8, 4, "),
        ({"amount": {"min": 20}}, "at least 20: its values run from 0 to 16"),
        ({"amount": "> 5"}, "Give it numbers, or a range"),
        ({"till": {"min": 8}}, "no amount or number"),
        ({"aisle": "FUEL", "till": 8}, "no event where aisle is FUEL and till is 8"),
        ({"product": 1}, "not among the fields"),
        ({"amount": {"min": 5, "max": 4}}, "`min` is above `max`"),
        ({"amount": {"minimum": 5}}, "must be a value, a list"),
        ({"aisle": []}, "must be a value, a list"),
    ],
)
def test_conditions_that_cannot_be_meant_are_refused(groceries, where, message):
    with pytest.raises(ValueError, match=message):
        spend_where(groceries, where)


def test_a_config_file_keeps_the_values_of_conditions_as_they_were_typed(tmp_path):
    (tmp_path / "config.yaml").write_text("""
        output: run
        events: {path: sales.csv, user: user, time: time, fields: {amount: amount}}
        labels:
          horizon: 7d
          rule: {target: count, every: 7d, where: {till: [010, 1.10], country: NO, amount: {min: 1e3}}}
    """)
    where = RunConfig.read(tmp_path / "config.yaml").labels.rule.where
    assert where == {"till": ("010", "1.10"), "country": "NO", "amount": Range(min=1000)}


def test_windows_that_the_log_does_not_cover_are_left_out(log):
    config = LabelsConfig(rule={"target": "count", "every": "1w", "start": "2024-01-03"}, horizon="7d")
    examples = read_examples(None, log, config)
    assert examples.keys["cutoff"].dt.day().unique().sort().to_list() == [3, 10, 17, 24]
    assert set(examples.labels) == {7}
    assert set(read_examples(None, log, config.replace(horizon="8d")).labels) == {8}


@pytest.mark.parametrize(
    ("keys", "noted"),
    [
        ({"every": "1w", "start": "2024-01-03"}, False),
        ({"every": "1w", "start": "2024-01-03", "end": "2024-01-24"}, True),
        ({"cutoffs": ["2024-01-03", "2024-01-24"]}, True),
    ],
)
def test_a_left_out_cutoff_is_noted_if_it_was_asked_for(keys, noted, log):
    examples = read_examples(None, log, LabelsConfig(rule={"target": "count"} | keys, horizon="8d"))
    assert ("Left out the cutoffs from 2024-01-24" in examples.notes[0]) == noted


def test_monthly_cutoffs_start_once_activity_can_be_judged(schema):
    days = pl.date_range(date(2024, 1, 10), date(2024, 6, 15), eager=True)
    log = read_events(pl.DataFrame({"user": 1, "time": days, "amount": 1, "shop": "a"}), schema)
    config = LabelsConfig(rule={"target": "count", "every": "1mo", "active_within": "30d"}, horizon="28d")
    assert read_examples(None, log, config).keys["cutoff"].to_list() == [datetime(2024, n, 1) for n in (3, 4, 5)]


YEAR = pl.date_range(date(2023, 1, 1), date(2023, 12, 31), eager=True)
MONTHLY = {"target": "no_event", "every": "1mo"}


def daily_visits(schema, users_on):
    """A year in which the first `users_on(day)` of 40 users come on each day."""
    rows = [(user, day, 1, "a") for day in YEAR for user in range(users_on(day))]
    return read_events(pl.DataFrame(rows, ["user", "time", "amount", "shop"], orient="row"), schema)


def months_of(log, **keys):
    examples = read_examples(None, log, LabelsConfig(rule=MONTHLY | keys, horizon="28d"))
    return examples.keys["cutoff"].dt.month().unique().sort().to_list()


@pytest.mark.parametrize(
    ("start", "end", "users", "lost"),
    [
        (date(2023, 4, 25), date(2023, 6, 10), 0, [4, 5, 6]),
        (date(2023, 4, 25), date(2023, 6, 10), 1, [4, 5, 6]),
        (date(2023, 8, 10), date(2023, 8, 16), 0, [8]),
        (date(2023, 11, 10), date(2023, 12, 31), 1, [11, 12]),
        (date(2023, 4, 7), date(2023, 4, 10), 0, []),
        (date(2023, 8, 1), date(2023, 8, 21), 8, []),
    ],
    ids=["gap", "trickle", "week", "early end", "long weekend", "holidays"],
)
def test_cutoffs_that_look_into_a_gap_are_left_out(schema, start, end, users, lost):
    log = daily_visits(schema, lambda day: users if start <= day <= end else 40)
    assert months_of(log) == [month for month in range(2, 13) if month not in lost]


def test_a_silence_that_is_usual_or_declared_is_no_gap(schema):
    assert months_of(daily_visits(schema, lambda day: 40 * (day.day < 3)))[:9] == list(range(2, 11))
    closed = daily_visits(schema, lambda day: 40 * (day.month != 8))
    with pytest.raises(InputError, match=r"from 2023-08-01 to 2023-09-01.*max_silence: 31d"):
        months_of(closed, every=None, cutoffs=["2023-07-20"])
    assert months_of(closed, every=None, cutoffs=["2023-07-20"], max_silence="31d") == [7]


def test_only_the_rules_table_makes_a_user_active():
    tables = {
        "orders": pl.DataFrame({"user": [1, 2, 1, 1], "time": YEAR[[0, 0, 190, 360]]}),
        "emails": pl.DataFrame({"user": [1, 2, 3], "time": YEAR[190]}),
    }
    events = EventsConfig(user="user", tables={name: {"path": name, "time": "time"} for name in tables})
    log = read_events(tables, events.to_schema(), events.to_parsing())

    def asked(**keys):
        rule = {"target": "no_event", "table": "orders", "cutoffs": [YEAR[200]]} | keys
        return read_examples(None, log, LabelsConfig(rule=rule, horizon="28d")).ids.to_list()

    assert asked(active_within="30d") == [1]
    assert asked(active_within="30d", active_in=["orders", "emails"]) == asked() == [1, 2, 3]
    assert asked(active_in=["orders"]) == [1, 2]


def test_examples_are_counted_before_they_are_made(schema):
    log = daily_visits(schema, lambda day: day.day)
    config = LabelsConfig(horizon="7d", delay="1d", rule={"target": "no_event", "every": "3d", "active_within": "5d"})
    count = len(read_examples(None, log, config))
    with pytest.raises(InputError, match=f"would make {count:,} examples"):
        read_examples(None, log, config.replace(rule=config.rule.replace(max_examples=1)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cutoffs": ["2024-01-29"]}, "covers the 7d after no cutoff"),
        ({"cutoffs": ["2023-01-01"]}, "No user is active"),
        ({"where": {"shop": "c"}}, r"labels\.rule\.where"),
        ({"target": "sum", "field": "shop"}, "not among the numeric fields: amount"),
        ({"cutoffs": [], "every": "1s"}, "over the limit"),
    ],
)
def test_rules_that_cannot_work_are_refused(keys, message, log):
    with pytest.raises(InputError, match=message):
        read_examples(None, log, LabelsConfig(rule={"target": "count", "cutoffs": ["2024-01-10"]} | keys, horizon="7d"))


@pytest.mark.parametrize(
    ("keys", "days"),
    [
        ({"every": "1w", "start": "2024-01-03", "end": "2024-01-10"}, [17, 24]),
        ({"cutoffs": ["2024-01-09", "2024-01-02"]}, [16, 23]),
        ({"cutoffs": ["2024-01-09"], "where": {"shop": ["a", "closed since"]}}, [16, 23]),
    ],
)
def test_a_finished_models_rule_goes_on_to_the_later_cutoffs_that_have_closed(keys, days, log):
    config = LabelsConfig(rule={"target": "count"} | keys, horizon="7d")
    examples = read_test_examples(None, log, config, feature_kinds={}, since="2024-01-11")
    assert examples.keys["cutoff"].dt.day().unique().sort().to_list() == days
    with pytest.raises(InputError, match=r"no new cutoff whose 7d horizon has closed.*from 2024-01-25 on"):
        read_test_examples(None, log, config, feature_kinds={}, since="2024-01-25")
