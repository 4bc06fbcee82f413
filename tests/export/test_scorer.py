"""The exported scorer gives JAX's results, trains as JAX does, and needs no JAX."""

import dataclasses
import subprocess
import sys

import jax
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import jaxdomain as jd
from jaxdomain import storage
from jaxdomain.config.questions import QuestionList
from jaxdomain.converting import export_to_torch
from jaxdomain.export import to_torch, write_export
from jaxdomain.labels import read_examples
from jaxdomain.models.fusion import head_of
from jaxdomain.scoring.jax_backend import JaxBackend

pytestmark = pytest.mark.slow
TASKS = ["binary", "multiclass", "regression", "visits", "events"]
every_task = pytest.mark.parametrize("task", TASKS)


def jax_model(saved):
    """With the plain attention kernel, which compiles fastest."""
    return JaxBackend.of(saved).model.clone(config=saved.config.transformer)


def whole_batch(torch, dataset):
    return next(iter(torch.utils.data.DataLoader(dataset, batch_size=len(dataset))))


@every_task
def test_scores_and_embeddings_agree_with_jax(torch, exports, in_jax, events, labels, task):
    case, examples = exports(task), labels[task]
    ours, theirs = in_jax(task), jd.load(case.path)
    assert {0, 1} < set(case.dataset.counts) and case.dataset.windows.is_cut.any()
    scores = ours.predict(events, examples)
    assert scores["score"].std() > 1e-3
    assert_frame_equal(theirs.predict(events, examples), scores, abs_tol=1e-4, rel_tol=0)
    embeddings = ours.embed(events, examples)["embedding"].to_numpy()
    np.testing.assert_allclose(theirs.embed(events, examples)["embedding"].to_numpy(), embeddings, atol=1e-4, rtol=0)

    outputs = theirs.module(**whole_batch(torch, theirs.dataset(events, examples)))
    np.testing.assert_allclose(outputs["scores"].detach().amax(1), scores["score"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(outputs["embeddings"].detach(), embeddings, atol=1e-4, rtol=0)


@every_task
def test_the_loss_is_that_of_fine_tuning(torch, exports, events, labels, task):
    case, scorer = exports(task), jd.load(exports(task).path)
    outputs = scorer.module(**whole_batch(torch, scorer.dataset(events, labels[task], split="valid")))
    batch = outputs["logits"].detach().numpy(), case.dataset.labels[case.dataset.indices("valid")], np.ones(12)
    total, weight, _ = jax.jit(
        lambda batch: jd.label_loss(case.dataset.target.task)({}, lambda _, logits: logits, batch, None)
    )(batch)
    assert outputs["loss"].item() == pytest.approx(float(total) / float(weight), rel=1e-5)


@pytest.mark.parametrize("task", ["binary", "visits"])
def test_gradients_agree_with_jax(torch, exports, events, labels, task):
    case = exports(task)
    rows, scorer = (
        case.dataset.rows(case.dataset.indices("train"), case.saved.config.transformer.anchoring),
        jd.load(case.path),
    )
    weights = np.linspace(0, 2, len(rows), dtype=np.float32)
    batch = jax.tree.map(lambda *each: np.stack(each), *(rows[row] for row in range(len(rows))))
    model = jax_model(case.saved)

    def mean_loss(params, batch):
        total, weight, _ = jd.label_loss("binary")(params, model.apply, batch, None)
        return total / weight

    loss, gradients = jax.jit(jax.value_and_grad(mean_loss))(
        case.saved.params, batch._replace(weights=weights[:, None])
    )
    table, config = (
        labels[task].filter(split="train").with_columns(w=weights),
        jd.LabelsConfig(weight="w", valid_share=0),
    )
    found = scorer.module(**whole_batch(torch, scorer.dataset(events, table, split="train", config=config)))["loss"]
    found.backward()

    assert found.item() == pytest.approx(float(loss), rel=1e-5)
    expected, parameters = to_torch(gradients), dict(scorer.module.named_parameters())
    assert expected.keys() == parameters.keys()
    for name, gradient in expected.items():
        assert gradient.any() == parameters[name].requires_grad, name
        if not gradient.any():
            continue
        np.testing.assert_allclose(parameters[name].grad, gradient, atol=2e-4 * np.abs(gradient).max(), err_msg=name)


@pytest.mark.parametrize("task", ["binary", "visits"])
def test_a_scorer_trains_in_the_trainer_and_saves_its_new_weights(torch, exports, events, labels, tmp_path, task):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    scorer, table = jd.load(exports(task).path), labels[task]
    train, before = scorer.dataset(events, table, split="train"), scorer.predict(events, table)
    assert len(train) == 24
    loss = scorer.module(**whole_batch(torch, train))["loss"]
    settings = dict(max_steps=10, learning_rate=3e-3, per_device_train_batch_size=24, report_to="none", use_cpu=True)
    arguments = transformers.TrainingArguments(tmp_path / "trainer", **settings)
    transformers.Trainer(scorer.module, arguments, train_dataset=train).train()

    scorer.module.train().model.eval()
    after = scorer.predict(events, table)
    assert scorer.module.head.training and not scorer.module.model.training and not after.equals(before)
    assert scorer.module.eval()(**whole_batch(torch, train))["loss"] < loss
    scorer.save(tmp_path / "again")
    assert_frame_equal(jd.load(tmp_path / "again").predict(events, table), after)
    assert "eval_loss" in (exports(task).path / "README.md").read_text()
    assert "eval_loss" not in (tmp_path / "again" / "README.md").read_text()


def test_the_export_of_a_run_scores_every_question(torch, untrained, in_jax, events, labels, tmp_path):
    run = storage.as_path(tmp_path / "run")
    for name in ("spend", "size"):
        untrained("regression")[0].save(run / "questions" / name / "model")
    QuestionList(names=("spend", "size")).write(run)
    scores = jd.load(export_to_torch(run, tmp_path / "export").path).predict(events, labels["regression"])
    expected = in_jax("regression").predict(events, labels["regression"])["score"]
    for column in ("score_spend", "score_size"):
        np.testing.assert_allclose(scores[column], expected, atol=1e-5)


def test_padding_on_either_side_changes_nothing(torch, exports, events, labels):
    scorer = jd.load(exports("binary").path)
    batch = whole_batch(torch, scorer.dataset(events, labels["binary"][:4]))
    assert not batch["attention_mask"][:, -3:].any()
    shifted = batch | {name: batch[name].roll(3, dims=1) for name in ("input_ids", "attention_mask")}
    torch.testing.assert_close(scorer.module(**shifted), scorer.module(**batch), atol=1e-5, rtol=0)


def test_a_model_with_anchors_refuses_rows_that_it_would_misread(torch, exports, events, labels):
    scorer = jd.load(exports("events").path)
    batch = whole_batch(torch, scorer.dataset(events, labels["events"][:4]))
    shifted = batch | {name: batch[name].roll(3, dims=1) for name in ("input_ids", "attention_mask")}
    for call in (scorer.module, scorer.module.check_inputs):
        with pytest.raises(jd.InputError, match="padded on the right"):
            call(**shifted)
    with pytest.raises(jd.InputError, match="also needs values"):
        scorer.module(**batch | {"values": None})


@pytest.mark.parametrize("kind", ["scalers", "vocabularies"])
def test_a_head_may_lack_numbers_or_categories(torch, untrained, tmp_path, kind):
    saved, _ = untrained("multiclass")
    saved = dataclasses.replace(saved, featurizer=saved.featurizer.replace(**{kind: {}}))
    sizes = len(saved.featurizer.scalers), len(saved.featurizer.cardinalities)
    inputs = np.zeros((1, 16), np.float32), jd.Features(np.zeros((1, sizes[0])), np.zeros((1, sizes[1]), int))
    head, rng = head_of(JaxBackend.of(saved).model), np.random.default_rng(0)
    shapes = jax.eval_shape(head.init, jax.random.key(0), *inputs)["params"]
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)
    dataclasses.replace(saved, params=saved.params | {"head": params}).save(tmp_path / "model")
    assert export_to_torch(tmp_path / "model", tmp_path / "export").differences["head outputs"] < 1e-4


def test_a_split_that_is_not_there_is_refused_and_so_is_a_config_without_one(exports, events, labels):
    scorer = jd.load(exports("binary").path)
    with pytest.raises(jd.InputError, match="No example has the split 'dev'"):
        scorer.dataset(events, labels["binary"], split="dev")
    with pytest.raises(jd.InputError, match="only a `split`"):
        scorer.dataset(events, labels["binary"], config=jd.LabelsConfig(cutoff="as_of"))


def test_labels_by_a_rule_need_the_runs_settings(torch, untrained, events, labels, tmp_path):
    saved, _ = untrained("binary")
    rule = jd.LabelsConfig(horizon="14d", rule={"target": "no_event", "every": "14d", "max_silence": "14d"})
    write_export(tmp_path, dataclasses.replace(saved, config=saved.config.replace(labels=rule)), to_torch(saved.params))
    scorer = jd.load(tmp_path)
    features = labels["binary"].select("card", "age", "region").unique("card")
    with pytest.raises(jd.InputError, match=r"came from a rule.*config="):
        scorer.dataset(events, features=features, split="train")
    by_rule = scorer.dataset(events, features=features, split="train", config=rule)
    expected = read_examples(None, jd.read_events(events, scorer.tokenizer.schema), rule)
    assert [int(row["labels"]) for row in by_rule] == expected.labels.filter(expected.splits == "train").to_list()


def test_the_columns_of_labels_and_weights_are_named_as_in_training(exports, events, labels):
    scorer = jd.load(exports("binary").path)
    scorer.saved.statistics["columns"] = {"label": "left", "weight": "w"}
    table = labels["binary"].rename({"label": "left"}).with_columns(w=pl.int_range(pl.len()) % 2 + 1)
    assert len({float(row["weights"]) for row in scorer.dataset(events, table, split="train")}) == 2
    with pytest.raises(jd.InputError, match=r"no column 'w'.*weight=None"):
        scorer.dataset(events, table.drop("w"), split="train")
    unweighted = scorer.dataset(events, table.drop("w"), split="train", config=jd.LabelsConfig(weight=None))
    assert {float(row["weights"]) for row in unweighted} == {1}
    examples = read_examples(labels["binary"], jd.read_events(events, scorer.tokenizer.schema))
    assert len(scorer.dataset(events, examples, split="train")) == 24

    scorer.saved.statistics["columns"] = {"split": "fold"}
    table = labels["binary"].rename({"split": "fold"})
    assert len(scorer.dataset(events, table, split="train")) == 24
    with pytest.raises(jd.InputError, match="no column 'fold'"):
        scorer.dataset(events, table.drop("fold"), split="train")
    anew = jd.LabelsConfig(split_by="user", test_share=0.05, valid_share=0.05)
    assert len(scorer.dataset(events, table, split="train", config=anew)) > 24


def test_an_export_refuses_a_table_that_is_split_otherwise_than_in_training(torch, untrained, events, labels, tmp_path):
    saved, dataset = untrained("regression")
    write_export(tmp_path, dataclasses.replace(saved, seen=dataset.seen), to_torch(saved.params))
    scorer, table = jd.load(tmp_path), labels["regression"]
    assert [len(scorer.dataset(events, table, split=name)) for name in ("train", "valid", "test")] == [24, 12, 12]
    swapped = table.with_columns(pl.col("split").replace({"train": "test", "test": "train"}))
    for name in ("train", "test"):
        with pytest.raises(jd.InputError, match="24 of the 24 test examples"):
            scorer.dataset(events, swapped, split=name)
    assert len(scorer.dataset(events, swapped, split="train", config=jd.LabelsConfig(split="split"))) == 12


def test_weights_that_moved_without_a_dataset_may_have_seen_anything(torch, exports, events, labels, tmp_path):
    scorer, unmarked = jd.load(exports("regression").path), labels["regression"].drop("split")
    torch.nn.init.constant_(scorer.module.model.norm.weight, 0.5)
    scorer.save(tmp_path)
    with pytest.raises(jd.InputError, match=r"may have learned.*--since"):
        jd.backtest(jd.load(tmp_path), events, unmarked)
    _, predictions = jd.backtest(jd.load(tmp_path), events, unmarked, since="2024-02-01")
    assert len(predictions) == 24


_WITHOUT_JAX = """
import sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "flax", "optax", "orbax", "grain"]))  # importing these now fails
import jaxdomain as jd
from jaxdomain.cli import main
for command in ("predict", "embed"):
    main([command, sys.argv[1], "--events=events.parquet", "--examples=labels.parquet", f"--output={command}.parquet"])
assert len(jd.load(sys.argv[1]).dataset("events.parquet", "labels.parquet", split="valid")) == 12
"""


def test_it_scores_where_jax_cannot_be_imported(exports, events, labels, tmp_path, monkeypatch):
    case = exports("binary")
    events.write_parquet(tmp_path / "events.parquet")
    labels["binary"].write_parquet(tmp_path / "labels.parquet")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    subprocess.run([sys.executable, "-c", _WITHOUT_JAX, case.path], cwd=tmp_path, check=True)
    scorer = jd.load(case.path)
    assert_frame_equal(pl.read_parquet(tmp_path / "predict.parquet"), scorer.predict(events, labels["binary"]))
    assert_frame_equal(pl.read_parquet(tmp_path / "embed.parquet"), scorer.embed(events, labels["binary"]))
