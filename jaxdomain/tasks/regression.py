"""A quantity, learned by its squared error."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.tasks.metrics import by_name, mae, r2, rmse
from jaxdomain.tasks.task import Task
from jaxdomain.tasks.values import plain_labels

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Shaped
    from torch import Tensor

_CLASS_VARIANCE = 0.2  # that of a class's indicator, which puts a regression's penalty on the same scale


class Regression(Task):
    """A label that is any number. It is standardised by the mean and the deviation of the train labels."""

    metrics = by_name(rmse, mae, r2)
    valid_metrics = by_name(rmse)
    stopping_metric = "rmse"
    importance_metric = rmse
    leak_metric = r2

    def fit(self, labels: pl.Series, train: pl.Series) -> Self:
        values = self.truths(train)
        return self.replace(mean=float(values.mean()), std=float(values.std()))

    def encode(self, labels: pl.Series) -> np.ndarray:
        return ((self.truths(labels) - self.mean) / self.std).astype(np.float32)

    def truths(self, labels: pl.Series) -> np.ndarray:
        labels = plain_labels(labels)
        if labels.dtype == pl.String:
            words = labels.filter(labels.cast(pl.Float64, strict=False).is_null())
            example = words[0] if len(words) else labels[0]
            raise InputError(
                f"Regression needs numbers, but the labels are text, such as {example!r}. "
                "Make them numbers, or set labels.task to binary or multiclass."
            )
        return labels.cast(pl.Float64).to_numpy()

    def loss(self, logits: Float[Array, "*B 1"], labels: Shaped[Array, "*B"]) -> Float[Array, "*B"]:
        import optax

        return optax.squared_error(logits[..., 0], labels)

    def torch_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        from torch.nn import functional

        return functional.mse_loss(logits[..., 0], labels.float(), reduction="none")

    def link(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def torch_link(self, logits: Tensor) -> Tensor:
        return logits

    def describe(self) -> str:
        return "The labels are quantities, and the score is in their unit."

    def without_long_tail(self, labels: np.ndarray) -> np.ndarray:
        """Their ranks, between 0 and 1."""
        return np.searchsorted(np.sort(labels), labels) / len(labels)

    def fit_linear(
        self, x: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        from sklearn.linear_model import Ridge

        model = Ridge(penalty / _CLASS_VARIANCE).fit(x, labels, weights)
        return model.coef_[:, None].astype(float), np.array([model.intercept_], float)

    def surprise(self, labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> float:
        """That of normal errors, with the deviation that fits them best."""
        return float(np.log(rmse(labels, outputs, weights) + 1e-9))

    def trees(self, **settings: Any) -> Any:
        from sklearn.ensemble import HistGradientBoostingRegressor

        return HistGradientBoostingRegressor(**settings)

    def tree_scores(self, trees: Any, table: np.ndarray) -> Iterator[np.ndarray]:
        for values in trees.staged_predict(table):
            yield values[:, None]
