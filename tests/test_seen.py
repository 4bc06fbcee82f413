"""Which examples a model's record keeps out of a verdict. Nothing is trained here."""

import datetime

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

import jaxdomain as jd
from jaxdomain.labels import Holdout
from jaxdomain.seen import ALWAYS, TIMES_FILE, Seen
from jaxdomain.tables import hash_ids

SCHEMA = jd.Schema(user="user", time="time", fields={"kind": "category"})
USERS = np.arange(200)
SPLITS = np.array(["train", "train", "valid", "test"])[USERS % 4]
IS_TEST = SPLITS == "test"
IS_SILENT = USERS % 5 == 0


def day(number):
    return datetime.datetime(2024, 1, 1) + datetime.timedelta(number)


def log_until(last_day):
    """Each user has an event every ten days, but a fifth of them fall silent after day 20."""
    days = range(0, last_day + 1, 10)
    rows = [(user, day(each), "a") for user in USERS.tolist() for each in days if each <= 20 or not IS_SILENT[user]]
    return jd.read_events(pl.DataFrame(rows, ["user", "time", "kind"], orient="row"), SCHEMA)


OLD_LOG = log_until(60)
NEW_LOG = log_until(120)


def examples_on(cutoff_day, splits="test", log=NEW_LOG, users=USERS):
    table = pl.DataFrame({"user": users, "label": users % 2, "split": np.broadcast_to(splits, len(users))})
    if cutoff_day is not None:
        table = table.with_columns(cutoff=day(cutoff_day))
    return jd.read_examples(table, log, jd.LabelsConfig(valid_share=0))


def record_of_run(cutoff_day, horizon=None):
    examples = examples_on(cutoff_day, SPLITS, OLD_LOG)
    events = Seen.of_events(OLD_LOG, Holdout.of(OLD_LOG, examples))
    seen = events.merge(Seen.of_labels(OLD_LOG, examples, jd.LabelsConfig(horizon=horizon)))
    return Seen.from_files(seen.files(), has_head=True)


