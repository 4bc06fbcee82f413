import jax
import numpy as np
import pytest

from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import InputError
from jaxdomain.training.optimizer import make_optimizer, make_schedule
from tests.training import toy

FLAT = TrainConfig(learning_rate=0.1, lr_scheduler_type="constant", warmup_steps=0, weight_decay=0.0)


def first_update(tx, params, gradient):
    grads = jax.tree.map(lambda x: np.full_like(x, gradient), params)
    updates, _ = jax.jit(lambda: tx.update(grads, tx.init(params), params))()
    return jax.tree.map(lambda x: round(float(np.asarray(x).mean()), 4), updates)


def test_norms_and_biases_do_not_decay_even_when_stacked():
    matrix = np.ones((2, 2), np.float32)
    params = {"layers": {"kernel": matrix, "scale": matrix, "bias": matrix, "time_bias": matrix, "gain": matrix[0]}}
    updates = first_update(make_optimizer(FLAT.replace(weight_decay=0.5), 10), params, 0)
    assert updates == {"layers": {"kernel": -0.05, "scale": 0, "bias": 0, "time_bias": 0, "gain": 0}}


def test_muon_evens_out_each_matrix_of_a_stack_and_leaves_other_weights_to_adamw():
    shapes = {"layers": (3, 32, 48), "members": (48, 8, 32), "narrow": (48, 4)}
    rng = np.random.default_rng(0)
    grads = {name: {"kernel": rng.normal(size=shape).astype(np.float32)} for name, shape in shapes.items()}
    grads["embed"] = {"embedding": rng.normal(size=(48, 32)).astype(np.float32)}
    tx = make_optimizer(FLAT.replace(optimizer="muon", max_grad_norm=None), 10)
    updates, _ = jax.jit(lambda: tx.update(grads, tx.init(grads), grads))()

    for stack in (updates["layers"]["kernel"], updates["members"]["kernel"].swapaxes(0, 1)):
        assert np.linalg.cond(stack).max() < 2 < np.linalg.cond(grads["layers"]["kernel"]).min()
    np.testing.assert_allclose(updates["narrow"]["kernel"], -0.1 * np.sign(grads["narrow"]["kernel"]), atol=1e-3)
    np.testing.assert_allclose(updates["embed"]["embedding"], -0.1 * np.sign(grads["embed"]["embedding"]), atol=1e-3)


def test_parts_have_their_own_rates():
    params = {"body": {"kernel": np.ones(2, np.float32)}, "head": np.ones(2, np.float32)}
    updates = first_update(make_optimizer(FLAT, 10, {"body": 0.01}), params, 1)
    assert updates == {"body": {"kernel": -0.01}, "head": -0.1}
    with pytest.raises(InputError, match=r"'bdoy'.*body, head"):
        make_optimizer(FLAT, 10, {"bdoy": 0.01}).init(params)


@pytest.mark.parametrize(("kind", "at_three_quarters"), [("cosine", 0.1464), ("linear", 0.25), ("constant", 1)])
def test_schedules(kind, at_three_quarters):
    schedule = make_schedule(TrainConfig(learning_rate=1, lr_scheduler_type=kind, warmup_steps=4), 104)
    rates = np.asarray(jax.jit(schedule)(np.arange(104)))
    np.testing.assert_allclose(rates[[0, 1, 4, 79]], [0.2, 0.4, 1, at_three_quarters], atol=1e-4)
    assert rates.min() > 0


def test_only_the_default_warm_up_is_capped():
    assert [TrainConfig().warmup_for(steps) for steps in (5, 200, 100_000)] == [0, 20, 500]
    assert TrainConfig(warmup_steps=500).warmup_for(200) == 500
    assert TrainConfig(warmup_ratio=0.05).warmup_for(200) == 10


@pytest.mark.parametrize(("warmup", "warnings"), [(2, 0), (50, 1)])
def test_only_a_warm_up_that_outlasts_the_run_is_pointed_out(caplog, warmup, warnings):
    toy.fit(toy.CONFIG.replace(max_steps=4, warmup_steps=warmup))
    assert (
        caplog.text.count("warm-up") == caplog.text.count("warm-up of 50 steps is longer than the run of 4") == warnings
    )
