"""`recommend`, from a run without labels on a catalogue that is too large for a softmax."""

import dataclasses
import datetime
import json

import numpy as np
import polars as pl
import pytest

import jaxdomain as jd
from jaxdomain.scoring import blocks
from tests.synthetic import SHAPE

pytestmark = pytest.mark.slow

USERS, DAYS, AISLES, ITEMS = 600, 22, 12, 1200
CUTOFF = datetime.datetime(2024, 1, 21)


def make_log():
    """Each day's item is from the next aisle, or now and then the user's favourite. User 0's is theirs alone."""
    rng = np.random.default_rng(0)
    rows = []
    for user in range(USERS):
        item, favourite = int(rng.integers(ITEMS)), int(rng.integers(ITEMS)) if user else 77_777
        for day in range(DAYS):
            rows.append((user, datetime.datetime(2024, 1, 1 + day, 12), item, f"aisle {item % AISLES}", 1.0 + day))
            in_next_aisle = (item + 1) % AISLES + AISLES * int(rng.integers(ITEMS // AISLES))
            item = favourite if rng.random() < 0.25 else in_next_aisle
    return pl.DataFrame(rows, schema=["user", "time", "item", "aisle", "price"], orient="row")


LOG = make_log()
BEFORE = LOG.filter(pl.col("time") < CUTOFF)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recommending")
    LOG.write_parquet(folder / "log.parquet")
    fields = {"item": "category", "aisle": "category", "price": "number"}
    config = jd.RunConfig(
        output=str(folder / "run"),
        events=dict(path=str(folder / "log.parquet"), user="user", time="time", fields=fields),
        tokenizer={"calendar": ()},
        model=SHAPE | {"context": 24},
        pretrain=dict(max_steps=150, per_device_batch_size=2, learning_rate=1e-2, objectives={"forecast": 0}),
    )
    jd.run(config)
    return folder


@pytest.fixture(scope="module")
def scorer(folder):
    return jd.load(folder / "run/pretrained")


@pytest.fixture(scope="module")
def table(scorer):
    return scorer.recommend(LOG, field="item", cutoff=CUTOFF, top=5)


def test_the_command_writes_the_logs_own_values_in_order(folder, table, cli, tmp_path):
    flags = "--events", folder / "log.parquet", "--field", "item", "--cutoff", "2024-01-21", "--top", 5, "--output"
    cli("recommend", folder / "run/pretrained", *flags, tmp_path / "top.parquet")
    assert pl.read_parquet(tmp_path / "top.parquet").equals(table)
    assert table.columns == ["user", "cutoff", "rank", "item", "score"]
    assert table["rank"].to_list() == [1, 2, 3, 4, 5] * USERS
    assert table.join(LOG, on="item", how="anti").is_empty() and not table["user", "item"].is_duplicated().any()
    assert (np.diff(table["score"].to_numpy().reshape(USERS, 5)) <= 0).all()


def test_unsigned_ids_stay_numbers(scorer, table):
    assert scorer.recommend(LOG.cast({"item": pl.UInt32}), field="item", cutoff=CUTOFF, top=5).equals(table)


def test_it_knows_the_favourite_and_the_next_aisle(scorer, table):
    favourites = LOG.group_by("user").agg(pl.col("item").mode().min())
    assert len(table.join(favourites, on=["user", "item"])) > 0.9 * USERS

    wanted = BEFORE.group_by("user").agg(wanted=(pl.last("item") + 1) % AISLES)
    new = scorer.recommend(LOG, field="item", cutoff=CUTOFF, top=5, new=True).join(wanted, on="user")
    assert len(new) == 5 * USERS and new.join(BEFORE, on=["user", "item"]).is_empty()
    assert (new["item"] % AISLES == new["wanted"]).mean() > 0.8
    aisles = scorer.recommend(LOG, field="aisle", cutoff=CUTOFF, top=1).join(wanted, on="user")
    assert (aisles["aisle"] == "aisle " + aisles["wanted"].cast(pl.String)).mean() > 0.8


def test_events_at_or_after_the_cutoff_change_no_rank(scorer, table):
    future = LOG.filter(pl.col("time") >= CUTOFF)
    at_cutoff = future.with_columns(item=pl.col("item").reverse(), time=pl.lit(CUTOFF))
    unheard_of = future.head(20).with_columns(item=pl.col("item") + 50_000)
    for log in (BEFORE, pl.concat([BEFORE, at_cutoff, unheard_of])):
        assert scorer.recommend(log, field="item", cutoff=CUTOFF, top=5).equals(table)


def test_a_value_too_rare_for_a_token_is_shown_to_its_own_user_alone(folder, scorer):
    everything = scorer.recommend(LOG, pl.DataFrame({"user": [0, 1], "cutoff": CUTOFF}), field="item", top=10**6)
    assert everything.filter(item=77_777)["user"].to_list() == [0]
    assert everything.group_by("user").agg(pl.sum("score"))["score"].to_numpy() == pytest.approx(1, abs=1e-4)
    assert "77777" not in (folder / "run/pretrained/domain_tokenizer.json").read_text()


def test_lists_may_be_short_and_a_user_without_history_gets_the_popular_values(scorer, monkeypatch):
    monkeypatch.setattr(blocks, "_PART", 2)
    days = [3, 9, 1, 2, 3]
    cutoffs = [datetime.datetime(2024, 1, day) for day in days]
    examples = pl.DataFrame({"user": [7, 10**6, 5, 5, 3], "cutoff": cutoffs})
    table = scorer.recommend(LOG, examples, field="aisle", top=99, new=True)
    lists = table.partition_by("user", "cutoff", maintain_order=True)
    for rows, (user, cutoff) in zip(lists, examples.rows(), strict=True):
        had = set(LOG.filter(pl.col("time") < cutoff, user=user)["aisle"])
        assert rows.row(0)[:2] == (user, cutoff) and set(rows["aisle"]) == set(LOG["aisle"]) - had
        assert rows["caveat"].to_list() == [None if had else "no history"] * len(rows)
    shares = LOG["aisle"].value_counts(normalize=True).join(lists[1], on="aisle")
    np.testing.assert_allclose(shares["score"], shares["proportion"], atol=0.003)


@pytest.mark.parametrize(("user", "cutoff"), [(10**6, CUTOFF), (5, datetime.datetime(2023, 12, 1))])
def test_a_table_of_newcomers_alone_gets_the_popular_values(scorer, user, cutoff):
    table = scorer.recommend(LOG, pl.DataFrame({"user": [user, user + 1], "cutoff": cutoff}), field="item", top=3)
    assert table["caveat"].to_list() == ["no history"] * 6
    assert table["item"].is_in(LOG["item"].value_counts(sort=True)["item"].head(20).implode()).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"field": "price"}, "its type is number, and not category. Choose one of: item, aisle"),
        ({"field": "sku"}, "no field of this model. Choose one of: item, aisle"),
        ({"field": "item", "top": 0}, "Ask for 1 or more"),
    ],
)
def test_what_cannot_be_ranked_is_refused(scorer, options, message):
    with pytest.raises(jd.InputError, match=message):
        scorer.recommend(LOG, cutoff=CUTOFF, **options)


