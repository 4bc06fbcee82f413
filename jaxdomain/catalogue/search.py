"""The best values for a block of queries, among all of a field's. Only the block's logits are ever in memory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

_LOGITS_AT_ONCE = 2**23
_QUERIES_AT_ONCE = 1024
EXCLUDED = -1e30
"""The logit of a value that is left out. It is finite, so that nothing is undefined when all are."""


class OutputLayer(NamedTuple):
    """The logit of each of V ids or values is a query's product with its vector, plus its bias."""

    vectors: Float[np.ndarray, "V D"]
    biases: Float[np.ndarray, " V"]

    @property
    def block_size(self) -> int:
        """The most queries that one search takes."""
        return min(max(_LOGITS_AT_ONCE // len(self.biases), 1), _QUERIES_AT_ONCE)


class Found(NamedTuple):
    """For each query, the K values with the highest logits, in no order."""

    values: Int[np.ndarray, "B K"]
    logits: Float[np.ndarray, "B K"]
    log_total: Float[np.ndarray, " B"]
    """The logarithm of the sum of exp(logit), over all values that were not left out."""

    @property
    def is_real(self) -> Bool[np.ndarray, "B K"]:
        """False where a value that was left out fills a place for want of others."""
        return self.logits > EXCLUDED / 2

    @property
    def log_shares(self) -> Float[np.ndarray, "B K"]:
        """The logarithm of each real value's share of the total, and 0 for the others."""
        return np.where(self.is_real, self.logits - self.log_total[:, None], 0)

    def best(self, top: int) -> "Found":
        """So many of each query's values, in order."""
        order = np.lexsort((self.values, -self.logits))[:, :top]
        values, logits = (np.take_along_axis(each, order, axis=1) for each in (self.values, self.logits))
        return Found(values, logits, self.log_total)


Search = Callable[[Float[np.ndarray, "B D"], Bool[np.ndarray, "B V"], int], Found]
"""Takes queries, the values to leave out for each, and K."""


def search_on_host(layer: OutputLayer) -> Search:
    """A search in NumPy, for backends that have none of their own."""

    def search(queries: np.ndarray, is_excluded: np.ndarray, top: int) -> Found:
        logits = queries @ layer.vectors.T
        logits += layer.biases
        logits[is_excluded] = EXCLUDED
        values = np.argpartition(logits, -top, axis=1)[:, -top:]
        best = np.take_along_axis(logits, values, axis=1)
        peaks = best.max(axis=1)
        logits -= peaks[:, None]
        return Found(values, best, peaks + np.log(np.exp(logits, out=logits).sum(axis=1)))

    return search
