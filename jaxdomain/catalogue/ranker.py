"""From the model's queries and the users' pasts to the likeliest values of one field.

A small field has a softmax, which gives the chances. In a large one the user's habits say how likely a repeat is, and
the model shares the rest among the new values. The chance of a repeat is shared out by the model as far as it expects
one itself, and beyond that by the habits. Where the stock has a blend, that reorders the likeliest of each kind.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxdomain.batch import PAD, UNSEEN
from jaxdomain.catalogue.blend import POOL, Cases, blended
from jaxdomain.catalogue.clues import Clues
from jaxdomain.catalogue.habits import Past
from jaxdomain.catalogue.search import EXCLUDED, Found, OutputLayer, Search
from jaxdomain.catalogue.stock import Stock
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.config.presets import CONTENT_EPSILON


class TokenWeights(NamedTuple):
    """The weights that turn a query into the logits of ids."""

    table: Float[np.ndarray, "ids D"]
    """The embeddings."""
    small_biases: Float[np.ndarray, " W"]
    """The bias of each id of the small parts, one part after another."""


class Candidates(NamedTuple):
    """Values with their chances, each for one of some examples."""

    examples: Int[np.ndarray, " C"]
    values: Int[np.ndarray, " C"]
    chances: Float[np.ndarray, " C"]

    def take(self, which: np.ndarray) -> "Candidates":
        return Candidates(*(each[which] for each in self))

    def join(self, *others: "Candidates") -> "Candidates":
        return Candidates(*map(np.concatenate, zip(self, *others, strict=True)))

    def best(self, top: int) -> "Candidates":
        """So many of each example's likeliest, in order. Of two equal ones, the value with the lower number leads."""
        ordered = self.take(np.lexsort((self.values, -self.chances, self.examples)))
        return ordered.take(ordered.ranks <= top)

    @property
    def ranks(self) -> Int[np.ndarray, " C"]:
        """From 1, if they are in order."""
        return np.arange(1, len(self.examples) + 1) - self.examples.searchsorted(self.examples)


def output_layer(weights: TokenWeights, anchoring: Anchoring, part: int, ids: np.ndarray, stock: Stock) -> OutputLayer:
    """The layer that gives the logits of a field's values, which have these ids."""
    if stock.events is not None:  # the model has learned how much likelier an event is than it is common
        vectors = np.zeros((len(ids), weights.table.shape[1]), np.float32)
        for each in anchoring.embedded_parts:
            vectors += _mean(weights.table, stock.events[:, anchoring.slots([each])])
        if anchoring.content_norm is not None:
            vectors *= anchoring.content_norm / np.sqrt(np.sum(vectors**2, axis=1, keepdims=True) + CONTENT_EPSILON)
        return OutputLayer(vectors, np.log(stock.popularity).astype(np.float32))

    # The values that a refreshed tokenizer added were all learned as the unseen one, and divide its chance.
    own = anchoring.parts[part]
    is_added = ids >= own.stop
    targets = np.where(is_added, own.start + UNSEEN, ids)
    first_bias = sum(anchoring.small_sizes[: anchoring.small_parts.index(part)])
    biases = weights.small_biases[first_bias + targets - own.start]
    biases[is_added] += np.log(stock.popularity[is_added] / stock.popularity[is_added].sum())
    return OutputLayer(weights.table[targets], biases)


def _mean(table: Float[np.ndarray, "ids D"], ids: Int[np.ndarray, "V slots"]) -> Float[np.ndarray, "V D"]:
    """The mean embedding of each row's ids without the padding, as the model takes it of a text's pieces."""
    is_used = ids != PAD
    total = np.zeros((len(ids), table.shape[1]), np.float32)
    for slot, used in zip(ids.T, is_used.T, strict=True):
        total[used] += table[slot[used]]
    return total / is_used.sum(axis=1, keepdims=True, dtype=np.float32).clip(1)


