"""The loss of fine-tuning, in the form that `train_step` takes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxdomain.batch import LossFn
from jaxdomain.errors import InputError
from jaxdomain.objectives.contract import Sums, dropout_mode


def label_loss(task: str) -> LossFn:
    """The fine-tuning loss of a `JointFusionModel` on a `FinetuneBatch`, averaged over the ensemble's members.

    A batch may be any tuple of the model's inputs followed by labels and weights, both [B, E], for outputs of
    [B, E, M, O]. `task` is `binary`, `multiclass` or `regression`.
    """
    if task not in ("binary", "multiclass", "regression"):
        raise InputError(f"There is no task {task!r}. Choose binary, multiclass or regression.")

    def loss_fn(params: Any, apply_fn: Callable[..., Any], batch: Any, key: Array | None) -> Sums:
        *inputs, labels, weights = batch
        outputs = apply_fn({"params": params}, *inputs, **dropout_mode(key))
        labels = jnp.broadcast_to(labels[..., None], outputs.shape[:-1])
        if task == "multiclass":
            losses = optax.softmax_cross_entropy_with_integer_labels(outputs, labels)
        elif task == "binary":
            losses = optax.sigmoid_binary_cross_entropy(outputs[..., 0], labels)
        else:
            losses = optax.squared_error(outputs[..., 0], labels)
        return jnp.sum(losses.mean(axis=-1) * weights), jnp.sum(weights), {}

    return loss_fn
