"""From what came before to how likely the next event's fields are. P counts the `Anchoring.small_parts`."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from jaxdomain.config.anchoring import Anchoring
from jaxdomain.export.twins.events import Residual
from jaxdomain.export.twins.transformer import within_parts


class Judged(NamedTuple):
    """How well some events were expected."""

    losses: Float[Tensor, "B N P"]
    """Minus the log probability of each small part."""
    query: Float[Tensor, "B N D"]
    """Its product with an event's content is the log ratio of how likely that event is here to how common it is."""


class NextEvent(nn.Module):
    """Judges each event by the hidden state before it, and by when it came. The output layer is the embedding."""

    def __init__(self, anchoring: Anchoring, size: int) -> None:
        super().__init__()
        self.parts = [anchoring.parts[part] for part in anchoring.small_parts]
        self.slots = [anchoring.slot(part) for part in anchoring.small_parts]
        self.sizes = anchoring.small_sizes
        self.when = nn.Linear(size, size)
        self.query = Residual(size)
        self.bias = nn.Parameter(torch.zeros(sum(self.sizes)))

    def forward(
        self,
        hidden: Float[Tensor, "B N D"],
        when: Float[Tensor, "B N D"],
        table: Float[Tensor, "V D"],
        input_ids: Int[Tensor, "B N S"],
    ) -> Judged:
        query = self.query(hidden + self.when(when))
        sources = [hidden] + [query] * (len(self.parts) - 1)  # the gap comes first, and must not know `when`
        starts = input_ids.new_tensor([part.start for part in self.parts])
        stops = input_ids.new_tensor([part.stop for part in self.parts])
        targets = within_parts(input_ids[..., self.slots], starts, stops).split(1, dim=-1)
        log_chances = []
        for x, part, ids, bias in zip(sources, self.parts, targets, self.bias.split(self.sizes), strict=True):
            logits = functional.linear(x, table[part.start : part.stop], bias)
            log_chances.append(logits.log_softmax(dim=-1).gather(-1, ids))
        return Judged(-torch.cat(log_chances, dim=-1), query)
