"""The term of `next_event` that picks the true event from among K others, which are drawn from the log."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdomain.batch import FIRST_VALUE, Events
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.config.presets import LEFT_OUT, SELF_NORMALISING
from jaxdomain.models.events import Encoded, gather
from jaxdomain.objectives.objective import Losses


def ranking_losses(
    encoded: Encoded,
    query: Float[Array, "B T D"],
    others: Float[Array, "B K D"],
    has_past: Bool[Array, "B N"],
    is_left_out: Bool[Array, "B T K"] | None = None,
) -> Losses:
    """Each row's mean cross-entropy of picking the true event from among itself and the others."""
    events, num_others = encoded.events, others.shape[1]
    scores = query @ others.mT
    if is_left_out is not None:
        scores = jnp.where(is_left_out, LEFT_OUT, scores)
    others_scores = gather(jax.nn.logsumexp(scores, axis=-1), events.places)
    true_scores = jnp.sum(gather(query, events.places) * encoded.content, axis=-1)
    summed = jnp.where(has_past, nn.softplus(others_scores - true_scores), 0).sum(axis=1)
    num_events = has_past.sum(axis=1)

    # A ranking leaves each position's scores free to shift. Held to a mean ratio of 1, they can be compared.
    shift = jnp.where(has_past, (others_scores - np.log(num_others)) ** 2, 0).sum(axis=1)
    losses = (summed + SELF_NORMALISING * shift) / num_events.clip(1)
    count = num_events.sum()
    return losses, {"loss/@event": (summed.sum(), count), "base_loss/@event": (count * np.log1p(num_others), count)}


def already_had(anchoring: Anchoring, events: Events, others: Int[Array, "B K S"]) -> Bool[Array, "B T K"]:
    """Whether the history before each position has had the item of each other event."""
    assert anchoring.item_part is not None
    slot, first_item = anchoring.slot(anchoring.item_part), anchoring.parts[anchoring.item_part].start + FIRST_VALUE
    items = events.input_ids[..., slot, None]
    is_same = (items == others[:, None, :, slot]) & (items >= first_item)

    is_own = events.segment_ids[..., None] == gather(events.segment_ids, events.places)[:, None]
    is_earlier = events.places[:, None] < jnp.arange(events.positions.shape[1])[None, :, None]
    return (is_own & is_earlier).astype(jnp.float32) @ is_same.astype(jnp.float32) > 0
