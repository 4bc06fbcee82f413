import dataclasses
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from jaxdomain.config.durations import DAY, HOUR, SECOND
from jaxdomain.config.tables import EventsConfig
from jaxdomain.errors import InputError
from jaxdomain.features import Featurizer
from jaxdomain.features.plan import SummaryPlan
from jaxdomain.features.sample import EventSample
from jaxdomain.features.summary import Description, Topic
from jaxdomain.labels import NO_CUTOFF, Holdout, read_examples, read_unlabelled
from jaxdomain.schema import Schema
from jaxdomain.tables import read_events


@pytest.fixture(scope="module")
def log(events, schema):
    return read_events(events, schema)


@pytest.fixture(scope="module")
def examples(labels, log):
    return read_examples(labels, log)


def test_a_stored_featurizer_gives_the_same_features(fitted, log, examples):
    featurizer, raw = fitted
    loaded = Featurizer.model_validate_json(featurizer.model_dump_json())
    assert loaded == featurizer
    assert_frame_equal(loaded.compute(log, examples), raw, check_exact=True)


def test_given_features_come_first_and_encode_within_bounds(fitted):
    featurizer, raw = fitted
    assert featurizer.given == {"age": "numeric", "region": "categorical"}
    assert raw.columns == ["age", "region", *featurizer.sources]
    assert (featurizer.sources["events"], featurizer.sources["last 'value' for 'kg'"]) == ("time", "value")
    numeric, categorical = featurizer.encode(raw)
    assert (numeric.dtype, categorical.dtype) == (np.float32, np.int32)
    np.testing.assert_array_equal(np.isnan(numeric), np.isnan(raw[featurizer.numeric_names].to_numpy()))
    assert np.nanmax(np.abs(numeric)) <= 3
    assert tuple(categorical.max(axis=0) + 1) == featurizer.cardinalities


@pytest.mark.parametrize("row", [17, 32, 45, 52, 69, 70])
def test_an_example_alone_with_only_its_past_gets_exactly_the_same(fitted, schema, events, labels, row):
    featurizer, raw = fitted
    past = events.filter(pl.col("user") == labels["user"][row], pl.col("time") < labels["cutoff"][row])
    log = read_events(past, schema)
    examples = read_unlabelled(labels[row], log, feature_kinds=featurizer.given)
    assert_frame_equal(featurizer.compute(log, examples), raw[row], check_exact=True)


def test_every_example_alone_is_encoded_to_the_last_bit_as_among_all(fitted, log, examples):
    featurizer, raw = fitted
    alone = [featurizer.features(log, examples.take([row])) for row in range(len(examples))]
    for found, expected in zip(zip(*alone, strict=True), featurizer.encode(raw), strict=True):
        np.testing.assert_array_equal(np.concatenate(found), expected, strict=True)


def test_held_out_events_and_shard_boundaries_change_nothing_fitted(fit, events, labels):
    labels = labels.with_columns(split=pl.when(pl.col("user") == 12).then(pl.lit("test")).otherwise("split"))
    later = events.with_columns(
        user=pl.Series(np.resize([6, 9, 12], len(events))), time=pl.col("time") + timedelta(3000), kind=pl.lit("late")
    )
    featurizer, raw = fit(events, labels)
    other, other_raw = fit(pl.concat([events, later]), labels, shard_events=300)
    assert other == featurizer
    assert_frame_equal(other_raw, raw, check_exact=True)


def test_a_sample_that_is_thinned_does_not_depend_on_the_shards(schema, events):
    whole, pieces = EventSample(["shop"], max_events=500), EventSample(["shop"], max_events=500)
    whole.add(*read_events(events, schema).shards())
    for shard in read_events(events, schema, shard_events=100).shards():
        pieces.add(shard)
    assert set(whole.users) == set(pieces.users) == {0, 2, 4, 6, 8, 10}
    assert_frame_equal(pieces.events, events.filter(pl.col("user") % 2 == 0).select("shop"))


def test_features_are_grouped_by_what_they_are_about_whatever_their_names_hold(fit, events, labels):
    field = "same ' = 'since"
    schema = Schema(user="user", time="time", fields={field: "category"})
    featurizer, raw = fit(events.rename({"unit": field}), labels, schema)
    assert sorted(name for group in featurizer.groups for name in group) == sorted(raw.columns)
    assert featurizer.groups[:2] == [["age"], ["region"]]
    assert {featurizer.descriptions[group[0]] for group in featurizer.groups[2:]} == {
        *(Description(None, None, None, topic) for topic in Topic),
        *(Description(None, field, category, Topic.HISTORY) for category in (None, "kg", "cm")),
    }


def test_a_train_example_after_its_users_test_cutoff_is_not_fitted_on(fit, events, labels):
    late = (pl.col("user") == 9) & (pl.col("cutoff") > datetime(2023, 1, 1))
    mixed = labels.with_columns(split=pl.when(late).then(pl.lit("train")).otherwise("split"))
    assert fit(events, mixed, summaries=False)[0] == fit(events, labels, summaries=False)[0]


