"""Whether one model is better than another, by a bootstrap of whole users."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxdomain.config.labels import TaskName
from jaxdomain.errors import InputError
from jaxdomain.evaluation.metrics import METRICS, as_columns, main_name

NUM_DRAWS = 1000
MIN_USERS = 10  # with fewer, a bootstrap's interval is far too narrow


def paired_interval(
    task: TaskName,
    labels: ArrayLike,
    ours: ArrayLike,
    theirs: ArrayLike,
    users: ArrayLike,
    weights: ArrayLike | None = None,
) -> dict[str, Any]:
    """Compares two models' outputs for the same examples by the task's main metric.

    One user's examples are not independent, so the bootstrap draws whole users, the same for both models.

    Args:
        labels: [N], class numbers from 0, or values.
        ours: [N], the scores of the label 1, or values; for a multiclass task [N, classes].
        theirs: The same for the other model.
        users: [N], the id of each example's user.
        weights: [N], by default all 1.

    Returns:
        `metric` (its name), `ours`, `theirs`, `difference` (ours minus theirs), its 95% `interval` as `[low, high]`,
        its `standard_error`, and `ours_interval` and `theirs_interval`. The last four are None with too few users.
    """
    labels, ours, theirs, users = map(np.asarray, (labels, ours, theirs, users))
    weights = np.ones(len(labels)) if weights is None else np.asarray(weights, float)
    if task not in METRICS:
        raise InputError(f"There is no task {task!r}. Use one of: {', '.join(METRICS)}.")
    if not len(labels) or not labels.shape == users.shape == weights.shape == (len(labels),):
        shapes = f"{labels.shape}, {users.shape} and {weights.shape}"
        raise InputError(f"The labels, users and weights have the shapes {shapes}. Give one of each for every example.")
    _check_outputs(task, labels, ours, "ours")
    _check_outputs(task, labels, theirs, "theirs")
    return compare(task, labels.astype(float), as_columns(ours), [as_columns(theirs)], users, weights)[0]


def compare(
    task: TaskName,
    labels: np.ndarray,
    ours: np.ndarray,
    rivals: Sequence[np.ndarray],
    users: np.ndarray,
    weights: np.ndarray,
    name: str | None = None,
) -> list[dict[str, Any]]:
    """The result of `paired_interval` against each rival, all from the same draws.

    Outputs are [N, K], or [S, N, K] for several seeds of a model, whose metrics are averaged.
    """
    name = name or main_name(task)

    def measure(weights: np.ndarray) -> np.ndarray:
        seeds = (outputs.reshape(-1, *outputs.shape[-2:]) for outputs in (ours, *rivals))
        first, *others = (
            np.mean([METRICS[task][name](labels, each, weights) for each in own], axis=0) for own in seeds
        )
        return np.array([np.stack([first, other, first - other], -1) for other in others])

    draws = np.concatenate([measure(weights * counts) for counts in _draw_users(users)], axis=1)
    has_users = len(np.unique(users[weights > 0])) >= MIN_USERS
    return [_summary(name, *each, has_users) for each in zip(measure(weights), draws, strict=True)]


def _summary(name: str, measured: np.ndarray, draws: np.ndarray, has_users: bool) -> dict[str, Any]:
    result: dict[str, Any] = dict(zip(("ours", "theirs", "difference"), measured.tolist(), strict=True))
    result |= dict.fromkeys(("ours_interval", "theirs_interval", "interval", "standard_error")) | {"metric": name}
    draws = draws[np.isfinite(draws).all(1)]
    if has_users and len(draws) >= 0.95 * NUM_DRAWS:
        intervals = np.quantile(draws, [0.025, 0.975], axis=0).T.tolist()
        result |= zip(("ours_interval", "theirs_interval", "interval"), intervals, strict=True)
        result["standard_error"] = float(draws[:, 2].std())
    return result


def _draw_users(users: np.ndarray) -> Iterator[np.ndarray]:
    """How often each example is in each draw, in blocks of [draws, N] that stay small."""
    distinct, user = np.unique(users, return_inverse=True)
    rng, block = np.random.default_rng(0), max(1, 500_000 // len(users))
    for start in range(0, NUM_DRAWS, block):
        picks = rng.integers(len(distinct), size=(min(block, NUM_DRAWS - start), len(distinct)))
        picks += len(distinct) * np.arange(len(picks))[:, None]
        yield np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)[:, user]


def _check_outputs(task: TaskName, labels: np.ndarray, outputs: np.ndarray, name: str) -> None:
    """Refuses what would be read as something else, and so give a figure that is wrong."""
    if len(outputs) != len(labels) or (as_columns(outputs).shape[1] > 1) != (task == "multiclass"):
        columns = "a column for each class" if task == "multiclass" else "one column (of two, that of the label 1)"
        raise InputError(f"`{name}` has the shape {outputs.shape}. Give it {len(labels):,} rows and {columns}.")
    if not np.isfinite(outputs).all():
        raise InputError(f"Some of `{name}` are not finite. Leave out the examples that either model has no score for.")
    classes = np.arange(max(2, as_columns(outputs).shape[1]))
    if task != "regression" and len(unknown := labels[~np.isin(labels, classes)]):
        raise InputError(f"The label {unknown[0]} is no class number. Number the classes from 0 to {classes[-1]}.")
