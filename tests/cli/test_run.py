"""`run` on a finished folder: what is skipped, redone, moved aside or refused."""

import datetime
import json
import shutil

import numpy as np
import polars as pl
import pytest

import jaxdomain as jd
from jaxdomain.cli import main
from jaxdomain.config.run import RunConfig
from jaxdomain.saved import SavedModel, weights_digest
from tests.synthetic import make_events, make_labels, write_run

pytestmark = pytest.mark.slow

SHORT = dict(pretrain={"max_steps": 4}, finetune={"max_steps": 4})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    config = write_run(tmp_path_factory.mktemp("finished"), **SHORT)
    main(["run", str(config)])
    return config.parent / "run"


@pytest.fixture
def config(finished, tmp_path):
    """Of a copy of the finished run, which is `tmp_path / "run"`."""
    shutil.copytree(finished, tmp_path / "run")
    return write_run(tmp_path, **SHORT)


def contents(folder):
    """But for what is prepared, which names the copy's own files."""
    paths = (path for path in folder.rglob("*") if path.is_file() and "prepared" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def test_a_run_writes_its_results(finished):
    names = {"pretrained", "model", "checkpoints", "log.jsonl", "metrics.json", "report.html", "predictions.parquet"}
    assert names <= {path.name for path in finished.iterdir()}
    assert all((finished / "checkpoints" / stage / "4").is_dir() for stage in ("pretrain", "finetune"))
    predictions = pl.read_parquet(finished / "predictions.parquet")
    assert predictions.columns == ["card", "cutoff", "split", "label", "score"]
    assert predictions.drop("score").equals(make_labels().filter(pl.col("split") != "train")[predictions.columns[:4]])
    last = [json.loads(line) for line in (finished / "log.jsonl").read_text().splitlines()][3]
    assert {"eval_loss/amount", "eval_loss/@gap", "eval_objective/next_event", "eval_objective/forecast"} <= last.keys()
    metrics = json.loads((finished / "metrics.json").read_text())
    assert metrics["test"]["without_transformer"]["auc"] != metrics["test"]["auc"]
    assert metrics["facts"]["Data"]["Unseen values"] == "0.0% of 'kind', 0.0% of 'size'"


def test_a_run_that_is_to_score_the_other_class_is_fine_tuned_anew(config, tmp_path, cli):
    assert SavedModel.load(tmp_path / "run/model").config.target.positive == 1
    assert "pretrain: finished already" in cli("finetune", config, "--labels.positive", 0).err
    assert SavedModel.load(tmp_path / "run/model").config.target.positive == 0
    assert "finetune: finished already" in cli("finetune", config, "--labels.positive", 0).err


def test_a_run_whose_questions_give_way_to_labels_no_longer_lists_them(tmp_path):
    config = RunConfig.read(write_run(tmp_path))
    jd.run(config.replace(labels=None, questions={"first": config.labels}), "prepare")
    assert (tmp_path / "run/questions.json").exists()
    jd.run(config, "prepare")
    assert not (tmp_path / "run/questions.json").exists() and not (tmp_path / "run/index.html").exists()


def test_a_quick_run_says_what_it_is_and_leaves_the_full_one_alone(config, tmp_path, cli):
    full, quick = contents(tmp_path / "run"), tmp_path / "run/quick"
    printed = cli("run", config, "--quick").out
    assert "This is a quick run" in printed and f"{quick}/report.html" in printed
    assert "This is a quick run" in (quick / "report.html").read_text(encoding="utf-8")
    assert (quick / "model").exists() and not (quick / "pretrained").exists()
    shutil.rmtree(quick)
    assert contents(tmp_path / "run") == full


@pytest.mark.parametrize("stage", ["pretrain", "finetune"])
def test_the_resolved_config_warms_up_as_the_run_did(finished, stage):
    configs = map(RunConfig.read, (finished / f"resolved.{stage}.yaml", finished.parent / "config.yaml"))
    assert [getattr(config, stage).warmup_for(200) for config in configs] == [20, 20]


def test_predict_gives_the_scores_of_the_evaluation(cli, finished, tmp_path):
    tables = "--events", finished.parent / "events.parquet", "--examples", finished.parent / "labels.parquet"
    cli("predict", finished / "model", *tables, "--output", tmp_path / "scores.csv", "--strict")
    scores = pl.read_csv(tmp_path / "scores.csv").filter(make_labels()["split"] != "train")
    np.testing.assert_allclose(scores["score"], pl.read_parquet(finished / "predictions.parquet")["score"], atol=1e-5)
    assert json.loads((tmp_path / "scores.drift.json").read_text())["warnings"] == []


@pytest.mark.parametrize(
    ("change", "field"),
    [(pl.col("amount") * 100, "amount"), (pl.col("kind").replace("food", "FOOD"), "kind"), (pl.col("size"), None)],
    ids=["cents", "renamed", "alike"],
)
def test_a_later_month_warns_only_if_it_changed(cli, finished, tmp_path, change, field):
    make_events(seed=9).with_columns(change, pl.col("date") + datetime.timedelta(30)).write_parquet(
        tmp_path / "e.parquet"
    )
    command = "embed", finished / "model", "--events", tmp_path / "e.parquet", "--cutoff", "2024-04-01"
    errors = cli(*command, "--output", tmp_path / "out.parquet", "--strict", status=2 if field else 0).err
    assert (tmp_path / "out.parquet").exists() == (field is None)
    assert f"'{field}'" in errors if field else "warning" not in errors


def test_running_again_or_with_other_logging_changes_nothing(cli, config, finished):
    errors = cli("run", config, "--pretrain.logging-steps", 3, "--finetune.save-steps", 2).err
    assert errors.count("finished already") == 4
    assert contents(config.parent / "run") == contents(finished)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--model.hidden-size", 32], "model.hidden_size (was 16, now 32)"),
        (["--tokenizer.num-bins", 5], "the tokenizer"),
        (["--labels.delay", "2d"], "cutoffs"),
        ([], "the data"),
    ],
)
def test_a_change_that_makes_the_checkpoint_wrong_is_refused_and_loses_nothing(cli, config, finished, flags, named):
    if not flags:
        make_events()[1:].write_parquet(config.parent / "events.parquet")
    errors = cli("run", config, *flags, status=2).err
    assert named in errors and "another output" in errors
    assert contents(config.parent / "run") == contents(finished)


