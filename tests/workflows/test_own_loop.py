"""`jd.pretraining` and `jd.finetuning` hand a loop of the user's all that `run` trains."""

import functools
import pathlib

import grain
import jax
import numpy as np
import optax
import pytest

import jaxdomain as jd
from jaxdomain.saved import SavedModel, flatten
from jaxdomain.training import Run, read_checkpoint
from tests.synthetic import CUTOFFS, make_events, make_labels, write_run

pytestmark = pytest.mark.slow

STEPS = 4


def configured(folder, **changes):
    sections = {"pretrain": {"max_steps": STEPS}, "finetune": {"max_steps": STEPS} | changes.pop("finetune", {})}
    return jd.RunConfig.read(write_run(folder, **sections | changes))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return configured(tmp_path_factory.mktemp("own-loop"))


@pytest.fixture(scope="module")
def stages(config):
    return {"pretrain": jd.pretraining(config), "finetune": jd.finetuning(config)}


def train(stage, tx, batches, key):
    state, losses = jd.create_state(stage.model, stage.params, tx), []
    step = jax.jit(functools.partial(jd.train_step, loss_fn=stage.loss_fn, penalty_fn=stage.penalty_fn))
    for batch in batches:
        state, metrics = step(state, batch, key)
        losses.append(float(metrics["loss"]))
    return state.params, losses


def assert_same_weights(actual, expected):
    actual, expected = flatten(actual), flatten(expected)
    assert actual.keys() == expected.keys()
    # Adam makes a whole step of a gradient that is all rounding, so a few numbers may differ.
    differences = np.concatenate([np.abs(actual[name] - expected[name]).ravel() for name in expected])
    assert np.quantile(differences, 0.99) < 2e-5  # a step at tiny's rate moves a weight by about 1e-3


def last_weights(config, name):
    return read_checkpoint(pathlib.Path(config.output, "checkpoints", name, str(STEPS)))[0]


@pytest.mark.parametrize("name", ["pretrain", "finetune"])
def test_the_optimizer_and_the_batches_of_run_give_its_weights(config, stages, name):
    stage = stages[name]
    params, losses = train(stage, stage.optimizer(), stage.batches(), jax.random.key(stage.config.seed))
    jd.run(config, "finetune")
    assert len(losses) == STEPS
    assert_same_weights(params, last_weights(config, name))
    with pytest.raises(AssertionError):
        assert_same_weights(stage.params, params)


@pytest.mark.parametrize("name", ["pretrain", "finetune"])
def test_the_loss_falls_and_the_saved_model_scores_and_exports(stages, name, tmp_path):
    stage = stages[name]
    assert isinstance(stage.rows, grain.MapDataset)
    batches = stage.rows.shuffle(0).repeat(12).batch(16, drop_remainder=True)
    params, losses = train(stage, optax.adamw(3e-3), batches, jax.random.key(0))
    assert np.mean(losses[-4:]) < np.mean(losses[:4])

    stage.save(params, tmp_path / "mine")
    scorer = jd.load(tmp_path / "mine")
    assert_same_weights(scorer.saved.params, params)
    if name == "pretrain":
        assert scorer.forecast(make_events(), cutoff=CUTOFFS[1])["p_any"].is_between(0, 1).all()
    else:
        assert scorer.predict(make_events(), make_labels())["score"].std() > 0
        assert sum(scorer.saved.config.votes.values()) == pytest.approx(1, abs=0.01)
    pytest.importorskip("transformers")
    assert max(jd.export_to_torch(tmp_path / "mine", tmp_path / "torch").differences.values()) < 1e-4


@pytest.mark.parametrize(("ideal", "share"), [(-1, 0), (0.2, 0.25), (0.6, 0.5), (2, 1)])
def test_the_joint_steps_keep_the_share_of_their_change_that_is_best_on_valid(stages, monkeypatch, ideal, share):
    stage = stages["finetune"]

    def moved(distance):
        return jax.tree.map(lambda weight: weight + np.float32(distance), stage.params)

    def evaluate(params):
        distance = np.mean(params["head"]["gate"] - stage.params["head"]["gate"])
        return {"eval_loss": float(distance - ideal) ** 2}

    monkeypatch.setattr(stage, "evaluate", evaluate)
    history = [{"step": step, **evaluate(moved(step))} for step in (0, 1)]
    best_step = int(ideal > 0.5)
    state = jd.create_state(stage.model, moved(1), optax.identity())
    saved = stage.model_of(Run(state, history, moved(best_step), best_step))
    assert_same_weights(saved.params, moved(share))
    metrics = saved.statistics["metrics"]
    assert metrics["step"] * metrics.get("share", 1) == share


