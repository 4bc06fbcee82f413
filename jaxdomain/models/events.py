"""From an event's fields to its vector, and what the model keeps of a row once it is encoded."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxdomain.batch import FIRST_VALUE, Events
from jaxdomain.config.anchoring import ANY_UNIT, Anchoring
from jaxdomain.config.presets import NORM_EPSILON

_INIT = nn.initializers.normal(0.02)
_SLOPE_INIT = nn.initializers.normal(0.1)


class Totals(NamedTuple):
    """How much each position holds."""

    visits: Float[Array, "B T"]
    events: Float[Array, "B T"]
    volume: Float[Array, "B T"]


class Measures(NamedTuple):
    """The values that each position holds of the M `Anchoring.measures`: their sum, and how many they are."""

    sums: Float[Array, "B T M"]
    counts: Float[Array, "B T M"]


class Encoded(NamedTuple):
    """Rows after the Transformer."""

    events: Events
    content: Float[Array, "B N D"]
    """The sum of the embeddings of each event's fields, as a query meets it."""
    vectors: Float[Array, "B N D"]
    """Each event's vector, made of its fields, values and time."""
    firsts: Int[Array, "B T"]
    """The first entry of each position."""
    when: Float[Array, "B T D"]
    """The sum of the embeddings of the gap and the calendar of each position's first entry."""
    totals: Totals
    measures: Measures
    hidden: Float[Array, "B T D"]
    """The Transformer's output."""


def gather(x: Shaped[Array, "B T *rest"], indices: Int[Array, "B E"]) -> Shaped[Array, "B E *rest"]:
    """Picks each row's items at that row's indices."""
    return jax.vmap(lambda row, index: row.at[index].get(mode="promise_in_bounds"))(x, indices)


def constant(values: Any, dtype: Any = np.int32) -> Shaped[np.ndarray, "1 1 K"]:
    """Shapes K values so that they hold for every position of every row."""
    return np.array(values, dtype).reshape(1, 1, -1)


def measure(anchoring: Anchoring, events: Events) -> Measures:
    """Each event's own measures. One that it lacks has a sum and a count of 0."""
    measures = anchoring.measures
    values = events.numbers[..., np.array([each.column for each in measures], int)]
    bins = events.input_ids[..., np.array([each.slot for each in measures], int)]
    units = events.input_ids[..., np.array([each.unit_slot for each in measures], int)]
    wanted_units = constant([each.unit for each in measures])

    has_number = bins >= constant([each.first_bin for each in measures])
    has_unit = (units == wanted_units) | (wanted_units == ANY_UNIT)
    present = has_number & has_unit
    return Measures(sums=values * present, counts=present.astype(values.dtype))


def repeats(anchoring: Anchoring, events: Events) -> Bool[Array, "B N R"]:
    """Whether each category is that of 1, 2, ... events earlier in its history. Attention is slow to learn this."""
    ids = events.input_ids[..., np.array(anchoring.repeated_slots)]
    parts = [anchoring.parts[part] for part in anchoring.categories]
    is_value = ids >= constant([part.start + FIRST_VALUE for part in parts])
    is_known = is_value & (ids < constant([part.stop for part in parts]))  # a refresh's new values start as unseen ones
    histories = gather(events.segment_ids, events.places)[..., None]

    def earlier(x: Int[Array, "B N C"], lag: int) -> Int[Array, "B N C"]:
        return jnp.pad(x, ((0, 0), (lag, 0), (0, 0)))[:, :-lag]

    lags = range(1, anchoring.num_lags + 1)
    flags = [is_known & (ids == earlier(ids, lag)) & (histories == earlier(histories, lag)) for lag in lags]
    return jnp.concatenate(flags, axis=-1)


class Residual(nn.Module):
    """Computes x + MLP(norm(x)), in which the terms of a sum can interact."""

    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        size = x.shape[-1]
        dense = functools.partial(nn.Dense, kernel_init=_INIT, dtype=self.dtype)
        h = nn.RMSNorm(NORM_EPSILON, name="norm")(x.reshape(-1, size))
        h = nn.relu(dense(2 * size, name="up")(h))
        h = dense(size, name="down")(h)
        return x + h.reshape(x.shape)


class EventVector(nn.Module):
    """Adds an event's values to the embeddings of its fields, and passes the sum through a small MLP."""

    anchoring: Anchoring
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, fields: Float[Array, "B N D"], events: Events, measures: Measures) -> Float[Array, "B N D"]:
        size = fields.shape[-1]
        values = jnp.concatenate([events.values, measures.counts], axis=-1)
        x = fields + nn.Dense(size, use_bias=False, kernel_init=_INIT, name="values")(values)

        # A value means nothing without its unit, so each unit has a direction of its own.
        for column, number in enumerate(self.anchoring.numbers):
            if number.per is not None:
                category = self.anchoring.parts[number.per]
                units = jnp.maximum(events.input_ids[..., self.anchoring.slot(number.per)] - category.start, 0)
                slopes = nn.Embed(category.size, size, embedding_init=_SLOPE_INIT, name=f"slopes_{column + 1}")
                x += slopes(units) * events.numbers[..., column, None]

        return Residual(self.dtype, name="mix")(x)
