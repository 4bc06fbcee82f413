"""What a head over anchors fits without gradient steps: its linear member first, and the members' votes last."""

import warnings

import numpy as np
import scipy.optimize
import scipy.special

from jaxdomain.config.labels import TaskName
from jaxdomain.config.presets import EXPERTS, MAX_DEVIATION
from jaxdomain.tasks.metrics import log_loss, rmse

_RIDGE = 3.0
_NOISE = 0.2  # the variance of a class's indicator, which puts a regression's ridge on the same scale
_FEW_LABELS = 500


def effective_size(users: np.ndarray) -> float:
    """How many independent examples those of these users are worth. One user's are alike, but not all the same."""
    return max(len(np.unique(users)), min(len(users), 200), len(users) / 50)


def fit_start(
    embeddings: np.ndarray,
    numeric: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    size: float,
    task: TaskName,
    num_outputs: int,
) -> dict[str, np.ndarray]:
    """The head's weights that standardise the embedding, and those of a ridge regression on it and the features.

    An input's prior grows with its correlation with the label, and all together have unit variance. So 200 labels pick
    the few directions that pre-training and the summaries have prepared, instead of fitting the noise in hundreds.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge

    center, spread = embeddings.mean(axis=0), np.sqrt(embeddings.var(axis=0) + 1e-3)
    x = np.hstack([((embeddings - center) / spread).clip(-MAX_DEVIATION, MAX_DEVIATION), np.nan_to_num(numeric)])
    means, deviations = x.mean(axis=0), x.std(axis=0) + 0.05
    x = (x - means) / deviations
    targets = labels[:, None] == np.arange(num_outputs) if task == "multiclass" else labels[:, None]
    relevance = np.linalg.norm(
        x.T @ (targets * weights[:, None]).astype(x.dtype) - np.outer(weights @ x, np.average(targets, 0, weights)),
        axis=1,
    )
    relevance = (relevance / max(np.linalg.norm(relevance), 1e-30)).astype(x.dtype)

    kernel, bias = np.zeros((x.shape[1], num_outputs)), np.zeros(num_outputs)
    # Where the commonest class was thinned and weighted, the others still count as they would have.
    others = np.ones(len(labels), bool) if task == "regression" else labels != np.bincount(labels).argmax()
    weights = weights * (size / len(weights) / (weights[others] if others.any() else weights).mean())
    if task == "regression":
        model = Ridge(_RIDGE / _NOISE).fit(x * relevance, labels, weights)
        kernel[:, 0], bias[0] = model.coef_, model.intercept_
    elif len(classes := np.unique(labels)) > 1:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # stopping early only shrinks
            # The penalty goes into the weights, since scikit-learn 1.10 renames its own argument.
            model = LogisticRegression().fit(x * relevance, labels, weights / _RIDGE)
        columns = slice(None) if task == "binary" else classes[-len(model.coef_) :]
        kernel[:, columns], bias[columns] = model.coef_.T, model.intercept_
    if task != "regression":  # a class that the sample lacks is as rare as one example in it
        absent = ~np.isin(np.arange(max(num_outputs, 2)), labels)
        bias -= np.log(len(labels) + 1) * (absent if task == "multiclass" else int(absent[1]) - int(absent[0]))
    kernel *= (relevance / deviations)[:, None]
    start = {"center": center, "spread": spread, "linear": np.vstack([kernel, bias - means @ kernel]).ravel()}
    return {name: value.astype(np.float32) for name, value in start.items()}


def fit_votes(
    outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray, task: TaskName, train_size: float, size: float
) -> dict[str, float]:
    """Each expert's share of the prediction, from their outputs [N, experts, O] on the valid examples.

    They are the likeliest under a prior that is even, but favours the linear expert where labels are few.
    """
    prior = np.array([_FEW_LABELS / train_size if name == "linear" else 0 for name in EXPERTS]).clip(max=3)
    evidence = np.sqrt(len(labels) * size)  # between a user's examples all saying the same, and each its own

    def cost(logits: np.ndarray) -> float:
        mixed = outputs.swapaxes(1, 2) @ scipy.special.softmax(logits)
        loss = np.log(rmse(labels, mixed, weights) + 1e-9) if task == "regression" else log_loss(labels, mixed, weights)
        return evidence * float(loss) + np.sum((logits - prior) ** 2) / 4

    votes = scipy.special.softmax(scipy.optimize.minimize(cost, prior, method="L-BFGS-B").x)
    return dict(zip(EXPERTS, votes.round(3).tolist(), strict=True))
