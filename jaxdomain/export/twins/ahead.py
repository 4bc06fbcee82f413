"""Adds up what followed a batch's cutoffs. `objectives.ahead` explains it and the shapes."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from jaxdomain.batch import Anchors, Events
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.export.twins.events import Measuring
from jaxdomain.export.twins.transformer import gather
from jaxdomain.objectives.cutoffs import Cutoffs
from jaxdomain.objectives.outcomes import COUNT_EDGES, MAX_SHARES, RATIO_EDGES, Flows, Outcomes, Past, is_negative


def outcomes_of(anchoring: Anchoring, measure: Measuring, events: Events, cutoffs: Cutoffs, past: Past) -> Outcomes:
    """Where a horizon is not `known`, its outcomes are finite and mean nothing."""
    num_stretches = cutoffs.marks[0].numel() + 1

    def by_stretch(own: Events, weights: Float[Tensor, "B N"], stretches: Int[Tensor, "B N"]) -> Tensor:
        columns = torch.cat([_flows(anchoring, own), _categories(anchoring, own), *measure(own)], dim=-1)
        sums = columns.new_zeros(len(columns), num_stretches, columns.shape[-1])
        return sums.scatter_add(1, stretches[..., None].expand_as(columns), columns * weights[..., None])

    beyond = cutoffs.beyond
    later = events._replace(input_ids=beyond.input_ids, values=beyond.values.to(events.values.dtype))
    sums = by_stretch(events, events.is_event, cutoffs.stretches) + by_stretch(later, beyond.weights, beyond.stretches)

    stretches = torch.arange(num_stretches, device=sums.device)
    is_within = (cutoffs.marks[..., :1, None] < stretches) & (stretches <= cutoffs.marks[..., 1:, None])
    ahead = torch.einsum("behs,bsk->behk", is_within.to(sums.dtype), sums)
    num_categories, num_measures = len(anchoring.categories), len(anchoring.measures)
    widths = len(Flows._fields), num_categories * MAX_SHARES, num_measures, num_measures
    flows, categories, measure_sums, measure_counts = ahead.split_with_sizes(widths, dim=-1)

    totals = Flows(*flows.unbind(dim=-1))._replace(events=cutoffs.num_events.to(flows.dtype))
    horizons = horizons_in_spans(anchoring, past.tenures)
    usual_volume = (past.totals.inflow + past.totals.outflow + 1) * horizons / (past.tenures + horizons / 2)
    ratios = (totals.inflow + totals.outflow) / usual_volume
    categories = categories.unflatten(-1, (num_categories, MAX_SHARES))
    return Outcomes(
        counts=torch.bucketize(cutoffs.num_events, cutoffs.num_events.new_tensor(COUNT_EDGES), right=True),
        ratios=torch.bucketize(ratios.contiguous(), ratios.new_tensor(RATIO_EDGES), right=True),
        totals=totals,
        shares=categories / categories.sum(dim=-1, keepdim=True).clamp(min=1),
        present=measure_counts > 0,
        means=measure_sums / measure_counts.clamp(min=1),
    )


def past_of(anchoring: Anchoring, events: Events, anchors: Anchors) -> Past:
    """Adds up each anchor's own history, as far as it sees that."""
    segment_ids = gather(events.segment_ids, events.places)
    is_own = segment_ids[:, None] == gather(segment_ids, anchors.newest)[..., None]
    is_past = torch.arange(segment_ids.shape[1], device=segment_ids.device) <= anchors.newest[..., None]
    totals = (is_own & is_past).to(events.values.dtype) @ _flows(anchoring, events)
    tenures = gather(events.elapsed, gather(events.places, anchors.newest)) + anchors.idle
    return Past(Flows(*totals.split(1, dim=-1)), tenures[..., None])


def horizons_in_spans(anchoring: Anchoring, like: Tensor) -> Float[Tensor, " H"]:
    return like.new_tensor([horizon / anchoring.span for horizon in anchoring.horizons])


def _flows(anchoring: Anchoring, events: Events) -> Float[Tensor, "B N flows"]:
    volumes = events.log_volumes.expm1()
    outflows = volumes * is_negative(anchoring, events.input_ids)
    return torch.stack(Flows(events.is_event.to(volumes.dtype), volumes - outflows, outflows), dim=-1)


def _categories(anchoring: Anchoring, events: Events) -> Float[Tensor, "B N C*shares"]:
    """Each field's value, one-hot. Its commonest values have its first ids, and all others share the last column."""
    ids = events.input_ids[..., anchoring.slots(anchoring.categories)]
    ranks = ids - ids.new_tensor([anchoring.parts[part].start for part in anchoring.categories])
    is_value = ranks.clamp(max=MAX_SHARES - 1)[..., None] == torch.arange(MAX_SHARES, device=ids.device)
    return is_value.flatten(-2).to(events.values.dtype)
