"""The loss of fine-tuning, in the form that `train_step` takes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxdomain.batch import LossFn
from jaxdomain.objectives.contract import Sums, dropout_mode
from jaxdomain.tasks import Task


def label_loss(task: str) -> LossFn:
    """The fine-tuning loss of a `JointFusionModel` on a `FinetuneBatch`, averaged over the ensemble's members.

    A batch may be any tuple of the model's inputs followed by labels and weights, both [B, E], for logits of
    [B, E, M, O]. `task` is the name of a task, as in `labels.task`.
    """
    label_losses = Task.named(task).loss

    def loss_fn(params: Any, apply_fn: Callable[..., Any], batch: Any, key: Array | None) -> Sums:
        *inputs, labels, weights = batch
        logits = apply_fn({"params": params}, *inputs, **dropout_mode(key))
        labels = jnp.broadcast_to(labels[..., None], logits.shape[:-1])  # the same for each member
        losses = label_losses(logits, labels)
        return jnp.sum(losses.mean(axis=-1) * weights), jnp.sum(weights), {}

    return loss_fn
