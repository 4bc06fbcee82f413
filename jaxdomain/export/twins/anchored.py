"""The default model: fields -> event -> visit -> Llama -> anchor."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from jaxdomain.batch import FIRST_VALUE, Anchors, Events
from jaxdomain.config.anchoring import GAP_PART, Anchoring
from jaxdomain.config.presets import CONTENT_EPSILON, LEFT_OUT, NORM_EPSILON, SELF_NORMALISING
from jaxdomain.errors import InputError
from jaxdomain.export.twins.events import Encoded, EventVector, Measures, Measuring, PartsEmbedding, Totals
from jaxdomain.export.twins.expectation import Judged, NextEvent
from jaxdomain.export.twins.readout import Readout
from jaxdomain.export.twins.repeats import Repeats
from jaxdomain.export.twins.transformer import Encoder, PaddedRows, gather, run_layers, spread_over

_NEEDS_MORE = "This model also needs values, places, elapsed, idle and calendar. See `scorer.dataset`."


class Held(NamedTuple):
    """What each position of a row holds, beside its vector."""

    firsts: Int[Tensor, "B T"]
    when: Float[Tensor, "B T D"]
    totals: Totals
    measures: Measures


class AnchoredEncoder(Encoder):
    """Turns events into vectors, pools them into visits if the log has those, and reads the state at any time."""

    def __init__(self, anchoring: Anchoring, size: int, dropout: float) -> None:
        super().__init__()
        self.anchoring = anchoring
        self.dropout = nn.Dropout(dropout)
        self.has_large_parts = anchoring.has_large_parts
        self.input_scale = anchoring.input_scale
        self.gap_slot = anchoring.slot(GAP_PART)
        self.content = PartsEmbedding(anchoring, anchoring.embedded_parts)
        self.time = PartsEmbedding(anchoring, list(anchoring.time_parts))
        self.measure = Measuring(anchoring)
        self.loss_weights = anchoring.loss_weights
        self.repeats = Repeats(anchoring, size) if anchoring.repeated_slots else None
        self.event = EventVector(anchoring, size)
        self.next_event = NextEvent(anchoring, size)
        num_facts = 3 + 2 * len(anchoring.measures)  # those of `pool_visits`
        self.visit = nn.Linear(num_facts, size, bias=False) if anchoring.visit else None
        self.readout = Readout(anchoring, size)

    def forward(self, stock: PreTrainedModel, events: Events, anchors: Anchors) -> Float[Tensor, "B E R"]:
        return self.read(stock, self.encode(stock, events), anchors)

    def read(self, stock: PreTrainedModel, encoded: Encoded, anchors: Anchors) -> Float[Tensor, "B E R"]:
        """The embedding at each anchor."""
        last = gather(encoded.events.places, anchors.newest)
        state = self.readout(encoded, anchors)
        newest_event = gather(encoded.vectors, anchors.newest)
        parts = [
            state.vectors.flatten(2),
            gather(encoded.hidden, last),
            functional.rms_norm(newest_event, newest_event.shape[-1:], eps=NORM_EPSILON),
            state.tallies,
            self.surprises(stock, encoded, anchors),
        ]
        return torch.cat(parts, dim=-1)

    def encode(self, stock: PreTrainedModel, events: Events) -> Encoded:
        table = stock.get_input_embeddings().weight
        content = self.content(table, events.input_ids)
        when = self.time(table, events.input_ids)
        measures = self.measure(events)
        fields = self.input_scale * self.dropout(content + when)
        if self.repeats is not None:
            fields = fields + self.repeats(events)
        vectors = self.event(fields, events, measures)

        x, held = vectors, _one_event_each(events, when, measures)
        if self.visit is not None:
            x, held = self.pool_visits(x, held, events)

        hidden = run_layers(stock, x, events.positions)
        return Encoded(events, content * self.content_scale(content), vectors, hidden, *held)

    def pool_visits(self, x: Float[Tensor, "B N D"], held: Held, events: Events) -> tuple[Float[Tensor, "B T D"], Held]:
        """Averages the vectors of each visit's events, and adds up what they hold."""
        assert self.visit is not None
        num_rows, num_positions = events.positions.shape
        num_entries = events.places.shape[1]

        def add_up(values: Float[Tensor, "B N *rest"]) -> Float[Tensor, "B T *rest"]:
            # `index_add` would become ONNX's ScatterND, whose threads race where events share a place.
            sums = values.new_zeros(num_rows, num_positions, *values.shape[2:])
            return sums.scatter_add(1, spread_over(values, events.places), values)

        sizes = add_up(events.is_entry.long())
        mean = add_up(x * events.is_entry[..., None]) / sizes.clamp(min=1)[..., None]
        firsts = (sizes.cumsum(dim=1) - sizes).clamp(max=num_entries - 1)
        when = gather(held.when, firsts)
        num_events = add_up(held.totals.events)
        totals = Totals(visits=num_events.clamp(max=1), events=num_events, volume=add_up(held.totals.volume))
        measures = Measures(sums=add_up(held.measures.sums), counts=add_up(held.measures.counts))

        facts = [
            totals.events.log1p()[..., None],
            totals.volume.log1p()[..., None],
            gather(events.log_gaps, firsts)[..., None],
            measures.sums / measures.counts.clamp(min=1),
            measures.counts.clamp(max=1),
        ]
        x = mean + when + self.visit(torch.cat(facts, dim=-1))
        return x, Held(firsts, when, totals, measures)

    def surprises(self, stock: PreTrainedModel, encoded: Encoded, anchors: Anchors) -> Float[Tensor, "B E P"]:
        """How little the position before expected each anchor's newest event: each small part, and then the whole."""
        events = encoded.events
        last = gather(events.places, anchors.newest)
        newest_ids = gather(events.input_ids, anchors.newest)
        newest_ids[..., self.gap_slot] = gather(events.input_ids[..., self.gap_slot], gather(encoded.firsts, last))

        surprises, query = self.judge(stock, encoded, newest_ids, last)
        if self.has_large_parts:
            log_ratio = (query * gather(encoded.content, anchors.newest)).sum(dim=-1, keepdim=True)
            surprises = torch.cat([surprises, -log_ratio], dim=-1)

        has_past = gather(events.positions, last) > 0
        return surprises * has_past[..., None]

    def judge(
        self, stock: PreTrainedModel, encoded: Encoded, input_ids: Int[Tensor, "B E S"], places: Int[Tensor, "B E"]
    ) -> Judged:
        """How well these events, which lie at these positions, were expected one position earlier."""
        before = gather(encoded.hidden, (places - 1).clamp(min=0))
        return self.next_event(before, gather(encoded.when, places), stock.get_input_embeddings().weight, input_ids)

    def content_scale(self, content: Float[Tensor, "... D"]) -> Float[Tensor, "... 1"] | float:
        """The factor that brings each event's content to the `Anchoring.content_norm`, if there is one."""
        if self.anchoring.content_norm is None:
            return 1.0
        # A floor, and not a sum as in JAX: ONNX's optimizer takes so small a term for 0, and padding becomes NaN.
        squares = content.square().sum(dim=-1, keepdim=True).clamp(min=CONTENT_EPSILON)
        return self.anchoring.content_norm * squares.rsqrt()

    def query_at(self, encoded: Encoded, anchors: Anchors) -> Float[Tensor, "B E D"]:
        """The query for the event that follows each anchor, whose time is not known."""
        hidden = gather(encoded.hidden, gather(encoded.events.places, anchors.newest))
        return self.next_event.query(hidden + self.next_event.when(torch.zeros_like(hidden)))

    def embed_examples(self, stock: PreTrainedModel, rows: PaddedRows) -> Float[Tensor, "B R"]:
        if rows.idle is None or rows.calendar is None:
            raise InputError(_NEEDS_MORE)
        anchors = Anchors(rows.newest, rows.idle[:, None], rows.calendar[:, None])
        return self(stock, _events(rows), anchors).squeeze(1)

    def pretraining_loss(self, stock: PreTrainedModel, rows: PaddedRows, others: Tensor | None) -> Float[Tensor, ""]:
        """The loss of `objectives.next_event`. By default the `others` to rank against are events of the batch."""
        events = _events(rows)
        if others is None and self.has_large_parts:
            others = _draw_events(events, self.anchoring.num_others)
        return self.next_event_losses(stock, self.encode(stock, events), others).mean()

    def next_event_losses(self, stock: PreTrainedModel, encoded: Encoded, others: Tensor | None) -> Float[Tensor, " B"]:
        """Each row's loss. The `others` are [K, S], or [B, K, S] if each row has its own."""
        events = encoded.events
        if self.training and self.anchoring.hidden_time:
            is_told = torch.rand_like(encoded.when[..., :1]) >= self.anchoring.hidden_time
            encoded = encoded._replace(when=encoded.when * is_told)
        by_event, query = self.judge(stock, encoded, events.input_ids, events.places)
        counted = self.counted(encoded)
        by_part = (by_event * counted).sum(dim=1) / counted.sum(dim=1).clamp(min=1)
        losses = (by_part * by_part.new_tensor(self.loss_weights.small_parts)).sum(dim=-1)

        if self.has_large_parts:
            assert others is not None
            has_past = _has_past(events)
            others_content = self.content(stock.get_input_embeddings().weight, others)
            scores = query @ (others_content * self.content_scale(others_content)).mT
            if self.anchoring.item_part is not None:
                scores = scores.masked_fill(_already_had(self.anchoring, events, others), LEFT_OUT)
            others_scores = scores.logsumexp(dim=-1)
            ranking = functional.softplus(others_scores - (query * encoded.content).sum(dim=-1))
            shift = (others_scores - math.log(others.shape[-2])) ** 2
            by_event = (ranking + SELF_NORMALISING * shift) * has_past
            losses = losses + self.loss_weights.ranking * by_event.sum(dim=1) / has_past.sum(dim=1).clamp(min=1)
        return losses

    def counted(self, encoded: Encoded) -> Bool[Tensor, "B N P"]:
        """Which small parts of which events are predicted. The gap comes first, and a visit has only one."""
        has_past = _has_past(encoded.events)
        entries = torch.arange(has_past.shape[1], device=has_past.device)
        opens_visit = gather(encoded.firsts, encoded.events.places) == entries
        num_fields = len(self.next_event.parts) - 1
        return torch.stack([has_past & opens_visit] + [has_past] * num_fields, dim=-1)

    def check(self, rows: PaddedRows) -> None:
        if not rows.attention_mask[:, 0].all():
            raise InputError("This model takes rows that are padded on the right, as those of `scorer.dataset` are.")