def partial_record(cutoff_day):
    """What a folder with only each user's last event says."""
    last_days = np.where(IS_SILENT, 20, np.where(SPLITS == "train", 60, min((cutoff_day - 1) // 10 * 10, 60)))
    times = np.array([day(each) for each in last_days.tolist()], "M8[us]").astype(np.int64)
    arrays = {"users": hash_ids(map(str, USERS)), "times": times}
    return Seen.from_files({TIMES_FILE: safetensors.numpy.save(arrays)}, has_head=True)


@pytest.mark.parametrize(
    ("trained_on", "horizon", "asked_on", "seen_splits"),
    [
        (35, None, 35, ["train", "valid"]),
        (35, None, 25, ["train", "valid", "test"]),  # the test users' events up to day 35 were seen
        (35, None, 45, ["train"]),  # pre-training watched them, the silent ones too
        (35, "15d", 45, ["train", "valid"]),
        (35, "10d", 45, ["train"]),
        (35, "15d", 65, []),
        (65, None, 65, ["train", "valid"]),  # the labels alone, after the last event
        (65, None, 66, []),
        (None, None, None, ["train", "valid"]),
    ],
)
def test_an_example_is_seen_if_its_label_or_its_future_was(trained_on, horizon, asked_on, seen_splits):
    found = record_of_run(trained_on, horizon).covers(NEW_LOG, examples_on(asked_on))
    np.testing.assert_array_equal(found, np.isin(SPLITS, seen_splits))


def test_a_later_cutoff_asks_nothing_new_until_the_log_goes_on():
    found = record_of_run(65).covers(OLD_LOG, examples_on(67, log=OLD_LOG))
    np.testing.assert_array_equal(found, ~IS_TEST)
    assert not record_of_run(35, "30d").covers(OLD_LOG, examples_on(65, log=OLD_LOG)).any()


def test_valid_examples_may_choose_again_but_never_be_tested_on():
    seen = record_of_run(65)
    assert not seen.covers(NEW_LOG, examples_on(65, SPLITS)).any()
    swapped = np.array(["train", "valid", "test", "valid"])[USERS % 4]
    np.testing.assert_array_equal(seen.covers(NEW_LOG, examples_on(65, swapped)), np.isin(USERS % 4, [1, 2]))


def test_a_split_by_time_needs_a_period_that_was_not_seen_of_anyone():
    others = Seen.of_events(OLD_LOG.only(np.arange(10)), Holdout.of(OLD_LOG.only(np.arange(10))))
    table = pl.DataFrame({"user": USERS[10:], "label": USERS[10:] % 2})
    parts = [(15, "train"), (55, "test"), (75, "test")]
    table = pl.concat(table.with_columns(cutoff=day(each), split=pl.lit(split)) for each, split in parts)
    examples = jd.read_examples(table, NEW_LOG, jd.LabelsConfig(valid_share=0, horizon="10d"))
    np.testing.assert_array_equal(others.covers(NEW_LOG, examples), table["cutoff"] == day(55))


def test_seen_examples_are_left_out_and_counted_unless_too_few_remain():
    seen = record_of_run(35)
    clean = seen.leave_out(NEW_LOG, examples_on(35), "the model", "Wait.")
    assert clean.ids.to_list() == USERS[IS_TEST].tolist()
    assert "Left out 150 of the 200 test examples" in clean.notes[-1]
    with pytest.raises(jd.InputError, match=r"For 45 of the 60 test examples, the model has learned.*Wait\."):
        seen.leave_out(NEW_LOG, examples_on(35, users=USERS[:60]), "the model", "Wait.")


def test_a_record_without_names_still_knows_its_own_test_users_and_later_times():
    files = record_of_run(35).without_names().files()
    assert TIMES_FILE not in files
    seen = Seen.from_files(files, has_head=True)
    assert not seen.covers(NEW_LOG, examples_on(35, users=USERS[IS_TEST][:30])).any()
    assert not seen.covers(NEW_LOG, examples_on(65)).any()
    assert seen.covers(NEW_LOG, examples_on(35, users=USERS[:50]), is_vouched=True).all()
    assert 0.25 < seen.chosen.spared.passes(hash_ids(map(str, range(1000, 2000)))).mean() < 0.6


def test_a_record_without_names_knows_that_the_labels_of_examples_that_were_left_out_are_unseen():
    table = examples_on(35, SPLITS, OLD_LOG)
    kept = table.take(~IS_TEST | (USERS < 40))
    labels = Seen.of_labels(OLD_LOG, kept, jd.LabelsConfig()).without_names()
    assert not labels.covers(OLD_LOG, table).any()
    assert labels.covers(OLD_LOG, examples_on(35, SPLITS[::-1], OLD_LOG))[SPLITS[::-1] == "test"].all()


def test_the_users_word_counts_only_where_no_record_was_kept():
    unknown = Seen().assuming(ALWAYS, has_head=True)
    assert unknown.covers(NEW_LOG, examples_on(95)).all()
    assert not unknown.covers(NEW_LOG, examples_on(95), is_vouched=True).any()
    assert record_of_run(35).covers(NEW_LOG, examples_on(35), is_vouched=True).sum() == 150
    assert not Seen().assuming(ALWAYS, has_head=False).covers(NEW_LOG, examples_on(None)).any()


def test_a_record_of_last_events_alone_passes_its_held_out_users_and_later_months():
    seen = partial_record(35)
    assert not seen.covers(NEW_LOG, examples_on(45, SPLITS)).any()
    assert not seen.covers(NEW_LOG, examples_on(65)).any()
    assert seen.covers(NEW_LOG, examples_on(35)).all()  # or the silent users would remain
    assert partial_record(65).covers(OLD_LOG, examples_on(65, log=OLD_LOG)).all()


def test_lists_that_name_no_user_are_not_taken_for_those_of_another_log():
    def listed(kind):
        log = jd.read_events([[{"time": day(0), "kind": kind}]] * 40, SCHEMA)
        return log, jd.read_examples([0, 1] * 20, log, jd.LabelsConfig(valid_share=0, test_share=0.5))

    log, examples = listed("a")
    seen = Seen.of_labels(log, examples, jd.LabelsConfig())
    everyone = jd.read_examples(pl.DataFrame({"user": range(40), "label": [0, 1] * 20, "split": "test"}), log)
    np.testing.assert_array_equal(seen.covers(log, everyone), examples.splits == "train")
    assert not seen.covers(listed("b")[0], everyone).any()


def test_a_tokenizer_records_the_events_that_it_was_fitted_on(tmp_path):
    examples = examples_on(35, SPLITS, OLD_LOG)
    jd.DomainTokenizer.fit(OLD_LOG, SCHEMA).save(tmp_path / "all")
    seen = jd.DomainTokenizer.load(tmp_path / "all").seen
    np.testing.assert_array_equal(seen.covers(OLD_LOG, examples), SPLITS != "train")
    assert not jd.DomainTokenizer.fit(OLD_LOG, SCHEMA, holdout=examples).seen.covers(OLD_LOG, examples).any()