@dataclasses.dataclass(frozen=True)
class Ranker:
    """Ranks the V values of a field. In a `Past`, numbers from V on are those of values that have no token."""

    stock: Stock
    layer: OutputLayer
    search: Search

    def rank(self, queries: Float[np.ndarray, "B D"], past: Past, top: int, only_new: bool) -> Candidates:
        """The best values for each query, whose user has this past."""
        blend = self.stock.blend
        found = self._best_new(queries, past, top if blend is None else POOL + top)
        had_chances, novelty = self._chances(queries, past, found)
        if blend is not None:
            found = self._blended_new(past, found, blend.new)
        new = _shared_out(novelty, found.best(top))
        if only_new:
            return new.best(top)

        if blend is not None and had_chances.any():
            pool = _likeliest_repeats(past, had_chances, len(queries))
            logits = blended(pool, self._clues.of_repeats(past, pool), blend.repeats)
            had_chances[pool.values[pool.is_real]] = np.exp(logits[pool.is_real])
        return new.join(Candidates(past.histories, past.values, had_chances).take(had_chances > 0)).best(top)

    def popular(self, examples: Int[np.ndarray, " N"], top: int) -> Candidates:
        """The commonest values, for examples without a history."""
        values = np.argsort(-self.stock.counts, kind="stable")[:top]
        all_values = np.tile(values, len(examples))
        return Candidates(np.repeat(examples, len(values)), all_values, self.stock.popularity[all_values])

    def cases(
        self, queries: Float[np.ndarray, "B D"], past: Past, future: Past, weights: Float[np.ndarray, " B"]
    ) -> tuple[Cases, Cases]:
        """The pools of new values and of repeats, to fit a blend on. `future` holds the values that came next."""
        new = self._best_new(queries, past, POOL)
        had_chances, _ = self._chances(queries, past, new)
        is_next = future.holds(np.arange(len(queries))[:, None], new.values)
        of_new = Cases.of(new, self._clues.of_new(past, new), is_next * weights[:, None])

        repeats = _likeliest_repeats(past, had_chances, len(queries))
        is_next = future.holds(past.histories, past.values)[repeats.values]
        return of_new, Cases.of(repeats, self._clues.of_repeats(past, repeats), is_next * weights[:, None])

    def _best_new(self, queries: Float[np.ndarray, "B D"], past: Past, top: int) -> Found:
        num_values = len(self.layer.biases)
        has_token = past.values < num_values
        is_had = np.zeros((len(queries), num_values), bool)
        is_had[past.histories[has_token], past.values[has_token]] = True
        return self.search(queries, is_had, min(top, num_values))

    def _chances(
        self, queries: Float[np.ndarray, "B D"], past: Past, found: Found
    ) -> tuple[Float[np.ndarray, " P"], Float[np.ndarray, " B"]]:
        """The chance of each value in the past, and that of any new one."""
        has_token = past.values < len(self.layer.biases)
        examples, values = past.histories[has_token], past.values[has_token]
        had_logits = np.einsum("pd,pd->p", queries[examples], self.layer.vectors[values]) + self.layer.biases[values]
        log_totals = found.log_total.astype(np.float64)
        np.logaddexp.at(log_totals, examples, had_logits)
        had_chances = np.zeros(len(has_token))
        had_chances[has_token] = np.exp(had_logits - log_totals[examples])
        novelty = np.exp(found.log_total - log_totals)
        if self.stock.habits is None:
            return had_chances, novelty
        return _with_habits(past, past.traces @ self.stock.habits, had_chances, novelty)

    def _blended_new(self, past: Past, found: Found, weights: Float[np.ndarray, " C"]) -> Found:
        """The same values, of which those in the pool have new logits."""
        found = found.best(found.values.shape[1])
        pool = found.best(POOL)
        logits = blended(pool, self._clues.of_new(past, pool), weights)
        return found._replace(logits=np.concatenate([logits, found.logits[:, POOL:]], axis=1))

    @functools.cached_property
    def _clues(self) -> Clues:
        return Clues(self.stock)


def _likeliest_repeats(past: Past, chances: Float[np.ndarray, " P"], num_histories: int) -> Found:
    """A pool for each history, whose values are rows of the past."""
    best = Candidates(past.histories, np.arange(len(chances)), chances).take(chances > 0).best(POOL)
    rows, logits = np.zeros((num_histories, POOL), np.int64), np.full((num_histories, POOL), EXCLUDED)
    places = best.examples, best.ranks - 1
    rows[places], logits[places] = best.values, np.log(best.chances)
    return Found(rows, logits, log_total=np.zeros(num_histories))


def _with_habits(
    past: Past, pulls: Float[np.ndarray, " P"], had_chances: Float[np.ndarray, " P"], novelty: Float[np.ndarray, " B"]
) -> tuple[Float[np.ndarray, " P"], Float[np.ndarray, " B"]]:
    """From the model's chances of each value in the past and of any new one, to those with the habits."""
    all_pulls = np.bincount(past.histories, pulls, len(novelty))
    own = past.histories
    return (novelty[own] * pulls + all_pulls[own] * had_chances) / (1 + all_pulls[own]), 1 / (1 + all_pulls)


def _shared_out(novelty: Float[np.ndarray, " B"], found: Found) -> Candidates:
    """The values that were found, each with its share of the chance of any new one."""
    examples, places = np.nonzero(found.is_real)
    shares = np.exp(found.logits[examples, places].astype(np.float64) - found.log_total[examples])
    return Candidates(examples, found.values[examples, places], novelty[examples] * shares)
