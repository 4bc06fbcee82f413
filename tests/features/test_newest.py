"""The summaries of the newest events against a plain computation on one example's events."""

import itertools
import json
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import jaxdomain as jd
from jaxdomain.features import Featurizer
from jaxdomain.features.derived import derive
from jaxdomain.features.plan import what_recurs
from jaxdomain.features.popularity import Popularity
from jaxdomain.features.scaling import Vocabulary
from jaxdomain.labels import Holdout, read_examples, read_unlabelled
from jaxdomain.schema import Field, Schema
from jaxdomain.tables import read_events
from jaxdomain.tables.coded import Coded
from jaxdomain.tables.columns import Columns
from tests.synthetic import make_events, make_labels

NAN = float("nan")
LAST = {1: "last", 2: "2nd last", 3: "3rd last"}


@pytest.fixture(scope="module")
def events(events):
    """Some of the equal times become minutes apart, within a burst or not."""
    minutes = np.random.default_rng(1).choice([0, 10, 50], len(events)).astype("timedelta64[m]")
    return events.with_columns(time=events["time"].to_numpy() + minutes).sort("user", "time", maintain_order=True)


@pytest.fixture(scope="module")
def labels(labels):
    """A candidate shop, given as a number: one of the log's, a new one, or none."""
    return labels.with_columns(shop=pl.Series([[3, 17, 25, 999, None][row % 5] for row in range(len(labels))]))


@pytest.fixture(scope="module")
def fitted(fit, events, labels):
    return fit(events, labels)


@pytest.fixture(scope="module")
def inputs(events, labels, schema):
    log = read_events(events, schema)
    return log, read_examples(labels, log)


def back(values, places=1):
    return values[-places] if len(values) >= places else NAN


def known(values):
    return values[~np.isnan(values)]


def mean(values):
    return np.mean(values) if len(values) else NAN


def shares(popularity, values):
    column = Coded.of_list("", values)
    return popularity.share(column, column.codes)


def pace(ages):
    gaps = -np.diff(ages)
    burst = 1 + len(list(itertools.takewhile(lambda gap: gap <= 1 / 48, gaps[::-1])))
    return {f"days before {last} event": back(gaps, places) for places, last in LAST.items()} | {
        "mean days before last 10 events": mean(gaps[-10:]) if len(gaps) >= 10 else NAN,
        "events in last burst": burst,
        "days in last burst": ages[-burst] - ages[-1],
        "days before last burst": back(gaps, burst),
    }


def past(what, value, earlier, ages, measures, popular):
    places = [place for place, each in enumerate(earlier) if each == value and value is not None]
    count, share = NAN if value is None else len(places), shares(popular, [value])[0]
    out = {
        f"earlier events with {what}": count,
        f"share of earlier events with {what}": count / len(earlier) if earlier else NAN,
        f"events since earlier {what}": len(earlier) - back(places),
        f"events since 3rd earlier {what}": len(earlier) - back(places, 3),
        f"days since earlier {what}": back(ages[places]),
        f"popularity of {what}": share,
        f"rate of {what} over popularity": (count + 0.1) / (len(earlier) + 1) / share,
    }
    for name, values in measures.items():
        out[f"mean of {name} with earlier {what}"] = mean(known(values[places]))
        out[f"last {name} with earlier {what}"] = back(known(values[places]))
        out[f"change in {name} since earlier {what}"] = values[-1] - back(known(values[places]))
    return out


