from datetime import UTC, date, datetime

import numpy as np
import polars as pl
import pytest

from jaxdomain.config.durations import DAY
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.tables import Parsing
from jaxdomain.errors import InputError
from jaxdomain.labels import NO_CUTOFF, Holdout, examples_at, read_examples, read_unlabelled
from jaxdomain.tables import read_events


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
    scoring = read_unlabelled(unlabelled, log, features=features, feature_kinds=kinds)
    assert scoring.features.rows() == [(0.0, "30.5")] * 2 and scoring.labels is None
    with pytest.raises(InputError, match="not in the labels frame: store"):
        read_unlabelled(labels, log, feature_kinds=kinds)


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
        events = pl.DataFrame({"user": in_log, "time": date(2024, 1, 1), "amount": 1, "shop": "a"})
        log = read_events(events, schema, Parsing(id_spelling="exact"))
        return read_unlabelled(pl.DataFrame({"user": in_labels}), log).users.tolist()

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
        (lambda table: (pl.concat([table, table[0].with_columns(pl.col("label") - 1)]), None), "different labels"),
        (lambda table: (table.with_columns(label_90d=1), None), "named like a label.*label_90d"),
        (lambda table: (table.with_columns(seen=pl.lit("2024-01-03")), None), "'seen'.*holds dates"),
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


def test_a_configs_label_table_gives_only_the_features_that_are_named(labels, log, tmp_path):
    config = LabelsConfig(path=str(tmp_path / "labels.csv"))
    labels.with_columns(left_later="label").write_csv(config.path)

    def features(**keys):
        return read_examples(None, log, config.replace(**keys)).features.columns

    assert features() == []
    assert "not features: age, city, left_later" in read_examples(None, log, config).notes[-1]
    assert features(use_features=["age"]) == ["age"]
    assert features(categorical_features=["city"]) == ["city"]
    assert features(use_features="all", ignore_features=["left_later"]) == ["age", "city"]
    labels.select("user", "cutoff", store=1).write_csv(tmp_path / "features.csv")
    assert features(features=str(tmp_path / "features.csv")) == ["store"]


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d.%m.%Y", "%Y%m%d", "%s", "%Y-%m"])
@pytest.mark.parametrize("use_features", [None, ["age"]])
def test_cutoffs_under_another_name_are_refused(labels, log, tmp_path, spelling, use_features):
    config = LabelsConfig(path=str(tmp_path / "labels.csv"), use_features=use_features)
    table = labels[[0, 1, 4]].with_columns(as_of=pl.col("cutoff").cast(pl.Datetime).dt.strftime(spelling))
    table.drop("cutoff").write_csv(config.path)
    with pytest.raises(InputError, match=r"labels\.cutoff: as_of"):
        read_examples(None, log, config)
    with pytest.raises(InputError, match="has dates in as_of"):
        Holdout.of(log, config.path)
    assert (read_examples(None, log, config.replace(ignore_features=["as_of"])).cutoffs == NO_CUTOFF).all()


def test_a_placeholder_among_the_cutoffs_is_refused(log):
    table = pl.DataFrame({"user": range(20), "cutoff": [date(2024, 1, 9)] * 19 + [date(2999, 12, 31)], "label": 1})
    with pytest.raises(InputError, match=r"row 20.*far from the other cutoffs"):
        read_examples(table, log)
    assert len(read_examples(table, log, LabelsConfig(skip_unreadable=True))) == 19


