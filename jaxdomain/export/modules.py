"""The whole scorer as one `torch.nn.Module`: a stock transformers model between a field embedding and the head."""

import functools
from collections.abc import Sequence
from typing import Self

import torch
import transformers
from torch import Tensor, nn

from jaxdomain.batch import BOS, PAD, Anchors, Events, Part, Tokens
from jaxdomain.config.presets import NUM_OTHERS
from jaxdomain.errors import DamagedError, InputError
from jaxdomain.export.anchored import Anchored, add_up, gather, part_losses
from jaxdomain.export.head import FusionHead
from jaxdomain.export.names import Tensors
from jaxdomain.export.stock import stock_config
from jaxdomain.saved import SavedModel

_NEEDS_MORE = "This model also needs values, places, elapsed, idle and calendar. See `scorer.dataset`."


class FieldEmbedding(nn.Module):
    """Ids [B, T, S] to inputs [B, T, D]: the sum over fields, where a field with several slots gives their average.

    Args:
        weight: The embedding table. It is shared, not copied, so training either trains both.
        field_slots: How many slots each field takes. An export's `config.json` has them.
    """

    def __init__(self, weight: nn.Parameter, field_slots: Sequence[int]) -> None:
        super().__init__()
        self.weight, self.field_slots = weight, list(field_slots)

    def forward(self, input_ids: Tensor) -> Tensor:
        input_ids = input_ids.reshape(*input_ids.shape[:2], -1)
        if input_ids.shape[-1] != sum(self.field_slots):
            raise InputError(
                f"A position has {input_ids.shape[-1]} slots, but the model was built for {sum(self.field_slots)}. "
                "Give it ids of shape [rows, positions, slots], from its own tokenizer."
            )
        return add_up(self.weight, input_ids, self.field_slots)


