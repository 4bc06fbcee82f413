"""`contrastive`: two slices of one history against those of other users (after CoLES, arXiv 2002.08232)."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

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
        timeline = observed.timeline
        num_pairs = min(_PAIRS, timeline.length // 2)
        users = observed.draw(rng, num_pairs).users

        owners = np.repeat(users, 2)
        first_entries = timeline.histories.starts[owners] + 1  # after the BOS
        counts = observed.counts[owners]
        starts = first_entries + rng.integers(counts)
        stops = np.minimum(timeline.reach(starts, timeline.length // len(owners)), first_entries + counts)

        slices = timeline.row(starts, stops - starts)
        newest = np.cumsum(slices.lengths) - 1
        anchors = timeline.anchors(slices, newest, np.full(len(owners), NO_CUTOFF))
        return Slices(slices.events, anchors, users.astype(np.int32) + 1)

    @nn.compact
    def __call__(self, model: AnchoredTransformer, encoded: Encoded, targets: Slices, train: bool) -> Losses:
        states = model.readout(model.encode(targets.events, train), targets.anchors).with_hidden
        vectors = nn.Dense(states.shape[-1] // 2, name="projection")(states)
        vectors *= jax.lax.rsqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + 1e-6)

        pairs = vectors.reshape(targets.users.size, 2, -1)
        axis_name = self.axis_name if train else None  # under jit, and so in evaluation, a batch is whole already
        losses = _pair_losses(pairs, targets.users.ravel(), axis_name)
        return losses.reshape(targets.users.shape).mean(axis=1), {}


def _pair_losses(pairs: Float[Array, "N 2 D"], users: Int[Array, " N"], axis_name: str | None) -> Float[Array, " N"]:
    """The cross-entropy of finding a slice's partner among the slices of other users, averaged over both ways."""
    all_pairs, all_users = pairs, users
    own_places = jnp.arange(len(users))
    if axis_name is not None:
        all_pairs, all_users = jax.lax.all_gather((pairs, users), axis_name, tiled=True)
        own_places += len(users) * jax.lax.axis_index(axis_name)

    is_partner = own_places[:, None] == jnp.arange(len(all_users))[None]
    is_rival = (all_users[None] > 0) & (all_users[None] != users[:, None])
    logits = jnp.einsum("nsd,msd->snm", pairs, all_pairs[:, ::-1]) / _TEMPERATURE
    logits = jnp.where((is_partner | is_rival)[None], logits, -1e9)
    losses = optax.softmax_cross_entropy(logits, is_partner[None]).mean(axis=0)
    return jnp.where(users > 0, losses, 0)
