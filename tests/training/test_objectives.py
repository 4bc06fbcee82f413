import jax
import numpy as np
import optax
import pytest
import scipy.special
from flax.training.train_state import TrainState

import jaxdomain as jd
from jaxdomain.batch import EOS, PAD
from jaxdomain.training import objectives
from jaxdomain.workflows.pretrain import init_params
from tests.synthetic import fit_tokenizer, make_events, model_config


@pytest.fixture(scope="module", params=["event", "flat"])
def setup(request):
    tokenizer = fit_tokenizer(request.param)
    dataset = jd.prepare_clm_dataset(make_events(3, longest=3), tokenizer, 15)
    batch = jax.tree.map(lambda *rows: np.stack(rows), dataset[0], dataset[-1], dataset[0])
    model = jd.DomainTransformerForCausalLM(model_config(tokenizer))
    return tokenizer, model, jax.tree.map(lambda x: 5 * x, init_params(model, 0)), batch


def sums(tokenizer, model, params, batch):
    return jax.device_get(jax.jit(jd.causal_lm_loss(tokenizer), static_argnums=1)(params, model.apply, batch, None))


def test_the_loss_matches_its_definition_also_in_blocks(setup, monkeypatch):
    tokenizer, model, params, batch = setup
    batch.targets[0, 0], batch.targets[0, 0, 0] = PAD, EOS
    logits = np.asarray(jax.jit(model.apply)({"params": params}, *batch.tokens))
    parts = tokenizer.parts if tokenizer.layout == "event" else [tokenizer.parts[0]._replace(start=0, stop=10**6)]
    losses = []
    for row, ids in zip(logits.reshape(45, -1), batch.targets.reshape(45, -1), strict=True):
        for part in parts:
            if len(mine := ids[(ids != PAD) & (ids >= part.start) & (ids < part.stop)]):
                losses.append(-scipy.special.log_softmax(row[part.start : part.stop])[mine - part.start].mean())
    for limit in (10**9, 1500):
        monkeypatch.setattr(objectives, "_MAX_LOGITS", limit)
        total, weight, aux = sums(*setup)
        assert (total, weight) == pytest.approx((sum(losses), len(losses)), rel=1e-5)
        assert sum(value[0] for name, value in aux.items() if name.startswith("loss/")) == pytest.approx(
            total, rel=1e-5
        )


@pytest.mark.slow
def test_micro_batches_with_1_9_and_0_targets_give_the_gradient_of_one_batch(setup):
    tokenizer, model, params, batch = setup
    targets = np.zeros_like(batch.targets)
    targets[0, :1, 0], targets[1, :9, 0] = 5, 6
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(1.0))
    step = jax.jit(jd.train_step, static_argnames=("loss_fn", "num_microbatches"))
    whole, split = (
        step(
            state,
            batch._replace(targets=targets),
            jax.random.key(0),
            loss_fn=jd.causal_lm_loss(tokenizer),
            num_microbatches=count,
        )
        for count in (1, 3)
    )
    assert 0 < float(split[1]["grad_norm"]) == pytest.approx(float(whole[1]["grad_norm"]), rel=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), whole[0].params, split[0].params)


@pytest.mark.parametrize(
    ("task", "outputs", "label", "expected"),
    [
        ("binary", [[0.0], [np.log(3)]], 1, (np.log(2) + np.log(4 / 3)) / 2),
        ("multiclass", [[0.0, 0.0, 0.0], [0.0, 0.0, np.log(2)]], 2, (np.log(3) + np.log(2)) / 2),
        ("regression", [[1.0], [4.0]], 2.0, 2.5),
    ],
)
def test_each_member_has_its_own_label_loss_and_examples_are_weighted(task, outputs, label, expected):
    batch = np.array([outputs] * 2, np.float32), np.array([label] * 2), np.array([3.0, 0.0])
    total, weight, _ = jd.label_loss(task)(None, lambda _, outputs: outputs, batch, None)
    assert (float(total), float(weight)) == pytest.approx((3 * expected, 3), rel=1e-5)
