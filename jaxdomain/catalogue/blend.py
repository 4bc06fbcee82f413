"""A second look at the model's best new values, which also weighs how each is related to the user's own.

Each candidate has some clues, and its logit is their weighted sum. The weights are fitted on users whom neither the
model nor the `Relations` have seen. B counts histories, K the candidates of each, and C the clues.
"""

import numpy as np
import scipy.optimize
import scipy.special
from jaxtyping import Float, Int
from scipy import sparse

from jaxdomain.batch import PAD
from jaxdomain.catalogue.habits import Past
from jaxdomain.catalogue.search import Found
from jaxdomain.catalogue.stock import Stock

POOL = 200
"""How many of the model's best values get a second look."""
_FADES = (0.0, 0.6, 0.95)
"""A history is read three times: its newest value alone, its last few, and its last few dozen."""
_MAX_AGE = 100
_STRENGTH_SCALE = 50
_PRIOR = 3.0
"""How strongly the weights are held to those that leave the model's logits as they are."""


class Clues:
    """Computes the clues for the values of a stock that has `Relations`."""

    def __init__(self, stock: Stock) -> None:
        assert stock.relations is not None and stock.events is not None
        self.log_popularity = np.log(stock.popularity)
        self.followers = stock.relations.followers
        self.leaders = stock.relations.followers.T.tocsr()
        self.tastes = stock.relations.tastes.astype(np.float32)
        self.attributes, self.attribute_weights = _weighted_attributes(stock.events)
        rows = np.indices(self.attributes.shape)[0]
        self.profiles = sparse.csr_array((self.attribute_weights.ravel(), (rows.ravel(), self.attributes.ravel())))

    def of(self, past: Past, found: Found) -> Float[np.ndarray, "B K C"]:
        """The model's logit comes first."""
        values = found.values
        tastes, attributes, weights = self.tastes[values], self.attributes[values], self.attribute_weights[values]
        clues = [found.logits, self.log_popularity[values]]
        for fade in _FADES:
            recent = self._recent(past, len(values), fade)
            clues += [
                np.log1p(_STRENGTH_SCALE * _look_up(recent @ self.followers, values)),
                np.log1p(_STRENGTH_SCALE * _look_up(recent @ self.leaders, values)),
                np.einsum("bd,bkd->bk", recent @ self.tastes, tastes),
                np.einsum("bks,bks->bk", _look_up(recent @ self.profiles, attributes), weights),
            ]
        return np.stack(clues, axis=-1, dtype=np.float32)

    def _recent(self, past: Past, num_histories: int, fade: float) -> sparse.csr_array:
        """float [B, V]: each value's share of each history, where a value fades with every later event."""
        weights = fade**past.ages
        kept = (past.values < len(self.tastes)) & (past.ages < _MAX_AGE) & (weights > 0)
        histories, weights = past.histories[kept], weights[kept]
        shares = weights / np.bincount(histories, weights)[histories]
        return sparse.csr_array((shares, (histories, past.values[kept])), (num_histories, len(self.tastes)), np.float32)


def blended(found: Found, clues: Float[np.ndarray, "B K C"], weights: Float[np.ndarray, " C"]) -> np.ndarray:
    """New logits for these candidates, which together are as likely as they were."""
    logits = np.where(found.is_real, clues.astype(np.float64) @ weights, -np.inf)
    logits[~found.is_real.any(axis=1)] = 0  # a user who has had everything
    total = scipy.special.logsumexp(found.logits.astype(np.float64), axis=1, keepdims=True)
    return np.where(found.is_real, total + scipy.special.log_softmax(logits, axis=1), found.logits)


def fit_blend(clues: Float[np.ndarray, "B K C"], truths: Int[np.ndarray, " B"]) -> Float[np.ndarray, " C"]:
    """The weights under which the candidates at the places `truths` are likeliest."""
    unchanged = np.eye(clues.shape[-1])[0]
    clues = clues.astype(np.float64)
    of_truths = clues[np.arange(len(truths)), truths].sum(axis=0)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, change = clues @ weights, weights - unchanged
        log_totals = scipy.special.logsumexp(logits, axis=1, keepdims=True)
        expected = np.tensordot(np.exp(logits - log_totals), clues, axes=2)
        loss = log_totals.sum() - of_truths @ weights + _PRIOR / 2 * change @ change
        return loss, expected - of_truths + _PRIOR * change

    return scipy.optimize.minimize(loss_and_gradient, unchanged, jac=True, method="BFGS").x


def _weighted_attributes(events: Int[np.ndarray, "V S"]) -> tuple[Int[np.ndarray, "V S"], Float[np.ndarray, "V S"]]:
    """Each value's distinct ids, with weights that are larger for the rarer ids and make a unit vector."""
    ids = np.sort(events, axis=1)
    is_counted = (ids != PAD) & (np.diff(ids, axis=1, prepend=-1) != 0)
    num_values = np.bincount(ids[is_counted], minlength=ids.max() + 1)[ids]
    is_counted &= num_values > 1  # such as the value's own id, which no other shares
    weights = is_counted * np.log(len(ids) / num_values.clip(1))
    return ids, (weights / np.linalg.norm(weights, axis=1, keepdims=True).clip(1e-9)).astype(np.float32)


def _look_up(table: sparse.csr_array, columns: Int[np.ndarray, "B *rest"]) -> Float[np.ndarray, "B *rest"]:
    """Each row's entries in that row's columns."""
    table.sort_indices()  # which lets SciPy search a row by halves
    rows = np.repeat(np.arange(len(columns)), columns[0].size)
    return table[rows, columns.ravel()].reshape(columns.shape)
