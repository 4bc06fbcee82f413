"""One model of two logs and a joined table, through its life: scores, reasons, a backtest and a refresh."""

import concurrent.futures
import csv
import dataclasses
import datetime
import json
import shutil

import jax
import numpy as np
import polars as pl
import pytest
import yaml
from polars.testing import assert_frame_equal

import jaxdomain as jd
from jaxdomain import storage
from tests.synthetic import SHAPE, START

pytestmark = pytest.mark.slow

USERS, CUTOFF = 900, datetime.datetime(2024, 3, 1)
PRODUCTS = pl.DataFrame({"product": range(60), "aisle": ["toys"] * 3 + ["food", "soap", "=1+1"] * 19})


def tables(seed=0):
    """The label is 1 if a user bought a toy and has called about a fault, or else if the feature `risk` is high."""
    rng = np.random.default_rng(seed)

    def events(count):
        return {
            "home": rng.integers(USERS, size=count),
            "time": np.datetime64(START) + rng.integers(80 * 86400, size=count).astype("m8[s]"),
        }

    purchases = pl.DataFrame(
        events(12_000) | {"product": rng.integers(60, size=12_000), "amount": rng.integers(1, 50, 12_000)}
    )
    calls = pl.DataFrame(events(2400) | {"topic": rng.choice(["fault", "bill"], 2400)})
    toy, fault = (
        np.isin(np.arange(USERS), each.filter(pl.col("time") < CUTOFF)["home"])
        for each in (purchases.filter(pl.col("product") < 3), calls.filter(topic="fault"))
    )
    risk = rng.random(USERS) < 0.1
    labels = {"home": range(USERS), "cutoff": CUTOFF, "label": toy & fault | risk, "risk": risk * 1.0}
    return (
        purchases,
        calls,
        pl.DataFrame(labels).with_columns(split=pl.Series(["train"] * 4 + ["valid", "test"])[np.arange(USERS) % 6]),
    )


def write(folder, purchases, calls, labels, products=PRODUCTS, **keys):
    paths = {}
    for name, table in dict(purchases=purchases, calls=calls, labels=labels, products=products).items():
        table.write_parquet(paths.setdefault(name, str(folder / f"{name}.parquet")))
    join, fields = [{"path": paths["products"], "key": "product"}], {"amount": "amount", "aisle": "category"}
    events = {
        "purchases": {"path": paths["purchases"], "time": "time", "join": join, "fields": fields},
        "calls": {"path": paths["calls"], "time": "time", "fields": {"topic": "category"}},
    }
    config = {
        "output": str(folder / "run"),
        "events": {"user": "home", "tables": events},
        "labels": {"path": paths["labels"], "use_features": ["risk"], "segments": ["calls.topic"]},
        "model": SHAPE | {"context": 16},
        "pretrain": {"max_steps": 5, "per_device_batch_size": 2},
        "finetune": {"max_steps": 2, "per_device_batch_size": 2, "head_first_steps": 200, "head": {"num_members": 2}},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config | keys, sort_keys=False))
    return jd.RunConfig.read(folder / "config.yaml")


PURCHASES, CALLS, LABELS = tables()
EVENTS, TEST = {"purchases": PURCHASES, "calls": CALLS}, LABELS.filter(split="test")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    jd.run(write(folder := tmp_path_factory.mktemp("living"), PURCHASES, CALLS, LABELS))
    (folder / "products.parquet").unlink()  # the model has what it needs of it
    return folder


@pytest.fixture(scope="module")
def scorer(folder):
    return jd.load(folder / "run/model")


def named(folder):
    return "--events", f"purchases={folder}/purchases.parquet", f"calls={folder}/calls.parquet"


def events_of(home):
    return [event | {"table": name} for name, table in EVENTS.items() for event in table.filter(home=home).to_dicts()]


