"""`forecast`: from random cutoffs, what the next days, weeks or months hold (after MOTOR, arXiv 2301.03150)."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxdomain.batch import BOS, FIRST_VALUE, Anchors
from jaxdomain.config.durations import DURATIONS
from jaxdomain.config.model import Anchoring
from jaxdomain.histories import search_sorted_runs
from jaxdomain.models.anchored import AnchoredTransformer
from jaxdomain.models.events import Encoded, gather, measure
from jaxdomain.objectives.objective import Losses, Objective, Observed
from jaxdomain.rows.anchors import Row

POSITIONS_PER_CUTOFF = 4
MAX_HORIZONS = 6
COUNT_EDGES = np.array([1, 2, 3, 5, 9, 17, 33, 65, 129])
RATIO_EDGES = 2.0 ** np.array([-20, -2, -1, -0.5, 0, 0.5, 1, 2])
MAX_SHARES = 24
_LEAST_TENURE = 0.02  # in long histories: added to the time that a rate is taken over
_MAX_RATIO = 100  # of a total to the user's rate, beyond which one cutoff would swamp a step
MAX_SAMPLE = 8192  # events, or a very busy user's rows would each cost as much as the whole history


class Forecasts(NamedTuple):
    """What followed E cutoffs within each of H horizons."""

    anchors: Anchors
    known: Any  # bool [E, H]: whether the horizon ends within what was observed
    counts: Any  # int [E, H]: the class of the number of events
    ratios: Any  # int [E, H]: the class of their volume over the user's usual
    totals: Any  # float [E, H, 3]: the number of events, and the volume of the positive and the negative ones
    shares: Any  # float [E, H, C, K]: of each category field's commonest values, and of the rest
    means: Any  # float [E, H, M]: of each number, or of each of its units; NaN if there was none


def horizons(anchoring: Anchoring) -> np.ndarray:
    """Round durations, from about a hundredth of a long history to a third of it."""
    suitable = [
        each for each in DURATIONS if max(anchoring.visit_length, anchoring.span / 200) <= each <= anchoring.span / 3
    ]
    return np.array(suitable[:MAX_HORIZONS] or [max(anchoring.span // 3, 1)])


class ForecastObjective(Objective):
    """How many events, how much against the user's usual, which categories and what values."""

    @nn.nowrap
    def targets(self, observed: Observed, row: Row, rng: np.random.Generator) -> Forecasts:
        timeline, ahead = observed.timeline, horizons(self.anchoring)
        origins, cutoffs = self._draw(row, ahead, max(timeline.length // POSITIONS_PER_CUTOFF, 1), rng)
        found = _look_ahead(observed, row, origins, cutoffs, ahead)
        assert timeline.histories.values is not None
        ids = timeline.histories.tokens[timeline.histories.ends[found.sample] - 1].astype(np.int64)
        values = timeline.histories.values[found.sample].astype(np.float64)
        marks, where = np.unique(found.bounds, return_inverse=True)

        def sums(x: np.ndarray) -> np.ndarray:
            """[E, 1 + H, ...]: over the sampled events before each cutoff, and within each of its horizons."""
            stretches = np.add.reduceat(np.concatenate([x, np.zeros((1, *x.shape[1:]))]), marks)
            running = (stretches.cumsum(axis=0) - stretches)[where]
            return running[:, 1:] - running[:, [0] + [1] * len(ahead)]

        sampled = sums(np.ones(len(ids)))
        volumes = found.counts * np.where(sampled > 0, sums(np.expm1(values[:, -1])) / sampled.clip(1), 1)
        outflows = found.counts * sums(np.expm1(values[:, -1]) * self._is_negative(ids)) / sampled.clip(1)
        usual = (volumes[:, :1] + 1) * ahead / (found.tenures[:, None] + ahead / 2)
        shares = sums(self._categories(ids)[..., None] == np.arange(MAX_SHARES)) / sampled.clip(1)[..., None, None]
        totals, numbers = (sums(each)[:, 1:] for each in measure(self.anchoring, ids, values))
        return Forecasts(
            timeline.anchors(row, found.newest, cutoffs),
            found.known,
            COUNT_EDGES.searchsorted(found.counts[:, 1:], "right").astype(np.int32),
            RATIO_EDGES.searchsorted(volumes[:, 1:] / usual, "right").astype(np.int32),
            np.stack([found.counts, volumes - outflows, outflows], axis=-1)[:, 1:].astype(np.float32),
            shares[:, 1:].astype(np.float32),
            np.where(numbers > 0, totals / numbers.clip(1), np.nan).astype(np.float32),
        )

    def __call__(self, model: AnchoredTransformer, encoded: Encoded, targets: Forecasts, train: bool) -> Losses:
        heads = self._heads(model.readout(encoded, targets.anchors).vectors)
        usual = self._usual(encoded, targets.anchors)
        # Both of the state's vectors make every forecast.
        _, known, counts, ratios, totals, shares, means = jax.tree.map(lambda x: jnp.stack([x, x], axis=2), targets)
        choose = optax.softmax_cross_entropy_with_integer_labels
        terms = {"count": choose(heads["count"], counts), "volume": choose(heads["volume"], ratios)}
        if shares.size:
            terms["categories"] = optax.softmax_cross_entropy(heads["categories"], shares).mean(axis=-1)
        if means.size:
            present = ~jnp.isnan(means)
            errors = jnp.where(present, heads["values"] - jnp.nan_to_num(means), 0)
            terms["values"] = jnp.sum(errors**2, axis=-1) / present.sum(axis=-1).clip(1)
            terms["present"] = optax.sigmoid_binary_cross_entropy(heads["present"], present).mean(axis=-1)
        # Poisson's deviance, which is least at the mean. Its small weight keeps it out of the gradient's norm.
        ratios = (totals / usual).clip(0, _MAX_RATIO)
        deviance = jnp.exp(heads["totals"]) - ratios * (heads["totals"] + 1) + jax.scipy.special.xlogy(ratios, ratios)
        signs = usual[..., 1:] / usual[..., 1:].sum(axis=-1, keepdims=True)  # one that a user never has matters little
        terms["totals"] = 0.01 * (deviance[..., 0] + jnp.sum(signs * deviance[..., 1:], axis=-1))
        sums = {name: jnp.where(known, losses, 0).sum(axis=(1, 2, 3)) for name, losses in terms.items()}
        details = {f"forecast/{name}": (each.sum(), known.sum()) for name, each in sums.items()}
        # Not over the known ones: how many those are depends on the future, which would bias the forecasts.
        return jnp.stack(list(sums.values())).sum(axis=0) / known[0].size, details

    def answer(self, model: AnchoredTransformer, encoded: Encoded, anchors: Anchors) -> Float[Array, "B E H 3"]:
        """For each horizon: the chance of any event, their expected number, and their expected volume with its sign."""
        heads = self._heads(model.readout(encoded, anchors).vectors)
        usual = self._usual(encoded, anchors)
        chance = 1 - nn.softmax(heads["count"])[..., 0].mean(axis=2)
        count, inflow, outflow = jnp.unstack((jnp.exp(heads["totals"]) * usual).mean(axis=2), axis=-1)
        return jnp.stack([chance, jnp.maximum(count, chance), inflow - outflow], axis=-1)

    @nn.compact
    def _heads(self, states: Float[Array, "B E 2 D"]) -> dict[str, Float[Array, "B E 2 H ..."]]:
        """That of the `totals` gives their log ratio to the usual ones."""
        anchoring, ahead = self.anchoring, horizons(self.anchoring)
        shapes = {
            "count": (len(COUNT_EDGES) + 1,),
            "volume": (len(RATIO_EDGES) + 1,),
            "totals": (3,),
            "categories": (len(anchoring.categories), MAX_SHARES),
            **dict.fromkeys(("values", "present"), (len(anchoring.measures),)),
        }

        def predict(name: str, *shape: int) -> Array:
            head = nn.Dense(len(ahead) * math.prod(shape), kernel_init=nn.initializers.zeros, name=name)
            # Totals have long tails, from which the classes teach the state better.
            x = jax.lax.stop_gradient(states) if name == "totals" else states
            return head(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], len(ahead), *shape)

        return {name: predict(name, *shape) for name, shape in shapes.items() if all(shape)}

    def _usual(self, encoded: Encoded, anchors: Anchors) -> Float[Array, "B E 1 H 3"]:
        """The totals that each horizon would hold at the user's rate over all that the anchor sees."""
        events, ids = encoded.events, encoded.events.input_ids
        volumes = jnp.expm1(events.values[..., -1])
        segments = gather(events.segment_ids, events.places)
        outflows = volumes * self._is_negative(ids)
        seen = segments[:, None] == gather(segments, anchors.newest)[..., None]
        seen &= jnp.arange(ids.shape[1])[None, None] <= anchors.newest[..., None]
        past = seen @ jnp.stack([ids[..., 0] > BOS, volumes - outflows, outflows], axis=-1)
        tenure = gather(events.elapsed, gather(events.places, anchors.newest)) + anchors.idle
        ahead = np.float32(horizons(self.anchoring) / self.anchoring.span).reshape(1, 1, 1, -1, 1)
        return ((past + 0.5) / (tenure[..., None] + _LEAST_TENURE))[:, :, None, None] * ahead

    @nn.nowrap
    def _draw(self, row: Row, ahead: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Entries, and a cutoff at a random delay after each.

        Where a cutoff falls must not depend on what follows it, as it would if it were drawn within a gap.
        """
        middle, step = ahead[len(ahead) // 2], self.anchoring.visit_length or 1
        weights = np.clip(np.diff(row.times, prepend=row.times[0]), 0, middle) + middle / 20 / self.anchoring.visit_size
        origins = rng.choice(len(weights), count, p=weights / weights.sum())
        delays = rng.exponential(size=count) * rng.choice([0, ahead[0], middle], count, p=[0.2, 0.4, 0.4])
        return origins, ((row.times[origins] + delays.astype(np.int64)) // step + 1) * step

    @nn.nowrap
    def _is_negative(self, ids: Any) -> Any:
        """Whether each event's first amount is. Only an amount has two parts, and the first is its sign."""
        parts = self.anchoring.parts
        sign = next(
            (part - 1 for part, _ in self.anchoring.numbers if parts[part - 1].field == parts[part].field), None
        )
        if sign is None:
            return False
        return ids[..., self.anchoring.slot(sign)] == parts[sign].start + FIRST_VALUE

    @nn.nowrap
    def _categories(self, ids: np.ndarray) -> np.ndarray:
        """Each event's column of the shares, for each category field. The commonest values have the first ids."""
        anchoring = self.anchoring
        parts = anchoring.categories
        own = ids[:, [anchoring.slot(part) for part in parts]] - np.array(
            [anchoring.parts[part].start for part in parts], int
        )
        return np.minimum(own, MAX_SHARES - 1)


class _Found(NamedTuple):
    newest: np.ndarray  # [E]: the row's last entry before each cutoff
    tenures: np.ndarray  # [E]: the time since its piece began
    known: np.ndarray  # [E, H]
    counts: np.ndarray  # [E, 1 + H]: of the piece's events before the cutoff, and of those within each horizon
    sample: np.ndarray  # the numbers of those events, or of every few of them
    bounds: np.ndarray  # [E, 2 + H]: where in the sample the piece begins, the cutoff falls and each horizon ends


def _look_ahead(observed: Observed, row: Row, origins: np.ndarray, cutoffs: np.ndarray, ahead: np.ndarray) -> _Found:
    """A cutoff belongs to the piece of its origin. If events beyond that piece come before it, nothing is known."""
    histories, offsets = observed.timeline.histories, np.cumsum(row.lengths) - row.lengths
    pieces = offsets.searchsorted(origins, "right") - 1
    edges = cutoffs[:, None] + np.append(0, ahead)
    starts, users = offsets[pieces], row.users[offsets[pieces]]
    has_bos, bounds = row.numbers[starts] < 0, np.zeros((len(cutoffs), 2 + len(ahead)), np.int64)
    firsts = np.where(has_bos, histories.offsets[users], row.numbers[starts])
    ends = histories.offsets[users] + observed.counts[users]
    before = search_sorted_runs(histories.times, firsts[:, None], ends[:, None], edges) - firsts[:, None]

    sample = np.zeros(0, np.int64)
    for mine in np.unique(pieces)[:, None] == pieces:
        step = max(math.ceil(before[mine].max() / MAX_SAMPLE), 1)
        bounds[mine, 0], bounds[mine, 1:] = len(sample), len(sample) + -(-before[mine] // step)
        sample = np.append(sample, firsts[mine][0] + np.arange(0, before[mine].max(), step))
    seen = before[:, 0] + has_bos
    known = (seen <= row.lengths[pieces])[:, None] & (edges[:, 1:] <= observed.ends[users][:, None])
    counts = np.column_stack([before[:, 0], before[:, 1:] - before[:, :1]])
    return _Found(
        starts + seen.clip(1, row.lengths[pieces]) - 1, cutoffs - row.times[starts], known, counts, sample, bounds
    )
