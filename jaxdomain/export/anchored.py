"""Event vectors, visits and the read-out in PyTorch: a twin of the Flax modules in models/, which explain them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from jaxdomain.batch import BOS, PAD, UNSEEN, Anchors, Events, Part
from jaxdomain.config.model import DomainTransformerConfig
from jaxdomain.config.presets import COUNT_SCALES, DURATION_SCALES, MEAN_SCALES, NORM_EPSILON, SELF_NORMALISING
from jaxdomain.rows.anchors import NUM_CALENDAR


def add_up(weight: Tensor, input_ids: Tensor, slots: Sequence[int]) -> Tensor:
    """The sum over fields, which take these slots, of the mean embedding of each one's tokens."""
    fields = (input_ids != PAD).to(weight.dtype).split(list(slots) or [0], dim=-1)
    shares = torch.cat([field / field.sum(-1, keepdim=True).clamp(min=1) for field in fields], dim=-1)
    return (functional.embedding(input_ids, weight) * shares[..., None]).sum(dim=-2)


def gather(x: Tensor, indices: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device)[:, None], indices]


def part_losses(logits: Tensor, ids: Tensor, part: Part) -> Tensor:
    """The cross-entropy of each of a part's slots."""
    return -logits.log_softmax(dim=-1).gather(-1, torch.where(ids < part.stop, (ids - part.start).clamp(min=0), UNSEEN))


class Encoded(NamedTuple):
    content: Tensor
    vectors: Tensor
    firsts: Tensor
    when: Tensor
    totals: Tensor
    measures: Tensor
    hidden: Tensor


class Residual(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(size, NORM_EPSILON)
        self.up = nn.Linear(size, 2 * size)
        self.down = nn.Linear(2 * size, size)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(self.norm(x)).relu())


class EventVector(nn.Module):
    def __init__(self, config: DomainTransformerConfig) -> None:
        super().__init__()
        assert config.anchoring is not None
        self.anchoring, size = config.anchoring, config.hidden_size
        inputs = len(self.anchoring.numbers) + self.anchoring.vector_size + 2 + len(self.anchoring.measures)
        self.values = nn.Linear(inputs, size, bias=False)
        self.units = {column: per for column, (_, per) in enumerate(self.anchoring.numbers, 1) if per is not None}
        parts = {str(column): self.anchoring.parts[per] for column, per in self.units.items()}
        self.slopes = nn.ModuleDict(
            {column: nn.Embedding(part.stop - part.start, size) for column, part in parts.items()}
        )
        self.mix = Residual(size)

    def forward(self, fields: Tensor, events: Events, present: Tensor) -> Tensor:
        x = fields + self.values(torch.cat([events.values, present], dim=-1))
        for column, per in self.units.items():
            units = (events.input_ids[..., self.anchoring.slot(per)] - self.anchoring.parts[per].start).clamp(min=0)
            x = x + self.slopes[str(column)](units) * events.values[..., column, None]
        return self.mix(x)


