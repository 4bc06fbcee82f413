"""Low-rank adapters (Hu et al., 2022) for every matrix of the Transformer's layers.

The adapters are a pytree of their own. Training hands them to the model as the collection `adapters`, and what is
saved or scored has them merged into its weights.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Params = dict[str, Any]


def init_adapters(key: Array, transformer: Params, rank: int) -> Params:
    """Adapters that change nothing yet, since `up` is zero."""
    kernels = {name: layer["kernel"] for name, layer in sorted(transformer["layers"].items()) if "kernel" in layer}
    adapters = {}
    for index, (name, kernel) in enumerate(kernels.items()):
        num_layers, inputs, outputs = kernel.shape
        down = jax.random.normal(jax.random.fold_in(key, index), (num_layers, inputs, rank)) * inputs**-0.5
        adapters[name] = {"down": down, "up": jnp.zeros((num_layers, rank, outputs))}
    return adapters


def merge_adapters(transformer: Params, adapters: Params) -> Params:
    """The Transformer's weights with `down @ up` added to each matrix: LoRA with alpha equal to the rank."""
    layers = dict(transformer["layers"])
    for name, adapter in adapters.items():
        change = jnp.matmul(adapter["down"], adapter["up"], precision="highest")
        layers[name] = {"kernel": layers[name]["kernel"] + change}
    return transformer | {"layers": layers}


def drop_inputs(adapters: Params, rate: float, key: Array) -> Params:
    """Hides inputs from the adapters. Unlike in the paper, one mask serves a whole micro-batch."""
    dropped = {}
    for index, (name, adapter) in enumerate(sorted(adapters.items())):
        kept = jax.random.bernoulli(jax.random.fold_in(key, index), 1 - rate, (*adapter["down"].shape[:2], 1))
        dropped[name] = adapter | {"down": adapter["down"] * kept / (1 - rate)}
    return dropped


def adapted_product(
    x: Float[Array, "N I"], kernel: Float[Array, "I O"], down: Float[Array, "I R"], up: Float[Array, "R O"]
) -> Float[Array, "N O"]:
    """Computes `x @ (kernel + down @ up)`, in which the kernel is frozen.

    The factors' gradients take four narrow products, where the way through the whole matrix's takes one wide one.
    """
    is_narrow = 2 * (down.size + up.size) < kernel.size
    product = _through_factors if is_narrow else _product
    return product(x, jax.lax.stop_gradient(kernel), down, up)


def _product(x: Array, kernel: Array, down: Array, up: Array) -> Array:
    return x @ (kernel + down @ up).astype(x.dtype)


def _backward(inputs: tuple[Array, ...], d_out: Array) -> tuple[Array | None, ...]:
    x, kernel, down, up = inputs
    d_down = x.T @ (d_out @ up.T.astype(x.dtype))
    d_up = (x @ down.astype(x.dtype)).T @ d_out
    d_x = _product(d_out, kernel.T, up.T, down.T)
    return d_x, None, d_down.astype(down.dtype), d_up.astype(up.dtype)


_through_factors = jax.custom_vjp(_product)
_through_factors.defvjp(lambda *inputs: (_product(*inputs), inputs), _backward)
