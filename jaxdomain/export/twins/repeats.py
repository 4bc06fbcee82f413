"""Which of an event's categories equal those of the events just before it."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from jaxdomain.batch import FIRST_VALUE, Events
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.export.twins.transformer import gather


class Repeats(nn.Linear):
    """Embeds a flag for each category and each lag."""

    def __init__(self, anchoring: Anchoring, size: int) -> None:
        super().__init__(anchoring.num_lags * len(anchoring.repeated_slots), size, bias=False)
        self.lags = range(1, anchoring.num_lags + 1)
        parts = [anchoring.parts[part] for part in anchoring.categories]
        self.slots = nn.Buffer(torch.tensor(anchoring.repeated_slots), persistent=False)
        self.first_values = nn.Buffer(torch.tensor([part.start + FIRST_VALUE for part in parts]), persistent=False)
        self.stops = nn.Buffer(torch.tensor([part.stop for part in parts]), persistent=False)

    def forward(self, events: Events) -> Float[Tensor, "B N D"]:
        ids = events.input_ids[..., self.slots]
        is_known = (ids >= self.first_values) & (ids < self.stops)
        histories = gather(events.segment_ids, events.places)[..., None]
        flags = [is_known & (ids == _earlier(ids, lag)) & (histories == _earlier(histories, lag)) for lag in self.lags]
        return super().forward(torch.cat(flags, dim=-1).to(self.weight.dtype))


def _earlier(x: Int[Tensor, "B N C"], lag: int) -> Int[Tensor, "B N C"]:
    return functional.pad(x, (0, 0, lag, 0))[:, :-lag]
