"""The objective `next_event`: its loss, and how odd each event is. P counts the `Anchoring.small_parts`."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import PreTrainedModel

from jaxdomain.batch import Anchors
from jaxdomain.config.anchoring import GAP_PART, Anchoring
from jaxdomain.config.presets import POPULARITY_SPEED, POPULARITY_WEIGHT, RAREST
from jaxdomain.export.twins.anchored import AnchoredEncoder
from jaxdomain.export.twins.events import Encoded, PartsEmbedding
from jaxdomain.export.twins.transformer import gather, part_losses


class NextEventObjective(nn.Module):
    """Its only weights say how common each value of the small parts is."""

    def __init__(self, anchoring: Anchoring, size: int) -> None:
        super().__init__()
        self.num_parts = len(anchoring.parts)
        self.small_parts = anchoring.small_parts
        self.popularity = nn.Parameter(torch.zeros(sum(anchoring.small_sizes)))
        ranked_parts = anchoring.embedded_parts if anchoring.has_large_parts else []
        self.ranked = nn.ModuleDict({str(part): PartsEmbedding(anchoring, [part]) for part in ranked_parts})

    def answer(
        self, model: AnchoredEncoder, stock: PreTrainedModel, encoded: Encoded, anchors: Anchors
    ) -> dict[str, Tensor]:
        """How odd each anchor's newest event is: as a `whole`, [B, E], and `by_part`, [B, E, parts]."""
        ids = gather(encoded.events.input_ids, anchors.newest)
        losses, query = model.judge(stock, encoded, ids, gather(encoded.events.places, anchors.newest))

        rarest = losses.new_tensor([math.log(size / RAREST) for size in model.next_event.sizes])
        ratios = losses - self.common_losses(model, ids).minimum(rarest)
        by_part = dict(zip(self.small_parts, ratios.unbind(dim=-1), strict=True))
        nothing = by_part[GAP_PART] = torch.zeros_like(by_part[GAP_PART])
        whole = sum(by_part.values(), nothing)

        table = stock.get_input_embeddings().weight
        query = query * model.content_scale(model.content(table, ids))
        for part, embed in self.ranked.items():
            term = -(query * embed(table, ids)).sum(dim=-1)
            whole = whole + term
            by_part.setdefault(int(part), term)
        columns = [by_part.get(part, nothing) for part in range(self.num_parts)]
        return {"whole": whole, "by_part": torch.stack(columns, dim=-1)}

    def loss(
        self, model: AnchoredEncoder, stock: PreTrainedModel, encoded: Encoded, others: Int[Tensor, "B K S"]
    ) -> Float[Tensor, " B"]:
        """Each row's loss. How common each value is adds a gradient to it, but no loss."""
        common = (self.common_losses(model, encoded.events.input_ids) * model.counted(encoded)).mean(dim=(1, 2))
        return model.next_event_losses(stock, encoded, others) + POPULARITY_WEIGHT * (common - common.detach())

    def common_losses(self, model: AnchoredEncoder, input_ids: Int[Tensor, "B N S"]) -> Float[Tensor, "B N P"]:
        """The losses of a guess that knows nothing of the user."""
        small = model.next_event
        by_part = (POPULARITY_SPEED * self.popularity).split(small.sizes)
        losses = [
            part_losses(logits.expand(*input_ids.shape[:2], -1), input_ids[..., slot, None], part)
            for logits, part, slot in zip(by_part, small.parts, small.slots, strict=True)
        ]
        return torch.cat(losses, dim=-1)
