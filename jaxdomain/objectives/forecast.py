"""`forecast`: from random cutoffs, what the next days, weeks or months hold (after MOTOR, arXiv 2301.03150).

E counts cutoffs, H horizons, C category fields and M the `Anchoring.measures`. The axis of 2 is that of the
read-out's two views of the state, each of which makes every forecast.
"""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxdomain.batch import Anchors
from jaxdomain.models.anchored import AnchoredTransformer
from jaxdomain.models.events import Encoded
from jaxdomain.objectives.ahead import horizons_in_spans, outcomes_of, past_of
from jaxdomain.objectives.cutoffs import Cutoffs, draw_cutoffs
from jaxdomain.objectives.objective import Losses, Objective, Observed
from jaxdomain.objectives.outcomes import (
    COUNT_EDGES,
    LEAST_TENURE,
    MAX_RATIO,
    MAX_SHARES,
    RATIO_EDGES,
    TOTALS_WEIGHT,
    Flows,
    Past,
)
from jaxdomain.rows.anchors import Row


class Forecast(NamedTuple):
    """What the model expects within each horizon."""

    p_any: Float[Array, "B E H"]
    """The chance of any event."""
    num_events: Float[Array, "B E H"]
    volume: Float[Array, "B E H"]
    """The sum of the first amount, with its sign, in medians."""


class Predictions(NamedTuple):
    """The outputs of the heads. A log without categories or numbers has no heads for them."""

    count_logits: Float[Array, "B E 2 H classes"]
    ratio_logits: Float[Array, "B E 2 H classes"]
    log_ratios: Flows
    """float [B, E, 2, H]: the logarithm of each total over the user's usual one."""
    share_logits: Float[Array, "B E 2 H C shares"] | None
    means: Float[Array, "B E 2 H M"] | None
    presence_logits: Float[Array, "B E 2 H M"] | None


class ForecastObjective(Objective):
    """Predicts how many events follow, how much against the user's usual, which categories and what values."""

    @nn.nowrap
    def targets(self, observed: Observed, row: Row, rng: np.random.Generator) -> Cutoffs:
        return draw_cutoffs(observed, row, rng)

    def __call__(self, model: AnchoredTransformer, encoded: Encoded, targets: Cutoffs, train: bool) -> Losses:
        predicted = self.predict(model.readout(encoded, targets.anchors).vectors)
        past = past_of(self.anchoring, encoded.events, targets.anchors)
        outcomes = outcomes_of(self.anchoring, encoded.events, targets, past)
        true, known = jax.tree.map(lambda x: jnp.stack([x, x], axis=2), (outcomes, targets.known))  # for each view

        terms = {
            "count": optax.softmax_cross_entropy_with_integer_labels(predicted.count_logits, true.counts),
            "volume": optax.softmax_cross_entropy_with_integer_labels(predicted.ratio_logits, true.ratios),
        }
        if predicted.share_logits is not None:
            terms["categories"] = optax.softmax_cross_entropy(predicted.share_logits, true.shares).mean(axis=-1)
        if predicted.means is not None:
            errors = jnp.where(true.present, predicted.means - true.means, 0)
            terms["values"] = jnp.sum(errors**2, axis=-1) / true.present.sum(axis=-1).clip(1)
            presence = optax.sigmoid_binary_cross_entropy(predicted.presence_logits, true.present)
            terms["present"] = presence.mean(axis=-1)
        terms["totals"] = TOTALS_WEIGHT * _totals_loss(predicted.log_ratios, true.totals, self.usual(past))

        sums = {name: jnp.where(known, losses, 0).sum(axis=(1, 2, 3)) for name, losses in terms.items()}
        logged = {f"forecast/{name}": (each.sum(), known.sum()) for name, each in sums.items()}
        # The mean is not over the known ones: how many those are depends on the future, which would bias it.
        forecasts_per_row = math.prod(known.shape[1:])
        return jnp.stack(list(sums.values())).sum(axis=0) / forecasts_per_row, logged

    def answer(self, model: AnchoredTransformer, encoded: Encoded, anchors: Anchors) -> Forecast:
        """The mean of both views' forecasts."""
        predicted = self.predict(model.readout(encoded, anchors).vectors)
        usual = self.usual(past_of(self.anchoring, encoded.events, anchors))
        p_none = nn.softmax(predicted.count_logits)[..., 0]  # the first class is that of no event
        p_any = 1 - p_none.mean(axis=2)
        totals = jax.tree.map(lambda log_ratio, base: (jnp.exp(log_ratio) * base).mean(2), predicted.log_ratios, usual)
        return Forecast(p_any, num_events=jnp.maximum(totals.events, p_any), volume=totals.inflow - totals.outflow)

    @nn.compact
    def predict(self, states: Float[Array, "B E 2 D"]) -> Predictions:
        """Runs a linear head for each kind of outcome."""
        num_horizons = len(self.anchoring.horizons)
        num_categories = len(self.anchoring.categories)
        num_measures = len(self.anchoring.measures)

        def head(name: str, x: Float[Array, "B E 2 D"], *shape: int) -> Float[Array, "B E 2 H *shape"]:
            dense = nn.Dense(num_horizons * math.prod(shape), kernel_init=nn.initializers.zeros, name=name)
            return dense(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], num_horizons, *shape)

        # Totals have long tails, from which the classes teach the state better.
        log_ratios = head("totals", jax.lax.stop_gradient(states), len(Flows._fields))
        return Predictions(
            count_logits=head("count", states, len(COUNT_EDGES) + 1),
            ratio_logits=head("volume", states, len(RATIO_EDGES) + 1),
            log_ratios=Flows(*jnp.unstack(log_ratios, axis=-1)),
            share_logits=head("categories", states, num_categories, MAX_SHARES) if num_categories else None,
            means=head("values", states, num_measures) if num_measures else None,
            presence_logits=head("present", states, num_measures) if num_measures else None,
        )

    def usual(self, past: Past) -> Flows:
        """The totals, [B, E, 1, H], that each horizon would hold at the user's rate over all that the anchor sees."""
        rates = Flows(*((total + 0.5) / (past.tenures + LEAST_TENURE) for total in past.totals))
        return Flows(*((rate * horizons_in_spans(self.anchoring))[:, :, None] for rate in rates))


def _totals_loss(log_ratios: Flows, totals: Flows, usual: Flows) -> Float[Array, "B E 2 H"]:
    """Poisson's deviance, which is least at the mean. A sign that a user never has matters little."""

    def deviance(log_ratio: Array, total: Array, usual_total: Array) -> Array:
        ratio = (total / usual_total).clip(0, MAX_RATIO)
        return jnp.exp(log_ratio) - ratio * (log_ratio + 1) + jax.scipy.special.xlogy(ratio, ratio)

    deviances = jax.tree.map(deviance, log_ratios, totals, usual)
    usual_volume = usual.inflow + usual.outflow
    of_volume = usual.inflow / usual_volume * deviances.inflow + usual.outflow / usual_volume * deviances.outflow
    return deviances.events + of_volume
