"""Two classes, with one output: the chance of the second."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl
import scipy.special

from jaxdomain.errors import InputError
from jaxdomain.tasks.classification import Classification, check_class_numbers, fit_logistic
from jaxdomain.tasks.metrics import Metric, alert_recall, auc, brier, by_name, log_loss, pr_auc
from jaxdomain.tasks.task import Label
from jaxdomain.tasks.values import listed

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Shaped
    from torch import Tensor

RARE = 0.02
"""With fewer positives than this, AUC hardly tells a useful model from one that drowns them in false alarms."""


class Binary(Classification):
    """A label of two values. The positive one is the greater, unless `scoring` chooses the other."""

    metrics = by_name(auc, pr_auc, alert_recall, log_loss, brier)
    valid_metrics = by_name(auc, loss=log_loss)
    importance_metric = auc
    leak_metric = auc

    def fit(self, labels: pl.Series, train: pl.Series) -> Self:
        classes = labels.unique().sort()
        if len(classes) > 2:
            raise InputError(
                f"A binary task has two labels, but there are {len(classes)}: {listed(classes)}. "
                "Correct the labels, or set labels.task to multiclass or regression."
            )
        return super().fit(labels, train)

    def scoring(self, positive: str) -> Self:
        chosen = [each for each in self.classes if str(each) == positive] or self._alike(positive)
        if len(chosen) != 1:
            raise InputError(f"labels.positive is {positive!r}. Set it to one of the labels: {listed(self.classes)}.")
        return self if chosen[0] == self.positive else self.replace(classes=self.classes[::-1])

    def loss(self, logits: Float[Array, "*B 1"], labels: Shaped[Array, "*B"]) -> Float[Array, "*B"]:
        import optax

        return optax.sigmoid_binary_cross_entropy(logits[..., 0], labels)

    def torch_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        from torch.nn import functional

        return functional.binary_cross_entropy_with_logits(logits[..., 0], labels.float(), reduction="none")

    def link(self, logits: np.ndarray) -> np.ndarray:
        return scipy.special.expit(logits)

    def torch_link(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    @property
    def positive(self) -> Label:
        return self.classes[1]

    def describe(self) -> str:
        negative, positive = self.classes
        return (
            f"The classes are {negative!r} and {positive!r}; the score is the chance of {positive!r}. "
            "labels.positive chooses between them."
        )

    def leading_metric(self, labels: np.ndarray, weights: np.ndarray) -> Metric:
        return pr_auc if 0 < np.average(labels, weights=weights) < RARE else auc

    def check_scores(self, labels: np.ndarray, scores: np.ndarray, name: str) -> None:
        super().check_scores(labels, scores, name)
        check_class_numbers(labels, 2)

    def fit_linear(
        self, x: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        kernel, bias = fit_logistic(x, labels, weights, penalty, num_classes=2)
        return np.diff(kernel), np.diff(bias)  # the second class's logit over the first's

    def tree_scores(self, trees: Any, table: np.ndarray) -> Iterator[np.ndarray]:
        for chances in trees.staged_predict_proba(table):
            yield chances[:, 1:]
