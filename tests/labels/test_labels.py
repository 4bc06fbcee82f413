from datetime import UTC, date, datetime

import numpy as np
import polars as pl
import pytest

from jaxdomain.config.durations import DAY
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.labels import NO_CUTOFF, Holdout, examples_at, read_examples
from jaxdomain.tables import hash_ids, read_events


def day(number):
    return (date(2024, 1, number) - date(1970, 1, 1)).days * DAY


@pytest.fixture
def labels():
    return pl.DataFrame(
        {
            "user": [3, 1, 1, 99, 2],
            "cutoff": [date(2024, 1, number) for number in (20, 15, 10, 10, 5)],
            "label": [1, 0, 1, 0, 1],
            "split": ["train", "test", "test", "train", "valid"],
            "age": [30.5, None, 1200, 40, 50],
            "city": ["a", "b", None, "007", "a"],
        }
    )


def test_examples_keep_their_order_and_find_their_users(labels, log):
    examples = read_examples(labels, log, LabelsConfig(delay="2d"))
    assert examples.keys.equals(labels.select("user", "cutoff"))
    assert examples.users.tolist() == [3, 1, 1, -1, 2]
    assert examples.groups.tolist() == [0, 1, 1, 2, 3]
    assert examples.limits.tolist() == [day(number) for number in (18, 13, 8, 8, 3)]
    assert examples.features.equals(labels.select("age", "city"))
    assert examples.take(examples.splits == "test").labels.to_list() == [0, 1]
    assert examples.take([4, 0]).features["age"].to_list() == [50, 30.5]


def test_a_label_table_as_a_spreadsheet_saves_it(labels, log, tmp_path):
    (tmp_path / "labels.csv").write_text(
        "Churn study\n\n;User;Cutoff;Label;Split;age;city\n0;3;20.01.24;1;Train;30,5;a\n1;1;15.01.24;0;test;;b\n"
        "2;1;10.01.24;1;test;1.200,0;\n3;99;10.01.24;0;train;40;007\n4;2;05.01.24;1;validation;50;a\n"
    )
    assert read_examples(tmp_path / "labels.csv", log).fingerprint() == read_examples(labels, log).fingerprint()


def test_features_are_joined_by_key_and_chosen_by_name(labels, log):
    features = labels.select(pl.col("user").cast(pl.String), "cutoff", store=pl.int_range(5)).reverse()
    config = LabelsConfig(ignore_features=["age"], categorical_features=["store"])
    examples = read_examples(labels, log, config, features=features)
    assert examples.features.to_dict(as_series=False) == {"city": labels["city"].to_list(), "store": list("01234")}
    static = pl.DataFrame({"user": [1, 2, 3, 99], "size": [10, 20, 30, 40]})
    assert read_examples(labels, log, features=static).features["size"].to_list() == [30, 10, 10, 40, 20]

    kinds = {"store": "numeric", "age": "categorical"}
    unlabelled = labels.with_columns(label=None, split=[1])[[0, 0]]
    scoring = read_examples(unlabelled, log, features=features, labelled=False, feature_names=kinds)
    assert scoring.features.rows() == [(0.0, "30.5")] * 2 and scoring.labels is None
    with pytest.raises(InputError, match="not in the labels frame: store"):
        read_examples(labels, log, labelled=False, feature_names=kinds)


def test_columns_can_be_renamed_and_weights_must_be_asked_for(labels, log):
    table = labels.rename({"user": "id", "cutoff": "as of", "label": "y"}).with_columns(weight=2)
    config = LabelsConfig(user="id", cutoff="as of", label="y")
    assert read_examples(table, log, config).features.columns == ["age", "city", "weight"]
    examples = read_examples(table, log, config.replace(weight="weight"))
    assert examples.weights.tolist() == [2] * 5 and examples.keys.columns == ["user", "cutoff"]
    not_renamed = labels.select("user", "cutoff", store=pl.int_range(5))
    assert read_examples(table, log, config, features=not_renamed).features["store"].to_list() == [0, 1, 2, 3, 4]


def test_ids_match_as_integers_and_as_text(schema):
    def users(in_log, in_labels):
        log = read_events(pl.DataFrame({"user": in_log, "time": date(2024, 1, 1), "amount": 1, "shop": "a"}), schema)
        return read_examples(pl.DataFrame({"user": in_labels}), log, labelled=False).users.tolist()

    assert users(["007", "010"], [10, 7, 8]) == users([7, 10], ["010", "007", "x"]) == [1, 0, -1]
    assert users([7, 10], [10.0]) == users(["7", "007"], ["007"]) == [1]
    with pytest.raises(InputError, match="both the users '07' and '007'"):
        users(["07", "007"], [7])


