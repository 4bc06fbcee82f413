"""Whether one model is better than another, by a bootstrap of whole users."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxdomain.errors import InputError
from jaxdomain.tasks import Metric, Task

NUM_DRAWS = 1000
MIN_USERS = 10  # with fewer, a bootstrap's interval is far too narrow
_BLOCK_CELLS = 500_000
_BLOCK_DRAWS = 16  # enough to share a sort of the scores, and few enough to stay in the processor's cache


@dataclasses.dataclass(frozen=True)
class Paired:
    """One metric of two models on the same examples. Intervals are 95%, and None where there is too little data."""

    metric: str
    ours: float
    theirs: float
    difference: float
    """Ours minus theirs."""
    interval: list[float] | None = None
    """That of the difference."""
    standard_error: float | None = None
    ours_interval: list[float] | None = None
    theirs_interval: list[float] | None = None

    def of_difference(self) -> dict[str, Any]:
        """The figures that concern the difference, as metrics.json holds them."""
        return {"difference": self.difference, "interval": self.interval, "standard_error": self.standard_error}


def paired_interval(
    task: str,
    labels: ArrayLike,
    ours: ArrayLike,
    theirs: ArrayLike,
    users: ArrayLike,
    weights: ArrayLike | None = None,
) -> dict[str, Any]:
    """Compares two models' scores for the same examples by the task's main metric.

    One user's examples are not independent, so the bootstrap draws whole users, the same for both models.

    Args:
        task: Its name, as in `labels.task`.
        labels: [N], class numbers from 0, or values.
        ours: [N], the scores of the label 1, or values; for a multiclass task [N, classes].
        theirs: The same for the other model.
        users: [N], the id of each example's user.
        weights: [N], by default all 1.

    Returns:
        `metric` (its name), `ours`, `theirs`, `difference` (ours minus theirs), its 95% `interval` as `[low, high]`,
        its `standard_error`, and `ours_interval` and `theirs_interval`. The last four are None with too few users.
    """
    kind = Task.named(task)
    labels = np.asarray(labels)
    users = np.asarray(users)
    weights = np.ones(len(labels)) if weights is None else np.asarray(weights, float)
    if not len(labels) or not labels.shape == users.shape == weights.shape == (len(labels),):
        shapes = f"{labels.shape}, {users.shape} and {weights.shape}"
        raise InputError(f"The labels, users and weights have the shapes {shapes}. Give one of each for every example.")
    ours = _checked_scores(kind, labels, ours, "ours")
    theirs = _checked_scores(kind, labels, theirs, "theirs")
    (paired,) = compare_scores(kind.main_metric, labels, ours, [theirs], users, weights)
    return dataclasses.asdict(paired)


def compare_scores(
    metric: Metric,
    labels: np.ndarray,
    ours: np.ndarray,
    rivals: Sequence[np.ndarray],
    users: np.ndarray,
    weights: np.ndarray,
    num_draws: int = NUM_DRAWS,
) -> list[Paired]:
    """Sets our scores against each rival's, all in the same draws of users.

    Scores are [N, O], or [S, N, O] for several seeds of a model, whose metrics are averaged.
    """
    weights = np.asarray(weights, float)
    models = [scores.reshape(-1, *scores.shape[-2:]) for scores in (ours, *rivals)]

    def measure(weights: np.ndarray) -> np.ndarray:
        """[models, ...] for weights of [..., N]."""
        return np.array([np.mean([metric(labels, seed, weights) for seed in seeds], axis=0) for seeds in models])

    our_value, *their_values = measure(weights).tolist()
    our_draws, *their_draws = draws_of(measure, users, weights, num_draws)
    return [
        Paired(
            metric.name,
            ours=our_value,
            theirs=value,
            difference=our_value - value,
            interval=(interval := interval_of(our_draws - draws)),
            standard_error=float(np.nanstd(our_draws - draws)) if interval else None,
            ours_interval=interval_of(our_draws),
            theirs_interval=interval_of(draws),
        )
        for value, draws in zip(their_values, their_draws, strict=True)
    ]


def draws_of(
    measure: Callable[[np.ndarray], np.ndarray], users: np.ndarray, weights: np.ndarray, num_draws: int = NUM_DRAWS
) -> np.ndarray:
    """Some figures in each draw of users, [..., draws], which `measure` gives for the weights [draws, N].

    With too few users to draw from, there is a single NaN for each figure.
    """
    if len(np.unique(users[weights > 0])) < MIN_USERS:
        return measure(weights[None]) * np.nan
    return np.concatenate([measure(weights * counts) for counts in _draw_users(users, num_draws)], axis=-1)


def interval_of(draws: np.ndarray) -> list[float] | None:
    """The middle 95% of a figure's draws, unless it was undefined in many."""
    is_defined = np.isfinite(draws)
    return np.quantile(draws[is_defined], [0.025, 0.975]).tolist() if is_defined.mean() >= 0.95 else None


def _draw_users(users: np.ndarray, num_draws: int) -> Iterator[np.ndarray]:
    """How often each example is in each draw, in blocks of [draws, N] that stay small."""
    distinct, user = np.unique(users, return_inverse=True)
    rng = np.random.default_rng(0)
    block = max(1, min(_BLOCK_DRAWS, _BLOCK_CELLS // len(users)))
    for start in range(0, num_draws, block):
        picks = rng.integers(len(distinct), size=(min(block, num_draws - start), len(distinct)))
        picks += len(distinct) * np.arange(len(picks))[:, None]  # so that one count serves all draws
        times_picked = np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)
        yield times_picked[:, user]


def _checked_scores(task: Task, labels: np.ndarray, given: ArrayLike, name: str) -> np.ndarray:
    """A caller's scores as [N, O]. Refuses what would be read as something else, and so give a figure that is wrong."""
    scores = np.asarray(given, float)
    if scores.shape[:1] != labels.shape:
        raise InputError(f"`{name}` has the shape {scores.shape}. Give it {len(labels):,} rows.")
    if not np.isfinite(scores).all():
        raise InputError(f"Some of `{name}` are not finite. Leave out the examples that either model has no score for.")
    scores = scores.reshape(len(labels), -1)
    task.check_scores(labels, scores, name)
    return scores