def test_windows_end_at_the_limit_and_idle_time_at_the_cutoff(fitted, log, examples):
    featurizer, raw = fitted
    delayed = featurizer.compute(log, dataclasses.replace(examples, cutoffs=examples.cutoffs + 2 * DAY))
    idle = "days since last event"
    np.testing.assert_allclose(delayed[idle].to_numpy(), raw[idle].to_numpy() + 2, rtol=1e-6)
    assert delayed["visits in last 7 days"].equals(raw["visits in last 7 days"])


def test_without_a_cutoff_features_are_as_of_the_last_event(fitted, log, examples, events):
    never = np.full(len(examples), NO_CUTOFF)
    raw = fitted[0].compute(log, dataclasses.replace(examples, cutoffs=never, limits=never))
    times = events.filter(user=11)["time"]
    row, unknown = raw.row(6 * 11, named=True), raw.row(6 * 12, named=True)
    assert (row["events"], row["days since last event"], row["month of cutoff"]) == (300, 0, str(times[-1].month))
    assert row["events in last 28 days"] == (times >= times[-1] - timedelta(28)).sum()
    assert (unknown["events"], unknown["month of cutoff"]) == (0, None)


def test_no_examples_give_no_rows(fitted, log, examples):
    featurizer, raw = fitted
    empty = featurizer.compute(log, examples.take([]))
    assert_frame_equal(empty, raw.clear())
    assert featurizer.encode(empty).numeric.shape == (0, len(featurizer.numeric_names))


def test_one_users_category_is_never_named(fitted):
    assert sorted(fitted[0].plan.shares["kind"]) == ["a", "it's"]
    assert "private" not in fitted[0].model_dump_json()


def test_given_names_are_kept_whatever_they_are(fit, log, events, labels):
    names = ["events", "_events", "^.*$", "*"]
    labels = pl.DataFrame(labels.to_dict() | {name: np.ones(len(labels)) for name in names})
    featurizer, raw = fit(events, labels, summaries=False)
    assert featurizer.numeric_names[:7] == ["age", *names, "__days since last event", "__events"]
    assert featurizer.compute(log, read_examples(labels, log)).equals(raw)
    assert featurizer.encode(raw).numeric[:, 1:5].tolist() == [[0] * 4] * len(labels)


def test_constant_and_repeated_summaries_are_left_out(fit, events, labels):
    schema = Schema(user="user", time="time", fields={"size": "number", "copy": "number", "none": "number"})
    events = events.with_columns(copy="size", none=pl.lit(None, pl.Float64))
    assert set(fit(events, labels, schema)[0].sources.values()) == {"time", "size"}


def test_a_wide_schema_is_capped_with_a_warning(fit, events, labels, caplog):
    columns = {f"n{place}": np.random.default_rng(place).random(len(events)) for place in range(80)}
    schema = Schema(user="user", time="time", fields=dict.fromkeys(columns, "number"))
    featurizer, _ = fit(events.with_columns(**columns), labels, schema)
    assert 480 < len(featurizer.sources) <= 507
    assert "summaries stop at 500" in caplog.text


def test_so_is_one_of_several_tables(caplog):
    wide = {f"n{place}": "number" for place in range(60)}
    events = pl.DataFrame({"user": [1, 2], "time": datetime(2024, 1, 1)} | dict.fromkeys(wide, 1.0))
    tables = {
        "a": {"path": "a", "time": "time", "fields": wide},
        "b": {"path": "b", "time": "time", "fields": {"n0": "number"}},
    }
    config = EventsConfig(user="user", tables=tables)
    log = read_events({"a": events, "b": events}, config.to_schema(), config.to_parsing())
    examples = read_examples(pl.DataFrame({"user": [1, 2], "label": [0, 1], "split": "train"}), log)
    Featurizer.fit(log, examples, Holdout.of(log))
    assert "summaries stop at 500" in caplog.text


@pytest.mark.parametrize("seconds", [0, 1e-3, 50, 1e8])
def test_any_span_works_even_for_one_user_and_empty_fields(fit, schema, seconds):
    start, step = datetime(1950, 1, 1), timedelta(seconds=seconds)
    events = pl.DataFrame({"user": 1, "time": [start, start + step]} | {name: [None] * 2 for name in schema.fields})
    cutoffs = [start, start + step + timedelta(1)]
    labels = pl.DataFrame({"user": 1, "cutoff": cutoffs, "label": [0, 1], "split": "train"})
    assert fit(events, labels)[1]["events"].to_list() == [0, 2]


@pytest.mark.parametrize(
    ("span", "unit", "windows"),
    [(360 * DAY, DAY, [3, 7, 14, 28, 56, 84, 168]), (48 * HOUR, HOUR, [1, 3, 6, 12, 24]), (1, SECOND, [1])],
)
def test_windows_follow_the_span(span, unit, windows):
    fitted = SummaryPlan(fields={}, span=span, shares={}, per={})
    assert (fitted.unit, fitted.windows) == (unit, [count * unit for count in windows])


@pytest.mark.parametrize(
    ("features", "message"),
    [({"age": 1.0}, "needs the feature 'region'"), ({"age": "old", "region": "x"}, "'age' was numeric.*'old'")],
)
def test_a_missing_or_changed_feature_is_refused(fitted, log, examples, features, message):
    with pytest.raises(InputError, match=message):
        fitted[0].compute(log, dataclasses.replace(examples.take([0]), features=pl.DataFrame(features)))