class JointFusionModel(nn.Module):
    """The Transformer, read out for each example, under the head.

    Attributes:
        model: A `LlamaModel` or `SmolLM3Model`, whose input embeddings are a `FieldEmbedding`.
        anchored: The event vectors, visits and read-out around it, or None for a plain language model.
        head: A `FusionHead`, or None if the model is only pre-trained.
    """

    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        shape, featurizer, self.target = saved.config.transformer, saved.featurizer, saved.config.target
        # From model.json, which can only hold sizes. A config.json could name code to fetch.
        self.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**stock_config(shape)))
        self.model.set_input_embeddings(FieldEmbedding(self.model.get_input_embeddings().weight, shape.field_slots))
        self.anchored = Anchored(shape) if shape.anchoring else None
        self.parts = saved.tokenizer.parts if saved.tokenizer.layout == "event" else (Part("", 0, shape.vocab_size, 1),)
        self.head = None
        if saved.config.head and featurizer and self.target:
            features = len(featurizer.scalers), featurizer.cardinalities
            self.shares = saved.config.member_shares
            self.head = FusionHead(saved.config.head, shape, *features, self.target.num_outputs)

    @classmethod
    def of(cls, saved: SavedModel, tensors: Tensors) -> Self:
        """With these weights, in evaluation mode."""
        module = cls(saved)
        try:
            module.load_state_dict({name: torch.tensor(tensor) for name, tensor in tensors.items()})
        except RuntimeError as error:
            raise DamagedError(f"The weights do not fit the model that model.json describes. {error}") from error
        return module.eval()

    def tensors(self) -> Tensors:
        """The weights, in fp32 on the host."""
        return {name: tensor.float().cpu().numpy() for name, tensor in self.state_dict().items()}

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        numeric: Tensor | None = None,
        categorical: Tensor | None = None,
        labels: Tensor | None = None,
        weights: Tensor | None = None,
        values: Tensor | None = None,
        places: Tensor | None = None,
        elapsed: Tensor | None = None,
        idle: Tensor | None = None,
        calendar: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """One example a row, as an `ExampleDataset` gives them. The last five are those of a model with anchors.

        Returns:
            loss: With labels, that of fine-tuning: the weighted mean over examples of the members' mean loss.
            scores: [B, O], the ensemble's probabilities, or its value in the labels' unit.
            logits: [B, M, O], each member's logits or standardised value.
            embeddings: [B, D]. A model without a head returns only these.
        """
        last = attention_mask.cumsum(dim=1).argmax(dim=1)[:, None]
        if self.anchored is None:
            hidden = self.model(input_ids, attention_mask=attention_mask, use_cache=False).last_hidden_state
            embeddings = hidden.take_along_dim(last[..., None], dim=1)[:, 0]
        elif idle is None or calendar is None:
            raise InputError(_NEEDS_MORE)
        else:
            events = _events(input_ids, attention_mask, values, places, elapsed)
            embeddings = self.embed(events, Anchors(last, idle[:, None], calendar[:, None]))[:, 0]
        if self.head is None:
            return {"embeddings": embeddings}
        logits = self.head(embeddings, numeric, categorical).float()
        outputs = {"scores": self._scores(logits), "logits": logits, "embeddings": embeddings}
        if labels is None:
            return outputs
        losses = self._losses(logits, labels[:, None].expand(logits.shape[:2])).mean(dim=1)
        weights = torch.ones_like(losses) if weights is None else weights
        return {"loss": (losses * weights).sum() / weights.sum().clamp(min=1e-30)} | outputs

    def embed(self, tokens: Tokens | Events, readout: Tensor | Anchors) -> Tensor:
        """[B, E, D] from packed rows, in which a history begins wherever `positions` restart."""
        fields = self.model.get_input_embeddings()
        layers = functools.partial(self._layers, tokens.positions)
        if self.anchored is not None:
            return self.anchored(fields.weight, layers, tokens, readout)
        return gather(layers(fields(tokens.input_ids)), readout)

    def pretraining_loss(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        values: Tensor | None = None,
        places: Tensor | None = None,
        elapsed: Tensor | None = None,
        others: Tensor | None = None,
        **unused: Tensor,
    ) -> Tensor:
        """The loss of the `next_event` objective on the batches that `forward` takes. It needs no labels.

        A field that is too large for a softmax is ranked against `others`, [K, S]: by default events of the batch.
        """
        table = self.model.get_input_embeddings().weight
        if self.anchored is None:
            return self._language_loss(table, input_ids.reshape(*input_ids.shape[:2], -1), attention_mask)
        events = _events(input_ids, attention_mask, values, places, elapsed)
        if others is None:
            is_event = (input_ids[..., 0] > BOS).flatten()
            others = input_ids.flatten(0, 1)[torch.multinomial(is_event + 1e-9, NUM_OTHERS, replacement=True)]
        encoded = self.anchored.encode(table, functools.partial(self._layers, events.positions), events)
        return self.anchored.next_event_losses(table, events, encoded, others).mean()

    def _language_loss(self, table: Tensor, ids: Tensor, attention_mask: Tensor) -> Tensor:
        hidden = self.model(ids, attention_mask=attention_mask, use_cache=False).last_hidden_state[:, :-1]
        targets = (ids[:, 1:] * attention_mask[:, :-1, None]).split([part.slots for part in self.parts], dim=-1)
        total = count = hidden.new_zeros(())
        for part, own in zip(self.parts, targets, strict=True):
            losses, used = part_losses(hidden @ table[part.start : part.stop].T, own, part), own != PAD
            total = total + ((losses * used).sum(dim=-1) / used.sum(dim=-1).clamp(min=1)).sum()
            count = count + used.any(dim=-1).sum()
        return total / count.clamp(min=1)

    def _layers(self, positions: Tensor, x: Tensor) -> Tensor:
        # transformers keeps packed histories apart only if it has neither a cache nor an attention mask.
        return self.model(inputs_embeds=x, position_ids=positions, use_cache=False).last_hidden_state

    def _scores(self, logits: Tensor) -> Tensor:
        assert self.target is not None
        shares = logits.new_tensor(self.shares)[:, None]
        outputs = self.target.torch_link(logits)
        return self.target.rescale((outputs * shares).sum(dim=1))

    def _losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        assert self.target is not None
        return self.target.torch_loss(logits, labels)


def _events(
    input_ids: Tensor, attention_mask: Tensor, values: Tensor | None, places: Tensor | None, elapsed: Tensor | None
) -> Events:
    if values is None or places is None or elapsed is None:
        raise InputError(_NEEDS_MORE)
    if not attention_mask[:, 0].all():
        raise InputError("This model takes rows that are padded on the right, as those of `scorer.dataset` are.")
    positions = torch.arange(elapsed.shape[1], device=input_ids.device).expand_as(elapsed)
    return Events(input_ids, torch.ones_like(positions), positions, values, places.long(), elapsed)
