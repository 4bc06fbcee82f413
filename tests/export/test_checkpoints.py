"""Exports of runs and checkpoints, whose models took real optimizer steps."""

import json
import shutil
import types

import jax
import numpy as np
import pytest

import jaxdomain as jd
from jaxdomain.converting import export_to_torch
from jaxdomain.export import read_export, to_torch
from jaxdomain.saved import SavedModel

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pretraining(tmp_path_factory, events, untrained):
    """A run's folder, with checkpoints of sharded weights."""
    folder, (saved, _) = tmp_path_factory.mktemp("pretraining"), untrained("multiclass")
    shape = saved.config.transformer.replace(num_layers=1, positions="none")
    steps = dict(max_steps=2, per_device_batch_size=2, gradient_accumulation_steps=1, learning_rate=0.03)
    jd.pretrain_domain_model(
        jd.DomainTransformerForCausalLM(shape),
        saved.tokenizer,
        jd.prepare_clm_dataset(events, saved.tokenizer, shape.context),
        jd.TrainConfig(output_dir=folder, parallelism="fsdp", save_steps=1, **steps),
    )
    return folder


@pytest.fixture(scope="module")
def lora(tmp_path_factory, untrained):
    """A fine-tuning with adapters: its folder, its last checkpoint, and the merged weights at that step."""
    folder, (saved, dataset) = tmp_path_factory.mktemp("lora"), untrained("binary")
    base = {"transformer": saved.params["transformer"]}
    SavedModel(saved.config.replace(head=None, target=None), saved.tokenizer, base).save(folder / "pretrained")
    rates = dict(learning_rate=0.02, head_learning_rate=0.02)
    head = saved.config.head.replace(cross_layers=1, deep_sizes=(4,))
    run = jd.finetune_domain_model(
        jd.JointFusionModel(saved.config.transformer, head),
        dataset,
        jd.FinetuneConfig(output_dir=folder, mode="lora", lora_rank=2, max_steps=5, head_first_steps=0, **rates),
        pretrained=folder / "pretrained",
    )
    trained, layers = jax.device_get(run.state.params), dict(base["transformer"]["layers"])
    for name, adapter in trained["adapters"].items():
        assert np.abs(adapter["up"]).max() > 0.01
        layers[name] = {"kernel": layers[name]["kernel"] + adapter["down"] @ adapter["up"]}
    params = {"transformer": base["transformer"] | {"layers": layers}, "head": trained["head"]}
    return types.SimpleNamespace(folder=folder, checkpoint=folder / "checkpoints" / "finetune" / "5", params=params)


def assert_holds(folder, params):
    found, expected = read_export(folder)[1], to_torch(params)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name], tensor, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("source", [".", "pretrained", "checkpoints/pretrain", "checkpoints/pretrain/2"])
def test_a_run_and_its_sharded_checkpoint_give_its_model(pretraining, without_torch, tmp_path, source):
    saved = SavedModel.load(pretraining / "pretrained")
    export_to_torch(pretraining / source, tmp_path)
    assert_holds(tmp_path, saved.params)
    assert len(saved.seen.events.users) and not (tmp_path / "seen.safetensors").exists()
    assert jd.DomainTokenizer.load(tmp_path) == saved.tokenizer


def test_an_unfinished_run_points_to_its_newest_checkpoint(pretraining, tmp_path):
    shutil.copytree(pretraining / "checkpoints", tmp_path / "run" / "checkpoints")
    for source in ("run", "run/checkpoints"):
        with pytest.raises(jd.InputError, match=r"no finished model.*checkpoints/pretrain/2"):
            export_to_torch(tmp_path / source, tmp_path / "export")


def test_adapters_are_merged_only_into_the_weights_they_were_trained_on(lora, model, without_torch, tmp_path):
    run = tmp_path / "run"
    checkpoint = shutil.copytree(lora.checkpoint, run / "checkpoints" / "finetune" / "5")
    other = SavedModel.load(model)
    other.params["transformer"]["norm"]["scale"] = np.ones(16, np.float32)
    other.save(run / "pretrained")
    with pytest.raises(jd.InputError, match=r"frozen Transformer.*pretrained has other weights"):
        export_to_torch(checkpoint, tmp_path / "export")
    named = {"finetune": {"pretrained": str(lora.folder / "pretrained")}}
    (run / "resolved.finetune.yaml").write_text(json.dumps(named))
    export_to_torch(checkpoint, tmp_path / "export")
    assert_holds(tmp_path / "export", lora.params)


def test_a_checkpoint_of_adapters_agrees_with_jax_and_brings_its_metrics(torch, lora, tmp_path):
    assert 0 < max(export_to_torch(lora.checkpoint, tmp_path).differences.values()) < 1e-4
    assert "eval_auc" in (tmp_path / "README.md").read_text()
