"""How well each feature predicts the label alone, which finds leaks and the features that are worth shuffling."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdomain.evaluation.binning import MISSING, Binned
from jaxdomain.evaluation.evidence import ScoredExamples
from jaxdomain.tasks.metrics import Metric, auc, r2

MAX_EXAMPLES = 5000
LEAK_FROM = {auc: 0.95, r2: 0.9}
"""The value of each `Task.leak_metric` from which a feature nearly gives the label away."""


class SingleFeatures:
    """Predicts the label from one binned column at a time, by the mean label of each bin in training."""

    def __init__(self, examples: ScoredExamples, binned: Binned) -> None:
        self.task = examples.task
        self.binned = binned
        self.labels = self.task.without_long_tail(examples.labels)
        self.weights = examples.weights
        self.train = np.flatnonzero(examples.counted("train"))
        self.train_sample = _sample(self.train)
        self.valid_sample = _sample(np.flatnonzero(examples.counted("valid")))
        # Of a train example's perfect scores at most one is not zero, so many classes cost no more than one.
        perfect = self.task.perfect_scores(self.labels[self.train])
        self._outputs = perfect.argmax(axis=1)
        self._weighted_values = self.weights[self.train] * perfect.max(axis=1)

    def leaks(self) -> list[dict[str, Any]]:
        """The features that nearly give the label away, in train and in valid, from the strongest."""
        metric = self.task.leak_metric
        found: dict[str, float] = {}
        for column, feature in enumerate(self.binned.names):
            value = self._measure(metric, column, self.valid_sample)
            if value >= LEAK_FROM[metric] and self._measure(metric, column, self.train_sample) >= LEAK_FROM[metric]:
                found[feature] = max(value, found.get(feature, 0.0))
        strongest_first = sorted(found, key=lambda feature: -found[feature])
        return [{"feature": feature, metric.name: found[feature]} for feature in strongest_first]

    def most_promising(self, features: Sequence[str], count: int) -> list[str]:
        """Picks strong features in turn, discounting each by its squared correlation with the nearest one picked."""
        if len(features) <= count:
            return list(features)
        columns = np.flatnonzero(np.isin(self.binned.names, features))
        names = np.array(self.binned.names, object)[columns]
        explained = [self._measure(r2, column, self.valid_sample) for column in columns.tolist()]
        strengths = np.maximum(np.nan_to_num(explained), 1e-6)
        codes = self.binned.codes[self.train_sample][:, columns].astype(np.float32)
        codes -= codes.mean(axis=0)
        codes /= np.maximum(np.linalg.norm(codes, axis=0), 1e-9)

        novelty = np.ones(len(names))
        picked: list[str] = []
        for _ in range(min(count, len(set(names)))):
            best = int(np.argmax(strengths * novelty))
            picked.append(names[best])
            correlations = codes[:, best] @ codes
            novelty = np.minimum(novelty, np.maximum(1 - correlations**2, 0))
            novelty[names == names[best]] = -1
        return picked

    def _measure(self, metric: Metric, column: int, rows: np.ndarray) -> float:
        scores = self._scores_of_bins(column)[self.binned.codes[rows, column]]
        return float(metric(self.labels[rows], scores, self.weights[rows]))

    def _scores_of_bins(self, column: int) -> np.ndarray:
        """[bins, O]: the mean label, or the shares of the classes, of each bin's train examples."""
        num_bins, num_outputs = MISSING + 1, self.task.num_outputs
        bins = self.binned.codes[self.train, column].astype(int)
        weights = self.weights[self.train]
        counts = np.bincount(bins, weights, num_bins)[:, None]
        cells = bins * num_outputs + self._outputs
        sums = np.bincount(cells, self._weighted_values, num_bins * num_outputs).reshape(num_bins, num_outputs)
        prior = 0.1 * weights.mean()  # an empty bin gets the overall mean
        return (sums + prior * sums.sum(axis=0) / counts.sum()) / (counts + prior)


def _sample(rows: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)[:MAX_EXAMPLES]
