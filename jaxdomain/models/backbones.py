"""Sequence models of your own, in place of the Transformer's layers.

A backbone is a Flax module that is called as `(x, segment_ids, positions, train)`. `x` is [B, T, D], and so is the
result. A row holds several users' histories, each of which starts where `positions` is 0.
"""

import inspect
import math
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxdomain.config.model import describe
from jaxdomain.errors import InputError


def check_backbone(backbone: nn.Module, width: int, length: int) -> None:
    """Refuses one whose output at a position moves with a later position or another user, as that would leak."""
    _check_interface(backbone)
    name, rng = describe(backbone), np.random.default_rng(0)
    # The second user starts near the middle, but within a block of any size that divides the row.
    half = max(start for start in range(1, length // 2 + 2) if math.gcd(start, length) == 1)
    x = rng.normal(size=(2, length, width)).astype(np.float32)
    places = np.tile(np.arange(length, dtype=np.int32), (2, 1))
    layout = np.stack([1 + (places >= half), places - half * (places >= half)]).astype(np.int32)
    variables = jax.jit(lambda key: backbone.init(key, x, *layout, False))(key := jax.random.key(0))
    if others := variables.keys() - {"params"}:
        raise InputError(
            f"The backbone {name} has the collection '{others.pop()}'. Only `params` are trained and saved."
        )

    @jax.jit
    def apply(variables: Any, x: jax.Array, layout: jax.Array) -> list[Any]:
        return [backbone.apply(variables, x, *layout, train, rngs={"dropout": key}) for train in (False, True)]

    shapes = jax.tree.map(np.shape, jax.eval_shape(apply, variables, x, layout)[0])
    if shapes != x.shape:
        raise InputError(f"The backbone {name} turns {x.shape} into {shapes}. Return one array of its input's shape.")

    # A weight that starts at zero could hide a path. But noise may take another out of its range.
    noisy = jax.tree.map(lambda w: w + rng.normal(0, 0.05, w.shape).astype(w.dtype), variables)
    variables = noisy if np.isfinite(np.array(apply(noisy, x, layout), np.float32)).all() else variables

    def run(x: np.ndarray, layout: np.ndarray) -> np.ndarray:
        if not np.isfinite(outputs := np.array(apply(variables, x, layout), np.float32)).all():
            raise InputError(f"The backbone {name} gives NaN or infinity. Mind the padding, where `segment_ids` is 0.")
        return outputs

    before = run(x, layout)

    def moves(changed: tuple[int, slice], watched: tuple[int, slice], layout: np.ndarray = layout) -> bool:
        other = x.copy()
        other[changed] = rng.normal(size=other[changed].shape)
        return not np.allclose(run(other, layout)[:, *watched], before[:, *watched], atol=1e-4)

    for cut in np.unique(np.linspace(1, length - 1, 12).astype(int)):
        ended = layout.copy()  # how long a history goes on is part of the future too
        ended[:, 0, cut:] = 0
        if any(moves((0, slice(cut, None)), (0, slice(cut)), each) for each in (layout, ended)):
            raise InputError(f"The backbone {name} looks ahead, which would leak the future. Make it causal.")
    if moves((0, slice(half)), (0, slice(half, None))) or moves((1, slice(None)), (0, slice(None))):
        raise InputError(
            f"The backbone {name} lets one user's history reach another's. Start anew wherever `positions` is 0, and "
            "keep rows apart."
        )


def _check_interface(backbone: nn.Module) -> None:
    try:
        inspect.signature(backbone).bind("x", "segment_ids", "positions", "train")
    except TypeError:
        raise InputError(
            f"The backbone {describe(backbone)} must take `x, segment_ids, positions, train`, all by position."
        ) from None
    try:
        hash(backbone)  # scoring is compiled once for each model
    except TypeError:
        raise InputError(
            f"The backbone {describe(backbone)} has an attribute that cannot be hashed. Use a tuple, not a list."
        ) from None