def _has_past(events: Events) -> Bool[Tensor, "B N"]:
    return events.is_event & (gather(events.positions, events.places) > 0)


def _already_had(anchoring: Anchoring, events: Events, others: Int[Tensor, "*B K S"]) -> Bool[Tensor, "B N K"]:
    """Whether the history before each entry's position has had the item of each other event."""
    assert anchoring.item_part is not None
    slot, first_item = anchoring.slot(anchoring.item_part), anchoring.parts[anchoring.item_part].start + FIRST_VALUE
    items = events.input_ids[..., slot, None]
    is_same = (items == others[..., None, :, slot]) & (items >= first_item)

    histories = gather(events.segment_ids, events.places)
    is_own = histories[..., None] == histories[:, None]
    is_earlier = events.places[:, None] < events.places[..., None]
    return (is_own & is_earlier).float() @ is_same.float() > 0


def _one_event_each(events: Events, when: Float[Tensor, "B N D"], measures: Measures) -> Held:
    """What the positions hold while every entry has one of its own."""
    is_event = events.is_event.to(when.dtype)
    totals = Totals(visits=is_event, events=is_event, volume=events.log_volumes.expm1())
    firsts = torch.arange(is_event.shape[1], device=when.device).expand_as(is_event)
    return Held(firsts, when, totals, measures)


def _events(rows: PaddedRows) -> Events:
    """The same rows, each as one history."""
    if rows.values is None or rows.places is None or rows.elapsed is None:
        raise InputError(_NEEDS_MORE)
    positions = torch.arange(rows.elapsed.shape[1], device=rows.elapsed.device).expand_as(rows.elapsed)
    return Events(rows.input_ids, torch.ones_like(positions), positions, rows.values, rows.places.long(), rows.elapsed)


def _draw_events(events: Events, count: int) -> Int[Tensor, "K S"]:
    chances = events.is_event.flatten() + 1e-9  # a batch may have no event at all
    return events.input_ids.flatten(0, 1)[torch.multinomial(chances, count, replacement=True)]
