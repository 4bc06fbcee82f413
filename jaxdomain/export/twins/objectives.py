"""A pre-trained model's objectives: which of them PyTorch has, and the sum of their losses."""

from collections.abc import Mapping

from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedModel

from jaxdomain.batch import Anchors, Events
from jaxdomain.export.twins.anchored import AnchoredEncoder
from jaxdomain.export.twins.forecast import ForecastObjective
from jaxdomain.export.twins.next_event import NextEventObjective
from jaxdomain.objectives.cutoffs import Beyond, Cutoffs
from jaxdomain.saved import SavedModel

_TWINS = {"next_event": NextEventObjective, "forecast": ForecastObjective}


class Objectives(nn.ModuleDict):
    """The heads of those default objectives that a model was pre-trained on. A fine-tuned model has none."""

    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        shape = saved.config.transformer
        for name, twin in _TWINS.items():
            if f"objectives_{name}" in saved.params:
                self[name] = twin(shape.default_kind, shape.hidden_size)

    def loss(self, model: AnchoredEncoder, stock: PreTrainedModel, batch: Mapping[str, Tensor]) -> Float[Tensor, ""]:
        """The mean loss of a batch of a `PretrainingDataset`'s rows."""
        encoded = model.encode(stock, Events(*(batch[name] for name in Events._fields)))
        losses = encoded.hidden.new_zeros(())
        if "next_event" in self:
            losses = losses + self["next_event"].loss(model, stock, encoded, batch["others"])
        if "forecast" in self:
            losses = losses + self["forecast"].loss(model, encoded, _cutoffs(batch))
        return losses.mean()


def _cutoffs(batch: Mapping[str, Tensor]) -> Cutoffs:
    return Cutoffs(
        anchors=Anchors(*(batch[f"forecast_{name}"] for name in Anchors._fields)),
        known=batch["forecast_known"],
        num_events=batch["forecast_num_events"],
        marks=batch["forecast_marks"],
        stretches=batch["forecast_stretches"],
        beyond=Beyond(*(batch[f"forecast_beyond_{name}"] for name in Beyond._fields)),
    )
