"""The whole scorer as one `torch.nn.Module`: a stock transformers model between a field embedding and the head."""

import functools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Self

import torch
import transformers
from jaxtyping import Float, Int
from torch import Tensor, nn

from jaxdomain.batch import Anchors, Events, Part, Tokens
from jaxdomain.config.model import HeadConfig
from jaxdomain.errors import DamagedError, InputError
from jaxdomain.export.graphs import EMBED, HEAD, QUERY, Arrays
from jaxdomain.export.names import Tensors
from jaxdomain.export.stock import stock_config
from jaxdomain.export.twins.anchored import AnchoredEncoder
from jaxdomain.export.twins.heads import ExpertsHead, FusionHead, Head, HeadShape
from jaxdomain.export.twins.objectives import Objectives
from jaxdomain.export.twins.transformer import Encoder, PaddedRows, PlainEncoder, add_dropout, add_up
from jaxdomain.saved import SavedModel

_MODES = threading.Lock()  # or one thread would turn dropout back on under another


class Network(NamedTuple):
    """The parts that make up one kind of model."""

    encoder: Encoder
    head: Callable[[HeadConfig, HeadShape], Head]


def network_of(saved: SavedModel) -> Network:
    """Chooses between the default model and a plain language model. No other PyTorch module does."""
    shape = saved.config.transformer
    if shape.anchoring is None:
        whole_vocabulary = Part("", start=0, stop=shape.vocab_size, slots=1)
        parts = saved.tokenizer.parts if saved.tokenizer.layout == "event" else [whole_vocabulary]
        return Network(PlainEncoder(parts), FusionHead)
    head = functools.partial(ExpertsHead, num_scalars=shape.anchoring.num_scalars)
    return Network(AnchoredEncoder(shape.anchoring, shape.hidden_size, shape.input_dropout), head)


