"""The state of a history at an anchor. K counts time scales, and M the `Anchoring.measures`."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdomain.batch import Anchors
from jaxdomain.config.presets import COUNT_SCALES, DURATION_SCALES, MEAN_SCALES, NORM_EPSILON
from jaxdomain.models.events import Encoded, Measures, Residual, Totals, gather


class State(NamedTuple):
    """What E anchors know of their histories."""

    vectors: Float[Array, "B E 2 2*D"]
    """Two views of the state: `with_hidden`, and one from the tallies alone, which cannot learn users by heart."""
    tallies: Float[Array, "B E tallies"]
    """Faded counts and volumes, the time since the last and the first event, and faded means of the numbers."""

    @property
    def with_hidden(self) -> Float[Array, "B E 2*D"]:
        """The view that draws on the hidden states too."""
        return self.vectors[:, :, 0]


class Readout(nn.Module):
    """Passes the last hidden state, faded means of all, tallies and the anchor's calendar through an MLP.

    Softmax attention averages, and so cannot count: the tallies are added up here. Each time scale is learned.
    """

    @nn.compact
    def __call__(self, encoded: Encoded, anchors: Anchors) -> State:
        events, hidden = encoded.events, encoded.hidden
        size = 2 * hidden.shape[-1]

        # An anchor sees the positions of its own history, up to that of its newest event.
        last = gather(events.places, anchors.newest)
        is_own = events.segment_ids[:, None] == gather(events.segment_ids, last)[..., None]
        is_past = jnp.arange(hidden.shape[1])[None, None] <= last[..., None]
        seen = is_own & is_past

        # Means fade from the newest event back, and counts from the anchor back.
        elapsed = gather(events.elapsed, last)
        ages = elapsed[..., None] - events.elapsed[:, None]
        mean_weights = self.fade("mean_scales", MEAN_SCALES, ages, seen)
        count_weights = self.fade("count_scales", COUNT_SCALES, ages + anchors.idle[..., None], seen)

        means = _faded_sums(mean_weights, hidden) / mean_weights.sum(axis=-1, keepdims=True)
        clock = _clock(count_weights, encoded.totals, since_last=anchors.idle, since_first=elapsed + anchors.idle)
        levels = _levels(mean_weights, encoded.measures)

        from_tallies = nn.Dense(size, name="clock")(_join(clock, anchors.calendar))
        if levels.size:
            from_tallies += nn.Dense(size, use_bias=False, name="levels")(levels)
        states = _join(gather(hidden, last), means)
        from_hidden = nn.Dense(size, kernel_init=nn.initializers.normal(0.02), name="states")(states)

        views = jnp.stack([from_tallies + from_hidden, from_tallies], axis=2)
        views = Residual(name="mix")(views)
        views = nn.RMSNorm(NORM_EPSILON, name="norm")(views)
        return State(vectors=views, tallies=_join(clock, levels))

    def fade(
        self, name: str, initial: tuple[float, ...], ages: Float[Array, "B E T"], seen: Bool[Array, "B E T"]
    ) -> Float[Array, "B E K T"]:
        """Weighs each position that an anchor sees by exp(-age / scale), for K learned scales."""
        log_scales = self.param(name, lambda _: jnp.log(jnp.array(initial)))
        scales = jnp.exp(log_scales)[None, None, :, None]
        ages = jnp.where(seen, ages, 0)  # a later position has a negative age, which would overflow
        return jnp.exp(-ages[:, :, None] / scales) * seen[:, :, None]


def _clock(
    weights: Float[Array, "B E K T"], totals: Totals, since_last: Float[Array, "B E"], since_first: Float[Array, "B E"]
) -> Float[Array, "B E tallies"]:
    """How much has happened, and how long ago. The divisors bring each tally to about unit size."""
    counts = _faded_sums(weights, jnp.stack(totals, axis=-1))
    durations = jnp.stack([since_last, since_first], axis=-1)
    scales = np.array(DURATION_SCALES, np.float32)[None, None, None]
    return _join(jnp.log(counts + 0.1) / 2, jnp.log1p(durations[..., None] / scales) / 3)


def _levels(weights: Float[Array, "B E K T"], measures: Measures) -> Float[Array, "B E tallies"]:
    """Each measure's mean at every time scale, and its count at the longest."""
    sums = _faded_sums(weights, measures.sums)
    counts = _faded_sums(weights, measures.counts)
    means = sums / (counts + 0.01)  # a number that is long out of date fades to 0, its median
    longest_counts = counts[:, :, -1]
    return _join(means, jnp.log1p(longest_counts) / 2)


def _faded_sums(weights: Float[Array, "B E K T"], x: Float[Array, "B T C"]) -> Float[Array, "B E K C"]:
    return jnp.einsum("bekt,btc->bekc", weights, x)


def _join(*arrays: Float[Array, "B E ..."]) -> Float[Array, "B E joined"]:
    """Flattens what each array has for an anchor, and puts the results side by side."""
    return jnp.concatenate([jax.lax.collapse(x, 2) for x in arrays], axis=-1)
