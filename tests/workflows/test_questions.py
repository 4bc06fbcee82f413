"""Several questions in one run: what they share, what each is judged on, and what one's failure costs the others."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
import yaml
from polars.testing import assert_frame_equal

import jaxdomain as jd
from jaxdomain import storage
from jaxdomain.cli import main
from jaxdomain.config.settings import Settings
from jaxdomain.labels import read_unlabelled
from jaxdomain.saved import SavedModel
from jaxdomain.scoring import blocks
from jaxdomain.tables import events as reading
from jaxdomain.training.reporting import Reporter
from jaxdomain.workflows.prepare import prepare
from jaxdomain.workflows.results import StageResults
from jaxdomain.workflows.run_data import Prepared
from jaxdomain.workflows.spec import RunSpec
from tests.synthetic import CUTOFFS, SCHEMA, START, make_events, make_labels, write_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("leave_the_process_alone")]

SHORT = dict(pretrain={"max_steps": 4}, finetune={"max_steps": 4, "save_steps": 1})
ODD_NAME = "été 2.b"
CUTOFF = "2024-03-01"


def rule(target="no_event", **keys):
    return {"horizon": "14d", "rule": {"target": target, "cutoffs": [str(each) for each in CUTOFFS], **keys}}


def table(folder, name, labels):
    labels.write_parquet(folder / f"{name}.parquet")
    return {"path": str(folder / f"{name}.parquet"), "use_features": "all"}


def write_questions(folder, questions):
    """The config of `write_run`, with these questions. `given` stands for its labels."""
    path = write_run(folder, **SHORT)
    keys = yaml.safe_load(path.read_text())
    labels = keys.pop("labels")
    keys["questions"] = {name: labels if each == "given" else each for name, each in questions.items()}
    path.write_text(yaml.safe_dump(keys, sort_keys=False, allow_unicode=True), encoding="utf-8")
    return path


def flipped(folder):
    """Other labels for the same examples, so that nothing needs compiling again."""
    return table(folder, "flipped", make_labels().with_columns(label=1 - pl.col("label")))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def held_out(run, name):
    predictions = pl.read_parquet(run / "questions" / name / "predictions.parquet")
    return set(predictions.select("card", "split").rows())


@pytest.fixture(scope="module")
def finished(tmp_path_factory, leave_the_process_alone):
    folder = tmp_path_factory.mktemp("questions")
    main(["run", str(write_questions(folder, {"given": "given", ODD_NAME: rule()}))])
    return folder / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_each_question_has_its_results_and_one_page_links_them(finished):
    page = (finished / "index.html").read_text()
    for name, link in ((ODD_NAME, "%C3%A9t%C3%A9%202.b"), ("given", "given")):
        folder = finished / "questions" / name
        assert {"model", "predictions.parquet", "metrics.json", "report.html"} <= {
            each.name for each in folder.iterdir()
        }
        metrics = json.loads((folder / "metrics.json").read_text())
        assert f'href="questions/{link}/report.html"' in page and metrics["verdict"] in page
        assert {"pretrain", "head"} <= metrics["curves"].keys()
    assert [each.name for each in (finished / "checkpoints").iterdir()] == ["pretrain"]
    assert not (finished / "model").exists()
    assert (finished / "questions/given/checkpoints/finetune").exists()


def test_a_question_takes_the_split_of_the_one_that_has_its_own_and_those_users_are_hidden_whole(finished):
    assert held_out(finished, ODD_NAME) <= held_out(finished, "given")
    log = jd.read_events(make_events(), SCHEMA)
    everyone = read_unlabelled(make_labels().filter(cutoff=CUTOFFS[0]).with_columns(cutoff=START.replace(day=2)), log)
    is_seen = SavedModel.load(finished / "pretrained").seen.covers(log, everyone)
    assert is_seen.tolist() == [user % 5 < 3 for user in range(40)]


def test_a_question_that_is_added_trains_alone_and_leaves_the_rest_as_it_was(cli, run, finished, tmp_path):
    config = write_questions(tmp_path, {"given": "given", ODD_NAME: rule(), "later": flipped(tmp_path)})
    printed = cli("run", config, "--events.path", finished.parent / "events.parquet")
    assert printed.err.count("finetune: finished already") == 2 and "pretrain: finished already" in printed.err
    assert "share their features" in printed.err and printed.err.count("takes embeddings") >= 2
    assert [each.name for each in (run / "questions/later/checkpoints").iterdir()] == ["head"]
    assert all(f"{name}: " in printed.out for name in ("given", ODD_NAME, "later")) and "index.html" in printed.out
    for name in ("pretrained", "tokens", "holdout", "checkpoints", "questions/given", f"questions/{ODD_NAME}"):
        assert contents(run / name) == contents(finished / name)
    assert held_out(run, "later") == held_out(run, "given")


@pytest.mark.parametrize("change", ["swapped", "by time"])
def test_a_later_question_cannot_be_judged_on_what_pre_training_saw(cli, run, tmp_path, change):
    swapped = make_labels().with_columns(pl.col("split").replace({"train": "test", "test": "train"}))
    later = table(tmp_path, "later", swapped) if change == "swapped" else rule() | {"split_by": "time"}
    errors = cli("run", write_questions(tmp_path, {"given": "given", "later": later}), status=2).err
    assert "the run's pre-training has learned" in errors and "takes the run's split" in errors
    assert not (run / "questions" / "later" / "model").exists()
    assert "This question has failed" in (run / "index.html").read_text()


def test_a_later_question_loses_the_few_test_examples_that_pre_training_saw(cli, run, tmp_path):
    moved = pl.when(card="u0000").then(pl.lit("test")).otherwise("split")
    later = table(tmp_path, "later", make_labels().with_columns(split=moved))
    errors = cli("prepare", write_questions(tmp_path, {"later": later})).err
    assert "Left out 3 of the 27 test examples" in errors


def test_a_run_that_is_split_by_time_hides_the_period_and_gives_it_to_later_questions(cli, tmp_path):
    first = rule() | {"split_by": "time"}
    cli("pretrain", write_questions(tmp_path, {"first": first}))
    weekly = {"horizon": "7d", "rule": {"target": "count", "every": "7d"}}
    errors = cli("prepare", write_questions(tmp_path, {"first": first, "weekly": weekly, "given": "given"})).err
    assert "take the run's split" in errors and "nothing is fitted on events from 2024-02-19" in errors
    assert errors.count("Left out 8 of the 24") == 2  # the first cutoff of those that `given` holds out


def test_questions_in_partitions_share_their_features(tmp_path):
    config = write_questions(tmp_path, {"given": "given", "later": flipped(tmp_path)})
    config = jd.RunConfig.read(config, {"partitions": {"examples": 12, "events": 60}, "finetune": {"summaries": True}})
    spec, results = RunSpec.of(config, Settings()), StageResults(storage.as_path(config.output))
    prepared = Prepared(spec, results, prepare(spec, results, needs_valid=True))
    given, later = (list(prepared.question(name).datasets()) for name in config.questions)
    assert len(given) > 1 and prepared.log.shuffled
    for first, second in zip(given, later, strict=True):
        assert_frame_equal(second.raw_features, second.featurizer.compute(second.corpus.log, second.examples))
        assert (first.labels != second.labels).all()


def test_a_run_without_labels_has_seen_everything_and_says_what_to_do(cli, tmp_path):
    config = write_questions(tmp_path, {"churn": rule()})
    jd.run(jd.RunConfig.read(config).replace(questions={}), until="pretrain")
    before = contents(tmp_path / "run" / "pretrained")
    errors = cli("run", config, status=2).err
    assert "held nothing out" in errors and "another output" in errors
    assert contents(tmp_path / "run" / "pretrained") == before


@pytest.mark.parametrize("keeps_prepared", [True, False])
def test_a_run_that_had_labels_takes_questions(cli, finished_with_labels, tmp_path, keeps_prepared):
    run = shutil.copytree(finished_with_labels, tmp_path / "run")
    if not keeps_prepared:
        shutil.rmtree(run / "prepared")
    errors = cli("run", write_questions(tmp_path, {"given": "given", "later": flipped(tmp_path)})).err
    assert "pretrain: finished already" in errors and errors.count("evaluate: finished already") == 1
    before = contents(finished_with_labels)
    assert all((run / path).read_bytes() == data for path, data in before.items() if path.parts[0] != "prepared")
    assert contents(run / "questions" / "given" / "model") == contents(run / "model")
    assert held_out(run, "later") == held_out(run, "given")


@pytest.fixture(scope="module")
def finished_with_labels(tmp_path_factory, leave_the_process_alone):
    config = write_run(tmp_path_factory.mktemp("labels"), **SHORT)
    main(["run", str(config)])
    return config.parent / "run"


def test_questions_that_fail_say_why_and_cost_the_others_nothing(cli, run, tmp_path):
    questions = {
        "typo": rule("any_event", where={"kind": "<b>fual</b>"}),
        "never": table(tmp_path, "never", make_labels().with_columns(label=0)),
        "rare": table(tmp_path, "rare", make_labels().with_columns(label=pl.int_range(120) % 29 == 0)),
        "given": rule("sum", field="nothing"),
    }
    errors = cli("run", write_questions(tmp_path, questions), status=2).err
    assert "3 of 4 questions failed" in errors and "questions.given.rule.field" in errors and "one class" in errors
    page = (run / "index.html").read_text()
    assert "&lt;b&gt;fual" in page and "<b>fual" not in page and 'href="questions/rare/report.html"' in page
    assert "too few positives" in page

    scored = jd.load(run).predict(make_events(), make_labels())
    assert [name for name in scored.columns if "score" in name] == ["score_rare"]


def test_a_run_that_is_stopped_in_its_third_question_resumes_there(cli, run, tmp_path, monkeypatch):
    config = write_questions(tmp_path, {"given": "given", ODD_NAME: rule(), "third": flipped(tmp_path)})
    whole = jd.run(jd.RunConfig.read(config).replace(output=str(shutil.copytree(run, tmp_path / "whole"))))
    write = Reporter.write

    def stop(self, record):
        if (record["stage"], record["step"]) == ("head", 2):
            raise KeyboardInterrupt
        write(self, record)

    with monkeypatch.context() as patch:
        patch.setattr(Reporter, "write", stop)
        cli("run", config, status=130)
    assert "has not been evaluated yet" in (run / "index.html").read_text()
    errors = cli("run", config).err
    assert errors.count("evaluate: finished already") == 2 and "head: resuming from step" in errors
    assert json.loads((run / "questions/third/metrics.json").read_text())["test"] == whole["third"]["test"]


def test_more_pre_training_retires_every_questions_results(cli, run, tmp_path):
    cli("pretrain", write_questions(tmp_path, {"given": "given"}), "--pretrain.max-steps", 6)
    assert not list(run.glob("questions/*/model")) and len(list(run.glob("questions/*/model.old-1"))) == 2
    assert "has a model yet" in cli("predict", run, "--events", "e", "--output", tmp_path / "s.csv", status=2).err


def test_predict_gives_each_questions_scores_in_one_table_and_reads_the_log_once(cli, finished, tmp_path, monkeypatch):
    events, labels = finished.parent / "events.parquet", finished.parent / "labels.parquet"
    opened, open_sources = [], reading.open_sources
    monkeypatch.setattr(
        reading, "open_sources", lambda *given, **named: opened.append(1) or open_sources(*given, **named)
    )
    cli("predict", finished, "--events", events, "--examples", labels, "--output", tmp_path / "all.parquet")
    assert len(opened) == 1

    scores, models = pl.read_parquet(tmp_path / "all.parquet"), jd.load(finished)
    assert list(models) == ["given", ODD_NAME]
    for name, model in models.items():
        np.testing.assert_allclose(scores[f"score_{name}"], model.predict(events, labels)["score"], atol=1e-6)
    assert_frame_equal(models.predict(events, labels), scores)
    assert json.loads((tmp_path / "all.drift.json").read_text())["questions"].keys() == models.keys()

    monkeypatch.setattr(blocks, "_PART", 50)
    cli("predict", finished, "--events", events, "--examples", labels, "--output", f"{tmp_path}/parts/")
    assert_frame_equal(pl.read_parquet(tmp_path / "parts"), scores, check_row_order=False, abs_tol=1e-6)

    own = make_events().filter(card="u0001").to_dicts()
    row = make_labels().row(5, named=True)
    one = models.score_one(own, row["cutoff"], {"age": row["age"], "region": row["region"]})
    assert one["score_given"] == pytest.approx(scores["score_given"][5], abs=1e-5)


def test_predict_names_a_question_that_lacks_its_features_and_can_leave_it_out(cli, finished, tmp_path):
    command = "predict", finished, "--events", finished.parent / "events.parquet", "--output", tmp_path / "s.csv"
    errors = cli(*command, "--cutoff", CUTOFF, status=2).err
    assert "For the question 'given'" in errors and "--question" in errors
    cli(*command, "--cutoff", CUTOFF, "--question", ODD_NAME)
    scores = pl.read_csv(tmp_path / "s.csv")
    assert scores.columns[:3] == ["card", "cutoff", f"score_{ODD_NAME}"] and len(scores) == 40
    assert "It has" in cli(*command, "--question", "other", status=2).err


def test_what_takes_one_model_says_which_there_are(cli, finished, tmp_path):
    for command in ("embed", "backtest"):
        errors = cli(command, finished, "--events", "e", "--output", tmp_path / "out.csv", status=2).err
        assert "questions/given/model" in errors
    assert "Name the folder of one" in cli("compare", finished, finished, status=2).err


def test_a_question_compares_with_a_run_of_its_own(finished, finished_with_labels):
    table = jd.compare(finished_with_labels, finished / "questions" / "given")
    assert len(table) == 2 and not [name for name in table.columns if name.startswith(("pretrain.", "questions"))]


def test_a_loop_of_your_own_takes_a_question_by_its_name(run, tmp_path):
    config = write_questions(tmp_path, {"given": "given", ODD_NAME: rule()})
    with pytest.raises(jd.InputError, match="Name one of these"):
        jd.finetuning(config)
    assert list(jd.finetuning(config, "given").tuning.dataset.featurizer.given) == ["age", "region"]


def test_init_from_continues_each_questions_own_model(cli, finished, tmp_path):
    config = write_questions(tmp_path, {"given": "given", "later": flipped(tmp_path)})
    continued = jd.RunConfig.read(config, {"init_from": str(finished)})
    assert jd.finetuning(continued, "given").tuning.earlier_head is not None
    assert jd.finetuning(continued, "later").tuning.earlier_head is None


@pytest.mark.parametrize("name", ["../up", "a/b", "<b>", "=1+1", ".hidden", "end.", "", "a\nb", "x" * 61])
def test_a_name_that_is_no_plain_text_is_refused(tmp_path, name):
    with pytest.raises(jd.InputError, match=r"cannot name a question|over the limit"):
        jd.RunConfig.read(write_questions(tmp_path, {name: rule()}))


def test_other_mistakes_in_the_config_are_named(tmp_path):
    with pytest.raises(jd.InputError, match="would be one folder"):
        jd.RunConfig.read(write_questions(tmp_path, {"Churn": rule(), "churn": rule()}))
    with pytest.raises(jd.InputError, match=r"questions.churn.horizn: unknown key. Did you mean horizon"):
        jd.RunConfig.read(write_questions(tmp_path, {"churn": {"horizn": "1d"}}))
    with pytest.raises(jd.InputError, match="either `labels` or `questions`"):
        jd.RunConfig.read(write_questions(tmp_path, {"churn": rule()}), {"labels": {"path": "labels.csv"}})
