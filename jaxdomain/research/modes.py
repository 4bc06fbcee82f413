"""How to call somebody else's module, and tell it whether it is being trained."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Self

import flax.linen as nn
from jaxtyping import Array, PyTree

_IN_TRAINING = {"train": True, "training": True, "deterministic": False}


@dataclasses.dataclass(frozen=True)
class Modes:
    """Those of the usual switches for dropout that a module's `__call__` takes."""

    names: tuple[str, ...]

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        taken = inspect.signature(type(model).__call__).parameters
        return cls(tuple(name for name in _IN_TRAINING if name in taken))

    def arguments(self, key: Array | None) -> dict[str, Any]:
        """Returns keywords for `model.apply`. Dropout is on exactly when there is a key."""
        if key is None:
            return {name: not _IN_TRAINING[name] for name in self.names}
        return {name: _IN_TRAINING[name] for name in self.names} | {"rngs": {"dropout": key}}


@dataclasses.dataclass(frozen=True)
class Forward:
    """From a batch's inputs and labels to its outputs and labels. Those of one model are equal, so it compiles once."""

    apply_fn: Callable[..., Any]
    modes: Modes

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        return cls(model.apply, Modes.of(model))

    def __call__(self, params: PyTree, pairs: PyTree, key: Array | None = None) -> tuple[PyTree, PyTree]:
        inputs, labels = pairs
        return self.apply_fn({"params": params}, inputs, **self.modes.arguments(key)), labels
