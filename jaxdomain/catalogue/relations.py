"""Which values of a large catalogue go together, counted in users' histories.

A Transformer needs many events to learn that one item follows another, where a count needs a few. V counts the values.
"""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np
import polars as pl
from jaxtyping import Float, Int
from scipy import sparse

_MAX_EVENTS = 1_000_000
_REACH = 20
"""Two events of a user are related if they lie at most so many apart."""
_FOLLOWING_FADE = 0.5
_COMPANY_FADE = 0.9
_MAX_FOLLOWERS = 256
_TASTE_SIZE = 128
_POWER_ITERATIONS = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Relations:
    """Followers and tastes are made only of pairs that `min_users` users share, so neither tells of one user."""

    num_users: Int[np.ndarray, " V"]
    """How many users have had each value."""
    followers: sparse.csr_array
    """float [V, V]: how much the value of each column tends to come soon after that of each row."""
    tastes: Float[np.ndarray, "V K"]
    """Unit vectors, which are alike for values that the same users have. A value in no pair has zeros."""

    @classmethod
    def fit(cls, users: Int[np.ndarray, " N"], values: Int[np.ndarray, " N"], num_values: int, min_users: int) -> Self:
        """From events that lie user by user in order of time. A negative value stands for none."""
        events = pl.DataFrame({"user": users, "value": values}).filter(pl.col("value") >= 0).head(_MAX_EVENTS)
        events = events.unique(maintain_order=True, keep="first")  # so that a user counts once for a pair
        users, values = events["user"].to_numpy(), events["value"].cast(pl.Int32).to_numpy()
        say = np.minimum(np.bincount(users)[users], _REACH) ** -0.5  # a long history says less of each pair

        earlier, lags = _shared_pairs(users, values, min_users)
        pairs, shape = (values[earlier], values[earlier + lags]), (num_values, num_values)
        following = sparse.csr_array((_FOLLOWING_FADE ** (lags - 1), pairs), shape, np.float32)
        company = sparse.csr_array((say[earlier] * _COMPANY_FADE**lags, pairs), shape, np.float32)

        num_users = np.bincount(values, minlength=num_values)
        followers = _normalised(following, num_users + 0.5)
        return cls(num_users, _strongest(followers), _tastes(company + company.T))

    def to_arrays(self) -> dict[str, np.ndarray]:
        followers = self.followers.tocoo()
        pairs = np.stack(followers.coords).astype(np.int32)
        return {"users": self.num_users, "pairs": pairs, "strengths": followers.data, "tastes": self.tastes}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        shape = len(arrays["users"]), len(arrays["users"])
        followers = sparse.csr_array((arrays["strengths"], tuple(arrays["pairs"])), shape)
        return cls(arrays["users"], followers, arrays["tastes"])


def _shared_pairs(
    users: Int[np.ndarray, " N"], values: Int[np.ndarray, " N"], min_users: int
) -> tuple[Int[np.ndarray, " P"], Int[np.ndarray, " P"]]:
    """Each two related events whose values enough users have in either order: the earlier one, and the lag."""

    def at_lag(lag: int) -> tuple[np.ndarray, np.ndarray]:
        earlier = np.flatnonzero(users[lag:] == users[:-lag])
        low, high = np.sort([values[earlier], values[earlier + lag]], axis=0).astype(np.int64)
        return earlier.astype(np.int32), low << 32 | high

    lags = np.arange(1, _REACH + 1, dtype=np.int8)
    keys = np.concatenate([at_lag(lag)[1] for lag in lags.tolist()])
    keys.sort()
    later_keys = keys[min_users - 1 :]
    shared = pl.Series(later_keys[later_keys == keys[: len(later_keys)]]).unique().implode()
    kept = [earlier[pl.Series(own).is_in(shared).to_numpy()] for earlier, own in map(at_lag, lags.tolist())]
    return np.concatenate(kept), np.repeat(lags, [len(each) for each in kept])


def _normalised(pairs: sparse.csr_array, totals: Float[np.ndarray, " V"]) -> sparse.csr_array:
    """Divides each pair by the roots of both its values' totals, so that common values do not go with everything."""
    scales = sparse.diags_array(totals.astype(np.float32) ** -0.5)
    return scales @ pairs @ scales


def _strongest(pairs: sparse.csr_array) -> sparse.csr_array:
    """The largest entries of each row."""
    entries = pairs.tocoo()
    order = np.lexsort((-entries.data, entries.row))
    rows = entries.row[order]
    kept = order[np.arange(len(rows)) - rows.searchsorted(rows) < _MAX_FOLLOWERS]
    return sparse.csr_array((entries.data[kept], (entries.row[kept], entries.col[kept])), pairs.shape)


def _tastes(company: sparse.csr_array) -> Float[np.ndarray, "V K"]:
    """Each value's row in the leading subspace of the graph, which is found as by Halko et al. (2011)."""
    num_values = company.shape[0]
    totals = company.sum(axis=1)
    graph = _normalised(company, totals + 1) + sparse.diags_array(np.float32(0.1) * (totals > 0))
    basis = np.random.default_rng(0).standard_normal((num_values, _TASTE_SIZE), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(graph @ (graph @ basis)).Q
    tastes = graph @ basis
    return (tastes / np.linalg.norm(tastes, axis=1, keepdims=True).clip(1e-9)).astype(np.float16)
