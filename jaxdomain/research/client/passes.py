"""What the client compiles: the two halves of the training step, around a weighted sum of log-probabilities."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jaxtyping import Array, PyTree

from jaxdomain.batch import Part
from jaxdomain.errors import InputError
from jaxdomain.objectives.causal import cross_entropies
from jaxdomain.research.client.data import Item, Vocabulary
from jaxdomain.research.modes import Modes
from jaxdomain.tokenizer import DomainTokenizer
from jaxdomain.training.step import Metrics, Totals, apply_gradients, compute_gradients, compute_totals


@dataclasses.dataclass(frozen=True)
class WeightedLoss:
    """`-sum(weights * logprobs)` of a micro-batch, as a loss for the step. Its aux holds the log-probabilities."""

    vocabulary: Vocabulary
    modes: Modes

    @classmethod
    def of(cls, model: nn.Module, params: PyTree, tokenizer: DomainTokenizer | None, length: int) -> Self:
        """Traces the model on one row of this length, to learn its vocabulary and check it against the tokenizer's."""
        modes = Modes.of(model)
        parts = tokenizer.parts if tokenizer is not None and tokenizer.layout == "event" else ()
        shape = (1, length, sum(part.slots for part in parts)) if parts else (1, length)
        try:
            apply = functools.partial(model.apply, **modes.arguments(None))
            logits = jax.eval_shape(apply, {"params": params}, np.zeros(shape, np.int32))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The model does not take ids of shape {list(shape)}. In the event layout, give the client its "
                f"tokenizer; if the model takes fewer positions, give max_length. It raised: {error}"
            ) from error
        if not isinstance(logits, jax.ShapeDtypeStruct) or logits.shape[:-1] != (1, length):
            raise InputError(f"The model must return logits of shape [1, {length}, V] here, but returned {logits}.")
        size = logits.shape[-1]
        if tokenizer is not None and size < tokenizer.vocab_size:
            raise InputError(f"The model has {size} ids and the tokenizer {tokenizer.vocab_size}. Give its own.")
        vocabulary = Vocabulary(parts or (Part("", 0, size, 1),), has_pad=tokenizer is not None)
        return cls(vocabulary, modes)

    def __call__(
        self, params: PyTree, apply_fn: Callable[..., Any], batch: Item, key: Array | None
    ) -> tuple[Array, Array, dict[str, Array]]:
        inputs = batch.inputs[..., 0] if self.vocabulary.num_slots == 1 else batch.inputs
        logits = apply_fn({"params": params}, inputs, **self.modes.arguments(key)).astype(jnp.float32)
        losses = [x for _, x in cross_entropies(lambda ids: logits[..., ids], batch.targets, self.vocabulary.parts)]
        logprobs = jnp.where(self.vocabulary.is_token(batch.targets), -jnp.concatenate(losses, axis=-1), 0)
        counted = jnp.where(batch.weights == 0, 0, logprobs)  # a model may rule a token out with -inf
        return -jnp.sum(batch.weights * counted), jnp.sum(batch.weights), {"logprobs": logprobs}


@functools.partial(jax.jit, static_argnames="loss_fn")
def forward(state: TrainState, batch: Item, loss_fn: WeightedLoss) -> Totals:
    """Returns a micro-batch's totals, with its log-probabilities [B, T, S] in `aux`."""
    return compute_totals(state.params, state.apply_fn, batch, None, loss_fn=loss_fn)


@functools.partial(jax.jit, static_argnames="loss_fn")
def backward(state: TrainState, grads: PyTree, batch: Item, loss_fn: WeightedLoss) -> tuple[PyTree, Totals]:
    """Adds a micro-batch's gradient to `grads`, which are not donated: a call that fails falls back on them."""
    added, totals = compute_gradients(state, batch, None, loss_fn=loss_fn)
    return jax.tree.map(jnp.add, grads, added), totals


@jax.jit
def update(state: TrainState, grads: PyTree, has_gradient: bool) -> tuple[TrainState, Metrics]:
    """Applies the summed gradient as it is, by giving it a weight of 1. Without one, a weight of 0 skips the update."""
    return apply_gradients(state, optax.tree.cast_like(grads, state.params), jnp.float32(has_gradient))


@jax.jit
def zeros(params: PyTree) -> PyTree:
    """Returns an empty gradient, in float32 whatever the weights are, so that many small additions are not lost."""
    return optax.tree.zeros_like(params, dtype=jnp.float32)


@jax.jit
def is_finite(grads: PyTree) -> Array:
    return jnp.isfinite(optax.tree.norm(grads))
