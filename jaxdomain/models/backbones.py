"""Sequence models of your own, in place of the Transformer's layers.

A backbone is a Flax module that is called as `(x, segment_ids, positions, train)`. `x` is [B, T, D], and so is the
result. A row holds several users' histories, each of which starts where `positions` is 0.
"""

import inspect
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Float, Int

from jaxdomain.config.model import describe
from jaxdomain.errors import InputError

Stretch = tuple[int, slice]
"""A row, and some of its positions."""


class _Inputs(NamedTuple):
    x: Float[np.ndarray, "B T D"]
    segment_ids: Int[np.ndarray, "B T"]
    positions: Int[np.ndarray, "B T"]


def check_backbone(backbone: nn.Module, width: int, length: int) -> None:
    """Refuses a backbone whose output at a position moves with a later position or another user, as that would leak."""
    _check_interface(backbone)
    probe = _Probe(backbone, width, length)

    for cut in np.unique(np.linspace(1, length - 1, 12).astype(int)):
        past, future = np.s_[0, :cut], np.s_[0, cut:]
        # How long a history goes on is part of the future too.
        if probe.moves(past, changed=future) or probe.moves(past, changed=future, as_padding=True):
            raise InputError(f"The backbone {probe.name} looks ahead, which would leak the future. Make it causal.")

    first_user, second_user = np.s_[0, : probe.second_start], np.s_[0, probe.second_start :]
    first_row, second_row = np.s_[0, :], np.s_[1, :]
    if probe.moves(second_user, changed=first_user) or probe.moves(first_row, changed=second_row):
        raise InputError(
            f"The backbone {probe.name} lets one user's history reach another's. Start anew wherever `positions` is 0, "
            "and keep rows apart."
        )


class _Probe:
    """Runs a backbone with random weights on two rows of random inputs, each of which holds two users."""

    def __init__(self, backbone: nn.Module, width: int, length: int) -> None:
        self.backbone = backbone
        self.name = describe(backbone)
        self.rng = np.random.default_rng(0)
        self.apply = jax.jit(self._in_both_modes)

        # The second user starts near the middle, but within a block of any size that divides the row.
        self.second_start = max(start for start in range(1, length // 2 + 2) if math.gcd(start, length) == 1)
        places = np.tile(np.arange(length, dtype=np.int32), (2, 1))
        is_second = places >= self.second_start
        self.inputs = _Inputs(
            x=self.rng.normal(size=(2, length, width)).astype(np.float32),
            segment_ids=np.where(is_second, 2, 1).astype(np.int32),
            positions=np.where(is_second, places - self.second_start, places),
        )
        self.variables = self._random_variables()
        self.outputs = self._run(self.inputs)

    def moves(self, watched: Stretch, changed: Stretch, as_padding: bool = False) -> bool:
        """Whether the watched outputs move when the changed inputs are drawn anew, and perhaps marked as padding."""
        inputs = _Inputs(*(each.copy() for each in self.inputs))
        inputs.x[changed] = self.rng.normal(size=inputs.x[changed].shape)
        if as_padding:
            inputs.segment_ids[changed] = inputs.positions[changed] = 0
        return not np.allclose(self._run(inputs)[:, *watched], self.outputs[:, *watched], atol=1e-4)

    def _random_variables(self) -> Any:
        variables = jax.jit(lambda key: self.backbone.init(key, *self.inputs, False))(jax.random.key(0))
        if others := variables.keys() - {"params"}:
            raise InputError(
                f"The backbone {self.name} has the collection '{others.pop()}'. Only `params` are trained and saved."
            )
        evaluated, _ = jax.eval_shape(self.apply, variables, self.inputs)
        shapes = jax.tree.map(np.shape, evaluated)
        if shapes != self.inputs.x.shape:
            raise InputError(
                f"The backbone {self.name} turns {self.inputs.x.shape} into {shapes}. "
                "Return one array of its input's shape."
            )

        # A weight that starts at zero could hide a path. But noise may take another out of its range.
        noisy = jax.tree.map(lambda w: w + self.rng.normal(0, 0.05, w.shape).astype(w.dtype), variables)
        is_in_range = np.isfinite(np.array(self.apply(noisy, self.inputs), np.float32)).all()
        return noisy if is_in_range else variables

    def _run(self, inputs: _Inputs) -> Float[np.ndarray, "modes B T D"]:
        outputs = np.array(self.apply(self.variables, inputs), np.float32)
        if not np.isfinite(outputs).all():
            raise InputError(
                f"The backbone {self.name} gives NaN or infinity. Mind the padding, where `segment_ids` is 0."
            )
        return outputs

    def _in_both_modes(self, variables: Any, inputs: _Inputs) -> list[Any]:
        rngs = {"dropout": jax.random.key(0)}
        return [self.backbone.apply(variables, *inputs, train, rngs=rngs) for train in (False, True)]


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
