import json

import numpy as np
import polars as pl
import pytest
import yaml
from sklearn.metrics import roc_auc_score

import jaxdomain as jd
from jaxdomain import storage

LABELS = np.arange(400) % 2


def write(folder, seed, noise, rows=slice(None), labels=LABELS, log="a"):
    scores = labels + np.random.default_rng(seed).normal(0, noise, 400)
    table = pl.DataFrame(
        {"user": np.arange(400) // 2, "cutoff": np.arange(400) % 2, "split": "test", "label": labels, "score": scores}
    )
    folder.mkdir()
    table.with_columns(pl.col("cutoff").cast(pl.Date))[rows].write_parquet(folder / "predictions.parquet")
    metrics = {"task": "binary", "classes": [0, 1], "split": "test", "metric": "auc"}
    metrics |= {"facts": {"Model": {}, "Data": {"Events": 5000}}, "splits": {"train": {"examples": 900}}}
    metrics["inputs"] = {"log": log, "examples": "e"}
    (folder / "metrics.json").write_text(json.dumps(metrics))
    keys = {"output": str(folder), "finetune": {"seed": seed, "mode": "full", "head": {"dropout": noise}}}
    (folder / "resolved.finetune.yaml").write_text(yaml.safe_dump(keys))
    return roc_auc_score(labels, scores)


def test_seeds_are_pooled_and_only_the_settings_that_differ_are_shown(tmp_path, cli):
    aucs = [write(tmp_path / str(seed), seed, noise) for seed, noise in enumerate((0.9, 0.5, 0.9))]
    first, second = jd.compare(*(tmp_path / name for name in "012")).to_dicts()
    assert (first["auc"], first["seed_sd"]) == pytest.approx((np.mean(aucs[::2]), np.std(aucs[::2], ddof=1)))
    assert 0 < second["low"] < second["difference"] == pytest.approx(aucs[1] - first["auc"]) and first["low"] is None
    assert list(first)[6:] == ["finetune.head.dropout"]
    assert cli("compare", tmp_path / "0", tmp_path / "1").out.splitlines()[-1].split()[1:] == ["0.9", "0.5"]


def test_runs_on_other_data_are_not_pooled(tmp_path):
    for name, seed, log in (("a", 0, "old"), ("b", 1, "new"), ("c", 2, "new"), ("d", 1, "new")):
        write(tmp_path / name, seed, 0.5, log=log)
    table = jd.compare(*(tmp_path / name for name in "abcd"))
    assert table["data.fingerprint.log"].to_list() == ["old", "new", "new"]
    assert table["seed_sd"].is_null().to_list() == [True, False, True]  # a seed that repeats is no further draw


def rewrite_metrics(folder, **changes):
    file = folder / "metrics.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_where_metrics_lack_the_fingerprints_the_prepared_data_has_them_or_nothing_is_pooled(tmp_path):
    runs = [tmp_path / name for name in "abcde"]
    for seed, (run, log) in enumerate(zip(runs, ["old", "old", "new", None, None], strict=True)):
        write(run, seed, 0.5)
        rewrite_metrics(run, inputs=None)
        if log is not None:
            with storage.write_folder(run / "prepared/events-0", "folder of events", log={"digest": log}):
                pass
            with storage.write_folder(run / "prepared/examples-0", "folder of examples", fingerprint="e"):
                pass
    table = jd.compare(*runs)
    assert table["data.fingerprint.log"].to_list() == ["old", "new", None, None]
    assert table["seed_sd"].is_null().to_list() == [False, True, True, True]


def test_a_backtest_is_not_said_to_differ_in_settings_that_it_lacks(tmp_path):
    run, backtest = tmp_path / "run", tmp_path / "backtest"
    for folder in (run, backtest):
        write(folder, 0, 0.5)
    (backtest / "resolved.finetune.yaml").unlink()
    rewrite_metrics(backtest, inputs=None, splits={"test": {"examples": 400}})
    assert jd.compare(run, backtest).columns[6:] == ["data.train"]


def test_of_a_join_only_the_key_that_differs_is_shown(tmp_path):
    for name in "ab":
        write(tmp_path / name, 0, 0.5)
        join = {"path": f"{name}.csv", "key": "item"}
        (tmp_path / name / "resolved.pretrain.yaml").write_text(yaml.safe_dump({"events": {"join": [join]}}))
    table = jd.compare(tmp_path / "a", tmp_path / "b")
    assert table[:, 6:].to_dict(as_series=False) == {"events.join.1.path": ["a.csv", "b.csv"]}


def test_runs_are_matched_by_their_examples(tmp_path, caplog):
    write(tmp_path / "all", 0, 0.9)
    write(tmp_path / "some", 0, 0.9000001, slice(300, 100, -1))
    assert jd.compare(tmp_path / "all", tmp_path / "some")["difference"][1] == 0 and "share only 200" in caplog.text
    write(tmp_path / "other", 0, 0.5, labels=1 - LABELS)
    for name, message in (("other", "different labels"), ("none", "finished run")):
        with pytest.raises(jd.InputError, match=message):
            jd.compare(tmp_path / "all", tmp_path / name)


def test_a_field_is_a_setting_whatever_its_name_and_weights_must_agree(tmp_path):
    runs = [tmp_path / name for name in "ab"]
    for seed, run in enumerate(runs):
        write(run, seed, 0.5)
    (runs[1] / "resolved.pretrain.yaml").write_text("events: {fields: {cluster: category}}")
    assert jd.compare(*runs)["events.fields.cluster"].to_list() == [None, "category"]
    pl.read_parquet(file := runs[1] / "predictions.parquet").with_columns(weight=LABELS + 1).write_parquet(file)
    with pytest.raises(jd.InputError, match="different weights"):
        jd.compare(*runs)


def test_what_a_run_takes_from_another_s_model_is_no_setting_of_its_own(tmp_path):
    own, reusing = runs = [tmp_path / name for name in "ab"]
    for run in runs:
        write(run, 0, 0.5)
    (own / "resolved.pretrain.yaml").write_text(
        "{pretrain: {max_steps: 9}, model: {preset: 24m, context: 64}, tokenizer: {num_bins: 4}}"
    )
    keys = yaml.safe_load((reusing / "resolved.finetune.yaml").read_text())
    keys["finetune"]["pretrained"], keys["model"] = str(own / "pretrained"), {"preset": "tiny", "context": 32}
    (reusing / "resolved.finetune.yaml").write_text(yaml.safe_dump(keys))
    assert jd.compare(*runs).columns[6:] == ["finetune.pretrained", "model.context"]
