"""The export of a pre-trained model says all that the model does, and goes on with its objectives."""

import json
import shutil

import jax
import numpy as np
import pytest
from polars.testing import assert_frame_equal

import jaxdomain as jd
from jaxdomain import storage
from jaxdomain.batch import BOS, Anchors, Events
from jaxdomain.converting import export_to_torch
from jaxdomain.export import to_torch
from jaxdomain.objectives.cutoffs import Beyond, Cutoffs
from jaxdomain.objectives.objective import ObjectiveBatch
from tests.export.test_scorer import whole_batch
from tests.export.test_stock import GUIDE, code_of

pytestmark = pytest.mark.slow

CUTOFF = "2024-02-20"


@pytest.fixture(scope="module")
def exported(torch, pretrained, tmp_path_factory):
    pytest.importorskip("onnxscript")
    folder = tmp_path_factory.mktemp("pretrained")
    pretrained.saved.save(folder / "model")
    return export_to_torch(folder / "model", folder / "export", onnx=True)


def answers(scorer, events):
    embeddings = scorer.embed(events, cutoff=CUTOFF).explode("embedding")
    shops = scorer.recommend(events, field="shop", cutoff=CUTOFF, top=3)
    return embeddings, shops, scorer.surprise(events), scorer.forecast(events, cutoff=CUTOFF)


def test_the_export_compares_every_answer_in_both_runtimes(exported):
    outputs = ["embeddings", "queries", "surprises", "forecasts"]
    assert {*outputs, *(f"ONNX {name}" for name in outputs)} < exported.differences.keys()
    assert "between JAX and ONNX is" in str(exported)


def test_both_runtimes_answer_as_jax_does(exported, events):
    expected, scorer = answers(jd.load(exported.source), events), jd.load(exported.path)
    in_onnx = answers(scorer, events)
    scorer.module.eval()
    for found in (in_onnx, answers(scorer, events)):
        for table, truth in zip(found, expected, strict=True):
            assert_frame_equal(table, truth, abs_tol=1e-4, rel_tol=1e-4)


def test_the_rows_hold_every_event_that_is_not_held_out(torch, exported, pretrained, events, labels):
    scorer = jd.load(exported.path)
    for holdout, count in ((None, len(events)), (labels["binary"], pretrained.rows.observed.counts.sum())):
        batch = whole_batch(torch, scorer.pretraining_dataset(events, holdout))
        assert (batch["input_ids"][..., 0] > BOS).sum() == count
    assert count < len(events)


def test_the_loss_and_its_gradients_are_those_of_jax(torch, exported, pretrained, events):
    scorer = jd.load(exported.path)
    torch.manual_seed(0)
    batch = whole_batch(torch, scorer.pretraining_dataset(events))
    found = scorer.module.pretraining_loss(**batch)
    found.backward()

    arrays = {name.removeprefix("forecast_"): values.numpy() for name, values in batch.items()}
    arrays["anchors"] = Anchors(*map(arrays.get, Anchors._fields))
    arrays["beyond"] = Beyond(*(arrays[f"beyond_{name}"] for name in Beyond._fields))
    targets = {"next_event": arrays["others"], "forecast": Cutoffs(*map(arrays.get, Cutoffs._fields))}

    def mean_loss(params, rows):
        total, weight, _ = pretrained.model.apply({"params": params}, rows)
        return total / weight

    rows = ObjectiveBatch(Events(*map(arrays.get, Events._fields)), targets)
    loss, gradients = jax.jit(jax.value_and_grad(mean_loss))(pretrained.saved.params, rows)
    assert found.item() == pytest.approx(float(loss), rel=1e-4)
    parameters = dict(scorer.module.named_parameters())
    for name, gradient in to_torch(gradients).items():
        assert gradient.any(), name
        np.testing.assert_allclose(parameters[name].grad, gradient, atol=1e-3 * np.abs(gradient).max(), err_msg=name)


def test_the_guides_loop_of_pretraining_runs(torch, exported, events, labels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(exported.path, "pretrained-torch")
    events.write_parquet("events.parquet")
    labels["binary"].write_parquet("labels.parquet")
    (block,) = [block for block in code_of(GUIDE) if "pretrained-torch" in block]
    exec(block.replace("2025-03-01", CUTOFF), {"jd": jd, "torch": torch})
    assert (tmp_path / "pretrained-torch-2" / "objectives.safetensors").exists()


def train(torch, scorer, dataset):
    scorer.module.pretraining_loss(**whole_batch(torch, dataset)).backward()
    torch.optim.Adam(scorer.module.parameters(), 0.01).step()


def test_a_model_that_was_pretrained_further_forecasts_the_same_in_jax(torch, exported, events, tmp_path):
    scorer = jd.load(exported.path)
    before = scorer.forecast(events, cutoff=CUTOFF)
    train(torch, scorer, scorer.pretraining_dataset(events))
    after = scorer.forecast(events, cutoff=CUTOFF)
    assert (after["p_any"] - before["p_any"]).abs().max() > 1e-3
    scorer.save(tmp_path / "trained")
    jd.import_from_torch(tmp_path / "trained", tmp_path / "model")
    assert_frame_equal(jd.load(tmp_path / "model").forecast(events, cutoff=CUTOFF), after, abs_tol=1e-4, rel_tol=1e-4)


def test_a_model_that_was_trained_without_forecasts_gives_none(torch, exported, events, tmp_path):
    scorer = jd.load(exported.path)
    train(torch, scorer, scorer.dataset(events))
    with pytest.raises(jd.InputError, match="trained without `forecast`"):
        scorer.forecast(events, cutoff=CUTOFF)
    scorer.save(tmp_path)
    with pytest.raises(jd.InputError, match="without the objective"):
        jd.load(tmp_path).forecast(events, cutoff=CUTOFF)
    assert len(jd.load(tmp_path).surprise(events)) == len(events)


def test_neither_does_one_that_pytorch_saved_in_format_2(exported, events, tmp_path):
    folder = shutil.copytree(exported.path, tmp_path / "export")
    manifest = json.loads((folder / storage.MANIFEST).read_bytes()) | {"format_version": 2}
    del manifest["digest"]
    (folder / storage.MANIFEST).write_text(json.dumps(manifest | {"digest": storage.digest(manifest)}))
    with pytest.raises(jd.InputError, match="without the objective"):
        jd.load(folder).forecast(events, cutoff=CUTOFF)


def test_a_fine_tuned_model_has_no_such_rows(exports, events):
    with pytest.raises(jd.InputError, match="not fine-tuned"):
        jd.load(exports("visits").path).pretraining_dataset(events)
