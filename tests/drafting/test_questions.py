"""Logs on which `init` could guess wrongly. It gives the right config, or asks."""

import re
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
import yaml

from jaxdomain.drafting import Hints, propose_config
from jaxdomain.errors import InputError

RNG = np.random.default_rng(0)
ROW = pl.int_range(pl.len())
TIME = pl.col("time")
LOG = pl.DataFrame(
    {
        "user": np.arange(600) // 20,
        "time": [datetime(2024, 1, 1) + timedelta(hours=row) for row in range(600)],
        "amount": RNG.lognormal(size=600).round(2),
    }
)
ORDERS = LOG.with_columns(TIME.first().over(ROW // 4), Name=pl.format("#{}", ROW // 4))


@pytest.fixture
def draft(tmp_path):
    """The config that `init` prints for these tables, as a dict that also has its `text`."""

    def draft(events, *, others=None, labels=None, features=None, **hints):
        paths = []
        for name, frame in {"events": events, **(others or {})}.items():
            paths.append(str(tmp_path / f"{name}.csv"))
            frame.write_csv(paths[-1])
        for name, frame in {"labels": labels, "features": features}.items():
            if frame is not None:
                hints[name] = str(tmp_path / f"{name}.csv")
                frame.write_csv(hints[name])
        text = propose_config(paths, Hints(**hints))
        return yaml.safe_load(text) | {"text": text}

    return draft


@pytest.mark.parametrize(
    ("events", "user"),
    [
        (ORDERS.with_columns(Email=pl.format("c{}@example.org", "user")), "Email"),
        (LOG.with_columns(device_id=ROW // 10, distinct_id="user"), "distinct_id"),
        (LOG.with_columns(device_id=ROW // 10, customer_id="user"), "customer_id"),
        (LOG.with_columns(device_id="user"), "device_id"),
    ],
)
def test_the_user_is_the_person(events, user, propose):
    assert propose(events.drop("user")).user == user


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (ORDERS, "no user column"),
        (LOG.with_columns(device=ROW % 17, ip=ROW % 41), "no user column"),
        (LOG.with_columns(device_id=ROW // 10, profile="user"), r"device_id \(60 values\), profile \(30"),
        (LOG.with_columns(device_id="user", user_id=pl.when(ROW < 100).then("user")), "device_id .*, user_id"),
        (LOG.with_columns(trip=ROW // 5, who="user"), "trip .*, who"),
        (LOG.with_columns(visitor_id=ROW // 10, member_id="user"), "visitor_id .*, member_id"),
    ],
)
def test_a_doubtful_user_is_asked_about(events, message, propose):
    with pytest.raises(InputError, match=f"{message}.*--user"):
        propose(events.drop("user"))


def test_a_time_with_gaps_gives_way_to_a_complete_one(propose):
    one_order_each = ORDERS.with_columns(user=ROW // 4).drop("Name")
    paid = pl.when(ROW % 4 == 0).then(TIME + timedelta(seconds=3))
    assert propose(one_order_each.select("user", "amount", paid_at=paid, placed_at=TIME)).time == "placed_at"
    gappy = pl.when(ROW % 9 > 0).then(TIME)
    with pytest.raises(InputError, match=r"several times: paid_at, booked.*--time"):
        propose(LOG.select("user", "amount", paid_at=gappy, booked=TIME.dt.date()))


def test_whole_numbers_are_codes_if_their_neighbours_say_nothing_of_them(propose):
    rng = np.random.default_rng(1)
    codes = {
        "os": rng.integers(0, 40, 600),
        "c14": rng.choice(rng.integers(0, 900, 25), 600),
        "c15": rng.permutation(60)[rng.zipf(1.5, 600) % 60],
    }
    quantities = {
        "devices": rng.poisson(20, 600),
        "views": rng.geometric(0.2, 600),
        "bytes": rng.lognormal(6, 1, 600).astype(int),
        "top_up": rng.choice(rng.integers(1, 150, 25) * 5, 600),
    }
    fields = propose(LOG.with_columns(**codes, **quantities)).fields
    assert [name for name, field in fields.items() if field.type == "category"] == list(codes)


@pytest.mark.parametrize("blank", [None, "n/a"])
def test_columns_that_are_filled_on_the_same_rows_are_not_the_same(blank, propose):
    def sparse(usual, rare, every):
        return (
            pl.when(ROW % 7 > 1).then(pl.lit(blank)).when(ROW % every == 0).then(pl.lit(rare)).otherwise(pl.lit(usual))
        )

    events = LOG.with_columns(
        route=sparse("post", "hand", 196), fault=sparse("none", "torn", 197), route_code=sparse("P", "H", 196)
    )
    proposal = propose(events.with_columns(added_later=pl.when(ROW > 300).then(pl.format("k{}", ROW % 50 // 49))))
    assert {"route", "fault", "added_later"} <= set(proposal.fields)
    assert "'route'" in proposal.left_out["route_code"]


@pytest.mark.parametrize(
    ("key", "count", "is_withheld"),
    [("user", 30, True), ("wallet", 60, True), ("item", 7, False), ("order", 300, False)],
)
def test_a_table_of_users_lends_only_what_never_changes(key, count, is_withheld, draft):
    events = LOG.with_columns(TIME.first().over(ROW // 2), wallet=ROW // 10, item=ROW % 7, order=ROW // 2)
    table = pl.select(pl.int_range(count).alias(key)).with_columns(tier=pl.format("s{}", ROW % 5), born=ROW % 3)
    given = {"events": events.select("time", "amount", *{"user", key}), "others": {"extra": table}, "user": "user"}
    config = draft(**given)
    assert ("tier" in config["events"]["fields"]) == ("join" in config["events"]) == (not is_withheld)
    if is_withheld:
        assert "# tier: category" in config["text"] and "# join: [" in config["text"]
        vouched = draft(**given, unchanging=["born"])["events"]
        assert "born" in vouched["fields"] and "tier" not in vouched["fields"] and vouched["join"][0]["key"] == key


def test_a_status_that_the_export_has_put_on_every_event_is_withheld(propose):
    word = pl.format("s{}", pl.col("user") % 3)
    events = LOG.with_columns(
        account_status=word, region=pl.format("r{}", pl.col("user") % 4), status=pl.format("p{}", ROW % 7)
    )
    proposal = propose(events)
    assert (list(proposal.fields), list(proposal.withheld)) == (["amount", "region", "status"], ["account_status"])
    assert "account_status" in propose(events, unchanging=["account_status"]).fields


@pytest.mark.parametrize(
    ("time", "days", "fields"),
    [("returned_on", 9, ["amount"]), ("packed_on", -9, ["amount", "reason"]), ("due_on", 9, ["amount", "reason"])],
)
def test_a_joined_table_lends_nothing_that_was_known_only_after_the_event(time, days, fields, draft):
    events = LOG.with_columns(TIME.first().over(ROW // 2), order=ROW // 2)
    orders = events[::2].select("order", (TIME + timedelta(days)).alias(time))
    orders = orders.with_columns(reason=pl.format("r{}", ROW % 7), status=pl.format("s{}", ROW % 11))
    drafted = draft(events, others={"orders": orders})["events"]
    assert drafted["user"] == "user"
    assert [name for name in drafted["fields"] if name != "order"] == fields


@pytest.mark.parametrize(("is_dated", "used"), [(True, ["age", "gone"]), (False, ["age"])])
def test_a_table_of_features_may_tell_much_only_if_it_has_cutoffs_and_never_all(is_dated, used, draft):
    rng = np.random.default_rng(3)
    left = rng.random(600) < 0.3
    labels = pl.DataFrame({"user": range(600), "cutoff": date(2024, 2, 1), "label": left})
    features = labels.select("user", *["cutoff"] * is_dated).with_columns(
        age=rng.integers(18, 80, 600), gone=left | (rng.random(600) < 0.4), fee=left * rng.random(600)
    )
    assert draft(LOG, labels=labels, features=features)["labels"]["use_features"] == used


def test_a_status_is_not_dated_by_the_day_of_signing_up(draft):
    users = pl.DataFrame({"user": range(30), "signup": date(2023, 1, 1), "status": ["open", "closed"] * 15})
    tables = draft(LOG, others={"users": users})["events"]["tables"]
    assert tables["users"]["time"] == "signup" and "fields" not in tables["users"]


def test_other_outcomes_in_the_label_table_are_commented_out(draft):
    rng = np.random.default_rng(2)
    left = rng.random(600) < 0.3
    labels = pl.DataFrame({"user": np.arange(600) % 30, "as_of": LOG["time"], "left": left}).with_columns(
        fold=pl.when(pl.col("user") < 20).then(pl.lit("train")).otherwise(pl.lit("test")),
        age=rng.integers(18, 80, 600),
        left_90d=rng.random(600) < 0.5,
        gone=left | (rng.random(600) < 0.25),
        reason=pl.when("left").then(pl.lit("price")),
    )
    config = draft(LOG, labels=labels, label_keys={"label": "left"})
    assert [config["labels"][key] for key in ("cutoff", "split", "use_features")] == ["as_of", "fold", ["age"]]
    assert re.findall(r"# - (\w+)  # left out", config["text"]) == ["left_90d", "gone", "reason"]


def test_a_column_that_is_named_after_an_events_label_is_no_field(propose):
    events = LOG.with_columns(is_fraud=ROW % 7 == 0, fraud_kind=pl.format("k{}", ROW % 7), is_online=ROW % 5 == 0)
    assert list(propose(events, event_label="is_fraud").fields) == ["amount", "is_online"]


def test_dates_in_the_label_table_are_the_cutoff_or_are_asked_about(draft):
    labels = pl.DataFrame({"user": range(30), "left": [0, 1] * 15})
    found = draft(LOG, labels=labels.with_columns(snapshot=20240209))["labels"]
    assert (found["cutoff"], found["label"]) == ("snapshot", "left")
    for dates in (date(2024, 2, 9), pl.lit("2024-02")):
        with pytest.raises(InputError, match=r"has dates in closed.*--cutoff"):
            draft(LOG, labels=labels.with_columns(closed=dates))
        without = draft(LOG, labels=labels.with_columns(closed=dates), label_keys={"cutoff": ""})["labels"]
        assert without["ignore_features"] == ["closed"]


def test_a_word_for_no_label_is_asked_about_with_a_flag_that_works(cli, tmp_path):
    LOG.write_csv(tmp_path / "events.csv")
    pl.DataFrame({"user": range(30), "label": ["EU", "SA", "NA"] * 10}).write_csv(tmp_path / "labels.csv")
    command = ["init", tmp_path / "events.csv", "--labels", tmp_path / "labels.csv"]
    assert "labels.classes is --classes" in cli(*command, status=2).err
    assert yaml.safe_load(cli(*command, "--classes", "NA").out)["labels"]["task"] == "multiclass"