def test_a_label_that_needs_both_logs_and_the_join_is_learned_and_a_backtest_repeats_the_figures(folder, tmp_path, cli):
    metrics = json.loads((folder / "run/metrics.json").read_text())
    assert metrics["test"]["auc"] > 0.98 and len(metrics["cases"]) == 3
    assert "Some scores and their reasons" in (folder / "run/report.html").read_text()
    cli("backtest", folder / "run/model", *named(folder), "--labels", folder / "labels.parquet", "--output", tmp_path)
    again = json.loads((tmp_path / "metrics.json").read_text())
    for key in ("auc", "auc_interval", "log_loss", "brier"):
        assert again["test"][key] == pytest.approx(metrics["test"][key], abs=1e-5)
    assert (
        again["warnings"] == again["drift"]["warnings"] == [] and "Trees" not in (tmp_path / "report.html").read_text()
    )
    assert again["outcome"] == "held" and again["own_test"]["auc"] == metrics["test"]["auc"]
    assert again["question"] == metrics["question"] == "Is the “label” of a user True?"
    assert {row["name"] for row in metrics["by_segment"]["calls.topic"]} == {"fault", "bill", "(missing)"}
    assert jd.compare(folder / "run", tmp_path)["data.train"].to_list() == ["600", None]
    with pytest.raises(jd.InputError, match="no column 'cutoff'"):
        jd.backtest(jd.load(folder / "run/model"), EVENTS, TEST.rename({"cutoff": "as_of"}))
    unmarked, predictions = jd.backtest(jd.load(folder / "run/model"), EVENTS, LABELS.drop("split"))
    assert predictions["home"].to_list() == TEST["home"].to_list()
    assert "Left out 750 of the 900 test examples" in unmarked["facts"]["Data"]["Notes"]


def test_without_labels_a_backtest_asks_the_models_rule_about_the_weeks_that_have_passed_since(scorer):
    """The model is made to claim a rule that it has not learned, and so falls."""
    rule = {"target": "any_event", "table": "calls", "every": "2w", "start": "2024-03-01", "where": {"topic": "bill"}}
    config = scorer.saved.config.replace(labels=jd.LabelsConfig(rule=rule, horizon="2w"))
    ruled = dataclasses.replace(scorer, saved=dataclasses.replace(scorer.saved, config=config))
    risks = LABELS.select("home", "risk")
    with pytest.raises(jd.InputError, match="no new cutoff"):
        jd.backtest(ruled, EVENTS, features=risks)

    def continued(old, new):
        new = new.with_columns(pl.col("time") + datetime.timedelta(80))
        return pl.concat([old, new.filter(pl.col("time") < datetime.datetime(2024, 4, 20))])

    events = {name: continued(EVENTS[name], new) for name, new in zip(EVENTS, tables(seed=1), strict=False)}
    metrics, predictions = jd.backtest(ruled, events, features=risks)
    (cutoff,) = predictions["cutoff"].unique()
    assert cutoff == datetime.datetime(2024, 3, 29)
    called = events["calls"].filter(pl.col("time").is_between(cutoff, datetime.datetime(2024, 4, 12)), topic="bill")
    assert set(predictions.filter(label=1)["home"]) == set(called["home"])
    assert metrics["outcome"] == "fell" and "init_from" in metrics["verdict"]


