"""Adds up what followed a batch's cutoffs, on the device: the targets of `forecast`.

`objectives.cutoffs` explains the stretches. E counts cutoffs, H horizons and C category fields.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdomain.batch import Anchors, Events
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.models.events import Measures, constant, gather, measure
from jaxdomain.objectives.cutoffs import Cutoffs
from jaxdomain.objectives.outcomes import COUNT_EDGES, MAX_SHARES, RATIO_EDGES, Flows, Outcomes, Past, is_negative


class _Sums(NamedTuple):
    """What some events add up to. The second axis is that of the stretches, or later of the horizons."""

    flows: Any  # float [B, *, flows]
    categories: Any  # float [B, *, C * MAX_SHARES]
    measures: Measures


def outcomes_of(anchoring: Anchoring, events: Events, cutoffs: Cutoffs, past: Past) -> Outcomes:
    """Where a horizon is not `known`, its outcomes are finite and mean nothing."""
    num_stretches = cutoffs.marks[0].size + 1
    beyond = cutoffs.beyond
    later = events._replace(input_ids=beyond.input_ids.astype(int), values=beyond.values.astype(np.float32))
    by_stretch = jax.tree.map(
        jnp.add,
        _by_stretch(anchoring, events, events.is_event.astype(np.float32), cutoffs.stretches, num_stretches),
        _by_stretch(anchoring, later, beyond.weights, beyond.stretches, num_stretches),
    )

    # A product takes no difference of running totals, in which one huge amount would drown all later ones.
    stretches = jnp.arange(num_stretches).reshape(1, 1, 1, -1)
    is_within = (cutoffs.marks[..., :1, None] < stretches) & (stretches <= cutoffs.marks[..., 1:, None])
    within = is_within.astype(np.float32)
    flows, categories, measures = jax.tree.map(lambda sums: jnp.einsum("behs,bsk->behk", within, sums), by_stretch)

    totals = Flows(*jnp.unstack(flows, axis=-1))._replace(events=cutoffs.num_events.astype(np.float32))
    horizons = horizons_in_spans(anchoring)
    usual_volume = (past.totals.inflow + past.totals.outflow + 1) * horizons / (past.tenures + horizons / 2)
    categories = categories.reshape(*cutoffs.known.shape, len(anchoring.categories), MAX_SHARES)
    return Outcomes(
        counts=jnp.digitize(cutoffs.num_events, COUNT_EDGES, method="compare_all"),
        ratios=jnp.digitize((totals.inflow + totals.outflow) / usual_volume, RATIO_EDGES, method="compare_all"),
        totals=totals,
        shares=categories / categories.sum(axis=-1, keepdims=True).clip(1),
        present=measures.counts > 0,
        means=measures.sums / measures.counts.clip(1),
    )


def past_of(anchoring: Anchoring, events: Events, anchors: Anchors) -> Past:
    """Adds up each anchor's own history, as far as it sees that."""
    segment_ids = gather(events.segment_ids, events.places)
    is_own = segment_ids[:, None] == gather(segment_ids, anchors.newest)[..., None]
    is_past = jnp.arange(segment_ids.shape[1])[None, None] <= anchors.newest[..., None]
    totals = (is_own & is_past) @ _flows(anchoring, events)
    tenures = gather(events.elapsed, gather(events.places, anchors.newest)) + anchors.idle
    return Past(Flows(*jnp.split(totals, len(Flows._fields), axis=-1)), tenures[..., None])


def horizons_in_spans(anchoring: Anchoring) -> Float[np.ndarray, "1 1 H"]:
    return constant(np.array(anchoring.horizons) / anchoring.span, np.float32)


def _flows(anchoring: Anchoring, events: Events) -> Float[Array, "B N flows"]:
    volumes = jnp.expm1(events.log_volumes)
    outflows = volumes * is_negative(anchoring, events.input_ids)
    return jnp.stack(Flows(events=events.is_event, inflow=volumes - outflows, outflow=outflows), axis=-1)


def _by_stretch(
    anchoring: Anchoring, events: Events, weights: Float[Array, "B N"], stretches: Int[Array, "B N"], count: int
) -> _Sums:
    """Only the ids and the values of the events are read."""

    def add_up(values: Float[Array, "B N K"]) -> Float[Array, "B stretches K"]:
        return jax.vmap(lambda row, own: jax.ops.segment_sum(row, own, count))(values * weights[..., None], stretches)

    def tally(ranks: Int[Array, "N C"], stretches: Int[Array, " N"], weights: Float[Array, " N"]) -> Array:
        num_fields = ranks.shape[1]
        cells = stretches[:, None], np.arange(num_fields)[None], ranks
        tallies = jnp.zeros((count, num_fields, MAX_SHARES)).at[cells].add(weights[:, None])
        return tallies.reshape(count, num_fields * MAX_SHARES)

    # A field's commonest values have its first ids, and all others share the last column.
    ids = events.input_ids[..., np.array(anchoring.slots(anchoring.categories), int)]
    ranks = ids - constant([anchoring.parts[part].start for part in anchoring.categories])
    return _Sums(
        flows=add_up(_flows(anchoring, events)),
        categories=jax.vmap(tally)(ranks.clip(0, MAX_SHARES - 1), stretches, weights),
        measures=jax.tree.map(add_up, measure(anchoring, events)),
    )