def brute_force(plan, history, example):
    ages = ((example["cutoff"] - history["time"]).dt.total_minutes() / 1440).to_numpy()
    measures = {f"'{name}'": history[name].to_numpy() for name in ("amount", "size", "value")}
    measures["log 'amount'"] = np.arcsinh(measures["'amount'"])
    out = pace(ages)
    for field, (value, *_) in plan.small.items():
        name = f"""'{field}' = '{value.replace("'", "''")}'"""
        measures[name] = np.array([NAN if each is None else each == value for each in history[field]], float)
        for places, last in LAST.items():
            value = back(history[field].to_list(), places)
            out[f"{last} '{field}'"] = value if value in ("a", "it's", "kg", "cm") else NAN
    followed = {f"'{field}'": (history[field], popular) for field, popular in plan.popularity.items()}
    for field, popular in plan.recurring.items():
        followed["first word of " * (field != "amount") + f"'{field}'"] = (
            what_recurs(Columns(history), field, plan.fields[field]).to_series(),
            popular,
        )
    for name, ((*earlier, value), popular) in followed.items():
        out |= past(f"same {name}", value, earlier, ages, measures, popular)
        run = 1 + len(list(itertools.takewhile(lambda each, value=value: each == value, earlier[::-1])))
        out[f"run of same {name}"] = NAN if value is None else run
    shop = None if example["shop"] is None else str(example["shop"])
    out |= past("given 'shop'", shop, history["shop"].to_list(), ages, measures, plan.popularity["shop"])
    for name, column in measures.items():
        values = known(column)
        out[f"last {name} against usual"] = (values[-1] - values.mean()) / values.std() if len(values) > 1 else NAN
        out[f"last change in {name}"] = back(values) - back(values, 2)
        out[f"share of events with {name}"] = len(values) / len(column)
        out[f"days from last {name} to last event"] = back(ages[~np.isnan(column)]) - ages[-1]
        out |= {f"mean of {name} in last {span} events": mean(values[-span:]) for span in (3, 10)}
        out |= {f"{LAST[places]} {name}": back(values, places) for places in (2, 3)}
    return out


def test_every_summary_matches_its_definition(fitted, inputs, events, labels):
    plan = fitted[0].plan
    new = pl.DataFrame(derive(plan, *inputs)).drop(list(derive(plan.replace(newest=False), *inputs)))
    assert sum(column.n_unique() > 1 for column in new) > 0.9 * new.width > 80
    for example, found in zip(labels.iter_rows(named=True), new.iter_rows(named=True), strict=True):
        history = events.filter(pl.col("user") == example["user"], pl.col("time") < example["cutoff"])
        if history.is_empty():
            assert found["earlier events with given 'shop'"] == (None if example["shop"] is None else 0)
            assert found["earlier events with same 'shop'"] is found["mean of 'size' with earlier given 'shop'"] is None
            continue
        with np.errstate(all="ignore"):
            expected = brute_force(plan, history, example)
        for name, value in found.items():
            value = NAN if value is None else value
            close = value if isinstance(value, str) else pytest.approx(value, rel=1e-5, abs=1e-6, nan_ok=True)
            assert expected[name] == close, (example, name)


@pytest.mark.parametrize("row", [17, 32, 45, 52, 66, 70, 72])
def test_later_events_and_other_users_change_nothing(fitted, inputs, schema, events, labels, row):
    featurizer, raw = fitted
    own = events.filter(pl.col("user") == labels["user"][row], pl.col("time") < labels["cutoff"][row])
    log = read_events(own if len(own) else events.filter(user=1), schema)
    examples = read_unlabelled(labels, log, feature_kinds=featurizer.given).take([row])
    assert_frame_equal(featurizer.compute(log, examples), raw[row], check_exact=True)
    assert_frame_equal(featurizer.for_trees(log, examples), featurizer.for_trees(*inputs)[row], check_exact=True)


def test_a_stored_plan_without_the_keys_gives_only_the_earlier_summaries(fit, fitted, inputs, events, labels):
    featurizer, raw = fit(events, labels, newest=False)
    stored = json.loads(featurizer.model_dump_json())
    stored["plan"] = {key: stored["plan"][key] for key in ("fields", "span", "shares", "per")}
    assert Featurizer.model_validate(stored) == featurizer
    assert "events in last burst" in fitted[1].columns[raw.width :]
    assert_frame_equal(fitted[1][:, : raw.width], raw, check_exact=True)