class NextEvent(nn.Module):
    def __init__(self, config: DomainTransformerConfig) -> None:
        super().__init__()
        assert config.anchoring is not None
        self.anchoring = config.anchoring
        self.parts = [self.anchoring.parts[index] for index in self.anchoring.small_parts]
        self.when = nn.Linear(config.hidden_size, config.hidden_size)
        self.query = Residual(config.hidden_size)
        self.bias = nn.Parameter(torch.zeros(sum(part.stop - part.start for part in self.parts)))

    def forward(self, hidden: Tensor, when: Tensor, table: Tensor, input_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each small part's loss, and the query."""
        query, losses = self.query(hidden + self.when(when)), []
        biases = self.bias.split([part.stop - part.start for part in self.parts])
        for index, part, bias in zip(self.anchoring.small_parts, self.parts, biases, strict=True):
            logits = functional.linear(query if index else hidden, table[part.start : part.stop], bias)
            losses.append(part_losses(logits, input_ids[..., self.anchoring.slot(index), None], part)[..., 0])
        return torch.stack(losses, dim=-1), query


class Readout(nn.Module):
    def __init__(self, size: int, num_measures: int) -> None:
        super().__init__()
        self.mean_scales, self.count_scales = (
            nn.Parameter(torch.tensor(each).log()) for each in (MEAN_SCALES, COUNT_SCALES)
        )
        self.clock = nn.Linear(3 * len(COUNT_SCALES) + 2 * len(DURATION_SCALES) + NUM_CALENDAR, 2 * size)
        self.levels = nn.Linear((len(MEAN_SCALES) + 1) * num_measures, 2 * size, bias=False) if num_measures else None
        self.states = nn.Linear((len(MEAN_SCALES) + 1) * size, 2 * size)
        self.mix, self.norm = Residual(2 * size), nn.RMSNorm(2 * size, NORM_EPSILON)

    def forward(
        self, hidden: Tensor, totals: Tensor, measures: Tensor, events: Events, anchors: Anchors, last: Tensor
    ) -> tuple[Tensor, Tensor]:
        elapsed, idle = gather(events.elapsed, last)[..., None], anchors.idle[..., None]
        seen = events.segment_ids[:, None] == gather(events.segment_ids, last)[..., None]
        seen &= torch.arange(hidden.shape[1], device=last.device) <= last[..., None]
        ages = torch.where(seen, elapsed - events.elapsed[:, None], 0)[:, :, None]

        weights = torch.exp(-ages / self.mean_scales.exp()[:, None]) * seen[:, :, None]
        means = torch.einsum("bekt,btd->bekd", weights, hidden) / weights.sum(dim=-1, keepdim=True)
        sums, numbers = torch.einsum("bekt,btcm->cbekm", weights, measures)
        weights = torch.exp(-(ages + idle[..., None]) / self.count_scales.exp()[:, None]) * seen[:, :, None]
        counts = torch.log(torch.einsum("bekt,btc->bekc", weights, totals) + 0.1) / 2
        durations = (
            torch.log1p(torch.cat([idle, elapsed + idle], dim=-1)[..., None] / idle.new_tensor(DURATION_SCALES)) / 3
        )

        def flat(*tensors: Tensor) -> Tensor:
            return torch.cat([x.flatten(2) for x in tensors], dim=-1)

        levels = flat(sums / (numbers + 0.01), numbers[:, :, -1].log1p() / 2)
        plain = self.clock(flat(counts, durations, anchors.calendar))
        if self.levels is not None:
            plain = plain + self.levels(levels)
        whole = plain + self.states(flat(gather(hidden, last), means))
        return flat(self.norm(self.mix(torch.stack([whole, plain], dim=2)))), flat(counts, durations, levels)


class Anchored(nn.Module):
    """All of an `AnchoredTransformer` but the embedding table and the layers, which are the stock model's."""

    def __init__(self, config: DomainTransformerConfig) -> None:
        super().__init__()
        assert config.anchoring is not None
        self.anchoring, num_measures = config.anchoring, len(config.anchoring.measures)
        self.event, self.next_event = EventVector(config), NextEvent(config)
        self.visit = nn.Linear(3 + 2 * num_measures, config.hidden_size, bias=False) if self.anchoring.visit else None
        self.readout = Readout(config.hidden_size, num_measures)

    def add_up(self, table: Tensor, ids: Tensor, parts: Sequence[int]) -> Tensor:
        return add_up(
            table, ids[..., self.anchoring.slots(parts)], [self.anchoring.parts[part].slots for part in parts]
        )

    def encode(self, table: Tensor, layers: Callable[[Tensor], Tensor], events: Events) -> Encoded:
        anchoring, ids, (rows, length) = self.anchoring, events.input_ids, events.positions.shape
        content, when = (
            self.add_up(table, ids, each) for each in (anchoring.embedded_parts, range(anchoring.num_time_parts))
        )
        columns, slots, bins, unit_slots, units = ids.new_tensor(anchoring.measures).reshape(-1, 5).T
        present = ((ids[..., slots] >= bins) & ((ids[..., unit_slots] == units) | (units < 0))).to(table.dtype)
        measures = torch.stack([events.values[..., columns + 1] * present, present], dim=2)
        x = vectors = self.event(content + when, events, present)
        is_event = (ids[..., 0] > BOS).to(table.dtype)
        totals = torch.stack([is_event, is_event, events.values[..., -1].expm1()], dim=-1)
        firsts = torch.arange(length, device=ids.device).expand(rows, -1)
        if self.visit is not None:
            used = (ids[..., :1] != PAD).to(table.dtype)
            places = (events.places + length * torch.arange(rows, device=ids.device)[:, None]).flatten()
            sums, sizes, totals, measures = (
                each.new_zeros(rows * length, *each.shape[2:])
                .index_add(0, places, each.flatten(0, 1))
                .unflatten(0, (rows, length))
                for each in (x * used, used, totals, measures)
            )
            totals = torch.cat([totals[..., :1].clamp(max=1), totals[..., 1:]], dim=-1)
            firsts = (sizes.long().cumsum(dim=1) - sizes.long())[..., 0].clamp(max=ids.shape[1] - 1)
            when, (values, numbers) = gather(when, firsts), measures.unbind(2)
            facts = (
                totals[..., 1:].log1p(),
                gather(events.values[..., :1], firsts),
                values / numbers.clamp(min=1),
                numbers.clamp(max=1),
            )
            x = sums / sizes.clamp(min=1) + when + self.visit(torch.cat(facts, dim=-1))
        return Encoded(content, vectors, firsts, when, totals, measures, layers(x))

    def next_event_losses(self, table: Tensor, events: Events, encoded: Encoded, others: Tensor) -> Tensor:
        """Each row's, as in `objectives.next_event`. `others` are the ids of events to rank the true ones against."""
        ids, places = events.input_ids, events.places
        losses, query = self.next_event(
            gather(encoded.hidden, (places - 1).clamp(min=0)), gather(encoded.when, places), table, ids
        )
        has_past = (ids[..., 0] > BOS) & (gather(events.positions, places) > 0)
        opens = gather(encoded.firsts, places) == torch.arange(ids.shape[1], device=ids.device)
        counted = torch.stack([has_past & opens] + [has_past] * (losses.shape[-1] - 1), dim=-1)
        losses = ((losses * counted).sum(dim=1) / counted.sum(dim=1).clamp(min=1)).mean(dim=-1)
        if not self.anchoring.has_large_parts:
            return losses
        rivals = (query @ self.add_up(table, others, self.anchoring.embedded_parts).mT).logsumexp(dim=-1)
        ranking = functional.softplus(rivals - (query * encoded.content).sum(dim=-1))
        ranking = ranking + SELF_NORMALISING * (rivals - math.log(others.shape[-2])) ** 2
        return losses + (ranking * has_past).sum(dim=1) / has_past.sum(dim=1).clamp(min=1)

    def forward(self, table: Tensor, layers: Callable[[Tensor], Tensor], events: Events, anchors: Anchors) -> Tensor:
        ids = events.input_ids
        content, vectors, firsts, when, totals, measures, hidden = self.encode(table, layers, events)
        last = gather(events.places, anchors.newest)
        newest = torch.cat([gather(ids[..., :1], gather(firsts, last)), gather(ids[..., 1:], anchors.newest)], dim=-1)
        surprises, query = self.next_event(gather(hidden, (last - 1).clamp(min=0)), gather(when, last), table, newest)
        if self.anchoring.has_large_parts:
            surprises = torch.cat([surprises, -(query * gather(content, anchors.newest)).sum(-1, keepdim=True)], dim=-1)
        states, tallies = self.readout(hidden, totals, measures, events, anchors, last)
        parts = [
            states,
            gather(hidden, last),
            functional.rms_norm(gather(vectors, anchors.newest), vectors.shape[-1:], eps=NORM_EPSILON),
            tallies,
            surprises * (gather(events.positions, last)[..., None] > 0),
        ]
        return torch.cat(parts, dim=-1)
