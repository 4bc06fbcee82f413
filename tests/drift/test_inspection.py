"""Which input is refused as broken, and which is ordinary. A profile needs no weights, so nothing is trained."""

import dataclasses
import datetime
import json

import polars as pl
import pytest

from jaxdomain.drift.inspection import Inspection, RefusedInputError
from tests.shop import CALLS, NOW, PEOPLE, SALES, TIME, read, saved_model

AMOUNT, SHOP, ROW = pl.col("amount"), pl.col("shop"), pl.int_range(pl.len())


@pytest.fixture
def saved():
    return saved_model()


def days_ago(days):
    return NOW - datetime.timedelta(days)


def sales(*columns, **named):
    return {"sales": SALES.with_columns(*columns, **named)}


def people(**columns):
    return {"people": PEOPLE.with_columns(**columns)}


def both(change):
    return {"sales": change(SALES), "calls": change(CALLS)}


def since(days, new, old):
    return pl.when(days_ago(days) < TIME).then(new).otherwise(old)


def inspect(saved, changes, accept=(), **options):
    tables = {"sales": SALES, "calls": CALLS, "people": PEOPLE} | changes
    return Inspection.of(saved, *read(**tables, cutoff=NOW, **options), accept)


IN_FAHRENHEIT = pl.when(probe="heat").then(pl.col("reading") * 1.8 + 32).otherwise("reading")
BROKEN = {
    "cents": (sales(AMOUNT * 100), "sales.amount", "unit"),
    "tenths": (sales(AMOUNT * 10), "sales.amount", "unit"),
    "thousands": (sales(AMOUNT / 1000), "sales.amount", "unit"),
    "cents from one source": (sales(AMOUNT * (1 + 99 * (ROW % 3 == 0))), "sales.amount", "unit"),
    "cents of late": (sales(amount=since(4, AMOUNT * 100, AMOUNT)), "sales.amount", "latest events"),
    "one probe's unit": (sales(reading=IN_FAHRENHEIT), "sales.reading", "for 'heat'"),
    "flipped": (sales(-AMOUNT), "sales.amount", "sign"),
    "unsigned": (sales(AMOUNT.abs()), "sales.amount", "sign"),
    "zeros": (sales(reading=0.0), "sales.reading", "placeholder"),
    "blank": (sales(shop=pl.lit(None, pl.String)), "sales.shop", "missing"),
    "blank of late": (sales(shop=since(4, None, SHOP)), "sales.shop", "latest events"),
    "blank in the small table": ({"calls": CALLS.with_columns(topic=None)}, "calls.topic", "missing"),
    "recoded": (sales(SHOP.str.to_uppercase()), "sales.shop", "'GROCER'"),
    "recoded of late": (sales(shop=since(4, SHOP.str.to_uppercase(), SHOP)), "sales.shop", "latest events"),
    "text in capitals": ({"calls": CALLS.with_columns(pl.col("note").str.to_uppercase())}, "calls.note", "case"),
    "renamed": (sales(SHOP.replace("fuel", "petrol")), "sales.shop", "'fuel'.* is gone.*'petrol'"),
    "stale": (both(lambda log: log.filter(days_ago(9) > TIME)), "stale-log", "9 days before"),
    "stale by four days": (both(lambda log: log.filter(days_ago(4) > TIME)), "stale-log", "4 days before"),
    "stale but for a row": (both(lambda log: log.filter((days_ago(9) > TIME) | (TIME.max() == TIME))), "stale-log", ""),
    "one table stale": ({"calls": CALLS.filter(days_ago(20) > TIME)}, "stale-log", "table calls"),
    "one table empty": ({"calls": CALLS.clear()}, "stale-log", "calls has no events"),
    "latest month alone": (both(lambda log: log.filter(days_ago(30) < TIME)), "short-histories", "whole histories"),
    "doubled": (both(lambda log: pl.concat([log, log[::2]])), "repeated-rows", "twice"),
    "dates": (both(lambda log: log.with_columns(TIME.dt.date())), "dates-only", "cut to dates"),
    "other hours": (both(lambda log: log.with_columns(TIME - pl.duration(hours=6))), "time-zone", "6 hours earlier"),
    "other users": (people(user=pl.col("user") + 280), "no-history", "user ids"),
    "feature in cents": (people(income=pl.col("income") * 100), "income", "unit"),
    "feature of zeros": (people(income=0.0), "income", "placeholder"),
    "feature blank": (people(income=None), "income", "missing"),
    "feature recoded": (people(plan=pl.col("plan").str.to_uppercase()), "plan", "'GOLD'"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_broken_input_is_refused_with_its_cause_until_that_one_change_is_accepted(saved, case):
    changes, name, cause = BROKEN[case]
    with pytest.raises(RefusedInputError, match=f"(?s){cause}.*give --accept={name} \\(") as refusal:
        inspect(saved, changes, accept=["another"])
    json.dumps(refusal.value.drift, allow_nan=False)
    (fault,) = inspect(saved, changes, accept=[name]).report()["faults"]
    assert (fault["name"], fault["accepted"]) == (name, True)


ORDINARY = {
    "a later month": {},
    "prices up by 15%": sales(AMOUNT * 1.15),
    "prices doubled": sales(AMOUNT * 2),
    "a tenth of the users new": people(user=pl.col("user") + 30),
    "a holiday's dip": both(lambda log: log.filter((days_ago(10) > TIME) | (ROW % 5 == 0))),
    "closed for two days": both(lambda log: log.filter(days_ago(2) > TIME)),
    "summer time": both(lambda log: log.with_columns(TIME + pl.duration(hours=1))),
    "a new shop": sales(shop=pl.when(ROW % 5 == 0).then(pl.lit("toys")).otherwise(SHOP)),
    "one shop's sales": {"sales": SALES.filter(shop="grocer")},
    "a pay day": sales(amount=since(1, AMOUNT * (1 + 99 * (ROW % 2)), AMOUNT)),
    "the big spenders": {"people": PEOPLE[1::2]},
    "one row": {"people": PEOPLE[-1:]},
    "one idle user's log": both(lambda log: log.filter(days_ago(40) > TIME, user=7)) | {"people": PEOPLE[7]},
    "five users' log": both(lambda log: log.filter(pl.col("user") < 5)) | {"people": PEOPLE[:5]},
}


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_input_has_no_fault(saved, case):
    assert inspect(saved, ORDINARY[case]).faults == []


def test_a_shift_is_told_of_unless_it_is_accepted(saved):
    (warning,) = inspect(saved, ORDINARY["a new shop"]).report()["warnings"]
    assert "'sales.shop'" in warning
    assert inspect(saved, ORDINARY["a new shop"], accept=["sales.shop"]).report()["warnings"] == []
    assert inspect(saved, {}).report()["warnings"] == []


@pytest.mark.parametrize("case", ["cents", "stale", "recoded"])
def test_the_log_gives_a_fault_away_to_a_single_example_and_in_partitions(saved, case):
    changes, name, _ = BROKEN[case]
    with pytest.raises(RefusedInputError, match=f"--accept={name} "):
        inspect(saved, changes | {"people": PEOPLE[:1]}, shard_events=3000)


def test_a_log_may_end_as_long_before_the_cutoff_as_in_training():
    saved = saved_model(lag_days=10)
    assert inspect(saved, both(lambda log: log.filter(days_ago(10) > TIME))).faults == []
    with pytest.raises(RefusedInputError, match="--accept=stale-log"):
        inspect(saved, both(lambda log: log.filter(days_ago(15) > TIME)))


def test_a_model_that_skips_unreadable_rows_does_not_skip_far_more_than_in_training(saved):
    def faults(saved, every):
        amounts = pl.when(ROW % every == 0).then(pl.lit("see note")).otherwise(AMOUNT.cast(pl.String))
        tables = {"sales": SALES.with_columns(amount=amounts), "calls": CALLS, "people": PEOPLE}
        inspection = Inspection.of(saved, *read(**tables, cutoff=NOW, skip_unreadable=True), ["skipped-rows"])
        return [fault.name for fault in inspection.faults]

    skipping = saved.config.replace(parsing=saved.config.parsing.replace(skip_unreadable=True))
    assert faults(dataclasses.replace(saved, config=skipping), every=3) == ["skipped-rows"]
    assert faults(dataclasses.replace(saved, config=skipping), every=100) == []
    assert faults(saved, every=3) == []  # whoever runs the job has asked to skip them


def test_times_must_have_a_zone_if_and_only_if_those_of_training_had(saved):
    with pytest.raises(RefusedInputError, match="--time-zone Europe/London"):
        inspect(dataclasses.replace(saved, config=saved.config.replace(zoned=True)), {})
    zoned = both(lambda log: log.with_columns(TIME.dt.replace_time_zone("UTC")))
    with pytest.raises(RefusedInputError, match="converted to UTC"):
        Inspection.of(saved, *read(**zoned, people=PEOPLE, cutoff=NOW.replace(tzinfo=datetime.UTC)))