def test_a_change_to_fine_tuning_repeats_no_pre_training(cli, config, finished):
    run = config.parent / "run"
    make_labels().with_columns(label=1 - pl.col("label")).write_parquet(config.parent / "labels.parquet")
    errors = cli("finetune", config).err
    assert "pretrain: finished already" in errors and "starting anew, because this has changed: examples" in errors
    assert contents(run / "model.old-1") == contents(finished / "model") != contents(run / "model")
    assert (run / "report.old-1.html").exists() and not (run / "report.html").exists()


def test_more_pre_training_continues_and_retires_what_was_made_from_less(cli, config):
    run = config.parent / "run"
    assert "resuming from step 4" in cli("pretrain", config, "--pretrain.max-steps", 6).err
    assert not any((run / name).exists() for name in ("model", "metrics.json", "report.html", "predictions.parquet"))
    assert SavedModel.load(run / "pretrained").statistics["metrics"]["step"] == 6


def test_a_damaged_model_is_refused_and_then_made_again_from_its_checkpoint(cli, config, finished):
    model = config.parent / "run" / "model"
    weights = bytearray((model / "weights.safetensors").read_bytes())
    weights[-1] ^= 1
    (model / "weights.safetensors").write_bytes(weights)
    assert "damaged" in cli("embed", model, "--events", "e", "--output", config.parent / "out.csv", status=2).err
    assert "model.damaged-1" in cli("finetune", config).err
    assert SavedModel.load(model).digest() == SavedModel.load(finished / "model").digest()


def test_another_task_uses_the_frozen_model_and_is_judged_only_on_what_that_never_saw(cli, finished, tmp_path):
    finetune = {"pretrained": str(finished / "pretrained"), "mode": "frozen", "max_steps": 4}
    config = write_run(tmp_path, finetune=finetune, labels={"weight": "weight"})
    labels = make_labels().with_columns(label=np.arange(120) * 10.5 + 5000, weight=2.0)
    swapped = pl.col("split").replace({"train": "test", "test": "train"})
    labels.with_columns(swapped).write_parquet(tmp_path / "labels.parquet")
    assert "Remove finetune.pretrained" in cli("run", config, status=2).err
    assert not (tmp_path / "run" / "checkpoints").exists()

    clean = labels.filter(split="test")
    is_moved = pl.col("card") == labels.filter(split="train")["card"][0]
    moved = pl.when(is_moved).then(pl.lit("test")).otherwise("split")
    labels.with_columns(split=moved).write_parquet(tmp_path / "labels.parquet")
    cli("run", config)
    assert f"Left out 3 of the {len(clean) + 3} test examples" in (tmp_path / "run" / "report.html").read_text()
    judged = pl.read_parquet(tmp_path / "run" / "predictions.parquet").filter(split="test")
    assert judged["card"].to_list() == clean["card"].to_list()
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["finetune"]
    assert pl.read_parquet(tmp_path / "run" / "predictions.parquet")["score"].is_between(4500, 7000).all()
    models = (SavedModel.load(path) for path in (finished / "pretrained", tmp_path / "run" / "model"))
    assert len({weights_digest(model.params["transformer"]) for model in models}) == 1
