"""The command line, Python and `plan` build the same stages."""

import jax
import pytest

import jaxdomain as jd
from jaxdomain.hardware.lowering import accelerator_stages
from jaxdomain.saved import SavedModel, weights_digest
from jaxdomain.training import read_log
from jaxdomain.workflows.inputs import RunTables
from tests.synthetic import fit_tokenizer, make_events, make_labels, model_config, write_run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("readout", "anchoring"), [("anchor", jd.Anchoring()), ("last", None)], ids=["anchor", "last"])
def test_the_same_settings_give_the_same_model_from_python_and_from_run(tmp_path, readout, anchoring):
    """The rates are left to the preset, and the dataset is made with other options than the config's."""
    config = jd.RunConfig.read(write_run(tmp_path, pretrain={"max_steps": 3}, model={"readout": readout}))
    jd.run(config, "finetune")

    events, labels = make_events(), make_labels()
    tokenizer = fit_tokenizer(holdout=labels)
    shape, rows = (
        model_config(tokenizer, dropout=0.1, anchoring=anchoring),
        jd.prepare_clm_dataset(events, tokenizer, 16, holdout=labels),
    )
    pretrained = jd.pretrain_domain_model(jd.DomainTransformerForCausalLM(shape), tokenizer, rows, config.pretrain)
    examples = jd.prepare_finetune_dataset(events, labels, tokenizer, max_length=16)
    tuned = jd.finetune_domain_model(jd.JointFusionModel(shape), examples, config.finetune, pretrained=pretrained)

    for name, run in (("pretrained", pretrained), ("model", tuned)):
        assert weights_digest(run.params) == weights_digest(SavedModel.load(tmp_path / "run" / name).params)
    # The step that is kept may be the first, which no rate has touched.
    assert tuned.history[-1]["loss"] == read_log(tmp_path / "run")[-1]["loss"]


@pytest.mark.parametrize("mode", ["full", "lora"])
def test_both_stages_are_lowered_for_tpus_in_their_precision(tmp_path, mode):
    config = jd.RunConfig.read(
        write_run(
            tmp_path,
            model={"attention": "splash", "visit": "7d"},
            finetune={"mode": mode, "lora_rank": 2, "parallelism": "fsdp"},
            pretrain={"objectives": {"contrastive": 1}},
        )
    )
    stages = accelerator_stages(RunTables.read(config)).of_transformer
    assert [stage.name for stage in stages] == ["pretrain", "finetune"]
    for stage in stages:
        with jax.numpy_rank_promotion("allow"):  # JAX's own kernels rely on it
            text = stage.trace(jax.devices()).lower(lowering_platforms=("tpu",)).as_text()
        assert "bf16" in text and "splash_mha_dkv" in text