def test_the_trees_get_the_newest_fields_that_the_model_does_not(fitted, inputs, schema, events, labels):
    featurizer, raw = fitted
    log = read_events(events, schema, shard_events=200)
    extra = featurizer.for_trees(log, read_examples(labels.reverse(), log)).reverse()
    assert "last 'kind'" in raw.columns and not set(extra.columns) & set(raw.columns)
    assert extra["given 'shop'"].to_list()[:5] == ["3", "17", "25", "999", None]
    for row, example in enumerate(labels.iter_rows(named=True)):
        history = events.filter(pl.col("user") == example["user"], pl.col("time") < example["cutoff"])
        for (places, last), field in itertools.product(LAST.items(), ("shop", "value")):
            assert extra[f"{last} '{field}'"][row] == (history[field][-places] if len(history) >= places else None)


def test_amounts_are_spelled_as_stored_popularities_know_them():
    """Releases took the checksums of polars' texts."""
    rng = np.random.default_rng(0)
    spread = rng.normal(size=2000) * 10.0 ** rng.integers(-6, 24, 2000)
    amounts = pl.Series("amount", [*spread, *spread.round(5), 0.0, -0.0, 1e16, 0.00005, None])
    found = what_recurs(Columns(amounts.to_frame()), "amount", Field(type="amount"))
    assert found.to_series().to_list() == amounts.round(4).cast(pl.String).to_list()


def test_popularity_hides_any_one_user_and_spells_out_nothing():
    rows = [("common", user) for user in range(11) for _ in range(3)] + [("usual", user) for user in range(5)]
    rows += [("private", user) for user in range(4)] * 20 + [("usual", 0)] * 500
    values, users = pl.Series([value for value, _ in rows]), np.array([user for _, user in rows])
    asked = ["common", "usual", "private", "new", None]
    fitted = Popularity.fit(values, users, 3)
    np.testing.assert_allclose(shares(fitted, asked) * len(rows), [32, 4, 1, 1, NAN])
    assert "common" not in fitted.model_dump_json()
    np.testing.assert_allclose(
        shares(Popularity.fit(values, users, 3, max_values=1), asked) * len(rows), [32, 1, 1, 1, NAN]
    )


@pytest.mark.parametrize(("newest", "kept"), [(True, 1200), (False, 1000)])
def test_a_given_category_keeps_a_catalogue(fit, events, newest, kept):
    rows = np.arange(3600)
    cutoffs = [events["time"].min() + timedelta(int(row)) for row in rows]
    items = [f"item {row // 3}" for row in rows]
    labels = pl.DataFrame({"user": rows % 3 + 3, "cutoff": cutoffs, "label": rows % 2, "split": "train", "item": items})
    assert len(fit(events, labels, summaries=False, newest=newest)[0].vocabularies["item"].categories) == kept


def test_ids_go_beyond_16_bits():
    vocabulary = Vocabulary(categories=tuple(map(str, range(70_000))))
    assert vocabulary.encode(pl.Series(["69999", "new", None])).tolist() == [70_001, 1, 0]


def test_fields_beyond_the_limit_are_named_and_a_candidates_comes_first(fit, events, labels, caplog):
    copies = {f"c{place}": "kind" for place in range(8)}
    schema = Schema(user="user", time="time", fields=dict.fromkeys([*copies, "shop"], "category"))
    with caplog.at_level("INFO", "jaxdomain"):
        plan = fit(events.with_columns(**copies), labels, schema)[0].plan
    assert plan.candidates == ("shop",) and "and not: c7." in caplog.text


def test_three_dozen_numbers_fit_under_the_limit(fit, events, labels, caplog):
    columns = {f"n{place}": np.random.default_rng(place).random(len(events)) for place in range(36)}
    schema = Schema(user="user", time="time", fields=dict.fromkeys(columns, "number"))
    assert "last change in 'n35'" in fit(events.with_columns(**columns), labels, schema)[0].sources
    assert "summaries stop" not in caplog.text


def test_the_trees_get_no_column_where_the_model_has_them_all():
    log = jd.read_events(make_events(), jd.Schema(user="card", time="date", fields={"kind": "category"}))
    examples = read_examples(make_labels(), log)
    featurizer, _ = Featurizer.fit(log, examples, Holdout.of(log, examples))
    assert featurizer.for_trees(log, examples).shape == (len(examples), 0)
