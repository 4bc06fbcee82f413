"""What is known of a candidate beside its logit: how it is related to the user's own values, or how they had it.

B counts histories, K the candidates of each, and C the clues. The first clue is a candidate's log chance so far.
"""

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from jaxdomain.batch import PAD
from jaxdomain.catalogue.habits import Past
from jaxdomain.catalogue.search import Found
from jaxdomain.catalogue.stock import Stock

_FADES = (0.0, 0.6, 0.95)
"""A history is read three times: its newest value alone, its last few, and its last few dozen."""
_MAX_AGE = 100
_STRENGTH_SCALE = 50
_LEAST_PULL = 1e-9


class Clues:
    """Computes the clues for the values of a stock that has `Relations`."""

    def __init__(self, stock: Stock) -> None:
        assert stock.relations is not None and stock.events is not None
        self.habits = stock.habits
        self.commonness = np.log(np.stack([stock.counts, stock.relations.num_users], axis=1) + 0.5)
        self.commonness -= self.commonness.mean(axis=0)
        self.followers = stock.relations.followers
        self.leaders = stock.relations.followers.T.tocsr()
        self.tastes = stock.relations.tastes.astype(np.float32)
        self.attributes, self.attribute_weights = _weighted_attributes(stock.events)
        rows = np.indices(self.attributes.shape)[0]
        self.profiles = sparse.csr_array((self.attribute_weights.ravel(), (rows.ravel(), self.attributes.ravel())))

    def of_new(self, past: Past, found: Found) -> Float[np.ndarray, "B K C"]:
        """For values that the users have not had."""
        values = found.values
        tastes, attributes, weights = self.tastes[values], self.attributes[values], self.attribute_weights[values]
        clues = [found.log_shares, *np.moveaxis(self.commonness[values], -1, 0)]
        for fade in _FADES:
            recent = self._recent(past, len(values), fade)
            clues += [
                np.log1p(_STRENGTH_SCALE * _look_up(recent @ self.followers, values)),
                np.log1p(_STRENGTH_SCALE * _look_up(recent @ self.leaders, values)),
                np.einsum("bd,bkd->bk", recent @ self.tastes, tastes),
                np.einsum("bks,bks->bk", _look_up(recent @ self.profiles, attributes), weights),
            ]
        lengths = np.bincount(past.histories, past.counts, len(values)).clip(1)
        return _also_scaled(np.stack(clues, axis=-1, dtype=np.float32), lengths[:, None] ** -0.5)

    def of_repeats(self, past: Past, found: Found) -> Float[np.ndarray, "B K C"]:
        """For values that the users have had. Here `found.values` holds their rows in the past."""
        has_token = past.values < len(self.commonness)
        commonness = np.where(has_token[:, None], self.commonness[past.values * has_token], 0)
        pulls = np.log(past.traces @ self.habits + _LEAST_PULL)
        by_row = np.column_stack([pulls, np.log(past.counts), np.log1p(past.traces), has_token, commonness])
        clues = np.concatenate([found.log_shares[..., None], by_row[found.values]], axis=-1, dtype=np.float32)
        return _also_scaled(clues, 1 / past.counts[found.values])

    def _recent(self, past: Past, num_histories: int, fade: float) -> sparse.csr_array:
        """float [B, V]: each value's share of each history, where a value fades with every later event."""
        weights = fade**past.ages
        kept = (past.values < len(self.tastes)) & (past.ages < _MAX_AGE) & (weights > 0)
        histories, weights = past.histories[kept], weights[kept]
        shares = weights / np.bincount(histories, weights)[histories]
        return sparse.csr_array((shares, (histories, past.values[kept])), (num_histories, len(self.tastes)), np.float32)


def _also_scaled(clues: Float[np.ndarray, "B K C"], scarcity: Float[np.ndarray, "B #K"]) -> np.ndarray:
    """Each clue a second time, so that its weight can differ where there are few events to go by."""
    return np.concatenate([clues, clues * scarcity[..., None].astype(np.float32)], axis=-1)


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
