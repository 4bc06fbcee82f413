"""From an event's fields to its vector, and what the model keeps of a row once it is encoded."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from jaxdomain.batch import Events
from jaxdomain.config.anchoring import ANY_UNIT, Anchoring
from jaxdomain.config.presets import NORM_EPSILON
from jaxdomain.export.twins.transformer import add_up


class Totals(NamedTuple):
    """How much each position holds."""

    visits: Float[Tensor, "B T"]
    events: Float[Tensor, "B T"]
    volume: Float[Tensor, "B T"]


class Measures(NamedTuple):
    """The values that each position holds of the M `Anchoring.measures`: their sum, and how many they are."""

    sums: Float[Tensor, "B T M"]
    counts: Float[Tensor, "B T M"]


class Encoded(NamedTuple):
    """Rows after the Transformer."""

    events: Events
    content: Float[Tensor, "B N D"]
    vectors: Float[Tensor, "B N D"]
    hidden: Float[Tensor, "B T D"]
    firsts: Int[Tensor, "B T"]
    when: Float[Tensor, "B T D"]
    totals: Totals
    measures: Measures


class PartsEmbedding(nn.Module):
    """Adds up the embeddings of some parts of each event."""

    def __init__(self, anchoring: Anchoring, parts: list[int]) -> None:
        super().__init__()
        self.slots = _constant(anchoring.slots(parts))
        self.slots_by_part = [anchoring.parts[part].slots for part in parts]

    def forward(self, table: Float[Tensor, "V D"], input_ids: Int[Tensor, "B N S"]) -> Float[Tensor, "B N D"]:
        return add_up(table, input_ids.index_select(-1, self.slots), self.slots_by_part)


class Measuring(nn.Module):
    """Finds each event's own measures. One that it lacks has a sum and a count of 0."""

    def __init__(self, anchoring: Anchoring) -> None:
        super().__init__()
        measures = anchoring.measures
        self.columns = _constant([each.column for each in measures])
        self.slots = _constant([each.slot for each in measures])
        self.first_bins = _constant([each.first_bin for each in measures])
        self.unit_slots = _constant([each.unit_slot for each in measures])
        self.units = _constant([each.unit for each in measures])

    def forward(self, events: Events) -> Measures:
        has_number = events.input_ids.index_select(-1, self.slots) >= self.first_bins
        has_unit = (events.input_ids.index_select(-1, self.unit_slots) == self.units) | (self.units == ANY_UNIT)
        present = (has_number & has_unit).to(events.values.dtype)
        return Measures(sums=events.numbers.index_select(-1, self.columns) * present, counts=present)


class Residual(nn.Module):
    """Computes x + MLP(norm(x))."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(size, NORM_EPSILON)
        self.up = nn.Linear(size, 2 * size)
        self.down = nn.Linear(2 * size, size)

    def forward(self, x: Float[Tensor, "... D"]) -> Float[Tensor, "... D"]:
        return x + self.down(self.up(self.norm(x)).relu())


class UnitSlopes(nn.Embedding):
    """Embeds a number as its value times a direction that depends on its unit."""

    def __init__(self, anchoring: Anchoring, column: int, category: int, size: int) -> None:
        super().__init__(anchoring.parts[category].size, size)
        self.column = column
        self.slot = anchoring.slot(category)
        self.first_id = anchoring.parts[category].start

    def forward(self, events: Events) -> Float[Tensor, "B N D"]:
        units = (events.input_ids[..., self.slot] - self.first_id).clamp(min=0)
        return super().forward(units) * events.numbers[..., self.column, None]


class EventVector(nn.Module):
    """Adds an event's values to the embeddings of its fields, and passes the sum through a small MLP."""

    def __init__(self, anchoring: Anchoring, size: int) -> None:
        super().__init__()
        num_inputs = 2 + anchoring.num_numbers + len(anchoring.measures)  # the two are the gap and the volume
        self.values = nn.Linear(num_inputs, size, bias=False)
        self.slopes = nn.ModuleDict()
        for column, number in enumerate(anchoring.numbers):
            if number.per is not None:
                self.slopes[str(column + 1)] = UnitSlopes(anchoring, column, number.per, size)
        self.mix = Residual(size)

    def forward(self, fields: Float[Tensor, "B N D"], events: Events, measures: Measures) -> Float[Tensor, "B N D"]:
        x = fields + self.values(torch.cat([events.values, measures.counts], dim=-1))
        for slopes in self.slopes.values():
            x = x + slopes(events)
        return self.mix(x)


def _constant(values: list[int]) -> nn.Buffer:
    """Moves with the module to its device, but is not among its weights."""
    return nn.Buffer(torch.tensor(values, dtype=torch.int64), persistent=False)
