"""The default model: fields -> event -> visit -> Llama -> anchor."""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdomain.batch import Anchors, Events
from jaxdomain.config.anchoring import GAP_PART, Anchoring
from jaxdomain.config.presets import CONTENT_EPSILON, NORM_EPSILON
from jaxdomain.models.events import Encoded, EventVector, Measures, Totals, gather, measure, repeats
from jaxdomain.models.expectation import Expectation, NextEvent, field_losses
from jaxdomain.models.readout import Readout
from jaxdomain.models.transformer import Transformer


class Held(NamedTuple):
    """What each position of a row holds, beside its vector. `Encoded` explains the fields."""

    firsts: Int[Array, "B T"]
    when: Float[Array, "B T D"]
    totals: Totals
    measures: Measures


class AnchoredTransformer(Transformer):
    """Turns events into vectors, pools them into visits if the log has those, and reads the state at any time."""

    @property
    def anchoring(self) -> Anchoring:
        return self.config.default_kind

    def setup(self) -> None:
        super().setup()
        self.event = EventVector(self.anchoring, self.dtype)
        self.embedding_dropout = nn.Dropout(self.config.input_dropout)
        self.repeats = nn.Dense(self.config.hidden_size, use_bias=False, kernel_init=nn.initializers.normal(0.02))
        self.visit = nn.Dense(self.config.hidden_size, use_bias=False, kernel_init=nn.initializers.normal(0.02))
        self.next_event = NextEvent(self.anchoring, self.dtype)
        self.readout = Readout()

    def encode(self, events: Events, train: bool = False) -> Encoded:
        content = self.embed_parts(events.input_ids, self.anchoring.embedded_parts)
        when = self.embed_parts(events.input_ids, self.anchoring.time_parts)
        measures = measure(self.anchoring, events)
        fields = self.anchoring.input_scale * self.embedding_dropout(content + when, deterministic=not train)
        if self.anchoring.repeated_slots:
            fields += self.repeats(repeats(self.anchoring, events).astype(fields.dtype))
        vectors = self.event(fields, events, measures)

        x, held = vectors, _one_event_each(events, when, measures)
        if self.anchoring.visit:
            x, held = self.pool_visits(x, held, events)

        hidden = self.stack(x, events.segment_ids, events.positions, train).astype(jnp.float32)
        content *= self.content_scale(content)
        return Encoded(events=events, content=content, vectors=vectors, hidden=hidden, **held._asdict())

    def pool_visits(self, x: Float[Array, "B N D"], held: Held, events: Events) -> tuple[Float[Array, "B T D"], Held]:
        """Averages the vectors of each visit's events, and adds up what they hold."""
        num_entries, num_positions = events.places.shape[1], events.positions.shape[1]

        def add_up(values: Float[Array, "B N *rest"]) -> Float[Array, "B T *rest"]:
            return jax.vmap(lambda row, places: jax.ops.segment_sum(row, places, num_positions))(values, events.places)

        sizes = add_up(events.is_entry.astype(jnp.int32))
        mean = add_up(x * events.is_entry[..., None]) / sizes.clip(1)[..., None]
        firsts = jnp.minimum(sizes.cumsum(axis=1) - sizes, num_entries - 1)
        when = gather(held.when, firsts)
        num_events = add_up(held.totals.events)
        totals = Totals(visits=num_events.clip(max=1), events=num_events, volume=add_up(held.totals.volume))
        measures = Measures(sums=add_up(held.measures.sums), counts=add_up(held.measures.counts))

        # A mean dilutes these facts: how many, how much, after how long, and each number.
        facts = [
            jnp.log1p(totals.events)[..., None],
            jnp.log1p(totals.volume)[..., None],
            gather(events.log_gaps, firsts)[..., None],
            measures.sums / measures.counts.clip(1),
            measures.counts.clip(max=1),
        ]
        x = mean + when + self.visit(jnp.concatenate(facts, axis=-1))
        return x, Held(firsts, when, totals, measures)

    def read(self, encoded: Encoded, anchors: Anchors) -> Float[Array, "B E R"]:
        """The embedding at each anchor. Its vectors come first, and its `Anchoring.num_scalars` scalars last.

        `predicted_directions` relies on the order of the vectors.
        """
        last = gather(encoded.events.places, anchors.newest)
        state = self.readout(encoded, anchors)
        newest_event = gather(encoded.vectors, anchors.newest)
        newest_event *= jax.lax.rsqrt(jnp.mean(newest_event**2, axis=-1, keepdims=True) + NORM_EPSILON)
        parts = [
            state.vectors.reshape(*last.shape, -1),
            gather(encoded.hidden, last),
            newest_event,
            state.tallies,
            self.surprises(encoded, anchors),
        ]
        return jnp.concatenate(parts, axis=-1)

    def surprises(self, encoded: Encoded, anchors: Anchors) -> Float[Array, "B E P"]:
        """How little the position before expected each anchor's newest event: each small part, and then the whole."""
        events, gap_slot = encoded.events, self.anchoring.slot(GAP_PART)
        last = gather(events.places, anchors.newest)
        expected = self.expect_at(encoded, last)

        gap_before_visit = gather(events.input_ids[..., gap_slot], gather(encoded.firsts, last))
        newest_ids = gather(events.input_ids, anchors.newest).at[..., gap_slot].set(gap_before_visit)
        surprises = field_losses(self.anchoring, expected.log_probabilities, newest_ids)
        if self.anchoring.has_large_parts:
            log_ratio = jnp.sum(expected.query * gather(encoded.content, anchors.newest), axis=-1, keepdims=True)
            surprises = jnp.concatenate([surprises, -log_ratio], axis=-1)

        has_past = gather(events.positions, last) > 0
        return surprises * has_past[..., None]

    def expect(self, hidden: Float[Array, "B T D"], when: Float[Array, "B T D"]) -> Expectation:
        """What follows each of these hidden states, given when it comes."""
        return self.next_event(hidden, when, self.embed.embedding)

    def expect_at(self, encoded: Encoded, places: Int[Array, "B E"]) -> Expectation:
        """What was expected of the events at these positions, one position earlier."""
        before = gather(encoded.hidden, jnp.maximum(places - 1, 0))
        return self.expect(before, gather(encoded.when, places))

    def query_at(self, events: Events, anchors: Anchors) -> Float[Array, "B E D"]:
        """The `Expectation.query` for the event that follows each anchor, whose time is not known."""
        hidden = gather(self.encode(events).hidden, gather(events.places, anchors.newest))
        return self.expect(hidden, when=jnp.zeros_like(hidden)).query

    def content_scale(self, content: Float[Array, "B N D"]) -> Float[Array, "B N 1"] | float:
        """The factor that brings each event's content to the `Anchoring.content_norm`, if there is one."""
        if self.anchoring.content_norm is None:
            return 1.0
        squares = jnp.sum(content**2, axis=-1, keepdims=True)
        return self.anchoring.content_norm * jax.lax.rsqrt(squares + CONTENT_EPSILON)

    def embed_parts(self, input_ids: Int[Array, "B N S"], parts: Sequence[int]) -> Float[Array, "B N D"]:
        """Adds up the embeddings of these parts of each event."""
        own_ids = input_ids[..., np.array(self.anchoring.slots(parts), int)]
        return self.embed.add_up(own_ids, tuple(self.anchoring.parts[part].slots for part in parts))


def _one_event_each(events: Events, when: Float[Array, "B N D"], measures: Measures) -> Held:
    """What the positions hold while every entry has one of its own."""
    is_event = events.is_event.astype(jnp.float32)
    totals = Totals(visits=is_event, events=is_event, volume=jnp.expm1(events.log_volumes))
    firsts = jnp.broadcast_to(jnp.arange(is_event.shape[1]), is_event.shape)
    return Held(firsts, when, totals, measures)