def test_arrays_go_with_lists_of_users(schema):
    event = {"time": "2024-01-01", "amount": 1, "shop": "a"}
    log = read_events([[event | {"user": "b"}], [], [event | {"user": "a"}]], schema)
    examples = read_examples(np.array([True, False, True]), log, features=np.array([[1, 2], [3, np.nan], [5, 6]]))
    assert log.users[examples.users].to_list() == ["b", "list 1", "a"]
    assert examples.labels.to_list() == [True, False, True]
    assert examples.features["feature_1"].to_list() == [2, None, 6]
    assert (examples.cutoffs == NO_CUTOFF).all()
    with pytest.raises(InputError, match="2 labels for 3 lists"):
        read_examples([0, 1], log)
    with pytest.raises(InputError, match="2 rows of features for 3 examples"):
        read_examples([0, 1, 0], log, features=[[1], [2]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: (table.drop("label"), None), r"'label' is not in.*labels\.label"),
        (lambda table: (table.drop("user"), None), r"'user' is not in.*labels\.user"),
        (lambda table: (table.clear(), None), "no rows"),
        (lambda table: (table.with_columns(label=pl.col("age")), None), "row 2.*missing label"),
        (lambda table: (table.with_columns(split=pl.lit("other")), None), "not train, valid or test"),
        (lambda table: (table.with_columns(user=pl.lit("x")), None), "No user id.*matches"),
        (lambda table: (table.with_columns(cutoff=date(2020, 1, 1)), None), "sees any event"),
        (lambda table: (table.with_columns(cutoff=datetime(2024, 1, 9, tzinfo=UTC)), None), r"events\.time_zone"),
        (lambda table: (table.rename({"cutoff": "date"}), None), r"'date'.*labels\.cutoff"),
        (lambda table: (table, table[[0, 0]]), "more than one row for user '3' at cutoff 2024-01-20"),
        (lambda table: (table, table[:4]), "no row for 1 of the 5 examples.*user '2'"),
        (lambda table: (table, table.with_columns(age=1)), "disagree on 'age'"),
    ],
)
def test_bad_tables_are_refused(labels, log, change, message):
    table, features = change(labels)
    with pytest.raises(InputError, match=message):
        read_examples(table, log, features=features)


def test_a_column_that_only_a_later_file_has_is_not_passed_over(labels, log, tmp_path):
    labels[:2].drop("split").write_parquet(tmp_path / "1.parquet")
    labels[2:].write_parquet(tmp_path / "2.parquet")
    with pytest.raises(InputError, match=r"'split' is not in .*1\.parquet"):
        read_examples(tmp_path, log)


def test_dates_as_text_are_pointed_out_among_the_features(labels, log, tmp_path):
    labels.rename({"cutoff": "as of"}).write_csv(tmp_path / "labels.csv")
    (note,) = (note for note in read_examples(tmp_path / "labels.csv", log).notes if "holds dates" in note)
    assert "'as of'" in note and "labels.cutoff" in note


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


def test_held_out_users_are_hidden_from_their_first_cutoff(labels, log):
    (shard,) = log.shards()
    assert np.diff(Holdout.of(log, labels).apply(shard).offsets).tolist() == [30, 9, 4] + [30] * 17
    assert len(Holdout.of(log, None).apply(shard).times) == 600


def test_a_split_by_time_hides_everything_after_it(log):
    table = pl.DataFrame([{"user": n % 3, "cutoff": date(2024, 1, n), "label": 1} for n in range(2, 22)])
    asked = read_examples(table, log, LabelsConfig(split_by="time"))
    assert asked.splits.tolist() == ["train"] * 14 + ["valid"] * 3 + ["test"] * 3
    evident = read_examples(table.with_columns(split=asked.splits), log, LabelsConfig(horizon="5d"))
    assert evident.split_time == asked.split_time == day(16)
    assert evident.cutoffs[evident.splits == "train"].max() == day(11)
    assert (Holdout.of(log, evident).limits == day(16)).all()


def test_examples_at_a_cutoff(log):
    examples = examples_at(log, "2024-01-20", delay="1d")
    assert examples.users.tolist() == examples.keys["user"].to_list() == list(range(20))
    assert (examples.limits == day(19)).all()
    assert examples_at(log, None).keys["cutoff"].null_count() == 20
    with pytest.raises(InputError, match="like 2024-01-31"):
        examples_at(log, "01/02/2024")