def test_classes_have_one_spelling_and_words_for_no_label_are_none(log):
    def read(*names, **keys):
        table = pl.DataFrame({"user": range(3), "label": names})
        return read_examples(table, log, LabelsConfig(**keys)).labels.to_list()

    assert read("yes", "no", "Y") == [True, False, True]
    assert read("1", "True", "no") == [True, True, False]
    assert read("fraud", "Fraud", "legit") == ["Fraud", "Fraud", "legit"]
    assert read("0", "1", "N") == ["0", "1", "N"]
    assert read("card", "loan", "none") == ["card", "loan", "none"]
    assert read("EU", "APAC", "NA", classes=["NA"]) == ["EU", "APAC", "NA"]
    assert read("yes", "no", "?", skip_unreadable=True) == ["yes", "no"]
    for names in (("yes", "no", "NA"), ("yes", "no", "None"), ("a", "b", "null"), ("1", "2", "n/a")):
        with pytest.raises(InputError, match=r"row 3.*missing label"):
            read(*names, task="multiclass")


@pytest.mark.parametrize(
    ("ids", "message"),
    [(["17", "18"], "No user id"), (["C17", "18"], "'18' for 'C18'"), (["C17", "C-18"], "'C-18' for 'C18'")],
)
def test_ids_in_another_spelling_are_not_scored_as_new_users(schema, ids, message):
    events = pl.DataFrame({"user": ["C17", "C18"], "time": date(2024, 1, 1), "amount": 1, "shop": "a"})
    log = read_events(events, schema)
    with pytest.raises(InputError, match=message):
        read_unlabelled(pl.DataFrame({"user": ids}), log)
    assert read_unlabelled(pl.DataFrame({"user": ["C17", "C19", "D18", "7"]}), log).users.tolist() == [0, -1, -1, -1]
    exact = read_events(events, schema, Parsing(id_spelling="exact"))
    assert read_unlabelled(pl.DataFrame({"user": ["C17", "18"]}), exact).users.tolist() == [0, -1]


def test_a_negative_id_is_no_other_spelling_of_a_user(log):
    assert read_unlabelled(pl.DataFrame({"user": [1, -1]}), log).users.tolist() == [1, -1]


def test_exact_ids_match_no_other_spelling(schema):
    events = pl.DataFrame({"user": ["AB", "CD"], "time": date(2024, 1, 1), "amount": 1.0, "shop": "a"})
    asked = pl.DataFrame({"user": ["ab", "CD"]})
    for spelling, users in ((None, [0, 1]), ("exact", [-1, 1])):
        assert (
            read_unlabelled(asked, read_events(events, schema, Parsing(id_spelling=spelling))).users.tolist() == users
        )


@pytest.mark.parametrize("kind", ["common", "rare", "classes", "amount"])
def test_a_feature_that_gives_the_label_away_must_be_named(log, kind):
    rng = np.random.default_rng(0)
    risk = rng.normal(size=4000)
    label = {"common": risk > 0, "rare": risk > 2.3, "classes": (risk.clip(-1.5, 1.5) + 2).astype(int), "amount": risk}
    labels = pl.DataFrame({"user": range(4000), "label": label[kind]})
    features = labels.select("user", strong=risk + rng.normal(size=4000), outcome=np.exp(risk))
    with pytest.raises(InputError, match=r"would: outcome\. List .*labels.use_features"):
        read_examples(labels, log, features=features)
    for keys, used in (({"ignore_features": ["outcome"]}, ["strong"]), ({"use_features": ["outcome"]}, ["outcome"])):
        assert read_examples(labels, log, LabelsConfig(**keys), features=features).features.columns == used


def test_held_out_users_are_hidden_from_their_first_cutoff(labels, log):
    (shard,) = log.shards()
    assert np.diff(Holdout.of(log, labels).apply(shard).offsets).tolist() == [30, 9, 4] + [30] * 17
    assert len(Holdout.of(log, None).apply(shard).times) == 600


def test_examples_at_a_cutoff(log):
    examples = examples_at(log, "2024-01-20", delay="1d")
    assert examples.users.tolist() == examples.keys["user"].to_list() == list(range(20))
    assert (examples.limits == day(19)).all()
    assert examples_at(log, None).keys["cutoff"].null_count() == 20
    with pytest.raises(InputError, match="like 2024-01-31"):
        examples_at(log, "01/02/2024")
