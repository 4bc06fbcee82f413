"""The objective `forecast`: its loss, and what each user will do. `objectives.forecast` explains it and the shapes."""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from jaxdomain.batch import Anchors
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.export.twins.ahead import horizons_in_spans, outcomes_of, past_of
from jaxdomain.export.twins.anchored import AnchoredEncoder
from jaxdomain.export.twins.events import Encoded
from jaxdomain.objectives.cutoffs import Cutoffs
from jaxdomain.objectives.outcomes import (
    COUNT_EDGES,
    LEAST_TENURE,
    MAX_RATIO,
    MAX_SHARES,
    RATIO_EDGES,
    TOTALS_WEIGHT,
    Flows,
    Past,
)


class ByHorizon(nn.Linear):
    """A linear head with some outputs for each horizon."""

    def __init__(self, size: int, num_horizons: int, num_outputs: int) -> None:
        super().__init__(size, num_horizons * num_outputs)
        self.shape = num_horizons, num_outputs

    def forward(self, states: Float[Tensor, "B E 2 D"]) -> Float[Tensor, "B E 2 H O"]:
        return super().forward(states).unflatten(-1, self.shape)


class ForecastObjective(nn.Module):
    """Predicts how many events follow, how much against the user's usual, which categories and what values."""

    def __init__(self, anchoring: Anchoring, size: int) -> None:
        super().__init__()
        self.anchoring = anchoring

        def head(num_outputs: int) -> ByHorizon:
            return ByHorizon(2 * size, len(anchoring.horizons), num_outputs)

        num_categories, num_measures = len(anchoring.categories), len(anchoring.measures)
        self.totals = head(len(Flows._fields))
        self.count = head(len(COUNT_EDGES) + 1)
        self.volume = head(len(RATIO_EDGES) + 1)
        self.categories = head(num_categories * MAX_SHARES) if num_categories else None
        self.values = head(num_measures) if num_measures else None
        self.present = head(num_measures) if num_measures else None

    def answer(
        self, model: AnchoredEncoder, stock: PreTrainedModel, encoded: Encoded, anchors: Anchors
    ) -> dict[str, Tensor]:
        """The mean of both views' forecasts, each [B, E, H]."""
        states = model.readout(encoded, anchors).vectors
        p_none = self.count(states).softmax(dim=-1)[..., 0]
        p_any = 1 - p_none.mean(dim=2)
        expected = self.totals(states).exp() * self.usual(past_of(self.anchoring, encoded.events, anchors))
        totals = Flows(*expected.mean(dim=2).unbind(dim=-1))
        return {"p_any": p_any, "num_events": totals.events.maximum(p_any), "volume": totals.inflow - totals.outflow}

    def loss(self, model: AnchoredEncoder, encoded: Encoded, targets: Cutoffs) -> Float[Tensor, " B"]:
        """Each row's loss."""
        states = model.readout(encoded, targets.anchors).vectors
        past = past_of(self.anchoring, encoded.events, targets.anchors)
        true = outcomes_of(self.anchoring, model.measure, encoded.events, targets, past)

        def for_both_views(x: Tensor) -> Tensor:
            return torch.stack([x, x], dim=2)

        losses = _cross_entropy(self.count(states), for_both_views(true.counts))
        losses = losses + _cross_entropy(self.volume(states), for_both_views(true.ratios))
        if self.categories is not None:
            shares = for_both_views(true.shares)
            log_shares = self.categories(states).unflatten(-1, (-1, MAX_SHARES)).log_softmax(dim=-1)
            losses = losses - (shares * log_shares).sum(dim=-1).mean(dim=-1)
        if self.values is not None and self.present is not None:
            means = for_both_views(true.means)
            present = for_both_views(true.present).to(means.dtype)
            errors = (self.values(states) - means) * present
            losses = losses + (errors**2).sum(dim=-1) / present.sum(dim=-1).clamp(min=1)
            presence = functional.binary_cross_entropy_with_logits(self.present(states), present, reduction="none")
            losses = losses + presence.mean(dim=-1)

        totals = for_both_views(torch.stack(true.totals, dim=-1))
        losses = losses + TOTALS_WEIGHT * _totals_loss(self.totals(states.detach()), totals, self.usual(past))
        return torch.where(for_both_views(targets.known), losses, 0).mean(dim=(1, 2, 3))

    def usual(self, past: Past) -> Float[Tensor, "B E 1 H flows"]:
        """The `Flows` that each horizon would hold at the user's rate over all that the anchor sees."""
        rates = (torch.cat(past.totals, dim=-1) + 0.5) / (past.tenures + LEAST_TENURE)
        return rates[:, :, None, None] * horizons_in_spans(self.anchoring, rates)[:, None]


def _cross_entropy(logits: Float[Tensor, "*rest classes"], classes: Tensor) -> Float[Tensor, "*rest"]:
    return functional.cross_entropy(logits.movedim(-1, 1), classes.long(), reduction="none")


def _totals_loss(log_ratios: Tensor, totals: Tensor, usual: Tensor) -> Float[Tensor, "B E 2 H"]:
    """Poisson's deviance. The last axis of each argument is that of the `Flows`."""
    ratios = (totals / usual).clamp(0, MAX_RATIO)
    deviances = Flows(*(log_ratios.exp() - ratios * (log_ratios + 1) + ratios.xlogy(ratios)).unbind(dim=-1))
    _, inflow, outflow = usual.unbind(dim=-1)
    return deviances.events + (inflow * deviances.inflow + outflow * deviances.outflow) / (inflow + outflow)
