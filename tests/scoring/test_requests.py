"""What `predict` and `score_one` refuse and mark. A stand-in for the network keeps these tests quick."""

import dataclasses
import datetime
import types

import numpy as np
import polars as pl
import pytest

import jaxdomain as jd
from jaxdomain.config.labels import LabelRule
from tests.shop import CALLS, NOW, PEOPLE, SALES, TIME, saved_model

EVENTS = {"sales": SALES, "calls": CALLS}
EXAMPLES = PEOPLE.with_columns(cutoff=NOW)
FEATURES = {"income": 5e4, "plan": "plus"}
SALE = dict(table="sales", user=7, time="2024-04-30 12:00", amount=9.5, shop="cafe", probe="heat", reading=37.0)
CALL = dict(table="calls", user=7, time="2024-04-29 12:00", topic="bill", note=None)


class MeanOfFeatures:
    """A backend whose every member gives the mean of the numeric features, which include the history's summaries."""

    def embed(self, rows):
        return np.zeros(((rows.examples >= 0).sum(), saved_model().config.transformer.embedding_size))

    def head(self, embeddings, features):
        members = len(saved_model().config.member_shares)
        return np.nan_to_num(features.numeric).mean(axis=1)[:, None, None].repeat(members, axis=1)

    def singly(self):
        return self


def scorer_with(**labels):
    saved = saved_model()
    config = saved.config.replace(labels=saved.config.labels.replace(**labels))
    return jd.Scorer(dataclasses.replace(saved, config=config), MeanOfFeatures())


@pytest.fixture(scope="module")
def scorer():
    return scorer_with()


def marked(table):
    return dict(table.drop_nulls("caveat").select("user", "caveat").iter_rows())


def without(event, key, **more):
    return {name: value for name, value in event.items() if name != key} | more


def idle(users, days):
    """The events, but for those of these users in the last so many days."""
    is_recent = pl.col("user").is_in(users) & (NOW - datetime.timedelta(days) < TIME)
    return {name: table.filter(~is_recent) for name, table in EVENTS.items()}


def test_sound_input_has_no_caveats(scorer):
    assert scorer.predict(EVENTS, EXAMPLES).columns == ["user", "cutoff", "score"]
    assert list(scorer.score_one([SALE, CALL], NOW, FEATURES)) == ["score"]


def test_rows_without_a_history_are_marked(scorer):
    early = EXAMPLES[3].with_columns(cutoff=datetime.datetime(2024, 1, 1))
    examples = pl.concat([EXAMPLES[4:], early, EXAMPLES[0].with_columns(user=pl.lit(1000, pl.Int64))])
    for table in (scorer.predict(EVENTS, examples), scorer.embed(EVENTS, examples)):
        assert marked(table) == {3: "no history", 1000: "no history"}
    assert scorer.score_one([], NOW, FEATURES)["caveat"] == "no history"


def test_users_whom_the_rule_never_asks_about_are_marked():
    rule = LabelRule(target="no_event", table="sales", every="28d", active_within="60d")
    scorer = scorer_with(rule=rule, horizon="28d")
    events = idle([1, 2], days=61) | {"calls": CALLS}
    assert marked(scorer.predict(events, features=EXAMPLES, cutoff=NOW)) == {1: "inactive", 2: "inactive"}
    assert scorer.score_one([SALE | {"time": "2024-02-01 12:00"}, CALL], NOW, FEATURES)["caveat"] == "inactive"
    assert "caveat" not in scorer.score_one([SALE], NOW, FEATURES)


def test_without_a_rule_only_a_run_over_everyone_marks_users_idler_than_any_in_training(scorer):
    events = idle([1], days=70)
    marks = marked(scorer.predict(events, features=EXAMPLES, cutoff=NOW))
    assert marks[1] == "inactive" and len(marks) < 5
    assert "caveat" not in scorer.predict(events, EXAMPLES).columns


def test_surprise_is_null_for_the_fields_of_other_tables():
    saved = saved_model()
    config = saved.config.replace(head=None, target=None)
    pretrained = dataclasses.replace(saved, config=config, params={"transformer": {}, "objectives_next_event": {}})

    def answer(objective, rows):
        ones = np.ones(((rows.examples >= 0).sum(), len(saved.tokenizer.parts)))
        return types.SimpleNamespace(whole=ones[:, 0], by_part=ones)

    own = {name: table.filter(user=7) for name, table in EVENTS.items()}
    odd = jd.Scorer(pretrained, types.SimpleNamespace(answer=answer)).surprise(own)
    found = odd.select("surprise_table", "surprise_sales.shop", "surprise_calls.topic").rows()
    assert found == [(1, 1, None)] * len(own["sales"]) + [(1, None, 1)] * len(own["calls"])


