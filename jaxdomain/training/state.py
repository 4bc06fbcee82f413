"""Training states, and the precision that they go with."""

from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.training.train_state import TrainState
from jaxtyping import Array, PyTree

from jaxdomain.errors import InputError

MAX_LOSS_SCALE = 2.0**24


class ScaledTrainState(TrainState):
    """A state for fp16 activations, with dynamic loss scaling (Micikevicius et al., 2018).

    The step multiplies the mean loss by `loss_scale`, so that small gradients survive in fp16. An overflow skips the
    update and halves the scale; `growth_interval` steps without one double it.
    """

    loss_scale: Any = 2.0**15
    good_steps: Any = 0
    growth_interval: int = struct.field(pytree_node=False, default=2000)

    def adjust_scale(self, overflow: Array) -> Self:
        """The state with the scale for the next step."""
        grow = self.good_steps + 1 >= self.growth_interval
        scale = self.loss_scale * jnp.where(overflow, 0.5, jnp.where(grow, 2.0, 1.0))
        good_steps = jnp.where(overflow | grow, 0, self.good_steps + 1)
        return self.replace(loss_scale=jnp.clip(scale, 1.0, MAX_LOSS_SCALE), good_steps=good_steps)


def create_state(
    model: nn.Module, params: PyTree, tx: optax.GradientTransformation, *, loss_scaling: bool = False
) -> TrainState:
    """A state at step 0, for `train_step`.

    Args:
        model: Its `apply` becomes the state's `apply_fn`.
        params: Its weights, or all that `model.init` returned.
        tx: Any Optax optimizer.
        loss_scaling: Gives a `ScaledTrainState`, which a model with fp16 activations needs.
    """
    kind = ScaledTrainState if loss_scaling else TrainState
    return kind.create(apply_fn=model.apply, params=unwrap(params), tx=tx)


def unwrap(variables: PyTree) -> PyTree:
    """The weights, without the outer "params" level that `model.init` puts around them."""
    if not isinstance(variables, Mapping) or "params" not in variables:
        return variables
    if others := [name for name in variables if name != "params"]:
        raise _mutable(others[0])
    return variables["params"]


def refuse_collections(state: TrainState) -> None:
    """Refuses BatchNorm's statistics, which the step would leave stale or train as if they were weights."""
    among_params = isinstance(state.params, Mapping) and "batch_stats" in state.params
    if among_params or jax.tree.leaves(getattr(state, "batch_stats", None)):
        raise _mutable("batch_stats")


def activation_dtype(precision: str, platform: str | None = None) -> Any:
    """The dtype to build a model with. `auto` is fp32 on a CPU and bf16 on accelerators."""
    if precision == "auto":
        precision = "fp32" if (platform or jax.default_backend()) == "cpu" else "bf16"
    return {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}[precision]


def _mutable(collection: str) -> InputError:
    return InputError(
        f"The model has the mutable collection {collection!r}, and only 'params' is trained. BatchNorm's statistics "
        "would depend on padding, micro-batches and devices: use nn.GroupNorm or nn.LayerNorm in its place."
    )
