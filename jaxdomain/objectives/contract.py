"""What the losses share: the result that `train_step` expects, and the meaning of its key."""

from typing import Any

from jaxtyping import Array

Sums = tuple[Array, Array, dict[str, Any]]
"""A loss's sum, the weight to divide it by, and what to log."""


def dropout_mode(key: Array | None) -> dict[str, Any]:
    """The arguments of `apply` that train with dropout, or that evaluate when there is no key."""
    return {} if key is None else {"train": True, "rngs": {"dropout": key}}
