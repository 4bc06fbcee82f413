"""`next_event`: each field of the next event, or of each event of the next visit."""

import collections

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdomain.batch import BOS, Anchors
from jaxdomain.config.presets import NUM_OTHERS, SELF_NORMALISING
from jaxdomain.models.anchored import AnchoredTransformer
from jaxdomain.models.events import Encoded, gather
from jaxdomain.models.expectation import field_losses, normalize, small_sizes
from jaxdomain.objectives.objective import Losses, Objective, Observed
from jaxdomain.rows.anchors import Row

_POPULARITY_SPEED = 10
_RAREST = 0.1  # no value counts as rarer than this times its field's mean, so one that nobody has is odd too


class NextEventObjective(Objective):
    """The mean cross-entropy of the small fields and, if some are too large for that, one more term for all fields.

    That term tells the true event from events drawn from the log (as in SASRec: Kang and McAuley, 2018). Nothing
    follows the last event that was observed, so no history is taught to end.
    """

    def setup(self) -> None:
        self.popularity = self.param("popularity", nn.initializers.zeros, (int(small_sizes(self.anchoring).sum()),))

    @nn.nowrap
    def targets(self, observed: Observed, row: Row, rng: np.random.Generator) -> np.ndarray:
        """int [K, S]: events of the log, to set the true ones against."""
        _, entries = observed.draw(rng, NUM_OTHERS if self.anchoring.has_large_parts else 0)
        return observed.timeline.histories.tokens[entries].astype(np.int32)

    def __call__(
        self, model: AnchoredTransformer, encoded: Encoded, targets: Int[Array, "B K S"], train: bool
    ) -> Losses:
        anchoring, events = self.anchoring, encoded.events
        expected = model.expect(jnp.roll(encoded.hidden, 1, axis=1), encoded.when)
        has_past = (events.input_ids[..., 0] > BOS) & (gather(events.positions, events.places) > 0)
        opens = gather(encoded.firsts, events.places) == jnp.arange(has_past.shape[1])[None]
        counted = jnp.stack([has_past & opens] + [has_past] * (len(anchoring.small_parts) - 1), axis=-1)
        sums = jnp.where(
            counted, field_losses(anchoring, expected.log_probabilities, events.places, events.input_ids), 0
        ).sum(axis=1)
        counts = counted.sum(axis=1)
        losses = jnp.mean(sums / counts.clip(1), axis=-1)
        # How common each value is, for `answer`. It is learned on the side, and is no part of the loss that is logged.
        common = jnp.mean(self._common_losses(events.input_ids) * counted, axis=(1, 2))
        losses += 0.01 * (common - jax.lax.stop_gradient(common))

        columns = collections.defaultdict(list)  # an amount's sign and magnitude add up to one loss
        for column, part in enumerate(anchoring.small_parts):
            columns[f"loss/{anchoring.parts[part].field}"].append(column)
        details = {name: (sums[:, np.array(own)].sum(), counts[:, own[0]].sum()) for name, own in columns.items()}
        if anchoring.has_large_parts:
            others = jax.nn.logsumexp(expected.query @ model.content(targets).mT, axis=-1)
            others = gather(others, events.places)
            true = jnp.sum(gather(expected.query, events.places) * encoded.content, axis=-1)
            ranking = jnp.where(has_past, nn.softplus(others - true), 0).sum(axis=1)
            # A ranking leaves each position's scores free to shift. Held to a mean ratio of 1, they can be compared.
            shift = jnp.where(has_past, (others - np.log(NUM_OTHERS)) ** 2, 0).sum(axis=1)
            losses += (ranking + SELF_NORMALISING * shift) / has_past.sum(axis=1).clip(1)
            details["loss/@event"] = ranking.sum(), has_past.sum()
        return losses, details

    def answer(self, model: AnchoredTransformer, encoded: Encoded, anchors: Anchors) -> Float[Array, "B E 1+P"]:
        """How odd each anchor's newest event is, in all and in each part: the log ratio of common to likely here.

        The whole adds the ratios of the softmaxes, which take fields as independent, and that of the ranking, which
        does not. A large part has no softmax, and shows its own term of the ranking.
        """
        anchoring, small = self.anchoring, np.array(self.anchoring.small_parts)
        ids = gather(encoded.events.input_ids, anchors.newest)
        expected = model.expect_at(encoded, gather(encoded.events.places, anchors.newest))
        losses = field_losses(anchoring, expected.log_probabilities, jnp.indices(ids.shape[:2])[1], ids)
        common = jnp.minimum(self._common_losses(ids), np.log(small_sizes(anchoring) / _RAREST)[None, None])
        parts = jnp.zeros((*ids.shape[:2], len(anchoring.parts))).at[..., small[1:]].set((losses - common)[..., 1:])
        whole = parts.sum(axis=-1)
        for part in anchoring.embedded_parts if anchoring.has_large_parts else ():
            term = -jnp.sum(expected.query * model.add_up(ids, [part]), axis=-1)
            whole, parts = whole + term, parts if part in small else parts.at[..., part].set(term)
        return jnp.concatenate([whole[..., None], parts], axis=-1)

    def _common_losses(self, input_ids: Int[Array, "B N S"]) -> Float[Array, "B N P"]:
        """`field_losses` for one who knows nothing of the user."""
        logits = jnp.tile(_POPULARITY_SPEED * self.popularity, (len(input_ids), 1, 1))
        return field_losses(
            self.anchoring, normalize(self.anchoring, logits), jnp.zeros_like(input_ids[..., 0]), input_ids
        )
