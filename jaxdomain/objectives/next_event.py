"""`next_event`: each field of the next event, or of each event of the next visit.

P counts the `Anchoring.small_parts`, and K the events that the true one is ranked against.
"""

import collections
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdomain.batch import Anchors
from jaxdomain.config.anchoring import GAP_PART
from jaxdomain.config.presets import POPULARITY_SPEED, POPULARITY_WEIGHT, RAREST
from jaxdomain.models.anchored import AnchoredTransformer
from jaxdomain.models.events import Encoded, constant, gather
from jaxdomain.models.expectation import Expectation, field_losses, log_softmax_by_part
from jaxdomain.objectives.objective import Logged, Losses, Objective, Observed
from jaxdomain.objectives.ranking import already_had, ranking_losses
from jaxdomain.rows.anchors import Row


class Surprise(NamedTuple):
    """How odd an event is, as the log ratio of how common it is to how likely it was for its user."""

    whole: Float[Array, "B E"]
    by_part: Float[Array, "B E parts"]
    """The share of each of `Anchoring.parts`. Those of the time have none."""


class NextEventObjective(Objective):
    """The cross-entropies of the small fields and, if some are too large for that, one more term for all fields.

    That term tells the true event from events drawn from the log (as in SASRec: Kang and McAuley, 2018). Nothing
    follows the last event that was observed, so no history is taught to end.
    """

    def setup(self) -> None:
        self.popularity = self.param("popularity", nn.initializers.zeros, (sum(self.anchoring.small_sizes),))

    @nn.nowrap
    def targets(self, observed: Observed, row: Row, rng: np.random.Generator) -> Int[np.ndarray, "K S"]:
        """Draws events from the log, to set the true ones against."""
        drawn = observed.draw(rng, self.anchoring.num_others if self.anchoring.has_large_parts else 0)
        return observed.timeline.histories.tokens[drawn.entries].astype(np.int32)

    def __call__(
        self, model: AnchoredTransformer, encoded: Encoded, targets: Int[Array, "B K S"], train: bool
    ) -> Losses:
        events = encoded.events
        hidden_before = jnp.roll(encoded.hidden, 1, axis=1)
        when = encoded.when
        if train and self.anchoring.hidden_time:
            share_told = 1 - self.anchoring.hidden_time
            when *= jax.random.bernoulli(self.make_rng("dropout"), share_told, (*when.shape[:2], 1))
        expected = model.expect(hidden_before, when)
        has_past = events.is_event & (gather(events.positions, events.places) > 0)

        losses, logged = self.small_part_losses(encoded, expected, has_past)
        if self.anchoring.has_large_parts:
            others = model.embed_parts(targets, self.anchoring.embedded_parts)
            others *= model.content_scale(others)
            # Pushing down an item that the user has had would push down all that are like it.
            is_had = None if self.anchoring.item_part is None else already_had(self.anchoring, events, targets)
            ranking, ranking_logged = ranking_losses(encoded, expected.query, others, has_past, is_had)
            losses += self.anchoring.loss_weights.ranking * ranking
            logged |= ranking_logged
        return losses, logged

    def small_part_losses(self, encoded: Encoded, expected: Expectation, has_past: Bool[Array, "B N"]) -> Losses:
        """Each row's cross-entropy, averaged over its events and then weighted over the small parts."""
        events = encoded.events
        opens_visit = gather(encoded.firsts, events.places) == jnp.arange(has_past.shape[1])[None]
        is_gap = constant(self.anchoring.small_parts) == GAP_PART
        counted = has_past[..., None] & (opens_visit[..., None] | ~is_gap)  # a visit has only the gap before it

        by_event = field_losses(self.anchoring, expected.log_probabilities, events.input_ids, events.places)
        sums = jnp.where(counted, by_event, 0).sum(axis=1)
        counts = counted.sum(axis=1)
        weights = np.array([self.anchoring.loss_weights.small_parts], np.float32)
        losses = jnp.sum(sums / counts.clip(1) * weights, axis=-1)

        # `answer` needs to know how common each value is. That is learned on the side: it adds a gradient but no loss.
        base_losses = self.common_losses(events.input_ids) * counted
        common = jnp.mean(base_losses, axis=(1, 2))
        losses += POPULARITY_WEIGHT * (common - jax.lax.stop_gradient(common))
        return losses, self.by_field("loss", sums, counts) | self.by_field("base_loss", base_losses.sum(axis=1), counts)

    def by_field(self, name: str, sums: Float[Array, "B P"], counts: Int[Array, "B P"]) -> Logged:
        """Each field's loss, to log. An amount's sign and magnitude add up to one."""
        columns = collections.defaultdict(list)
        for column, part in enumerate(self.anchoring.small_parts):
            columns[self.anchoring.parts[part].field].append(column)
        return {
            f"{name}/{field}": (sums[:, np.array(own)].sum(), counts[:, own[0]].sum()) for field, own in columns.items()
        }

    def common_losses(self, input_ids: Int[Array, "B N S"]) -> Float[Array, "B N P"]:
        """The `field_losses` of a guess that knows nothing of the user."""
        logits = jnp.tile(POPULARITY_SPEED * self.popularity, (len(input_ids), 1, 1))
        log_probabilities = log_softmax_by_part(self.anchoring, logits)
        return field_losses(self.anchoring, log_probabilities, input_ids, places=jnp.zeros(input_ids.shape[:2], int))

    def answer(self, model: AnchoredTransformer, encoded: Encoded, anchors: Anchors) -> Surprise:
        """How odd each anchor's newest event is.

        The whole adds the ratios of the softmaxes, which take fields as independent, and that of the ranking, which
        does not. A large part has no softmax, and shows its own term of the ranking.
        """
        anchoring = self.anchoring
        ids = gather(encoded.events.input_ids, anchors.newest)
        expected = model.expect_at(encoded, gather(encoded.events.places, anchors.newest))

        rarest = np.log(constant(anchoring.small_sizes) / RAREST)
        common = jnp.minimum(self.common_losses(ids), rarest)
        ratios = field_losses(anchoring, expected.log_probabilities, ids) - common
        by_part = jnp.zeros((*ids.shape[:2], len(anchoring.parts)))
        by_part = by_part.at[..., np.array(anchoring.small_parts)].set(ratios).at[..., GAP_PART].set(0)
        whole = by_part.sum(axis=-1)

        if anchoring.has_large_parts:
            query = expected.query * model.content_scale(model.embed_parts(ids, anchoring.embedded_parts))
            for part in anchoring.embedded_parts:
                term = -jnp.sum(query * model.embed_parts(ids, [part]), axis=-1)
                whole += term
                if part not in anchoring.small_parts:
                    by_part = by_part.at[..., part].set(term)
        return Surprise(whole, by_part)
