"""The opponent: gradient-boosted trees on the model's features and the newest events, with its weights and split."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from jaxdomain.evaluation.binning import MISSING, NUM_BINS, Binned
from jaxdomain.evaluation.evidence import ScoredExamples

LEARNING_RATE = 0.08
MAX_ROUNDS = 600
PATIENCE = 20
LARGE_TABLE = 10_000_000  # train examples times columns, which is what a round costs


class Boosting(NamedTuple):
    """The settings of one model of trees."""

    leaves: int
    min_leaf_examples: int
    speed: float
    """It takes this many times fewer and longer steps."""


class Baseline(NamedTuple):
    """The trees' scores, NaN for train examples, and the sizes of the models whose mean they are."""

    scores: np.ndarray
    models: list[dict[str, Any]]


def fit_baseline(examples: ScoredExamples, binned: Binned) -> Baseline:
    """Boosts small and large trees, each until the valid loss stops falling, and keeps the best of them or their mean.

    With nothing to learn from, it predicts the mean label.
    """
    task, labels = examples.task, examples.labels
    train = examples.counted("train")
    valid = examples.counted("valid") & task.is_learnable(labels, labels[train])
    if not binned.names or not np.ptp(labels[train].astype(float)) or not valid.any():
        return Baseline(constant_scores(examples, train), [])

    plans = plan_boosting(int(train.sum()), len(binned.names), task.num_outputs)
    fits = [_boost(examples, binned, valid, plan) for plan in plans]
    mean = Baseline(np.mean([fit.scores for fit in fits], axis=0), [model for fit in fits for model in fit.models])

    def valid_loss(fit: Baseline) -> float:
        loss = task.valid_metrics[task.stopping_metric]
        return float(loss(labels[valid], fit.scores[valid], examples.weights[valid]))

    return min([mean, *fits], key=valid_loss)


def plan_boosting(num_examples: int, num_columns: int, num_outputs: int) -> list[Boosting]:
    """The models to try on a train table of this size: small trees and large ones, or on a large table only large."""
    size = num_examples * num_columns / LARGE_TABLE
    # A round costs more with more cells, and grows a tree per class.
    speed = float(min(4, np.sqrt(num_outputs) * np.clip(np.sqrt(size), 1, 1.5)))
    growth = np.clip(np.sqrt(num_examples / 25_000), 1, 16)

    def scaled(leaves: int, min_leaf_examples: int) -> Boosting:
        for_few_examples = max(2, num_examples * min_leaf_examples // 2000)
        return Boosting(int(leaves * growth), min(min_leaf_examples, for_few_examples), speed)

    small = scaled(leaves=6, min_leaf_examples=100)
    large = scaled(leaves=16, min_leaf_examples=30)
    return [large] if size > 1 else [small, large]


def constant_scores(examples: ScoredExamples, rows: np.ndarray) -> np.ndarray:
    """For every example, the mean label of these rows, or their shares of the classes."""
    perfect = examples.task.perfect_scores(examples.labels[rows])
    mean = np.average(perfect.astype(float), axis=0, weights=examples.weights[rows])
    return np.tile(mean, (len(examples.labels), 1))


def _boost(examples: ScoredExamples, binned: Binned, valid: np.ndarray, plan: Boosting) -> Baseline:
    from threadpoolctl import threadpool_limits

    table = np.where(binned.codes == MISSING, np.nan, binned.codes.astype(np.float32))
    trees = examples.task.trees(
        learning_rate=LEARNING_RATE * plan.speed,
        max_iter=int(MAX_ROUNDS / plan.speed),
        max_leaf_nodes=plan.leaves,
        min_samples_leaf=plan.min_leaf_examples,
        l2_regularization=10.0,
        max_features=0.3 if table.shape[1] > 20 else 0.9,
        max_bins=NUM_BINS,
        categorical_features=binned.categorical if any(binned.categorical) else None,
        early_stopping=True,
        n_iter_no_change=round(PATIENCE / plan.speed),
        tol=0.0,  # an absolute tolerance would stop at once on labels in small units
        random_state=0,
    )
    train = examples.counted("train")
    held_out = examples.splits != "train"
    weights = examples.weights / examples.weights[train].mean()  # the L2 penalty assumes weights near 1
    scores = np.full(examples.scores.shape, np.nan)
    # On a small table, threads spend more time waiting for each other than they save.
    with threadpool_limits(1 if table.size < 50_000_000 else None, user_api="openmp"):
        trees.fit(
            table[train],
            examples.labels[train],
            weights[train],
            X_val=table[valid],
            y_val=examples.labels[valid],
            sample_weight_val=weights[valid],
        )
        rounds = max(1, int(np.argmax(trees.validation_score_)))  # the first score is from before any tree
        by_round = examples.task.tree_scores(trees, table[held_out])
        scores[held_out] = next(itertools.islice(by_round, rounds - 1, None))
    return Baseline(scores, [{"leaves": plan.leaves, "min_leaf_examples": plan.min_leaf_examples, "rounds": rounds}])
