"""Low-rank adapters (Hu et al., 2022) for every matrix of the Transformer's layers.

The adapters are a pytree of their own that is merged into the weights, so the model's code never sees them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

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


def merge_adapters(transformer: Params, adapters: Params, dropout: float = 0.0, key: Array | None = None) -> Params:
    """The Transformer's weights with `down @ up` added to each matrix: LoRA with alpha equal to the rank.

    With a key, dropout hides inputs from the adapters. Unlike the paper's, one mask serves a whole micro-batch.
    """
    layers = dict(transformer["layers"])
    for index, (name, adapter) in enumerate(sorted(adapters.items())):
        down = adapter["down"]
        if key is not None and dropout:
            kept = jax.random.bernoulli(jax.random.fold_in(key, index), 1 - dropout, (*down.shape[:2], 1))
            down = down * kept / (1 - dropout)
        layers[name] = {"kernel": layers[name]["kernel"] + jnp.matmul(down, adapter["up"], precision="highest")}
    return transformer | {"layers": layers}
