"""The one training step. It is pure and not compiled: wrap it in `jax.jit`, `jax.pmap`, `jax.vmap` or `lax.scan`.

A loss is `loss_fn(params, apply_fn, batch, key) -> (loss_sum, weight, aux)`. In evaluation `key` is None, which means
no dropout. `aux` is a dict of further sums; an entry that is a `(sum, weight)` pair is reported as their ratio. The
step's own metrics, such as `loss` and `weight`, take the place of an entry of the same name.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from jaxtyping import Array, Float, PyTree

from jaxdomain.batch import LossFn
from jaxdomain.errors import InputError
from jaxdomain.training.state import ScaledTrainState, refuse_collections

PenaltyFn = Callable[[PyTree], Array]
Metrics = dict[str, Array]
State = TypeVar("State", bound=TrainState)


class Totals(NamedTuple):
    """What a loss returns, added up over micro-batches and devices."""

    loss_sum: Float[Array, ""]
    weight: Float[Array, ""]
    aux: dict[str, Any]

    def metrics(self) -> Metrics:
        """Returns `loss`, `weight`, and each entry of `aux`: a sum as it is, a pair as its ratio."""
        aux = {name: _mean(*value) if isinstance(value, tuple) else value for name, value in self.aux.items()}
        return aux | {"loss": _mean(self.loss_sum, self.weight), "weight": self.weight}


def train_step(
    state: State,
    batch: PyTree,
    key: Array | None,
    *,
    loss_fn: LossFn,
    num_microbatches: int = 1,
    axis_name: str | None = None,
    penalty_fn: PenaltyFn | None = None,
) -> tuple[State, Metrics]:
    """Updates the weights once, with the gradient of `loss_sum / weight + penalty_fn(params)`.

    Sums and weights are added up over micro-batches and devices and divided once, so the result does not depend on
    how the batch was split. A total weight of zero, or an overflow under a `ScaledTrainState`, leaves the weights and
    the optimizer as they were; `state.step` counts the batch all the same.

    Args:
        state: Flax's `TrainState`, or a subclass.
        batch: Any pytree of arrays that lead with the batch axis.
        key: The same key may be given at every step: step, micro-batch and device are folded into it.
        loss_fn: From `(params, apply_fn, batch, key)` to `(loss_sum, weight, aux)`, where `aux` is a dict of more sums.
        num_microbatches: Runs the batch in this many parts, one after another, to save memory.
        axis_name: The mapped axis to add up over, inside `jax.pmap` or `jax.shard_map`.
        penalty_fn: A penalty on the weights. It is reported as `penalty`, and is no part of `loss`.

    Returns:
        The new state, and `loss`, `weight`, `grad_norm` (before clipping), `skipped` and the entries of `aux`.

    Example:
        >>> def loss_fn(params, apply_fn, batch, key):
        ...     return jnp.sum((apply_fn(params, batch["x"]) - batch["y"]) ** 2), len(batch["y"]), {}
        >>> state = TrainState.create(apply_fn=lambda p, x: p["w"] * x, params={"w": 0.0}, tx=optax.sgd(0.1))
        >>> step = jax.jit(train_step, static_argnames="loss_fn")
        >>> state, metrics = step(state, {"x": jnp.ones(4), "y": jnp.ones(4)}, jax.random.key(0), loss_fn=loss_fn)
        >>> float(metrics["loss"]), float(metrics["grad_norm"])
        (1.0, 2.0)
    """
    grads, totals = compute_gradients(
        state, batch, key, loss_fn=loss_fn, num_microbatches=num_microbatches, axis_name=axis_name
    )
    state, metrics = apply_gradients(state, grads, totals.weight, penalty_fn=penalty_fn)
    return state, totals.metrics() | metrics


def eval_step(state: TrainState, batch: PyTree, *, loss_fn: LossFn, axis_name: str | None = None) -> Metrics:
    """Returns the metrics of one batch, without dropout. Weigh them by `weight` to average over several batches."""
    totals = compute_totals(state.params, state.apply_fn, batch, None, loss_fn=loss_fn)
    if axis_name is not None:
        totals = jax.lax.psum(totals, axis_name)
    return totals.metrics()


def compute_gradients(
    state: TrainState,
    batch: PyTree,
    key: Array | None,
    *,
    loss_fn: LossFn,
    num_microbatches: int = 1,
    axis_name: str | None = None,
) -> tuple[PyTree, Totals]:
    """Returns the gradient of `loss_sum`, not yet divided by the weight, and the totals: `train_step`'s first half."""
    refuse_collections(state)
    # Under shard_map, the gradient of weights that are the same on all devices would be added up twice.
    params = _varying(state.params, axis_name)

    def differentiate(microbatch: PyTree, index: Array | int) -> tuple[PyTree, Totals]:
        own_key = _fold(key, state.step, index, axis_name)

        def totals_of(params: PyTree) -> Totals:
            return compute_totals(params, state.apply_fn, microbatch, own_key, loss_fn=loss_fn)

        if isinstance(state, ScaledTrainState):
            return _scaled_gradients(totals_of, params, state.loss_scale)
        return _gradients(totals_of, params)

    if num_microbatches == 1:
        sums = differentiate(batch, 0)
    else:
        sums = _accumulate(differentiate, batch, num_microbatches, axis_name)
    if axis_name is not None:
        sums = jax.lax.psum(_varying(sums, axis_name), axis_name)
    return sums


