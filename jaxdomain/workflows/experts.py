"""What a head fits without gradient steps: its linear member first, and the members' votes and their level last."""

from typing import NamedTuple, Self

import numpy as np
import scipy.optimize
import scipy.special

from jaxdomain.config.presets import EXPERTS, MAX_DEVIATION
from jaxdomain.config.recipe import DEFAULT_RECIPE, Recipe
from jaxdomain.data import FinetuneDataset
from jaxdomain.tasks import Task

_RIDGE = 3.0
_FEW_LABELS = 500
_LEVEL_DEVIATION = 0.05  # by which share a trained head's total may be off


class Supervision(NamedTuple):
    """What is known of some examples beside their inputs."""

    task: Task
    labels: np.ndarray
    """As the task encodes them."""
    weights: np.ndarray
    users: np.ndarray

    @classmethod
    def of(cls, dataset: FinetuneDataset, indices: np.ndarray) -> Self:
        examples = dataset.examples
        return cls(dataset.target, dataset.labels[indices], examples.weights[indices], examples.groups[indices])

    @property
    def effective_size(self) -> float:
        """How many independent examples these are worth. One user's are alike, but not all the same."""
        num_examples = len(self.users)
        return max(len(np.unique(self.users)), min(num_examples, 200), num_examples / 50)

    def evidence(self, repeat_credit: float = 0.5) -> float:
        """Their weight against a prior: from the effective size, at a credit of 0, to their number, at 1."""
        size = self.effective_size
        return size * (len(self.users) / size) ** repeat_credit


def fit_start(
    embeddings: np.ndarray,
    numeric: np.ndarray,
    directions: np.ndarray,
    train: Supervision,
    recipe: Recipe = DEFAULT_RECIPE,
) -> dict[str, np.ndarray]:
    """The head's weights that standardise the embedding, and those of a linear model on it and the features.

    An input's prior grows with its correlation with the label, and all together have unit variance. So 200 labels pick
    the few inputs that pre-training and the summaries have prepared, instead of fitting the noise in hundreds. Each
    column of `directions` turns an embedding into one of pre-training's predictions. Those that go most with the label
    are a second such group of inputs.
    """
    center = embeddings.mean(axis=0)
    spread = np.sqrt(embeddings.var(axis=0) + 1e-3)
    standardised = ((embeddings - center) / spread).clip(-MAX_DEVIATION, MAX_DEVIATION)
    inputs = np.hstack([standardised, np.nan_to_num(numeric)])
    means = inputs.mean(axis=0)
    inputs -= means

    scales = _scales(inputs, train)
    on_inputs = np.pad(directions * spread[:, None], ((0, numeric.shape[1]), (0, 0)))
    scaled = on_inputs * _scales(inputs @ on_inputs, train, most=recipe.num_directions)
    chosen = scaled[:, scaled.any(axis=0)]
    x = np.hstack([inputs * scales, inputs @ chosen])
    kernel, bias = train.task.fit_linear(x, train.labels, _as_evidence(train, recipe.repeat_credit), _RIDGE)

    # The member reads the inputs as they came, so it takes over what was done to them since.
    of_inputs, of_chosen = np.split(kernel, [len(scales)])
    kernel = scales[:, None] * of_inputs + chosen @ of_chosen
    bias = bias - means @ kernel
    start = {"center": center, "spread": spread, "linear": np.vstack([kernel, bias]).ravel()}
    return {name: value.astype(np.float32) for name, value in start.items()}


def fit_votes(outputs: np.ndarray, valid: Supervision, train_size: float) -> dict[str, float]:
    """Each expert's share of the prediction, from their outputs [N, experts, O] on the valid examples.

    They are the likeliest under a prior that is even, but favours the linear expert where `train_size`, the effective
    size of the train examples, is small.
    """
    prior = np.array([_FEW_LABELS / train_size if name == "linear" else 0 for name in EXPERTS]).clip(max=3)
    # A user's examples count for more than one, and for less than their number.
    evidence = valid.evidence()

    def cost(logits: np.ndarray) -> float:
        mixed = outputs.swapaxes(1, 2) @ scipy.special.softmax(logits)
        return evidence * valid.task.surprise(valid.labels, mixed, valid.weights) + np.sum((logits - prior) ** 2) / 4

    best = scipy.optimize.minimize(cost, prior, method="L-BFGS-B").x
    return dict(zip(EXPERTS, scipy.special.softmax(best).round(3).tolist(), strict=True))


def fit_level(outputs: np.ndarray, valid: Supervision) -> float:
    """The factor that makes the outputs, [N, 1], add up to the valid labels, as far as those can be trusted.

    Dropout and clipped gradients both leave a network's forecasts of a long tail too low. The factor stays near 1 where
    the gap could be luck, as when the valid users are few or one of them makes the gap.
    """
    forecast = valid.weights @ outputs[:, 0]
    gaps_of_users = np.bincount(valid.users, valid.weights * (valid.labels - outputs[:, 0])) / forecast
    trust = _LEVEL_DEVIATION**2 / (_LEVEL_DEVIATION**2 + np.sum(gaps_of_users**2))
    return round(float(1 + trust * gaps_of_users.sum()), 3)


def _scales(x: np.ndarray, train: Supervision, most: int | None = None) -> np.ndarray:
    """The factors that make each column's deviation its relevance, or 0 beyond the `most` relevant columns.

    Relevance is the size of the correlation with the label, as a vector of length 1.
    """
    deviations = x.std(axis=0) + 0.05
    targets = train.task.perfect_scores(train.labels)
    products = x.T @ (targets * train.weights[:, None]).astype(x.dtype)
    by_chance = np.outer(train.weights @ x, np.average(targets, axis=0, weights=train.weights))
    sizes = np.linalg.norm(products - by_chance, axis=1) / deviations
    if most is not None:
        sizes[np.argsort(-sizes, kind="stable")[most:]] = 0
    relevance = sizes / max(np.linalg.norm(sizes), 1e-30)
    return (relevance / deviations).astype(x.dtype)


def _as_evidence(train: Supervision, repeat_credit: float) -> np.ndarray:
    """The weights, scaled so that the examples count as their `evidence` does against the penalty."""
    # Where the commonest class was thinned and weighted, the others still count as they would have.
    is_uncommon = train.task.is_uncommon(train.labels)
    unthinned = train.weights[is_uncommon] if is_uncommon.any() else train.weights
    return train.weights * (train.evidence(repeat_credit) / len(train.weights) / unthinned.mean())
