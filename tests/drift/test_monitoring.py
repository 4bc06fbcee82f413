"""From a log to what the drift check compares."""

import polars as pl
import pytest

import jaxdomain as jd
from jaxdomain.drift import Profile, compare
from jaxdomain.drift.monitoring import observe
from jaxdomain.labels import examples_at
from tests.synthetic import SCHEMA, fit_tokenizer, make_events

EVENTS = make_events()


@pytest.fixture(scope="module")
def inputs_of():
    tokenizer = fit_tokenizer(events=EVENTS)

    def make(events):
        log = jd.read_events(events, SCHEMA)
        return observe(log, examples_at(log), tokenizer)

    return make


def test_fields_are_counted_in_each_examples_newest_events(inputs_of):
    inputs, recent = inputs_of(EVENTS), EVENTS.group_by("card").tail(16)
    amount = inputs.fields["amount"]
    assert inputs.history_lengths.sum() == len(EVENTS) > len(recent) == amount.events == amount.counts.sum()
    assert (amount.missing, amount.negative) == (recent["amount"].null_count(), (recent["amount"] < 0).sum())
    assert inputs.fields["size"].negative is None


def test_an_amount_whose_sign_was_flipped_warns(inputs_of):
    profile, flipped = Profile.of(inputs_of(EVENTS)), inputs_of(EVENTS.with_columns(-pl.col("amount")))
    assert compare(profile, inputs_of(make_events(seed=1)))["warnings"] == []
    drift = compare(profile, flipped)
    (warning,) = drift["warnings"]
    assert "'amount'" in warning and "negative values" in warning
    assert drift["fields"]["amount"]["negative"]["training"] < 0.2 < drift["fields"]["amount"]["negative"]["scoring"]


def test_a_profile_without_signs_is_compared_without_them(inputs_of):
    stored = Profile.of(inputs_of(EVENTS)).model_dump(exclude={"fields": {"__all__": {"negative", "negative_range"}}})
    drift = compare(Profile.model_validate(stored), inputs_of(EVENTS.with_columns(-pl.col("amount"))))
    assert drift["warnings"] == [] and drift["fields"]["amount"]["negative"]["training"] is None
