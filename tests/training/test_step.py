import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

from jaxdomain.errors import InputError
from jaxdomain.training import ScaledTrainState, compute_gradients, create_state, eval_step, train_step
from jaxdomain.training.devices import make_mesh
from tests.training import toy

KEY = jax.random.key(0)
SGD = optax.sgd(1.0)


def make_state(kind=TrainState, tx=SGD, apply_fn=toy.apply, **fields):
    return kind.create(apply_fn=apply_fn, params=toy.make_params(), tx=tx, **fields)


def step(**options):
    return functools.partial(train_step, **{"loss_fn": toy.loss} | options)


@pytest.fixture(scope="module")
def uneven():
    """A batch whose thirds have 1, 9 and 0 targets, and the weights, loss and norm of one plain step on it."""
    batch = toy.make_arrays(36)
    batch["weight"][:] = 0
    batch["weight"][0] = batch["weight"][1:27:3] = 1

    @jax.jit
    def plain(params):
        loss, grads = jax.value_and_grad(lambda params: toy.loss(params, toy.apply, batch, None)[0] / 10)(params)
        return jax.tree.map(jnp.subtract, params, grads), loss, optax.tree.norm(grads)

    return batch, plain(toy.make_params())


@pytest.mark.parametrize("num_microbatches", [1, 3])
@pytest.mark.parametrize("how", ["jit", "pmap", "shard_map"])
def test_the_step_does_not_depend_on_how_the_batch_is_split(uneven, how, num_microbatches):
    batch, expected = uneven
    fn = step(num_microbatches=num_microbatches, axis_name=None if how == "jit" else "data")
    if how == "pmap":
        batch = jax.tree.map(lambda x: x.reshape(4, 9, *x.shape[1:]), batch)
        fn = jax.pmap(fn, "data", in_axes=(None, 0, None), out_axes=None)
    elif how == "shard_map":
        fn = jax.jit(jax.shard_map(fn, mesh=make_mesh(), in_specs=(P(), P("data"), P()), out_specs=P()))
    else:
        fn = jax.jit(fn)
    state, metrics = fn(make_state(), batch, KEY)
    toy.assert_close((state.params, metrics["loss"], metrics["grad_norm"]), expected)
    assert (metrics["weight"], metrics["events"], state.step) == (10, 30, 1)


def test_the_penalty_is_added_once_and_the_norm_is_taken_before_clipping(uneven):
    batch, (params, loss, _) = uneven
    grads = jax.tree.map(np.subtract, toy.make_params(), params)
    grads["head"]["bias"] += 5
    state = make_state(tx=optax.chain(optax.clip_by_global_norm(0.1), SGD))
    fn = step(num_microbatches=3, penalty_fn=lambda params: 5 * params["head"]["bias"][0] + 2)
    _, metrics = jax.jit(fn)(state, batch, KEY)
    norm = np.sqrt(sum(np.sum(x**2) for x in jax.tree.leaves(grads)))
    toy.assert_close((metrics["grad_norm"], metrics["loss"], metrics["penalty"]), (norm, loss, 2))


def test_a_weight_of_zero_leaves_weights_and_optimizer_alone():
    state = make_state(tx=optax.adamw(0.1, weight_decay=0.5))
    after, metrics = jax.jit(step())(state, toy.make_arrays() | {"weight": np.zeros(40, np.float32)}, KEY)
    toy.assert_equal((after.params, after.opt_state), (state.params, state.opt_state))
    assert (after.step, metrics["loss"], metrics["skipped"]) == (1, 0, 1)


def test_each_step_microbatch_and_device_has_its_own_randomness():
    def loss_fn(params, apply_fn, batch, key):
        return 0.0, 1.0, {"draws": batch[0] * jax.random.uniform(key)}

    fn = functools.partial(compute_gradients, loss_fn=loss_fn, num_microbatches=2, axis_name="data")
    fn = jax.pmap(fn, "data", in_axes=(None, 0, None), out_axes=None)
    batch = np.eye(8, dtype=np.float32).reshape(4, 2, 8)
    draws = [fn(make_state().replace(step=number), batch, KEY)[1].aux["draws"] for number in (0, 1, 1)]
    assert len(np.unique(draws[:2])) == 16
    toy.assert_equal(draws[1], draws[2])


@pytest.mark.slow
def test_several_seeds_train_at_once_under_vmap_and_scan_with_a_subclass():
    class Named(TrainState):
        note: Any

    batch, fn = toy.make_arrays(), step(loss_fn=toy.dropout_loss)
    state = make_state(Named, optax.adam(0.1), note=np.float32(7))

    def three_steps(key):
        return jax.lax.scan(lambda state, _: fn(state, batch, key), state, length=3)

    keys = jax.random.split(KEY, 2)
    states, metrics = jax.jit(jax.vmap(three_steps))(keys)
    toy.assert_close(metrics["loss"][1], jax.jit(three_steps)(keys[1])[1]["loss"])
    assert metrics["loss"][0, 0] != metrics["loss"][1, 0]
    assert isinstance(states, Named) and states.note.tolist() == [7, 7]


def test_eval_step_has_no_dropout_and_reports_pairs_as_ratios():
    batch = toy.make_arrays()
    metrics = jax.jit(functools.partial(eval_step, loss_fn=toy.dropout_loss))(make_state(), batch)
    errors = np.asarray(jax.jit(toy.apply)(toy.make_params(), batch["x"])) - batch["y"]
    toy.assert_close((metrics["loss"], metrics["error/absolute"]), (np.mean(errors**2), np.abs(errors).mean()))


@pytest.mark.slow
def test_loss_scaling_skips_an_overflow_and_rescues_small_gradients():
    half = functools.partial(toy.apply, dtype=jnp.float16)
    fn, batch = jax.jit(step()), toy.make_arrays()
    state = make_state(ScaledTrainState, apply_fn=half, loss_scale=2.0**24, growth_interval=1)
    after, metrics = fn(state, batch, KEY)
    toy.assert_equal(after.params, state.params)
    assert (metrics["skipped"], after.loss_scale) == (1, 2.0**23)
    after, metrics = fn(state.replace(loss_scale=4.0), batch, KEY)
    assert (metrics["skipped"], after.loss_scale) == (0, 8)

    def faint(*args):
        loss_sum, weight, aux = toy.loss(*args)
        return loss_sum * 1e-10, weight, aux

    fn = jax.jit(functools.partial(compute_gradients, loss_fn=faint))
    plain, scaled, exact = (
        fn(state, batch, KEY)[0]["hidden"]["kernel"] * 1e9 for state in (make_state(apply_fn=half), state, make_state())
    )
    assert not plain.any()
    toy.assert_close(scaled, exact, 0.02)


def test_batch_norm_is_refused():
    model = nn.BatchNorm(use_running_average=False)
    variables = jax.eval_shape(model.init, KEY, np.ones((2, 2)))
    with pytest.raises(InputError, match=r"batch_stats.*GroupNorm"):
        create_state(model, variables, SGD)

    class WithStatistics(TrainState):
        batch_stats: Any

    with pytest.raises(InputError, match="batch_stats"):
        step()(make_state(WithStatistics, batch_stats={"mean": 0.0}), toy.make_arrays(), KEY)


def test_misuse_is_named():
    with pytest.raises(InputError, match="num_microbatches=3"):
        step(num_microbatches=3)(make_state(), toy.make_arrays(), KEY)
    with pytest.raises(InputError, match=r"\(loss_sum, weight, aux\)"):
        step(loss_fn=lambda *_: 1.0)(make_state(), toy.make_arrays(), KEY)