def test_a_model_that_was_trained_with_cutoffs_needs_them(scorer):
    with pytest.raises(jd.InputError, match="trained with cutoffs"):
        scorer.predict(EVENTS, PEOPLE)
    with pytest.raises(jd.InputError, match="trained with cutoffs"):
        scorer.score_one([SALE], None, FEATURES)
    for method in (scorer.predict, scorer.embed):
        with pytest.raises(jd.InputError, match="dates in snapshot"):
            method(EVENTS, EXAMPLES.rename({"cutoff": "snapshot"}))
    assert scorer.embed(EVENTS, PEOPLE)["cutoff"].is_null().all()


def test_broken_input_is_scored_only_once_it_is_accepted(scorer):
    cents = EVENTS | {"sales": SALES.with_columns(pl.col("amount") * 100)}
    labels = EXAMPLES.with_columns(label=pl.col("user") % 2)
    for call in (scorer.predict, scorer.embed, scorer.score, lambda *tables: jd.backtest(scorer, *tables)):
        with pytest.raises(jd.InputError, match=r"accept=\['sales.amount'\]"):
            call(cents, labels)
    table, drift = scorer.score(cents, EXAMPLES, accept=["sales.amount"])
    assert len(table) == len(EXAMPLES) and drift["faults"][0]["accepted"]


def test_score_one_gives_what_predict_does_and_takes_none_as_missing(scorer):
    sales = SALES.filter(user=7).with_columns(shop=None, note=pl.lit("unused"))
    own = {"sales": sales, "calls": CALLS.filter(user=7)}
    expected = scorer.predict(own, EXAMPLES[7])["score"].item()
    events = {name: table.to_dicts() for name, table in own.items()}
    assert scorer.score_one(events, NOW, PEOPLE.row(7, named=True))["score"] == pytest.approx(expected)


def test_one_event_of_several_may_lack_a_key_and_ids_may_differ_in_type(scorer):
    absent = scorer.score_one([SALE, without(SALE, "amount", user="7")], NOW, FEATURES)
    assert absent == scorer.score_one([SALE, SALE | {"amount": None}], NOW, FEATURES)


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"in": value}
    return value


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([without(SALE, "amount", amt=9.5)], "lack the key 'amount', and have 'amt'"),
        ([SALE, without(SALE, "amount", total=9.5)], "Some events of sales lack the key 'amount'"),
        ([SALE, without(SALE, "amount", Amount=9.5)], "have 'Amount'"),
        ([SALE, without(CALL, "topic")], "of calls lack the key 'topic'"),
        ([SALE, CALL | {"user": 8}], "several users"),
        ([SALE, without(CALL, "user", User=8)], "several users"),
        (SALE, "list of dicts"),
        ("", "list of dicts"),
        ({"sales": None}, "list of dicts"),
        ({"sales": [1]}, "list of dicts"),
        ([SALE | {"table": ["sales"]}], "one of: sales, calls"),
        ([SALE | {"shop": "\ud83d"}], "valid Unicode"),
        ([SALE | {"\ud83d": 1}], "valid Unicode"),
        ([SALE | {"amount": [1, 2]}], "amount"),
        ([SALE | {"more": nested(2000)}], "nested too deeply"),
    ],
)
def test_a_bad_request_is_an_input_error(scorer, events, message):
    with pytest.raises(jd.InputError, match=message):
        scorer.score_one(events, NOW, FEATURES)


@pytest.mark.parametrize("reasons", ["2", None, -1])
def test_reasons_must_be_a_count(scorer, reasons):
    with pytest.raises(jd.InputError, match="Ask for 0 to"):
        scorer.score_one([SALE], NOW, FEATURES, reasons=reasons)


@pytest.mark.parametrize("day", ["1970-01-01", "1899-12-30", "1753-01-01"])
def test_a_placeholder_for_a_time_is_refused_but_an_old_event_is_not(scorer, day):
    with pytest.raises(jd.InputError, match=f"time is {day}.*unknown"):
        scorer.score_one([SALE, SALE | {"time": f"{day} 00:00"}], NOW, FEATURES)
    assert "score" in scorer.score_one([SALE, SALE | {"time": "1985-03-04 00:00"}], NOW, FEATURES)
