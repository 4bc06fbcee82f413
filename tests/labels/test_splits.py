"""Which examples are train, valid and test, and that no split gives another away."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.labels import Holdout, read_examples, read_test_examples
from jaxdomain.tables import hash_ids


def day(number):
    return np.datetime64(date(2024, 1, number), "us").astype(int)


def weekly(label, split):
    """Eight weekly cutoffs for each of 40 users. `label` and `split` are functions of the user and the week."""
    rows = [
        (user, date(2024, 1, 8) + timedelta(weeks=week), label(user, week), split(user, week))
        for user in range(40)
        for week in range(8)
    ]
    return pl.DataFrame(rows, ["user", "cutoff", "label", "split"], orient="row")


def by_week(user, week):
    return "train" if week < 4 else "valid" if week < 7 else "test"


def test_hashes_and_splits_are_those_of_every_release(log):
    assert hash_ids(["7", "007", "a"]).tolist() == [9407870976149377255, 9407870976149377255, 3405396810240292928]
    table = pl.DataFrame({"user": [*map(str, range(12)), "0a", "0b", "0c"], "label": 1})
    splits = read_examples(table, log).splits
    assert table["user"].filter(splits == "valid").to_list() == ["6"]
    assert table["user"].filter(splits == "test").to_list() == ["3", "9"]


def test_a_split_by_user_is_stable_and_keeps_users_whole(log):
    table = pl.DataFrame({"user": [*range(1000)] * 2, "label": 1})
    splits = read_examples(table, log).splits
    assert (splits[:1000] == splits[1000:]).all()
    assert abs((splits == "test").mean() - 0.15) < 0.04 and abs((splits == "valid").mean() - 0.15) < 0.04
    assert (read_examples(table[:200].reverse().cast(pl.String), log).splits == splits[199::-1]).all()
    assert sorted(read_examples(table[:3], log).splits) == ["test", "train", "valid"]


def test_valid_is_carved_from_train(log):
    table = pl.DataFrame({"user": range(20), "label": 1, "split": ["train"] * 15 + ["test"] * 5})
    examples = read_examples(table, log)
    assert set(examples.splits[:15]) == {"train", "valid"} and set(examples.splits[15:]) == {"test"}
    assert "no valid examples" in examples.notes[-1]


def test_a_split_by_time_hides_everything_after_it(log):
    table = pl.DataFrame([{"user": n % 3, "cutoff": date(2024, 1, n), "label": 1} for n in range(2, 22)])
    asked = read_examples(table, log, LabelsConfig(split_by="time", horizon=0))
    assert asked.splits.tolist() == ["train"] * 14 + ["valid"] * 3 + ["test"] * 3
    evident = read_examples(table.with_columns(split=asked.splits), log, LabelsConfig(horizon="2d"))
    assert evident.split_time == asked.split_time == day(16)
    assert evident.cutoffs[evident.splits == "train"].max() == day(14)
    assert (Holdout.of(log, evident).limits == day(16)).all()


def test_a_split_by_dates_keeps_each_horizon_out_of_the_next_part(log):
    table = pl.DataFrame({"user": 1, "cutoff": [date(2024, 1, day) for day in range(2, 22)], "label": 1})
    config = LabelsConfig(valid_from="2024-01-10", test_from="2024-01-18", horizon="3d")
    assert read_examples(table, log, config).splits.tolist() == ["train"] * 6 + ["valid"] * 6 + ["test"] * 4


@pytest.mark.parametrize("keys", [{"split_by": "time"}, {"test_from": "2024-02-20"}])
def test_a_split_by_time_needs_a_horizon(log, keys):
    with pytest.raises(InputError, match=r"Set labels\.horizon"):
        read_examples(weekly(lambda user, week: week % 2, by_week).drop("split"), log, LabelsConfig(**keys))


def test_valid_labels_may_not_all_look_into_test(log):
    table = weekly(lambda user, week: user % 2, lambda user, week: {6: "valid", 7: "test"}.get(week, "train"))
    with pytest.raises(InputError, match="Every valid label's 14d horizon reaches into test"):
        read_examples(table, log, LabelsConfig(horizon="14d"))


@pytest.mark.parametrize("label", [lambda user, week: user % 2, lambda user, week: "abc"[user % 3]])
def test_given_splits_whose_labels_give_each_other_away_need_a_horizon(log, label):
    table = weekly(label, by_week)
    with pytest.raises(InputError, match=r"gives away their next.*labels\.horizon"):
        read_examples(table, log)
    assert len(read_examples(table, log, LabelsConfig(horizon=0))) == 320
    examples = read_examples(table, log, LabelsConfig(horizon="14d"))
    assert examples.splits[examples.users == 0].tolist() == ["train"] * 3 + ["valid"] * 2 + ["test"]


def test_given_splits_whose_labels_are_independent_need_none(log):
    draws = np.random.default_rng(0).integers(0, 2, (40, 8))
    assert len(read_examples(weekly(lambda user, week: draws[user, week], by_week), log)) == 320


def test_a_users_own_examples_are_kept_apart_under_a_split_by_rows(log):
    table = weekly(lambda user, week: user % 2, lambda user, week: "test" if week == user % 8 else "train")
    config = LabelsConfig(valid_share=0)
    with pytest.raises(InputError, match=r"labels\.horizon"):
        read_examples(table, log, config)
    examples = read_examples(table, log, config.replace(horizon="21d"))
    assert examples.keys.filter(user=3)["cutoff"].to_list() == table["cutoff"][[0, 3, 6, 7]].to_list()


def test_splits_under_another_name_are_not_passed_over(log):
    table = weekly(lambda user, week: user % 2, lambda user, week: "train" if user < 30 else "Test")
    table = table.rename({"split": "fold"})
    with pytest.raises(InputError, match=r"labels\.split: fold"):
        read_examples(table, log)
    assert (read_examples(table, log, LabelsConfig(split="fold")).splits == "test").sum() == 80


def test_a_held_out_copy_of_a_train_example_is_left_out(log):
    table = pl.DataFrame({"user": [1, 1, 2, 3], "label": [0, 0, 1, 1], "split": ["train", "test", "valid", "test"]})
    examples = read_examples(table, log)
    assert examples.ids.to_list() == [1, 2, 3] and "copy one of an earlier split" in examples.notes[-1]


@pytest.mark.parametrize(
    "names",
    [
        ["train.csv", "val.csv", "test.csv"],
        ["test_run_Training.csv", "test_run_dev.csv", "test_run_holdout.csv"],
        ["train/part-0.csv", "validation/part-0.csv", "test/part-0.csv"],
    ],
)
def test_the_names_of_files_give_their_splits(log, tmp_path, names):
    for user, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pl.DataFrame({"user": [user, user + 10], "label": [0, 1]}).write_csv(tmp_path / name)
    examples = read_examples(tmp_path, log)
    assert dict(zip(examples.users % 10, examples.splits, strict=True)) == {0: "train", 1: "valid", 2: "test"}
    assert read_test_examples(tmp_path, log, LabelsConfig(), feature_kinds={}).users.tolist() == [2, 12]

    pl.DataFrame({"user": [5], "label": [0]}).write_csv(tmp_path / "more.csv")
    with pytest.raises(InputError, match=r"more\.csv does not.*labels\.split_by"):
        read_examples(tmp_path, log)
    assert "by a hash of the user" in read_examples(tmp_path, log, LabelsConfig(split_by="user")).notes[-1]
