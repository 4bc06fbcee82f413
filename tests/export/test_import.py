"""The way back from PyTorch, and the pre-training loss there."""

import shutil

import jax
import numpy as np
import pytest
from polars.testing import assert_frame_equal

import jaxdomain as jd
from jaxdomain.batch import Events
from jaxdomain.config.presets import NUM_OTHERS
from jaxdomain.objectives import next_event
from jaxdomain.objectives.objective import ObjectiveBatch
from jaxdomain.objectives.pretraining import PretrainingModel
from jaxdomain.saved import SavedModel, weights_digest
from tests.export.test_scorer import every_task, whole_batch
from tests.synthetic import random_weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("task", ["multiclass", "visits"])
def test_a_model_that_was_trained_further_scores_the_same_in_jax(torch, exports, events, labels, tmp_path, task, cli):
    scorer = jd.load(exports(task).path)
    before, batch = (
        scorer.predict(events, labels[task]),
        whole_batch(torch, scorer.dataset(events, labels[task], split="train")),
    )
    (scorer.module(**batch)["loss"] + scorer.module.pretraining_loss(**batch)).backward()
    torch.optim.Adam(scorer.module.parameters(), 0.01).step()
    scorer.save(tmp_path / "trained")
    assert "largest difference" in cli("import", tmp_path / "trained", "--output", tmp_path / "model").out
    after = scorer.predict(events, labels[task])
    assert (after["score"] - before["score"]).abs().max() > 0.01
    assert_frame_equal(jd.load(tmp_path / "model").predict(events, labels[task]), after, abs_tol=1e-4, rel_tol=0)
    with pytest.raises(jd.InputError, match="24 of the 24"):  # the export has recorded the dataset
        jd.backtest(jd.load(tmp_path / "model"), events, labels[task].filter(split="train"))
    assert "exists" in cli("import", tmp_path / "trained", "--output", tmp_path / "model", status=2).err


def test_what_transformers_saved_over_an_export_comes_back(torch, exports, events, labels, tmp_path):
    import transformers

    case = exports("regression")
    jd.import_from_torch(case.path, tmp_path / "same")
    assert weights_digest(SavedModel.load(tmp_path / "same").params) == weights_digest(case.saved.params)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder := shutil.copytree(case.path, tmp_path / "export"))
    torch.nn.init.constant_(stock.model.norm.weight, 0.5)
    stock.bfloat16().save_pretrained(folder)
    with pytest.raises(jd.InputError, match=r"head\.safetensors was not.*--layers-only"):
        jd.import_from_torch(folder, tmp_path / "model")
    jd.import_from_torch(folder, tmp_path / "model", layers_only=True)
    assert (SavedModel.load(tmp_path / "model").params["transformer"]["norm"]["scale"] == 0.5).all()
    unmarked = labels["regression"].drop("split")
    with pytest.raises(jd.InputError, match="--seen-until"):
        jd.backtest(jd.load(tmp_path / "model"), events, unmarked)
    torch.nn.init.constant_(stock.model.norm.weight, 0.25)
    stock.model.save_pretrained(folder)
    jd.import_from_torch(folder, tmp_path / "bare", layers_only=True, seen_until="2024-02-01")
    _, predictions = jd.backtest(jd.load(tmp_path / "bare"), events, unmarked)
    assert predictions["cutoff"].to_list() == [unmarked["cutoff"].max()] * 24
    assert (SavedModel.load(tmp_path / "bare").params["transformer"]["norm"]["scale"] == 0.25).all()
    stock.save_pretrained(sharded := shutil.copytree(case.path, tmp_path / "sharded"), max_shard_size="2KB")
    with pytest.raises(jd.InputError, match="in one piece"):
        jd.import_from_torch(sharded, tmp_path / "other")
    stock.config.rope_parameters["rope_theta"] *= 2
    stock.save_pretrained(folder)
    with pytest.raises(jd.InputError, match=r"config\.json has rope_parameters"):
        jd.import_from_torch(folder, tmp_path / "other")
    (folder / "model.json").write_text("{}")
    with pytest.raises(jd.InputError, match="json does not match"):
        jd.import_from_torch(folder, tmp_path / "other")


@every_task
def test_the_pretraining_loss_is_that_of_jax(torch, exports, events, labels, task):
    saved, scorer = exports(task).saved, jd.load(exports(task).path)
    batch, shape = whole_batch(torch, scorer.dataset(events, labels[task])), saved.config.transformer
    ids, mask = (np.int32(batch[name]) for name in ("input_ids", "attention_mask"))
    others = np.resize(ids[-1, 1:3], (NUM_OTHERS, ids.shape[-1]))
    params, positions = {"transformer": saved.params["transformer"]}, np.indices((len(ids), shape.context), np.int32)[1]
    if shape.anchoring is None:
        rows = jd.PretrainBatch(jd.Tokens(ids, mask, positions), np.pad(ids[:, 1:], ((0, 0), (0, 1), (0, 0))))
        loss_fn, apply_fn = jd.causal_lm_loss(saved.tokenizer), jd.DomainTransformerForCausalLM(shape).apply
        total, weight, _ = jax.jit(lambda params: loss_fn(params, apply_fn, rows, None))(params)
    else:
        events = Events(ids, np.ones_like(positions), positions, *(batch[name].numpy() for name in Events._fields[3:]))
        rows = ObjectiveBatch(events, {"next_event": np.tile(others, (len(ids), 1, 1))})
        model = PretrainingModel(shape, {"next_event": next_event.NextEventObjective(shape.anchoring)})
        total, weight, _ = jax.jit(model.apply)({"params": random_weights(model.init, rows) | params}, rows)
    found = scorer.module.pretraining_loss(**batch, others=torch.tensor(others))
    assert found.item() == pytest.approx(float(total / weight), rel=1e-4)
