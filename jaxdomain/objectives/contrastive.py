"""`contrastive`: two slices of one history against those of other users (after CoLES, arXiv 2002.08232)."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdomain.batch import Anchors, Events
from jaxdomain.labels import NO_CUTOFF
from jaxdomain.models.anchored import AnchoredTransformer
from jaxdomain.models.events import Encoded
from jaxdomain.objectives.objective import Losses, Objective, Observed
from jaxdomain.rows.anchors import Row

_PAIRS = 4
_TEMPERATURE = 0.1


class Slices(NamedTuple):
    """A row of its own, with two slices of each of P users' histories, and an anchor at the end of each."""

    events: Events
    anchors: Anchors
    users: Any  # int [P], from 1


class ContrastiveObjective(Objective):
    """Each slice must pick its partner from those of all users in the micro-batch, on whichever device they are."""

    @nn.nowrap
    def targets(self, observed: Observed, row: Row, rng: np.random.Generator) -> Slices:
        timeline, pairs = observed.timeline, min(_PAIRS, observed.timeline.length // 2)
        users, _ = observed.draw(rng, pairs)
        firsts, counts = np.repeat(timeline.histories.starts[users] + 1, 2), np.repeat(observed.counts[users], 2)
        starts = firsts + rng.integers(counts)
        lengths = np.minimum(timeline.reach(starts, timeline.length // (2 * pairs)), firsts + counts) - starts
        slices = timeline.row(starts, lengths)
        anchors = timeline.anchors(slices, np.cumsum(lengths) - 1, np.full(len(starts), NO_CUTOFF))
        return Slices(slices.events, anchors, users.astype(np.int32) + 1)

    @nn.compact
    def __call__(self, model: AnchoredTransformer, encoded: Encoded, targets: Slices, train: bool) -> Losses:
        state = model.readout(model.encode(targets.events, train), targets.anchors).vectors
        vectors = nn.Dense(state.shape[-1] // 2, name="projection")(state[:, :, 0]).reshape(targets.users.size, 2, -1)
        vectors *= jax.lax.rsqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + 1e-6)
        users = targets.users.ravel()
        others, their_users, partners = vectors, users, jnp.arange(len(users))
        if train and self.axis_name is not None:  # under jit, and so in evaluation, a batch is whole already
            others, their_users = jax.lax.all_gather((vectors, users), self.axis_name, tiled=True)
            partners += len(users) * jax.lax.axis_index(self.axis_name)
        is_partner = partners[:, None] == jnp.arange(len(others))[None]
        is_rival = (their_users[None] > 0) & (their_users[None] != users[:, None])
        logits = jnp.einsum("nsd,msd->snm", vectors, others[:, ::-1]) / _TEMPERATURE
        losses = optax.softmax_cross_entropy(jnp.where((is_partner | is_rival)[None], logits, -1e9), is_partner[None])
        return jnp.where(users > 0, losses.mean(axis=0), 0).reshape(targets.users.shape).mean(axis=1), {}