def test_a_backtest_replaces_nothing_but_an_earlier_one_and_that_whole(folder, tmp_path, cli, monkeypatch):
    def backtest(output, labels=folder / "labels.parquet", status=0):
        flags = "--labels", labels, "--output", output
        return cli("backtest", folder / "run/model", *named(folder), *flags, status=status).err

    def contents(output):
        return {name: (output / name).read_bytes() for name in storage.list_files(output)}

    (report := tmp_path / "report").mkdir()
    for name in ("predictions.parquet", "metrics.json"):
        shutil.copy(folder / "run" / name, report)
    assert "is a run" in backtest(folder / "run", status=2)
    assert "holds a saved model" in backtest(folder / "run/pretrained", status=2)
    assert "not a backtest's" in backtest(report, status=2)
    rest = "--cutoff", "2024-03-01", "--output", folder / "run/predictions.parquet"
    assert "belongs to the report" in cli("embed", folder / "run/model", *named(folder), *rest, status=2).err

    def full_disk(_):
        raise OSError(28, "No space left on device")

    backtest(output := tmp_path / "backtest")
    before = contents(output)
    TEST[:90].write_parquet(tmp_path / "fewer.parquet")
    with monkeypatch.context() as patch:
        patch.setattr("jaxdomain.judging.reports.render_report", full_disk)
        assert "No space" in backtest(output, tmp_path / "fewer.parquet", status=1)
    assert contents(output) == before
    backtest(output, tmp_path / "fewer.parquet")
    assert pl.read_parquet(output / "predictions.parquet").height == 90


def test_a_newer_table_can_take_the_place_of_the_joined_one(folder, scorer, tmp_path, cli):
    PRODUCTS.with_columns(aisle=pl.lit("food")).write_csv(tmp_path / "new.csv")
    rest = "--examples", folder / "labels.parquet", "--output", tmp_path / "p.parquet"
    cli("predict", *named(folder), f"products={tmp_path}/new.csv", folder / "run/model", *rest)
    has_toys = LABELS["label"] & (LABELS["risk"] == 0)
    assert pl.read_parquet(tmp_path / "p.parquet")["score"].filter(has_toys).mean() < 0.3
    assert scorer.predict(EVENTS, LABELS)["score"].filter(has_toys).mean() > 0.7
    assert "calls=FILE" in cli("predict", folder / "run/model", *named(folder)[:2], *rest, status=2).err


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_score_one_is_predict_in_any_thread_and_compiles_once(folder, scorer, tmp_path, framework):
    examples = pl.concat([TEST[:12], TEST[:1].with_columns(home=pl.lit(-1, pl.Int64))])
    expected = scorer.predict(EVENTS, examples)["score"]
    if framework == "torch":
        pytest.importorskip("torch")
        scorer = jd.load(jd.export_to_torch(folder / "run/model", tmp_path / "export").path)

    def score(row):
        return scorer.score_one(events_of(row["home"]), "2024-03-01", {"risk": row["risk"]})["score"]

    scorer.score_one([], "2024-03-01", {"risk": None})
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(score, examples.to_dicts())), expected, atol=1e-5)
    with jax.no_tracing():
        score(examples.row(3, named=True))


def test_score_one_takes_none_as_missing_and_refuses_what_predict_does(scorer):
    events = [event | {"amount": None} if "amount" in event else event for event in events_of(5)]
    missing = EVENTS | {"purchases": PURCHASES.with_columns(amount=None)}
    found = scorer.score_one(events, CUTOFF, {"risk": 0}, reasons=1)
    expected = scorer.predict(missing, TEST[:1].with_columns(risk=0), reasons=1, accept=["purchases.amount"]).row(
        0, named=True
    )
    assert found["score"] == pytest.approx(expected["score"], abs=1e-5) and found["reason_1"] == expected["reason_1"]
    for arguments, message in (
        ((events, CUTOFF), "needs the features risk"),
        ((events + events_of(11), CUTOFF, {"risk": 0}), "several users"),
        (([{"table": "calls", "time": "soon", "topic": None}], CUTOFF, {"risk": 0}), "is not a time"),
        (([*events, {"table": "purchases", "aisle": "food"}], CUTOFF, {"risk": 0}), "joined column 'aisle'"),
        ((events, CUTOFF, [0]), "as a dict"),
        (([{"table": "logins"}], CUTOFF, {"risk": 0}), "purchases, calls"),
    ):
        with pytest.raises(jd.InputError, match=message):
            scorer.score_one(*arguments)


