"""What a release stored must open in every later one. formats/N is a run on a made-up log, written in format N.

Its folders with a config.yaml hold more runs, each with the scores that its release gave at the run's end. One that
was stopped also has the whole log, and perhaps the model, that the release made of it. `summaries` holds the derived
features of a log of four years.
"""

import json
import os
import pathlib
import shutil

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import jaxdomain as jd
from jaxdomain import storage
from jaxdomain.config.questions import UNNAMED
from jaxdomain.config.settings import Settings
from jaxdomain.config.tables import Parsing
from jaxdomain.data import encode_log, open_store
from jaxdomain.errors import ChangedError
from jaxdomain.features.derived import derive
from jaxdomain.features.plan import SummaryPlan
from jaxdomain.labels import read_examples
from jaxdomain.schema import Schema
from jaxdomain.versions import upgrade_progress
from jaxdomain.workflows import fingerprints
from jaxdomain.workflows.prepare import prepare
from jaxdomain.workflows.results import StageResults
from jaxdomain.workflows.run_data import Prepared
from jaxdomain.workflows.spec import RunSpec

FORMATS = sorted((pathlib.Path(__file__).parent / "formats").iterdir())
INPUTS_CHANGED_AT = 1_700_000_000
"""The time of change that the inputs had when the runs were prepared from them, and which git does not keep."""


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def test_the_current_format_has_a_stored_run():
    assert str(storage.FORMAT_VERSION) in [path.name for path in FORMATS]


def test_the_token_store_holds_what_its_tokenizer_gives(stored):
    tokenizer = jd.DomainTokenizer.load("run/tokens")
    expected = encode_log(jd.read_events("events.parquet", tokenizer.schema), tokenizer)
    np.testing.assert_equal(vars(open_store(pathlib.Path("run/tokens"))), vars(expected))


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["run/model", "export"])
def test_the_model_gives_the_scores_that_it_gave(stored, folder):
    if folder == "export":
        pytest.importorskip("transformers")
    scores = jd.load(folder).predict("events.parquet", "labels.parquet")["score"]
    np.testing.assert_allclose(scores, pl.read_parquet("scores.parquet")["score"], atol=1e-5)


@pytest.mark.slow
def test_the_checkpoint_resumes(stored):
    before = pathlib.Path("run/log.jsonl").read_text().splitlines()[:2]
    jd.run(jd.RunConfig.read("config.yaml", {"pretrain": {"max_steps": 3}}), "pretrain")
    after = pathlib.Path("run/log.jsonl").read_text().splitlines()
    assert after[:2] == before  # speeds included, so these steps were not repeated
    assert [record["step"] for record in map(json.loads, after) if record["stage"] == "pretrain"] == [1, 2, 3]


def stored_with(pattern):
    """Parametrizes `case` with the folders within the formats that hold such a file."""
    folders = [path for each in FORMATS for path in sorted(each.iterdir()) if path.is_dir() and path.name != "run"]
    folders = [path for path in folders if any(path.glob(pattern))]
    assert folders
    return pytest.mark.parametrize("case", folders, indirect=True, ids=lambda path: f"{path.parent.name}-{path.name}")


@pytest.fixture
def case(request, tmp_path, monkeypatch):
    copy = shutil.copytree(request.param.parent, tmp_path / "copy")
    for table in (*copy.glob("*.parquet"), *copy.glob("*/*.parquet")):
        os.utime(table, (INPUTS_CHANGED_AT, INPUTS_CHANGED_AT))
    monkeypatch.chdir(copy / request.param.name)


def assert_stored_scores(model, tolerance):
    config = jd.RunConfig.read("config.yaml")
    examples = None if config.labels.column else config.labels.path or "../labels.parquet"
    scores = jd.load(model).predict(config.events.source, examples).drop("caveat", strict=False)
    assert_frame_equal(scores, pl.read_parquet("scores.parquet"), rel_tol=tolerance, abs_tol=tolerance)


def losses(path):
    records = map(json.loads, pathlib.Path(path).read_text().splitlines())
    names = "loss", "eval_loss", "eval_rmse"
    return [(each["stage"], each["step"], next(each[name] for name in names if name in each)) for each in records]


@pytest.mark.slow
@stored_with("**/model")
def test_each_kind_of_model_gives_the_scores_that_it_gave(case):
    assert_stored_scores(*pathlib.Path().glob("**/model"), 1e-5)


@pytest.mark.slow
@stored_with("whole_log.jsonl")
def test_a_stopped_run_resumes_to_the_scores_that_its_release_reached(case):
    before = pathlib.Path("run/log.jsonl").read_text()
    jd.run(jd.RunConfig.read("config.yaml"), "finetune")
    assert pathlib.Path("run/log.jsonl").read_text().startswith(before)  # speeds included, so no step was repeated
    # The best step may be an early one, so the scores alone would not show a change in the later ones.
    expected = [(stage, step, pytest.approx(loss, rel=1e-3)) for stage, step, loss in losses("whole_log.jsonl")]
    assert losses("run/log.jsonl") == expected
    assert_stored_scores("run/model", 2e-4)


def files_of_the_run():
    paths = (path for path in pathlib.Path("run").rglob("*") if path.name != ".lock")
    return {path: path.read_bytes() for path in paths if path.is_file()}


def without_prepared(files):
    return {path: content for path, content in files.items() if "prepared" not in path.parts}


