"""Adds up what followed a batch's cutoffs, on the device: the targets of `forecast`.

`objectives.cutoffs` explains the stretches. E counts cutoffs, H horizons and C category fields.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdomain.batch import Anchors, Events
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.models.events import constant, gather, measure
from jaxdomain.objectives.cutoffs import Cutoffs
from jaxdomain.objectives.outcomes import COUNT_EDGES, MAX_SHARES, RATIO_EDGES, Flows, Outcomes, Past, is_negative


def outcomes_of(anchoring: Anchoring, events: Events, cutoffs: Cutoffs, past: Past) -> Outcomes:
    """Where a horizon is not `known`, its outcomes are finite and mean nothing."""
    beyond = cutoffs.beyond
    without_vectors = events.values[..., np.array([*range(1 + len(anchoring.numbers)), -1])]
    both = events._replace(
        input_ids=jnp.concatenate([events.input_ids, beyond.input_ids], axis=1),
        values=jnp.concatenate([without_vectors, beyond.values], axis=1),
    )
    weights = jnp.concatenate([events.is_event, beyond.weights], axis=1)
    stretches = jnp.concatenate([cutoffs.stretches, beyond.stretches], axis=1)
    numbers = jnp.concatenate([_flows(anchoring, both), *measure(anchoring, both)], axis=-1)
    sums, categories = jax.vmap(_add_up)(numbers, _ranks(anchoring, both), weights, stretches, cutoffs.marks)
    flows, measures = jnp.split(sums, [len(Flows._fields)], axis=-1)
    measure_sums, measure_counts = jnp.split(measures, 2, axis=-1)

    totals = Flows(*jnp.unstack(flows, axis=-1))._replace(events=cutoffs.num_events.astype(np.float32))
    horizons = horizons_in_spans(anchoring)
    usual_volume = (past.totals.inflow + past.totals.outflow + 1) * horizons / (past.tenures + horizons / 2)
    return Outcomes(
        counts=jnp.digitize(cutoffs.num_events, COUNT_EDGES, method="compare_all"),
        ratios=jnp.digitize((totals.inflow + totals.outflow) / usual_volume, RATIO_EDGES, method="compare_all"),
        totals=totals,
        shares=categories / categories.sum(axis=-1, keepdims=True).clip(1),
        present=measure_counts > 0,
        means=measure_sums / measure_counts.clip(1),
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


def _ranks(anchoring: Anchoring, events: Events) -> Int[Array, "B N C"]:
    """A field's commonest values have its first ids, and all others share the last rank."""
    ids = events.input_ids[..., np.array(anchoring.slots(anchoring.categories), int)]
    ranks = ids - constant([anchoring.parts[part].start for part in anchoring.categories])
    return ranks.clip(0, MAX_SHARES - 1)


def _add_up(
    numbers: Float[Array, "N K"],
    ranks: Int[Array, "N C"],
    weights: Float[Array, " N"],
    stretches: Int[Array, " N"],
    marks: Int[Array, "E 1+H"],
) -> tuple[Float[Array, "E H K"], Float[Array, "E H C shares"]]:
    """For each horizon of one row: the sums of its events' numbers, and how many of them have each rank."""
    num_stretches, num_fields = marks.size + 1, ranks.shape[1]
    sums = jax.ops.segment_sum(numbers * weights[:, None], stretches, num_stretches)
    cells = stretches[:, None], np.arange(num_fields)[None], ranks
    tallies = jnp.zeros((num_stretches, num_fields, MAX_SHARES)).at[cells].add(weights[:, None])

    # A product takes no difference of running totals, in which one huge amount would drown all later ones.
    each = jnp.arange(num_stretches)[None, None]
    within = ((marks[:, :1, None] < each) & (each <= marks[:, 1:, None])).astype(sums.dtype)
    return jnp.tensordot(within, sums, axes=1), jnp.tensordot(within, tallies, axes=1)
