"""The state of a history at an anchor. K counts time scales."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from jaxdomain.batch import Anchors
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.config.presets import COUNT_SCALES, DURATION_SCALES, MEAN_SCALES, NORM_EPSILON
from jaxdomain.export.twins.events import Encoded, Measures, Residual, Totals
from jaxdomain.export.twins.transformer import gather
from jaxdomain.rows.anchors import NUM_CALENDAR


class State(NamedTuple):
    """What E anchors know of their histories."""

    vectors: Float[Tensor, "B E 2 2*D"]
    tallies: Float[Tensor, "B E tallies"]


class Readout(nn.Module):
    """Passes the last hidden state, faded means of all, tallies and the anchor's calendar through an MLP."""

    def __init__(self, anchoring: Anchoring, hidden_size: int) -> None:
        super().__init__()
        size = 2 * hidden_size
        self.mean_scales = nn.Parameter(torch.tensor(MEAN_SCALES).log())
        self.count_scales = nn.Parameter(torch.tensor(COUNT_SCALES).log())
        self.clock = nn.Linear(anchoring.num_clock_tallies + NUM_CALENDAR, size)
        self.levels = nn.Linear(anchoring.num_level_tallies, size, bias=False) if anchoring.measures else None
        self.states = nn.Linear((1 + len(MEAN_SCALES)) * hidden_size, size)
        self.mix = Residual(size)
        self.norm = nn.RMSNorm(size, NORM_EPSILON)

    def forward(self, encoded: Encoded, anchors: Anchors) -> State:
        events, hidden = encoded.events, encoded.hidden

        last = gather(events.places, anchors.newest)
        is_own = events.segment_ids[:, None] == gather(events.segment_ids, last)[..., None]
        is_past = torch.arange(hidden.shape[1], device=last.device) <= last[..., None]
        seen = is_own & is_past

        elapsed = gather(events.elapsed, last)
        ages = elapsed[..., None] - events.elapsed[:, None]
        mean_weights = _fade(self.mean_scales, ages, seen)
        count_weights = _fade(self.count_scales, ages + anchors.idle[..., None], seen)

        means = _faded_sums(mean_weights, hidden) / mean_weights.sum(dim=-1, keepdim=True)
        clock = _clock(count_weights, encoded.totals, since_last=anchors.idle, since_first=elapsed + anchors.idle)
        levels = _levels(mean_weights, encoded.measures)

        from_tallies = self.clock(_join(clock, anchors.calendar))
        if self.levels is not None:
            from_tallies = from_tallies + self.levels(levels)
        from_hidden = self.states(_join(gather(hidden, last), means))

        views = torch.stack([from_tallies + from_hidden, from_tallies], dim=2)
        return State(vectors=self.norm(self.mix(views)), tallies=_join(clock, levels))


def _fade(
    log_scales: Float[Tensor, " K"], ages: Float[Tensor, "B E T"], seen: Bool[Tensor, "B E T"]
) -> Float[Tensor, "B E K T"]:
    ages = torch.where(seen, ages, 0)
    return torch.exp(-ages[:, :, None] / log_scales.exp()[:, None]) * seen[:, :, None]


def _clock(
    weights: Float[Tensor, "B E K T"],
    totals: Totals,
    since_last: Float[Tensor, "B E"],
    since_first: Float[Tensor, "B E"],
) -> Float[Tensor, "B E tallies"]:
    counts = _faded_sums(weights, torch.stack(list(totals), dim=-1))
    durations = torch.stack([since_last, since_first], dim=-1)
    scales = durations.new_tensor(DURATION_SCALES)
    return _join(torch.log(counts + 0.1) / 2, torch.log1p(durations[..., None] / scales) / 3)


def _levels(weights: Float[Tensor, "B E K T"], measures: Measures) -> Float[Tensor, "B E tallies"]:
    sums = _faded_sums(weights, measures.sums)
    counts = _faded_sums(weights, measures.counts)
    longest_counts = counts[:, :, -1]
    return _join(sums / (counts + 0.01), longest_counts.log1p() / 2)


def _faded_sums(weights: Float[Tensor, "B E K T"], x: Float[Tensor, "B T C"]) -> Float[Tensor, "B E K C"]:
    return weights @ x[:, None]


def _join(*tensors: Float[Tensor, "B E ..."]) -> Float[Tensor, "B E joined"]:
    return torch.cat([x.flatten(2) for x in tensors], dim=-1)
