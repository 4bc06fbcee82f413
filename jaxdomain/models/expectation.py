"""From what came before to how likely the next event's fields are.

P counts the `Anchoring.small_parts`, and W their ids, which lie one part after another.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdomain.batch import UNSEEN
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.models.events import Residual, constant


class Expectation(NamedTuple):
    """What some positions expect of the event that follows each."""

    log_probabilities: Float[Array, "B T W"]
    """The log probability of each id of the small parts, within its part."""
    query: Float[Array, "B T D"]
    """Its product with an event's content is the log ratio of how likely that event is here to how common it is."""


class NextEvent(nn.Module):
    """Predicts when the next event comes and, given when it came, what it was. The output layer is the embedding."""

    anchoring: Anchoring
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, hidden: Float[Array, "B T D"], when: Float[Array, "B T D"], table: Float[Array, "V D"]
    ) -> Expectation:
        # One look-up serves all parts, since the gradient of each slice of the table would be a table of its own.
        ids = np.array(self.anchoring.small_ids)
        gap_table, field_table = jnp.split(table[ids], self.anchoring.small_sizes[:1])
        gap_logits = hidden @ gap_table.T

        query = hidden + nn.Dense(hidden.shape[-1], name="when")(when)
        query = Residual(self.dtype, name="query")(query)
        field_logits = query @ field_table.T

        logits = jnp.concatenate([gap_logits, field_logits], axis=-1)
        logits += self.param("bias", nn.initializers.zeros, logits.shape[-1:])[None, None]
        return Expectation(log_softmax_by_part(self.anchoring, logits), query)


def log_softmax_by_part(anchoring: Anchoring, logits: Float[Array, "... W"]) -> Float[Array, "... W"]:
    """Normalises all small parts at once. A log of many fields would otherwise take as many small programs."""
    sizes = anchoring.small_sizes
    membership = np.repeat(np.eye(len(sizes), dtype=np.float32), sizes, axis=0)  # [W, P]
    product = functools.partial(jnp.matmul, precision="highest")

    logits -= jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    log_norms = jnp.log(product(jnp.exp(logits), membership) + 1e-30)
    return logits - product(log_norms, membership.T)


def field_losses(
    anchoring: Anchoring,
    log_probabilities: Float[Array, "B T W"],
    input_ids: Int[Array, "B N S"],
    places: Int[Array, "B N"] | None = None,
) -> Float[Array, "B N P"]:
    """Minus the log probability of each small part of each event.

    `places` says which of the T expectations judges an event. Without it, each event has its own.
    """
    if places is None:
        places = jnp.broadcast_to(jnp.arange(input_ids.shape[1]), input_ids.shape[:2])
    starts = constant([anchoring.parts[part].start for part in anchoring.small_parts])
    sizes = constant(anchoring.small_sizes)

    ids = input_ids[..., np.array([anchoring.slot(part) for part in anchoring.small_parts])]
    is_added_later = ids >= starts + sizes  # a refreshed tokenizer puts new values beyond all parts
    ids_in_part = jnp.where(is_added_later, UNSEEN, jnp.maximum(ids - starts, 0))
    columns = ids_in_part + np.cumsum(sizes, axis=-1) - sizes
    return -jax.vmap(lambda row, place, column: row[place[:, None], column])(log_probabilities, places, columns)
