"""A second look at a pool of the likeliest values, in which a candidate's logit is a weighted sum of its `Clues`.

The weights are fitted on users whom neither the model nor the `Relations` have seen. B counts histories, K the
candidates of each, and C the clues.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.special
from jaxtyping import Bool, Float

from jaxdomain.catalogue.search import EXCLUDED, Found

POOL = 200
"""How many of the likeliest new values get a second look, and how many of the likeliest repeats."""
_CASES_PER_WEIGHT = 10
_PRIOR = 1.0
"""How strongly the weights are held to those that leave the logits as they are."""


class Blend(NamedTuple):
    """The weights of the clues."""

    new: Float[np.ndarray, " C"]
    repeats: Float[np.ndarray, " C"]


class Cases(NamedTuple):
    """Pools in which it is known which candidates came next."""

    clues: Float[np.ndarray, "B K C"]
    is_real: Bool[np.ndarray, "B K"]
    truths: Float[np.ndarray, "B K"]
    """How much each candidate that came next counts, and 0 for the others."""

    @classmethod
    def of(cls, pool: Found, clues: Float[np.ndarray, "B K C"], truths: Float[np.ndarray, "B K"]) -> Self:
        """Only the pools that hold a true value, since the others say nothing of the order within."""
        truths = truths * pool.is_real
        kept = truths.any(axis=1)
        return cls(clues[kept], pool.is_real[kept], truths[kept])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def blended(pool: Found, clues: Float[np.ndarray, "B K C"], weights: Float[np.ndarray, " C"]) -> np.ndarray:
    """New logits for the candidates, which together are as likely as they were."""
    logits = np.where(pool.is_real, np.einsum("bkc,c->bk", clues, weights), EXCLUDED)
    total = scipy.special.logsumexp(pool.logits.astype(np.float64), axis=1, keepdims=True)
    return total + scipy.special.log_softmax(logits, axis=1)


def fit_weights(cases: Cases) -> Float[np.ndarray, " C"]:
    """The weights under which the true candidates are likeliest. With too few cases, those that change nothing."""
    from scipy.optimize import minimize  # slow to import, and of no use in scoring

    clues = cases.clues.astype(np.float64)
    unchanged = np.eye(clues.shape[-1])[0]
    if len(clues) < _CASES_PER_WEIGHT * len(unchanged):
        return unchanged
    of_truths, num_truths = np.tensordot(cases.truths, clues, axes=2), cases.truths.sum(axis=1, keepdims=True)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, change = np.where(cases.is_real, clues @ weights, EXCLUDED), weights - unchanged
        log_totals = scipy.special.logsumexp(logits, axis=1, keepdims=True)
        expected = np.tensordot(num_truths * np.exp(logits - log_totals), clues, axes=2)
        loss = np.sum(num_truths * log_totals) - of_truths @ weights + _PRIOR / 2 * change @ change
        return loss, expected - of_truths + _PRIOR * change

    return minimize(loss_and_gradient, unchanged, jac=True, method="BFGS", options={"gtol": 0.01}).x
