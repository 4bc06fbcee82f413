"""What every model does around the stock Transformer, and the plain language model as the simplest case."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from jaxdomain.batch import PAD, UNSEEN, Part, Tokens


class PaddedRows(NamedTuple):
    """One example a row, as an `ExampleDataset` gives them. A plain language model needs only the first two."""

    input_ids: Int[Tensor, "B N S"]
    attention_mask: Int[Tensor, "B N"]
    values: Float[Tensor, "B N V"] | None = None
    places: Int[Tensor, "B N"] | None = None
    elapsed: Float[Tensor, "B T"] | None = None
    idle: Float[Tensor, " B"] | None = None
    calendar: Float[Tensor, "B C"] | None = None

    @property
    def newest(self) -> Int[Tensor, "B 1"]:
        """The last entry of each row that is not padding."""
        return self.attention_mask.cumsum(dim=1).argmax(dim=1, keepdim=True)


class Encoder(nn.Module):
    """All of a model's Transformer but the embedding table and the layers, which it is lent as `stock`."""

    def forward(self, stock: PreTrainedModel, rows: Any, anchors: Any, /) -> Float[Tensor, "B E R"]:
        """The embedding at each anchor of packed rows, in which a history begins wherever `positions` restart."""
        raise NotImplementedError

    def embed_examples(self, stock: PreTrainedModel, rows: PaddedRows) -> Float[Tensor, "B R"]:
        """The embedding of each row's one example."""
        raise NotImplementedError

    def pretraining_loss(self, stock: PreTrainedModel, rows: PaddedRows, others: Tensor | None) -> Float[Tensor, ""]:
        """The loss of `next_event`."""
        raise NotImplementedError

    def check(self, rows: PaddedRows) -> None:
        """Refuses rows that the model would misread. It may look at their values, which a traced graph cannot."""


class PlainEncoder(Encoder):
    """A plain language model has no weights beside the stock ones, and its embedding is a hidden state.

    Args:
        parts: The ranges of the vocabulary that each get a softmax.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        super().__init__()
        self.parts = parts

    def forward(self, stock: PreTrainedModel, tokens: Tokens, anchors: Int[Tensor, "B E"]) -> Float[Tensor, "B E D"]:
        x = stock.get_input_embeddings()(tokens.input_ids)
        return gather(run_layers(stock, x, tokens.positions), anchors)

    def embed_examples(self, stock: PreTrainedModel, rows: PaddedRows) -> Float[Tensor, "B D"]:
        return gather(self._hidden(stock, rows), rows.newest).squeeze(1)

    def pretraining_loss(self, stock: PreTrainedModel, rows: PaddedRows, others: Tensor | None) -> Float[Tensor, ""]:
        table = stock.get_input_embeddings().weight
        hidden = self._hidden(stock, rows)[:, :-1]
        ids = rows.input_ids.reshape(*rows.input_ids.shape[:2], -1)
        targets = ids[:, 1:] * rows.attention_mask[:, :-1, None]

        total = count = hidden.new_zeros(())
        for part, own in zip(self.parts, targets.split([part.slots for part in self.parts], dim=-1), strict=True):
            losses = part_losses(hidden @ table[part.start : part.stop].T, own, part)
            is_used = own != PAD
            by_position = (losses * is_used).sum(dim=-1) / is_used.sum(dim=-1).clamp(min=1)
            total = total + by_position.sum()
            count = count + is_used.any(dim=-1).sum()
        return total / count.clamp(min=1)

    def _hidden(self, stock: PreTrainedModel, rows: PaddedRows) -> Float[Tensor, "B T D"]:
        return stock(rows.input_ids, attention_mask=rows.attention_mask, use_cache=False).last_hidden_state


def run_layers(
    stock: PreTrainedModel, x: Float[Tensor, "B T D"], positions: Int[Tensor, "B T"]
) -> Float[Tensor, "B T D"]:
    """Runs packed rows, which transformers keeps apart only if it has neither a cache nor an attention mask."""
    return stock(inputs_embeds=x, position_ids=positions, use_cache=False).last_hidden_state


def add_dropout(stock: PreTrainedModel, rate: float) -> None:
    """Puts dropout on what each layer adds to the residual stream, for which a Llama's config has no key."""
    for name, module in stock.named_modules():
        if name.endswith((".o_proj", ".down_proj")):
            module.register_forward_hook(functools.partial(_drop_out, rate))


def _drop_out(rate: float, module: nn.Module, _: Any, output: Tensor) -> Tensor:
    return functional.dropout(output, rate, module.training)


def add_up(table: Float[Tensor, "V D"], input_ids: Int[Tensor, "B T S"], slots: list[int]) -> Float[Tensor, "B T D"]:
    """The sum over fields, which take so many slots each, of the mean embedding of each field's tokens."""
    fields = input_ids.new_tensor([field for field, count in enumerate(slots) for _ in range(count)])
    same_field = (fields[:, None] == fields).to(table.dtype)
    used = (input_ids != PAD).to(table.dtype)
    shares = used / (used @ same_field).clamp(min=1)
    return (shares.unsqueeze(-2) @ functional.embedding(input_ids, table)).squeeze(-2)


def gather(x: Shaped[Tensor, "B T *rest"], indices: Int[Tensor, "B E"]) -> Shaped[Tensor, "B E *rest"]:
    """Picks each row's items at that row's indices."""
    return x.gather(1, spread_over(x, indices))


def spread_over(x: Shaped[Tensor, "B T *rest"], indices: Int[Tensor, "B E"]) -> Int[Tensor, "B E *rest"]:
    """Repeats the indices along the last axes of `x`, as `gather` and `scatter_add` want them."""
    for _ in x.shape[2:]:
        indices = indices[..., None]
    return indices.expand(-1, -1, *x.shape[2:])


def part_losses(logits: Float[Tensor, "B T W"], ids: Int[Tensor, "B T S"], part: Part) -> Float[Tensor, "B T S"]:
    """The cross-entropy of each of a part's slots."""
    return -logits.log_softmax(dim=-1).gather(-1, within_parts(ids, part.start, part.stop))


def within_parts(ids: Int[Tensor, "B T S"], starts: Tensor | int, stops: Tensor | int) -> Int[Tensor, "B T S"]:
    """Counts ids from the starts of their parts. A value that was added after pre-training counts as unseen."""
    return torch.where(ids < stops, (ids - starts).clamp(min=0), UNSEEN)
