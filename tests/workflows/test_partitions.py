"""A run and a scoring job on many small partitions, here and on Ray."""

import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import jaxdomain as jd
from jaxdomain import storage, training
from jaxdomain.config.questions import UNNAMED
from jaxdomain.config.settings import Settings
from jaxdomain.data.store import encode_log
from jaxdomain.labels import read_examples
from jaxdomain.saved import SavedModel
from jaxdomain.scoring import blocks, jobs
from jaxdomain.workflows import prepare
from tests.synthetic import make_events, make_labels, write_run

SMALL = {"events": 200, "examples": 40}
EVENTS, LABELS = make_events(150).sample(fraction=1, shuffle=True, seed=0), make_labels(160)


def write(folder, **changes):
    config = write_run(folder, partitions=SMALL, events={"path": str(folder / "log")}, **changes)
    (folder / "log").mkdir()
    for number, part in enumerate(EVENTS.iter_slices(500)):
        part.write_parquet(folder / f"log/{number}.parquet")
    LABELS.write_parquet(folder / "labels.parquet")
    return jd.RunConfig.read(config)


def prepared(config):
    spec, results = prepare.RunSpec.of(config, Settings()), prepare.StageResults(storage.as_path(config.output))
    return prepare.Prepared(spec, results, prepare.prepare(spec, results, needs_valid=True))


def test_partitions_hold_each_example_once_with_its_users_events_and_features(tmp_path):
    stored = prepared(write(tmp_path, finetune={"summaries": True}))
    question = stored.question(UNNAMED)
    first, *_ = datasets = list(question.datasets())
    assert len(datasets) > 4 and len(stored.log.partitions) > 6 and all(map(len, map(first.indices, ("valid", "test"))))
    order = np.argsort(np.concatenate([question.examples.places(number) for number in range(len(datasets))]))
    log = jd.read_events(EVENTS, stored.log.schema)
    examples = read_examples(LABELS, log)
    assert_frame_equal(pl.concat(each.examples.keys for each in datasets)[order], examples.keys)
    assert_frame_equal(
        pl.concat(each.raw_features for each in datasets)[order], first.featurizer.compute(log, examples)
    )
    assert stored.tokenizer == jd.DomainTokenizer.fit(
        log, log.schema, holdout=examples, config=stored.spec.config.tokenizer
    )


def test_a_partition_is_loaded_with_the_tokens_that_were_prepared(tmp_path, monkeypatch):
    stored = prepared(write(tmp_path))
    with monkeypatch.context() as patch:
        patch.delattr(jd.DomainTokenizer, "encode_shard")
        corpora = [*stored.corpora, *(dataset.corpus for dataset in stored.question(UNNAMED).datasets())]
    assert len(corpora) > 10
    for corpus in corpora:
        np.testing.assert_equal(vars(corpus.histories), vars(encode_log(corpus.log, stored.tokenizer)))


def test_the_files_are_read_again_only_if_their_listing_has_changed(tmp_path, caplog):
    config, file = write(tmp_path), tmp_path / "log/0.parquet"
    before, stat, content = prepared(config).contents, file.stat(), file.read_bytes()
    file.write_bytes(bytes(len(content)))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prepared(config).contents == before

    os.utime(file)
    with pytest.raises(jd.InputError, match="not a complete Parquet file"):
        prepared(config)
    shutil.rmtree(tmp_path / "log")
    LABELS[3:].write_parquet(tmp_path / "labels.parquet")
    with caplog.at_level("INFO"):
        after = prepared(config).contents
    assert "goes on with what it prepared" in caplog.text
    assert after["events"] == before["events"] and after["examples"] != before["examples"]
    in_use = {after["events"], *after["examples"].values(), *after["histories"].values()}
    assert set(os.listdir(tmp_path / "run/prepared")) == in_use
    with pytest.raises(jd.InputError, match="does not exist"):
        prepared(config.replace(events=config.events.replace(path=str(tmp_path / "lgo"))))