def test_the_joint_steps_have_their_own_dropout_on_embeddings_which_the_saved_model_lacks(config, stages):
    stage = stages["finetune"]
    assert stage.model.config.input_dropout == 0.4
    assert stage.to_saved(stage.params).config.transformer.input_dropout == config.model.dropout == 0.1
    without = config.replace(finetune=config.finetune.replace(embedding_dropout=0))
    assert jd.finetuning(without).model.config.input_dropout == 0
    for keys in ({"mode": "lora"}, {"embedding_dropout": None}):
        assert jd.FinetuneConfig(**keys).sized("tiny", 100, 100).embedding_dropout is None


def test_the_linear_member_starts_from_what_was_pretrained_to_forecast(config):
    frozen = config.replace(finetune=config.finetune.replace(mode="frozen"))
    with_forecasts = jd.finetuning(frozen).params["head"]["linear"]
    stage = jd.finetuning(frozen)
    del stage.tuning.base.params["objectives_forecast"]
    assert not np.allclose(stage.params["head"]["linear"], with_forecasts)


def test_a_run_starts_from_what_pretraining_saved(stages, tmp_path):
    params = jax.tree.map(lambda weight: weight + 0.01, stages["pretrain"].params)
    stages["pretrain"].save(params, tmp_path / "mine")
    stage = jd.finetuning(configured(tmp_path, finetune={"pretrained": str(tmp_path / "mine"), "head_first_steps": 0}))
    assert_same_weights(stage.params["transformer"], params["transformer"])
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_pmap_gives_the_loss_and_the_gradient_of_jit(tmp_path):
    stage = jd.pretraining(configured(tmp_path, model={"dropout": 0.0}))
    batch, state = stage.rows.batch(8)[0], jd.create_state(stage.model, stage.params, optax.sgd(0.1))
    step = functools.partial(jd.train_step, loss_fn=stage.loss_fn)
    mapped = jax.pmap(functools.partial(step, axis_name="d"), "d", in_axes=(None, 0, None), out_axes=None)
    by_device = jax.tree.map(lambda x: x.reshape(4, 2, *x.shape[1:]), batch)
    _, expected = jax.jit(step)(state, batch, jax.random.key(0))
    _, metrics = mapped(state, by_device, jax.random.key(0))
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(metrics[name], expected[name], rtol=1e-4)


@pytest.mark.parametrize(("mode", "trained"), [("lora", {"adapters", "head"}), ("frozen", {"head"})])
def test_frozen_weights_stay_out_of_the_state_and_go_into_the_saved_model(config, stages, tmp_path, mode, trained):
    settings = {"mode": mode, "lora_rank": 2, "head_first_steps": 0, "pretrained": f"{config.output}/pretrained"}
    stage = jd.finetuning(configured(tmp_path, finetune=settings))
    params, _ = train(stage, optax.adam(0.01), stage.rows.repeat().batch(8)[:2], jax.random.key(0))
    stage.save(params, tmp_path / "mine")
    before, after = (
        SavedModel.load(path).params["transformer"] for path in (settings["pretrained"], tmp_path / "mine")
    )
    assert params.keys() == trained
    assert_same_weights(after["embed"], before["embed"])
    assert np.array_equal(after["layers"]["up"]["kernel"], before["layers"]["up"]["kernel"]) == (mode == "frozen")


def test_each_repeat_has_the_same_events_and_new_cutoffs(stages):
    rows = stages["pretrain"].rows
    first, second = rows.repeat(2)[0], rows.repeat(2)[len(rows)]
    np.testing.assert_array_equal(first.events.input_ids, second.events.input_ids)
    assert not np.array_equal(first.targets["forecast"].anchors.idle, second.targets["forecast"].anchors.idle)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda params: jax.tree.map(lambda x: np.stack([x, x]), params), "no axis for devices"),
        (lambda params: {"transformer": params["transformer"]}, "objectives_"),
        (lambda params: jax.tree.map(lambda x: x * np.nan, params), "not finite"),
        (lambda params: (params,), "state.params"),
    ],
)
def test_weights_that_do_not_suit_the_stage_are_not_saved(stages, tmp_path, change, message):
    with pytest.raises(jd.InputError, match=message):
        stages["pretrain"].save(change(stages["pretrain"].params), tmp_path / "mine")
    assert not (tmp_path / "mine").exists()