class FieldEmbedding(nn.Module):
    """Embeds a position as the sum over its fields. A field with several slots gives their average.

    Args:
        weight: The embedding table. It is shared, not copied, so training either trains both.
        field_slots: How many slots each field takes. An export's `config.json` has them.
    """

    def __init__(self, weight: nn.Parameter, field_slots: Sequence[int]) -> None:
        super().__init__()
        self.weight = weight
        self.field_slots = list(field_slots)

    def forward(self, input_ids: Int[Tensor, "B T S"]) -> Float[Tensor, "B T D"]:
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
        anchored: The event vectors, visits and read-out around it. A plain language model's has no weights.
        head: The ensemble over the embedding and the features, or None if the model is only pre-trained.
        objectives: The heads of a pre-trained model's `next_event` and `forecast`.
    """

    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        shape, network = saved.config.transformer, network_of(saved)
        # From model.json, which can only hold sizes. A config.json could name code to fetch.
        self.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**stock_config(shape)))
        self.model.set_input_embeddings(FieldEmbedding(self.model.get_input_embeddings().weight, shape.field_slots))
        if shape.dropout:
            add_dropout(self.model, shape.dropout)
        self.anchored = network.encoder
        self.objectives = Objectives(saved)
        self.target = saved.config.target
        self.head = None
        if saved.config.head and saved.featurizer and self.target:
            head_shape = HeadShape(
                embedding_size=shape.embedding_size,
                num_numeric=len(saved.featurizer.scalers),
                cardinalities=saved.featurizer.cardinalities,
                num_outputs=self.target.num_outputs,
            )
            self.head = network.head(saved.config.head, head_shape)
            self.member_shares = saved.config.member_shares.tolist()

    @classmethod
    def of(cls, saved: SavedModel, tensors: Tensors) -> Self:
        """Builds the module with these weights, in evaluation mode."""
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
        """Scores one example a row, as an `ExampleDataset` gives them. A plain model does without the last five.

        Returns:
            loss: With labels, that of fine-tuning: the weighted mean over examples of the members' mean loss.
            scores: [B, O], the ensemble's probabilities, or its value in the labels' unit.
            logits: [B, M, O], each member's logits or standardised value.
            embeddings: [B, D]. A model without a head returns only these.
        """
        if not torch.compiler.is_compiling():  # a graph cannot branch on values, so its caller runs the check
            self.check_inputs(input_ids, attention_mask)
        rows = PaddedRows(input_ids, attention_mask, values, places, elapsed, idle, calendar)
        embeddings = self.anchored.embed_examples(self.model, rows)
        if self.head is None or self.target is None:
            return {"embeddings": embeddings}

        outputs = self.score(embeddings, numeric, categorical) | {"embeddings": embeddings}
        if labels is None:
            return outputs

        logits = outputs["logits"]
        losses = self.target.torch_loss(logits, labels[:, None].expand(logits.shape[:2])).mean(dim=1)
        weights = torch.ones_like(losses) if weights is None else weights
        return {"loss": (losses * weights).sum() / weights.sum().clamp(min=1e-30)} | outputs

    def score(self, embeddings: Tensor, numeric: Tensor | None, categorical: Tensor | None) -> dict[str, Tensor]:
        """The `scores` and the `logits` that the head makes of embeddings and features."""
        assert self.head is not None and self.target is not None
        logits = self.head(embeddings, numeric, categorical).float()
        shares = logits.new_tensor(self.member_shares)[:, None]
        scores = self.target.rescale((self.target.torch_link(logits) * shares).sum(dim=1))
        return {"scores": scores, "logits": logits}

    def check_inputs(self, input_ids: Tensor, attention_mask: Tensor, **unused: Tensor) -> None:
        """Refuses a batch that the model would misread. `forward` does so itself, unless it is exported or compiled."""
        self.anchored.check(PaddedRows(input_ids, attention_mask))

    def embed(self, tokens: Tokens | Events, readout: Int[Tensor, "B E"] | Anchors) -> Float[Tensor, "B E R"]:
        """The embedding at each anchor of packed rows, in which a history begins wherever `positions` restart."""
        return self.anchored(self.model, tokens, readout)

    def compute(self, graphs: Collection[str], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The outputs of some of the `export.graphs`: the head alone, or any of those that read rows."""
        if HEAD in graphs:
            return self.score(**inputs)
        if not isinstance(self.anchored, AnchoredEncoder):
            return {"embeddings": self.embed(Tokens(*(inputs[name] for name in Tokens._fields)), inputs["newest"])}

        encoded = self.anchored.encode(self.model, Events(*(inputs[name] for name in Events._fields)))
        anchors = Anchors(*(inputs[name] for name in Anchors._fields))
        outputs = {"embeddings": self.anchored.read(self.model, encoded, anchors)} if EMBED in graphs else {}
        if QUERY in graphs:
            outputs["queries"] = self.anchored.query_at(encoded, anchors)
        for name, objective in self.objectives.items():
            if name in graphs:
                outputs |= objective.answer(self.anchored, self.model, encoded, anchors)
        return outputs

    def run(self, graph: str, inputs: Arrays) -> Arrays:
        """Computes a graph from NumPy to NumPy, without dropout or gradients even in the middle of training."""
        dtypes = {"f": self.model.dtype, "i": torch.int64}
        device = self.model.device
        tensors = {name: torch.tensor(x, dtype=dtypes[x.dtype.kind], device=device) for name, x in inputs.items()}
        with _MODES, torch.no_grad():
            training = [each for each in self.modules() if each.training]
            try:
                for each in training:
                    each.training = False
                return {name: x.float().cpu().numpy() for name, x in self.compute([graph], tensors).items()}
            finally:
                for each in training:  # `train()` would undo a frozen part's `eval()`
                    each.training = True

    def pretraining_loss(self, input_ids: Tensor, attention_mask: Tensor | None = None, **more: Tensor) -> Tensor:
        """The loss of the default objectives on a batch of `scorer.pretraining_dataset`. It needs no labels.

        On the batches that `forward` takes it is the loss of `next_event` alone. A field that is too large for a
        softmax is then ranked against `others`, [K, S]: by default events of the batch.
        """
        if attention_mask is None:
            assert isinstance(self.anchored, AnchoredEncoder), "a plain language model needs an attention_mask"
            return self.objectives.loss(self.anchored, self.model, more | {"input_ids": input_ids})
        self.check_inputs(input_ids, attention_mask)
        rows = PaddedRows(input_ids, attention_mask, more.get("values"), more.get("places"), more.get("elapsed"))
        return self.anchored.pretraining_loss(self.model, rows, more.get("others"))