def test_a_damaged_partition_is_refused(tmp_path):
    stored = prepared(write(tmp_path))
    (path,) = tmp_path.glob("run/prepared/events-*/events-00003.parquet")
    path.write_bytes(path.read_bytes().replace(b"fuel", b"fool"))
    with pytest.raises(jd.InputError, match="does not match its checksum"):
        list(stored.log.shards())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run whose files were deleted after `prepare`, and then put back."""
    config = write(
        folder := tmp_path_factory.mktemp("partitions"), pretrain={"max_steps": 50}, finetune={"max_steps": 16}
    )
    jd.run(config, "prepare")
    for name in ("log", "labels.parquet"):
        (folder / name).rename(folder / f"{name}.away")
    jd.run(config)
    for name in ("log", "labels.parquet"):
        (folder / f"{name}.away").rename(folder / name)
    return folder


@pytest.mark.slow
def test_all_examples_are_scored_and_the_report_says_that_it_is_on_a_sample(finished):
    held, scorer = LABELS.filter(pl.col("split") != "train"), jd.load(finished / "run/model")
    predictions = pl.read_parquet(finished / "run/predictions.parquet")
    assert_frame_equal(
        predictions.drop("split", "label"), scorer.predict(EVENTS, held).drop("caveat", strict=False), abs_tol=1e-5
    )
    metrics, test = json.loads((finished / "run/metrics.json").read_text()), predictions.filter(split="test")
    assert metrics["splits"]["test"]["examples"] < metrics["all"]["test"]["examples"] == len(test)
    assert metrics["all"]["test"]["brier"] == pytest.approx(((test["score"] - test["label"]) ** 2).mean())
    assert f"of {len(test)} test examples" in (finished / "run/report.html").read_text()
    assert len(scorer.saved.seen.events.users) == 150


@pytest.mark.slow
@pytest.mark.parametrize(("make_stage", "key"), [(jd.pretraining, "pretrain"), (jd.finetuning, "finetune")])
def test_a_worker_process_makes_the_batches_that_the_loop_would(finished, make_stage, key):
    def batches(workers):
        config = jd.RunConfig.read(finished / "config.yaml", {key: {"dataloader_num_workers": workers}})
        return list(make_stage(config).batches())

    jax.tree.map(np.testing.assert_array_equal, batches(1), batches(0))


@pytest.mark.slow
def test_a_stopped_run_resumes_bit_for_bit(finished, tmp_path, monkeypatch):
    config = jd.RunConfig.read(finished / "config.yaml", {"output": str(tmp_path)})
    train = training.train

    def stop(record):
        if (record["stage"], record["step"]) in stops:
            stops.remove((record["stage"], record["step"]))
            raise KeyboardInterrupt

    stops = [("pretrain", 22), ("finetune", 9)]
    monkeypatch.setattr(
        training, "train", lambda *arguments, **options: train(*arguments, **options | {"callback": stop})
    )
    while stops:
        with pytest.raises(KeyboardInterrupt):
            jd.run(config, "finetune")
    jd.run(config, "finetune")
    assert SavedModel.load(tmp_path / "model").digest() == SavedModel.load(finished / "run/model").digest()


@pytest.mark.slow
def test_a_stopped_scoring_job_keeps_its_files_and_other_inputs_do_not_mix_with_them(
    finished, tmp_path, monkeypatch, cli
):
    monkeypatch.setattr(blocks, "_PART", 100)
    command = "predict", finished / "run/model", "--events", finished / "log", "--output", f"{tmp_path}/scores/"
    cli(*command, "--examples", finished / "labels.parquet")
    *kept, lost = sorted((tmp_path / "scores").iterdir())
    lost.unlink()
    written, write_table = [], jobs.write_table
    monkeypatch.setattr(jobs, "write_table", lambda table, path: written.append(path.name) or write_table(table, path))
    cli(*command, "--examples", finished / "labels.parquet")
    assert len(kept) > 2 and written == [lost.name]
    expected = jd.load(finished / "run/model").predict(EVENTS, LABELS)
    assert_frame_equal(pl.read_parquet(tmp_path / "scores"), expected, check_row_order=False, abs_tol=1e-5)

    LABELS[:9].write_parquet(tmp_path / "few.parquet")
    assert "scores.old-1" in cli(*command, "--examples", tmp_path / "few.parquet").err
    assert len(pl.read_parquet(tmp_path / "scores")) == 9
    (tmp_path / "scores/notes.txt").touch()
    assert "not scores" in cli(*command, "--examples", tmp_path / "few.parquet", status=2).err


@pytest.mark.slow
def test_two_ray_nodes_give_what_one_process_does_even_if_one_is_killed(finished, tmp_path, pytestconfig):
    pytest.importorskip("ray")
    # Ray looks up cloud metadata as it starts, so it gets a network that has only the loopback device.
    isolated = "unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", sys.executable
    if not shutil.which("unshare") or subprocess.run([*isolated, "-c", ""], capture_output=True).returncode:
        pytest.skip("a network namespace cannot be made here")
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "JAX_PLATFORMS": "cpu"}
    command = *isolated, "-m", "tests.workflows.on_ray", finished, tmp_path
    subprocess.run(command, cwd=pytestconfig.rootpath, env=os.environ | settings, check=True, timeout=900)

    def sealed(run):
        folders = [*sorted((run / "prepared").iterdir()), run / "tokens"]
        return [json.loads((folder / "manifest.json").read_text()) for folder in folders]

    assert len(sealed(tmp_path / "run")) == 5 and sealed(tmp_path / "run") == sealed(finished / "run")
    expected = jd.load(finished / "run/model").predict(EVENTS, LABELS)
    assert_frame_equal(pl.read_parquet(tmp_path / "scores.parquet"), expected, abs_tol=1e-5)
