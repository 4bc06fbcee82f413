"""Models at work on single events, and a pre-trained one with no labels, from the command line to the export."""

import datetime
import json

import numpy as np
import polars as pl
import pytest
import yaml

import jaxdomain as jd
from jaxdomain.scoring import blocks
from tests.synthetic import HEAD, SHAPE

pytestmark = pytest.mark.slow


def make_log(num_users=120):
    """Each card keeps to one shop and its own pace, but a tenth of the rows, the positives, are of another shop."""
    rng = np.random.default_rng(0)
    cards = rng.permutation(np.repeat(np.arange(num_users), np.where(np.arange(num_users) % 2, 60, 12)))
    odd = rng.random(len(cards)) < 0.1
    return pl.DataFrame(
        {
            "tx": rng.permutation(len(cards)),
            "card": cards,
            "day": np.datetime64("2024-01-01") + rng.integers(40, size=len(cards)),
            "amount": (1 + rng.random(len(cards))).round(2) * np.where(cards % 3, 10, -10),
            "shop": np.array(list("abcdef"))[(cards // 6 + odd * rng.integers(1, 6, len(cards))) % 6],
            "fraud": pl.Series(odd).scatter(np.arange(0, len(cards), 7), None),
        }
    )


LOG = make_log()


def run(folder, log_name, **sections):
    events = dict(path=str(folder / log_name), user="card", time="day", id="tx")
    config = dict(
        output=str(folder / "run"),
        events=events | {"fields": {"amount": "amount", "shop": "category"}},
        model=SHAPE | {"context": 16},
        pretrain=dict(max_steps=250, per_device_batch_size=4, learning_rate=1e-2, eval_share=0.2),
    )
    (folder / "config.yaml").write_text(yaml.safe_dump(config | sections, sort_keys=False))
    return jd.run(jd.RunConfig.read(folder / "config.yaml"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run without labels on other cards, which pools days into visits, and one that tunes its model on events."""
    folder = tmp_path_factory.mktemp("events")
    LOG.write_parquet(folder / "log.parquet")
    LOG.with_columns(pl.col("card") + 1000).write_parquet(folder / "others.parquet")
    run(folder, "others.parquet", model=SHAPE | {"context": 16, "visit": "1d"})
    finetune = dict(pretrained=str(folder / "run/pretrained"), mode="frozen", max_steps=60, head=HEAD)
    run(folder, "log.parquet", output=str(folder / "tuned"), labels={"column": "fraud"}, finetune=finetune)
    return folder


@pytest.fixture(scope="module", params=["score", "surprise"])
def measure(request, folder):
    """From a log to each event's number, by its id."""
    scorer = jd.load(folder / ("tuned/model" if request.param == "score" else "run/pretrained"))
    ask = scorer.predict if request.param == "score" else scorer.surprise
    return lambda log, **options: dict(ask(log, **options).select("tx", request.param).iter_rows())


def test_the_label_is_learned_and_surprise_finds_it_unaided(measure):
    known, found = LOG.drop_nulls().filter(pl.col("card") % 2 == 1), measure(LOG)
    values = known.group_by("fraud").agg("tx").sort("fraud")["tx"]
    usual, odd = (np.array([found[tx] for tx in ids]) for ids in values)
    assert (odd[:, None] > usual[None]).mean() > 0.8


def test_an_events_number_depends_on_its_own_fields_and_earlier_rows_alone(measure, monkeypatch):
    own = LOG.filter(card=1).sort("day", maintain_order=True)
    place = 30 + (own["day"] == own["day"].shift(-1))[30:].arg_true()[0]  # the next row has the same time
    tx, everyone = own["tx"][place], measure(LOG)
    monkeypatch.setattr(blocks, "_BLOCK", 16)
    alone = measure(own[: place + 1].drop("fraud"))
    assert alone == pytest.approx({key: everyone[key] for key in alone}, abs=1e-4)
    assert measure(own, since=own["day"][place])[tx] == pytest.approx(everyone[tx], abs=1e-4)
    changed = measure(own.with_columns(shop=own["shop"].clone().scatter(place, "f")))
    assert changed[tx] != pytest.approx(everyone[tx], abs=1e-3)


def test_predict_gives_a_row_for_each_event_as_the_run_and_the_export_do(folder, cli):
    cli("predict", folder / "tuned/model", "--events", folder / "log.parquet", "--output", folder / "scores.parquet")
    scores, held = (pl.read_parquet(folder / name) for name in ("scores.parquet", "tuned/predictions.parquet"))
    assert scores.drop("score").equals(LOG.select("tx", "card", "day"))
    assert held.columns == ["tx", "card", "day", "split", "label", "score"]
    np.testing.assert_allclose(
        held["score"], held.select("tx").join(scores, "tx", maintain_order="left")["score"], atol=1e-5
    )
    assert json.loads((folder / "scores.drift.json").read_text())["warnings"] == []
    pytest.importorskip("torch")
    jd.export_to_torch(folder / "tuned/model", folder / "export")
    scorer = jd.load(folder / "export")
    np.testing.assert_allclose(scorer.predict(LOG)["score"], scores["score"], atol=1e-4)
    scorer.saved.statistics["columns"] = {"split": "fold", "weight": "w"}
    log = LOG.join(held.select("tx", fold="split"), "tx", how="left", maintain_order="left")
    log = log.with_columns(pl.col("fold").fill_null("train"), w=2)
    weights = [float(row["weights"]) for row in scorer.dataset(log, split="train")]
    assert weights == [2] * log.filter(fold="train")["fraud"].count()


def test_one_users_newest_event_is_scored_explained_and_backtested(folder):
    scorer, own = jd.load(folder / "tuned/model"), LOG.filter(card=1)
    table = scorer.predict(LOG, reasons=1).with_columns(LOG["fraud"])
    expected = table.filter(card=1).sort("day", maintain_order=True)["score"][-1]
    assert scorer.score_one(own.drop("tx", "fraud").to_dicts())["score"] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(jd.InputError, match="newest event"):
        scorer.score_one([])
    found = table.filter("fraud", pl.col("score") > pl.col("score").quantile(0.9))
    assert found["reason_1"].str.contains("shop").mean() > 0.9 and (found["effect_1"] > 0).mean() > 0.9
    judged = jd.backtest(scorer, LOG)[1]
    assert judged["tx"].equals(pl.read_parquet(folder / "tuned/predictions.parquet").filter(split="test")["tx"])


def test_forecasts_know_each_users_pace_and_sign(folder, cli):
    flags = "--events", folder / "log.parquet", "--cutoff", "2024-01-25", "--output"
    cli("forecast", folder / "run/pretrained", *flags, folder / "forecasts.parquet")
    table = pl.read_parquet(folder / "forecasts.parquet")
    assert table.columns == ["card", "cutoff", "horizon", "p_any", "count", "amount"]
    week = table.filter(horizon=datetime.timedelta(days=7))
    assert len(week) == 120 and (week["p_any"] <= week["count"]).all()
    slow, fast = (week.filter(pl.col("card") % 2 == odd)["count"].mean() for odd in (0, 1))
    assert fast == pytest.approx(60 * 7 / 40, rel=0.25) and slow < fast / 2
    each = (week["amount"] / week["count"]).to_numpy() * np.where(week["card"] % 3, 1, -1)
    assert np.median(each) == pytest.approx(15, rel=0.25) and (each > 0).mean() > 0.9
    cli("forecast", folder / "run/pretrained", *flags, folder / "forecasts.csv")
    assert ",P7D," in (folder / "forecasts.csv").read_text()


def test_a_run_without_labels_ends_with_a_report(folder):
    metrics = json.loads((folder / "run/metrics.json").read_text())
    assert metrics["outcome"] == "win" and metrics["users"] == 24
    assert {row["name"] for row in metrics["field_loss"]} == {"@gap", "amount", "shop"}
    run(folder, "others.parquet", model=SHAPE | {"context": 16, "visit": "1d"})
    assert not list((folder / "run").glob("*.old-*"))
    page = (folder / "run/report.html").read_text()
    assert "Last period" in page and "Loss per field" in page and "Chance of any event in 3 days" in page


@pytest.mark.parametrize(
    ("command", "model", "flags", "remedy"),
    [
        ("surprise", "tuned/model", (), "Give the run's `pretrained`"),
        ("forecast", "run/pretrained", (), "Give --cutoff"),
        ("predict", "tuned/model", ("--cutoff", "2024-01-05"), "`since` takes those"),
        ("embed", "run/pretrained", ("--since", "2024-01-05"), "Give this one a `cutoff`"),
    ],
)
def test_the_wrong_question_gets_its_remedy(folder, cli, command, model, flags, remedy):
    files = "--events", folder / "log.parquet", "--output", folder / "no.csv"
    assert remedy in cli(command, folder / model, *files, *flags, status=2).err


@pytest.mark.parametrize(
    ("command", "model", "flags"),
    [
        ("predict", "tuned/model", ()),
        ("embed", "run/pretrained", ()),
        ("surprise", "run/pretrained", ()),
        ("forecast", "run/pretrained", ("--cutoff", "2024-02-01")),
    ],
)
def test_every_command_refuses_cents_and_leaves_its_earlier_output(folder, tmp_path, cli, command, model, flags):
    LOG.with_columns(pl.col("amount") * 100).write_parquet(tmp_path / "cents.parquet")
    outputs = tmp_path / "out"
    line = command, folder / model, *flags, "--output", outputs / "rows.csv", "--events"

    def written():
        return {path.name: path.read_bytes() for path in outputs.iterdir()}

    assert "--accept=amount" in cli(*line, tmp_path / "cents.parquet", status=2).err
    assert list(written()) == ["rows.drift.json"]
    cli(*line, folder / "log.parquet")
    earlier = written()
    cli(*line, tmp_path / "cents.parquet", status=2)
    assert written() == earlier
    cli(*line, tmp_path / "cents.parquet", "--accept=amount")
    assert written()["rows.csv"] != earlier["rows.csv"]


def test_strict_also_refuses_a_mere_shift(folder, tmp_path, cli):
    LOG.with_columns(pl.col("amount") * 1.4).write_parquet(tmp_path / "dearer.parquet")
    line = "predict", folder / "tuned/model", "--events", tmp_path / "dearer.parquet", "--output", tmp_path / "out.csv"
    assert "Field 'amount'" in cli(*line, "--strict", status=2).err
    assert not (tmp_path / "out.csv").exists()
    assert "warning: Field 'amount'" in cli(*line).err


def test_a_model_without_the_objective_is_refused(folder):
    scorer = jd.load(folder / "run/pretrained")
    del scorer.saved.params["objectives_forecast"]
    with pytest.raises(jd.InputError, match=r"pretrain\.objectives\.forecast: 1"):
        scorer.forecast(LOG, cutoff="2024-01-25")
