import json

import numpy as np
import polars as pl
import pytest
import yaml
from sklearn.metrics import roc_auc_score

import jaxdomain as jd

LABELS = np.arange(400) % 2


def write(folder, seed, noise, rows=slice(None), labels=LABELS, events=5000):
    scores = labels + np.random.default_rng(seed).normal(0, noise, 400)
    table = pl.DataFrame(
        {"user": np.arange(400) // 2, "cutoff": np.arange(400) % 2, "split": "test", "label": labels, "score": scores}
    )
    folder.mkdir()
    table.with_columns(pl.col("cutoff").cast(pl.Date))[rows].write_parquet(folder / "predictions.parquet")
    metrics = {"task": "binary", "classes": [0, 1], "split": "test", "metric": "auc"}
    metrics |= {"facts": {"Model": {}, "Data": {"Events": events}}, "splits": {"test": {"examples": 400}}}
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
    for name, seed, events in (("a", 0, 5000), ("b", 1, 6000), ("c", 2, 6000), ("d", 1, 6000)):
        write(tmp_path / name, seed, 0.5, events=events)
    table = jd.compare(*(tmp_path / name for name in "abcd"))
    assert table["data.events"].to_list() == ["5000", "6000", "6000"]
    assert table["seed_sd"].is_null().to_list() == [True, False, True]  # a seed that repeats is no further draw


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
