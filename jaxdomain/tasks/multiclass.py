"""Several classes, with an output for each: its chance."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.special

from jaxdomain.errors import InputError
from jaxdomain.tasks.classification import Classification, check_class_numbers, fit_logistic
from jaxdomain.tasks.metrics import accuracy, by_name, f1, log_loss, r2
from jaxdomain.tasks.values import listed

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Shaped
    from torch import Tensor


class Multiclass(Classification):
    """A label that is one of several classes, which are numbered in sort order."""

    metrics = by_name(accuracy, f1, log_loss)
    valid_metrics = by_name(accuracy, loss=log_loss)
    importance_metric = log_loss  # accuracy moves in steps too coarse to rank inputs by
    leak_metric = r2

    def loss(self, logits: Float[Array, "*B O"], labels: Shaped[Array, "*B"]) -> Float[Array, "*B"]:
        import optax

        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    def torch_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        from torch.nn import functional

        return functional.cross_entropy(logits.movedim(-1, 1), labels.long(), reduction="none")

    def link(self, logits: np.ndarray) -> np.ndarray:
        return scipy.special.softmax(logits, axis=-1)

    def torch_link(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)

    @property
    def num_outputs(self) -> int:
        return len(self.classes)

    @property
    def score_columns(self) -> list[str]:
        return [f"score_{label}" for label in self.classes]

    def describe(self) -> str:
        return f"The {len(self.classes)} classes are {listed(self.classes, most=20)}."

    def columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """The likeliest class as `prediction` and its chance as `score`, and then the chance of each class."""
        outputs = np.asarray(outputs, np.float64)
        likeliest = np.array(self.classes)[outputs.argmax(axis=1)]
        return {"prediction": likeliest, "score": outputs.max(axis=1)} | super().columns(outputs)

    def check_scores(self, labels: np.ndarray, scores: np.ndarray, name: str) -> None:
        if scores.shape[1] == 1:
            raise InputError(f"`{name}` has one column. Give it a column for each class.")
        check_class_numbers(labels, scores.shape[1])

    def perfect_scores(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, None] == np.arange(self.num_outputs)

    def observed(self, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return scores.argmax(axis=1) == labels

    def mean_label(self, labels: np.ndarray, weights: np.ndarray) -> None:
        return None

    def fit_linear(
        self, x: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        return fit_logistic(x, labels, weights, penalty, self.num_outputs)

    def tree_scores(self, trees: Any, table: np.ndarray) -> Iterator[np.ndarray]:
        for chances in trees.staged_predict_proba(table):
            scores = np.zeros((len(table), self.num_outputs))
            scores[:, trees.classes_.astype(int)] = chances
            yield scores