@stored_with("run/metrics.json")
@pytest.mark.parametrize("inputs", ["as they were", "touched"])
def test_a_finished_run_stays_finished_and_unchanged(case, inputs):
    before = files_of_the_run()
    if inputs == "touched":
        pathlib.Path("../events.parquet").touch()
    jd.run("config.yaml")
    after = files_of_the_run()
    assert without_prepared(after) == without_prepared(before)
    if inputs == "as they were":
        assert before.items() <= after.items()  # version 1 kept no prepared data, and gains it


def stored_case(name):
    return pytest.mark.parametrize("case", [FORMATS[0].parent / name], indirect=True, ids=[name])


@stored_case("2/stopped_pretraining")
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"tokenizer": {"min_users": 2}}, "the tokenizer"),
        ({"events": {"fields": {"size": "number"}}}, "the schema"),
        ({"labels": {"delay": "20d"}}, "the events held out"),
        pytest.param(
            {"model": {"dropout": 0.5}, "pretrain": {"eval_share": 0.1, "objectives": {"forecast": 2}}},
            r"model.dropout \(was 0.0, now 0.5\).*forecast \(was 1.0, now 2.0\).*eval_share \(was 0.05, now 0.1\)",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_stopped_run_still_refuses_a_change(case, change, named):
    before = files_of_the_run()
    with pytest.raises(ChangedError, match=named):
        jd.run(jd.RunConfig.read("config.yaml", change))
    assert files_of_the_run() == before


def prepared_run(changes=None):
    config, folder = jd.RunConfig.read("config.yaml", changes), storage.as_path("run")
    spec, results = RunSpec.of(config, Settings.read(folder, dict(config))), StageResults(folder)
    return Prepared(spec, results, prepare(spec, results, needs_valid=True)).question(UNNAMED)


@stored_case("2/finished_rule")
@pytest.mark.parametrize(
    ("change", "is_current"),
    [
        ({"finetune": {"save_steps": 9}}, True),
        ({"finetune": {"learning_rate": 0.5}}, False),
        ({"labels": {"rule": {"target": "no_event"}}}, False),
        ({"model": {"dropout": 0.5}}, False),
    ],
)
def test_a_finished_model_is_out_of_date_after_a_change(case, change, is_current):
    run = prepared_run(change)
    fingerprint = fingerprints.of_model(run, run.results.facts("pretrained")["content"])
    assert (run.results.current("model", fingerprint) is not None) == is_current


@pytest.mark.parametrize(
    ("planned", "step_bounds", "is_kept"),
    [(250, None, True), (600, [0, 600], True), (600, None, False), (400, [0, 600], False)],
)
def test_a_stopped_run_keeps_its_planned_length_unless_that_was_changed(tmp_path, planned, step_bounds, is_kept):
    """Before version 3, a run on four devices took all the steps that a preset's cap gave one device."""
    stored = {"fingerprint": {}, "num_rows": 1600, "batch_size": 64, "rows_per_device": 16, "num_steps": planned}
    length = {"num_epochs": 10, "max_steps": None, "step_bounds": step_bounds}
    progress = upgrade_progress(tmp_path, stored, {"fingerprint": {}, "length": length})
    assert progress["length"] == (length if is_kept else None)


@pytest.mark.parametrize(
    ("stage", "rows_now", "goes_on"), [("finetune", 1640, True), ("finetune", 800, False), ("own", 1640, False)]
)
def test_a_stopped_stage_goes_on_with_rows_that_are_packed_differently(tmp_path, stage, rows_now, goes_on):
    stored = {"fingerprint": {"rows": 1600}, "num_rows": 1600, "num_steps": 9}
    fresh = {"fingerprint": {stage: {}, "rows": rows_now}, "num_rows": rows_now, "length": {"max_steps": 9}}
    progress = upgrade_progress(tmp_path, stored, fresh)
    assert progress["fingerprint"]["rows"] == progress["num_rows"] == (rows_now if goes_on else 1600)


def test_a_time_format_that_skipped_the_zone_still_does():
    assert Parsing.from_json('{"time_format": "%H:%M %Z"}').time_format == "%H:%M %-Z"
    assert Parsing.from_json(Parsing(time_format="%H:%M %Z").to_json()).time_format == "%H:%M %Z"


@stored_with("run/prepared/examples-*/00001-examples.parquet")
def test_prepared_partitions_are_read_without_their_files(case):
    stored = prepared_run()
    first, *_ = datasets = list(stored.datasets())
    log = jd.read_events("../events.parquet", stored.prepared.log.schema)
    examples = read_examples("../labels.parquet", log)
    assert stored.prepared.log.num_events == log.num_events and len(datasets) > 1
    for number, dataset in enumerate(datasets):
        own = examples.take(stored.examples.places(number))
        assert_frame_equal(dataset.raw_features, first.featurizer.compute(log, own))
        assert dataset.counts.tolist() == dataset.raw_features["events"].to_list()


@stored_with("plan.json")
def test_the_summaries_keep_their_formulas(case):
    """A saved model stores only its summaries' names, and computes their values anew."""
    plan = SummaryPlan.from_json(pathlib.Path("plan.json").read_text())
    log = jd.read_events("events.parquet", Schema(user="user", time="time", fields=plan.fields))
    derived = derive(plan, log, read_examples("labels.parquet", log))
    for stored in pl.read_csv("values.csv", infer_schema=False).cast(pl.Float32):
        np.testing.assert_allclose(derived[stored.name].cast(pl.Float32), stored, 1e-5, 1e-6, err_msg=stored.name)