def apply_gradients(
    state: State, grads: PyTree, weight: Array | float, *, penalty_fn: PenaltyFn | None = None
) -> tuple[State, Metrics]:
    """Divides summed gradients by `weight`, adds the penalty's, and updates the state: `train_step`'s second half."""
    metrics = {}
    grads = jax.tree.map(lambda grad: _mean(grad, weight).astype(grad.dtype), grads)
    if penalty_fn is not None:
        metrics["penalty"], penalty_grads = jax.value_and_grad(penalty_fn)(state.params)
        grads = jax.tree.map(jnp.add, grads, penalty_grads)
    metrics["grad_norm"] = optax.tree.norm(grads)

    skip = jnp.equal(weight, 0)
    if isinstance(state, ScaledTrainState):
        overflow = ~jnp.isfinite(metrics["grad_norm"])
        skip |= overflow
        metrics["loss_scale"] = state.loss_scale
        state = state.adjust_scale(overflow)
    metrics["skipped"] = skip.astype(jnp.float32)

    updated = state.apply_gradients(grads=grads)
    kept = jax.tree.map(lambda old, new: jnp.where(skip, old, new), state, updated)
    return kept.replace(step=updated.step), metrics


def compute_totals(
    params: PyTree, apply_fn: Callable[..., Any], batch: PyTree, key: Array | None, *, loss_fn: LossFn
) -> Totals:
    """Calls a loss, and casts what it returns to float32, in which sums do not overflow."""
    result = loss_fn(params, apply_fn, batch, key)
    is_triple = isinstance(result, tuple | list) and len(result) == 3
    if not is_triple or any(jnp.ndim(scalar) for scalar in result[:2]):
        raise InputError(
            "loss_fn must return (loss_sum, weight, aux): two scalars and a dict, such as "
            "(jnp.sum(losses * weights), weights.sum(), {}). "
            f"It returned the shapes {jax.tree.map(jnp.shape, result)}."
        )
    loss_sum, weight, aux = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), result)
    return Totals(loss_sum, weight, dict(aux))


def _gradients(totals_of: Callable[[PyTree], Totals], params: PyTree) -> tuple[PyTree, Totals]:
    def loss(params: PyTree) -> tuple[Array, Totals]:
        totals = totals_of(params)
        return totals.loss_sum, totals

    return jax.grad(loss, has_aux=True)(params)


def _scaled_gradients(totals_of: Callable[[PyTree], Totals], params: PyTree, scale: Array) -> tuple[PyTree, Totals]:
    """Differentiates `scale` times the mean loss, so that small gradients survive in fp16, and undoes that factor."""

    def scaled_loss(params: PyTree) -> tuple[Array, Totals]:
        totals = totals_of(params)
        factor = _mean(scale, jax.lax.stop_gradient(totals.weight))
        return totals.loss_sum * factor, totals

    grads, totals = jax.grad(scaled_loss, has_aux=True)(params)
    factor = _mean(scale, totals.weight)
    return jax.tree.map(lambda grad: grad / factor, grads), totals


def _accumulate(fn: Callable[[PyTree, Array], PyTree], batch: PyTree, count: int, axis_name: str | None) -> PyTree:
    """Adds up `fn(microbatch, index)` over `count` micro-batches, one after another."""
    fn = jax.jit(fn)  # so that finding its shapes and scanning it share one trace

    def add(sums: PyTree, numbered: tuple[PyTree, Array]) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, sums, fn(*numbered)), None

    numbered = (_split(batch, count), jnp.arange(count))
    first = jax.tree.map(lambda x: x[0], numbered)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(fn, *first))
    sums, _ = jax.lax.scan(add, _varying(zeros, axis_name), numbered)
    return sums


def _split(batch: PyTree, count: int) -> PyTree:
    """Deals rows out in turn, so that each micro-batch takes an equal share of the rows that each device holds."""

    def deal(x: Array) -> Array:
        if count < 1 or not jnp.ndim(x) or len(x) % count:
            raise InputError(f"A batch of shape {jnp.shape(x)} does not divide into num_microbatches={count} parts.")
        return jnp.swapaxes(x.reshape(len(x) // count, count, *x.shape[1:]), 0, 1)

    return jax.tree.map(deal, batch)


def _fold(key: Array | None, step: Array | int, microbatch: Array | int, axis_name: str | None) -> Array | None:
    """Derives the key of one micro-batch, at one step, on one device."""
    if key is None:
        return None
    key = jax.random.fold_in(key, step)
    key = jax.random.fold_in(key, microbatch)
    return key if axis_name is None else jax.random.fold_in(key, jax.lax.axis_index(axis_name))


def _mean(total: Array, weight: Array | float) -> Array:
    """Divides by a weight that may be zero."""
    return total / jnp.where(weight == 0, 1, weight)


def _varying(tree: PyTree, axis_name: str | None) -> PyTree:
    """Marks arrays as differing between devices, where `jax.shard_map` keeps track of that."""
    if axis_name is None:
        return tree
    zero = 0 * jax.lax.axis_index(axis_name)  # unlike `lax.pcast`, this takes arrays that are marked already
    return jax.tree.map(lambda x: x + zero.astype(jnp.result_type(x)), tree)
