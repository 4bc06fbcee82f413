"""Labels for each event: what each sees, how tables are matched with the log, and what is refused."""

import datetime

import numpy as np
import polars as pl
import pytest

import jaxdomain as jd
from jaxdomain.labels import Holdout, read_examples, read_unlabelled, subject_of

SCHEMA = jd.Schema(user="card", time="date", fields={"amount": "amount"})
DAYS = [datetime.date(2024, 1, day) for day in (2, 1, 2, 2, 3, 1)]
LOG = pl.DataFrame(
    {
        "tx": [60, 50, 40, 30, 20, 10],
        "card": list("aabaab"),
        "date": DAYS,
        "amount": [1.0, 2, 3, 4, 5, 6],
        "fraud": [0, None, 1, 1, 0, None],
        "split": ["train", None, "valid", "train", "train", "valid"],
    }
)
COLUMN = jd.LabelsConfig(column="fraud")


def read(log=LOG, labels=None, config=COLUMN, schema=SCHEMA, key="tx", **options):
    return read_examples(
        labels, jd.read_events(log, schema, jd.Parsing(id=key), shard_events=len(log) - 2), config, **options
    )


def unlabelled(since=None):
    return read_unlabelled(None, jd.read_events(LOG, SCHEMA, jd.Parsing(id="tx")), subject_of(COLUMN, since=since))


@pytest.mark.parametrize("key", ["tx", None])
def test_an_event_sees_itself_and_earlier_rows_with_ties_in_file_order(key):
    examples = read(key=key)
    assert examples.keys.equals(LOG.drop_nulls("fraud").select(*["tx"] * bool(key), "card", "date"))
    assert examples.counts.tolist() == [2, 2, 3, 4] and examples.labels.to_list() == [0, 1, 1, 0]
    assert examples.splits.tolist() == ["train", "valid", "train", "train"] and not examples.features.width


def test_a_csv_file_with_a_skipped_row_keeps_each_label_with_its_event(tmp_path):
    text = LOG.write_csv().replace("2024-01-02,1.0", "soon,1.0")
    (tmp_path / "log.csv").write_text(text)
    log = jd.read_events(tmp_path / "log.csv", SCHEMA, jd.Parsing(id="tx", skip_unreadable=True))
    examples = read_examples(None, log, COLUMN)
    assert list(zip(examples.keys["tx"], examples.labels, strict=True)) == [("40", 1), ("30", 1), ("20", 0)]


def test_a_held_out_event_is_itself_hidden_from_what_is_fitted():
    log = jd.read_events(LOG, SCHEMA)
    holdout = Holdout.of(log, read_examples(None, log, COLUMN))
    assert holdout.apply(next(log.shards())).fields["amount"].to_list() == [2, 1, 4, 5, 6]


def test_a_split_by_time_hides_everyones_later_events():
    examples = read(LOG.drop("split").with_columns(fraud=pl.col("tx") % 20), config=COLUMN.replace(split_by="time"))
    assert examples.splits.tolist() == ["valid", "train", "valid", "valid", "test", "train"]
    assert examples.split_time == np.datetime64("2024-01-02", "us").astype(int)


@pytest.mark.parametrize("config", [COLUMN, jd.LabelsConfig(label="fraud")])
def test_labels_and_features_may_come_in_tables_keyed_by_the_id(config):
    labels = pl.concat([LOG.reverse(), LOG[0].with_columns(pl.col("tx") + 1)]).drop("amount")
    features = LOG.select(tx=pl.col("tx").cast(pl.String), km=pl.col("amount") * 10)
    examples = read(LOG.drop("fraud", "split"), labels, config, features=features)
    assert examples.keys["tx"].to_list() == [20, 30, 40, 60] and examples.counts.tolist() == [4, 3, 2, 2]
    assert examples.features.to_dict(as_series=False) == {"km": [50, 40, 30, 10]}
    assert "1 of the 5 ids in" in examples.notes[0]


def test_events_to_score_are_all_or_those_since_a_time():
    assert unlabelled().keys["tx"].to_list() == LOG["tx"].to_list()
    later = unlabelled(since="2024-01-02")
    assert later.keys["tx"].to_list() == [60, 40, 30, 20] and later.counts.tolist() == [2, 2, 3, 4]
    with pytest.raises(jd.InputError, match="no event since"):
        unlabelled(since="2025-01-01")


def test_a_held_out_copy_of_an_event_is_left_out_but_an_equal_events_other_label_is_not():
    copies = [LOG[0].with_columns(tx=pl.col("tx") + 1, split=pl.lit("held_out")), LOG[3].with_columns(tx=31, fraud=0)]
    assert read(pl.concat([LOG, *copies], how="vertical_relaxed")).keys["tx"].to_list() == [60, 40, 30, 20, 31]


def test_a_word_for_no_label_leaves_its_event_unlabelled():
    examples = read(LOG.with_columns(fraud=pl.Series(["no", "NA", "yes", "yes", "no", "?"])))
    assert examples.keys["tx"].to_list() == [60, 40, 30, 20] and examples.labels.to_list() == ["no", "yes", "yes", "no"]


def test_sampled_negatives_keep_the_rate_of_positives():
    rows = np.arange(90_000)
    log = pl.DataFrame({"card": rows % 30, "date": rows + 1_700_000_000, "amount": rows, "fraud": rows % 301 == 0})
    log = log.with_columns(split=pl.when(pl.col("card") < 20).then(pl.lit("train")).otherwise(pl.lit("valid")))
    examples = read(log, key=None)
    train = examples.take(examples.splits == "train")
    assert len(train) == 50_200 and (examples.splits == "valid").sum() == 30_000
    assert np.average(train.labels, weights=train.weights) == pytest.approx(200 / 60_000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(log=LOG.with_columns(tx=pl.col("tx") % 50)), "id '10' is both in .* row 1 and in .* row 6"),
        (dict(log=LOG.with_columns(tx="fraud")), "row 2, column 'tx': the empty cell names no event"),
        (dict(log=LOG.drop("tx")), "Set events.id"),
        (dict(key="amount"), "cannot also be"),
        (dict(schema=SCHEMA.replace(fields={"fraud": "category"})), "Remove it from events.fields"),
        (dict(log=LOG.with_columns(fraud=None)), "'fraud' .* holds no label"),
        (dict(log=LOG.drop("fraud")), "Set labels.column"),
        (dict(labels=LOG, key=None), "Set events.id"),
        (dict(labels=pl.concat([LOG, LOG]).drop("date")), "more than one row for event '60'"),
        (dict(labels=LOG.with_columns(pl.col("tx") + 1).drop("date")), "4 of the 4 ids .* name no event"),
        (dict(features=LOG.select("tx", km="amount")[1:]), "no row for 1 of the 4 .* event '60'"),
        (dict(config=COLUMN.replace(delay="1d")), "an event sees itself"),
    ],
)
def test_bad_input_gets_its_remedy(options, message):
    with pytest.raises(jd.InputError, match=message):
        read(**options)