def test_the_first_reason_names_the_cause_and_its_effect_is_that_of_removing_it(folder, scorer, tmp_path, cli):
    table = scorer.predict(EVENTS, LABELS, reasons=2).with_columns(LABELS["label", "risk"])
    assert_frame_equal(table[:, :3], scorer.predict(EVENTS, LABELS), abs_tol=1e-6)
    toys = PURCHASES.filter(pl.col("product") < 3, pl.col("time") < CUTOFF)["home"]
    by_one_event = table.filter("label", pl.col("home").is_in(toys.filter(toys.is_unique()).implode()), risk=0)
    assert by_one_event["reason_1"].str.contains("toys|fault").mean() > 0.8  # two toys would hide each other
    by_risk = table.filter(scorer.predict(EVENTS, LABELS.with_columns(risk=0))["score"] < 0.2, risk=1)
    assert (by_risk["reason_1"] == "risk is 1").mean() > 0.9 and by_risk["effect_1"].median() > 0.5

    case = table.filter(pl.col("reason_1").str.contains("^event of .*toys")).row(0, named=True)
    others = [event for event in events_of(case["home"]) if str(event["time"]) not in case["reason_1"]]
    without = scorer.score_one(others, CUTOFF, {"risk": case["risk"]})["score"]
    assert case["effect_1"] == pytest.approx(case["score"] - without, abs=1e-5)

    rest = "--examples", folder / "labels.parquet", "--output", tmp_path / "p.csv", "--reasons", 2
    cli("predict", folder / "run/model", *named(folder), *rest)
    assert [row["reason_1"] for row in csv.DictReader((tmp_path / "p.csv").open())] == table["reason_1"].to_list()


def test_init_from_keeps_ids_and_weights_takes_in_new_values_and_leaves_the_old_run_alone(folder, scorer, tmp_path):
    shutil.copytree(folder / "run", old := tmp_path / "old")
    pretrained = jd.load(old / "pretrained")
    pretrained.saved.statistics.update(objectives={"own": "Own()"})
    pretrained.save(old / "pretrained")
    before = {name: (old / name).read_bytes() for name in storage.list_files(old)}
    purchases, calls, labels = tables(seed=1)
    products = PRODUCTS.with_columns(pl.col("aisle").replace("soap", "garden"))
    valid_as_test = labels.with_columns(pl.col("split").replace({"valid": "test", "test": "valid"}))
    with pytest.raises(jd.InputError, match="150 of the 150 test examples, the model of init_from has learned"):
        jd.run(write(tmp_path, purchases, calls, valid_as_test, products, init_from=str(old)))
    config = write(tmp_path, purchases, calls, labels.filter(pl.col("home") >= 60), products, init_from=str(old))
    brief = config.finetune.replace(head_first_steps=0, learning_rate=1e-9, head_learning_rate=1e-9)
    metrics = jd.run(config := config.replace(finetune=brief, pretrain=config.pretrain.replace(learning_rate=1e-9)))

    new = jd.load(tmp_path / "run/model")
    assert new.tokenizer.tokens == (*scorer.tokenizer.tokens, "[purchases.aisle=garden]")
    assert "Own objectives" not in metrics["facts"]["Model"]
    garden = {"purchases": purchases.with_columns(aisle=pl.lit("garden")), "calls": calls}
    embeddings = [each.embed(garden, TEST, accept=["purchases.aisle"])["embedding"] for each in (new, scorer)]
    np.testing.assert_allclose(*(each.to_numpy() for each in embeddings), atol=1e-3)
    assert metrics["test"]["auc"] > 0.95 and metrics["splits"]["test"]["examples"] == 140
    with pytest.raises(jd.InputError, match="10 of the 10 test examples"):  # only the earlier model chose on them
        jd.backtest(new, EVENTS, valid_as_test[:60])
    assert before == {name: (old / name).read_bytes() for name in storage.list_files(old)}
    for changes, message in (
        ({"output": f"{old}/model"}, "one of the inputs"),
        ({"init_from": str(tmp_path / "none")}, "no finished model"),
    ):
        with pytest.raises(jd.InputError, match=message):
            jd.run(config.replace(**changes))