def test_a_model_without_a_catalogue_is_refused(scorer):
    older = dataclasses.replace(scorer, saved=dataclasses.replace(scorer.saved, catalogue=None))
    with pytest.raises(jd.InputError, match="Pre-train a new run"):
        older.recommend(LOG, field="item")


def test_the_report_judges_the_ranking(folder):
    ranking = json.loads((folder / "run/metrics.json").read_text())["ranking"]
    assert [each["field"] for each in ranking["fields"]] == ["item", "aisle"]
    groups = ranking["fields"][0]["groups"]
    assert (
        groups["all"]["events"] == groups["new"]["events"] + groups["repeats"]["events"] == 15 * (DAYS - 1)
    )  # half of 30 users
    assert groups["new"]["model"]["hit_rate"] > 2 * groups["new"]["popular"]["hit_rate"]
    assert groups["repeats"]["frequent"]["hit_rate"] > 0.9 > 0.2 > groups["repeats"]["popular"]["hit_rate"]
    assert f"NDCG at 10 is {groups['all']['model']['ndcg']:.4f} against" in ranking["verdict"]
    assert "user's own most frequent values" in ranking["verdict"]
    assert "New to the user" in (folder / "run/report.html").read_text()


def test_an_export_ranks_alike(folder, table, cli, tmp_path):
    pytest.importorskip("transformers")
    cli("export", folder / "run/pretrained", "--output", tmp_path / "export")
    exported = jd.load(tmp_path / "export").recommend(LOG, field="item", cutoff=CUTOFF, top=5)
    # Rounding may decide which value is the last of a blend's pool, and that moves the others' chances a little.
    assert np.isclose(exported["score"], table["score"], rtol=1e-3, atol=0).mean() > 0.99
    np.testing.assert_allclose(exported["score"], table["score"], rtol=0.05)
    assert (exported["item"] == table["item"]).mean() > 0.99
