"""What the binary and the multiclass task share: labels that are classes."""

import warnings
from typing import Any, Self

import numpy as np
import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.ingest.names import fold
from jaxdomain.ingest.values import TRUTHS
from jaxdomain.tasks.metrics import log_loss
from jaxdomain.tasks.task import Label, Task
from jaxdomain.tasks.values import listed, plain_labels


class Classification(Task):
    """A task whose labels are encoded as their places among the `classes`, and whose outputs are probabilities."""

    needs_numbers = False
    stopping_metric = "loss"  # AUC and accuracy are noisier, and blind to calibration

    def fit(self, labels: pl.Series, train: pl.Series) -> Self:
        classes = labels.unique().sort()
        absent = classes.filter(~classes.is_in(train.implode()))
        if len(absent):
            raise InputError(
                f"No train example has the label {listed(absent)}, so it cannot be learned. Move such examples to "
                "train or merge rare classes; if the labels are quantities, set labels.task to regression or total."
            )
        return self.replace(classes=tuple(classes))

    def encode(self, labels: pl.Series) -> np.ndarray:
        labels = plain_labels(labels)
        known = {label: number for number, label in enumerate(self.classes)}
        numbers = [known[label] if label in known else self._number_of_alike(label) for label in labels.unique().sort()]
        return np.array(numbers, np.int32)[labels.rank("dense").to_numpy() - 1]

    def truths(self, labels: pl.Series) -> np.ndarray:
        return self.encode(labels).astype(float)

    def is_uncommon(self, labels: np.ndarray) -> np.ndarray:
        return labels != np.bincount(labels).argmax()

    def surprise(self, labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> float:
        return float(log_loss(labels, outputs, weights))

    def trees(self, **settings: Any) -> Any:
        from sklearn.ensemble import HistGradientBoostingClassifier

        return HistGradientBoostingClassifier(**settings)

    def is_learnable(self, labels: np.ndarray, train: np.ndarray) -> np.ndarray:
        return np.isin(labels, train)

    def _alike(self, label: Label) -> list[Label]:
        """The classes that are this label but for case, spaces and the words for yes and no, which YAML confuses."""
        return [each for each in self.classes if _meaning(each) == _meaning(label)]

    def _number_of_alike(self, label: Label) -> int:
        alike = self._alike(label)
        if len(alike) != 1:
            raise InputError(
                f"The label {label!r} is not one of the model's classes: {listed(self.classes)}. "
                "Correct it, or fine-tune again with examples of it."
            )
        return self.classes.index(alike[0])


def check_class_numbers(labels: np.ndarray, num_classes: int) -> None:
    unknown = labels[~np.isin(labels, np.arange(num_classes))]
    if len(unknown):
        raise InputError(f"The label {unknown[0]} is no class number. Number the classes from 0 to {num_classes - 1}.")


def fit_logistic(
    x: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: float, num_classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """The kernel and the bias of a logistic regression, with a column for each class."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    kernel = np.zeros((x.shape[1], num_classes))
    bias = np.zeros(num_classes)
    present = np.unique(labels).astype(int)
    if len(present) > 1:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # stopping early only shrinks
            # The penalty goes into the weights, since scikit-learn 1.10 renames its own argument.
            model = LogisticRegression().fit(x, labels, weights / penalty)
        fitted = present[-len(model.coef_) :]  # of two classes, only the second gets weights
        kernel[:, fitted] = model.coef_.T
        bias[fitted] = model.intercept_
    # A class that these examples lack is as rare as one example among them.
    bias[~np.isin(np.arange(num_classes), present)] -= np.log(len(labels) + 1)
    return kernel, bias


def _meaning(label: Label) -> bool | str:
    word = fold(str(label))
    return TRUTHS.get(word, word)
