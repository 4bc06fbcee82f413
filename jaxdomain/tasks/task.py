"""The interface of a task, from a column of labels to the loss, the scores and their metrics.

Three kinds of numbers pass through it. *Logits* are what a member of the head gives. The link makes them *outputs*:
probabilities or scaled values. *Scores* are outputs in the labels' own unit. All have `num_outputs` columns, O.

JAX, PyTorch and scikit-learn are imported only by the methods that need them, so that an export scores without JAX.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, get_args

import numpy as np
import polars as pl
import pydantic
from pydantic import StrictBool, StrictFloat, StrictInt, StrictStr

from jaxdomain.config.labels import TaskName
from jaxdomain.errors import InputError
from jaxdomain.record import Record
from jaxdomain.tasks.metrics import Metric

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Shaped
    from torch import Tensor

Label = StrictBool | StrictInt | StrictFloat | StrictStr
Outputs = TypeVar("Outputs", bound=Any)  # an array or a tensor


class Task(Record):
    """A kind of label, with what `fit` has learned of the labels. A model stores it as its `target`.

    The methods that have a body here suit a label that is one number.

    >>> labels = pl.Series(["stays", "leaves", "stays"])
    >>> task = Task.named("binary").fit(labels, train=labels)
    >>> task.classes, task.encode(labels).tolist(), task.link(np.zeros((1, 1))).tolist()
    (('leaves', 'stays'), [1, 0, 1], [[0.5]])
    """

    task: TaskName
    """Its name."""
    classes: tuple[Label, ...] = ()
    """The label that each class number stands for. A quantity has none."""
    mean: float = 0.0
    """With `std`, what turns outputs into scores."""
    std: float = 1.0

    needs_numbers: ClassVar[bool] = True
    """Whether the labels must be numbers. If not, they may be any names."""
    adds_up: ClassVar[bool] = False
    """Whether the scores are scaled on valid, so that their sum is that of the labels."""
    metrics: ClassVar[Mapping[str, Metric]]
    """Those of the report, by their names. The first is the main one."""
    valid_metrics: ClassVar[Mapping[str, Metric]]
    """Those that fine-tuning logs as `eval_NAME`."""
    stopping_metric: ClassVar[str]
    """The name of the valid metric that chooses the step to keep, and the trees to keep."""
    importance_metric: ClassVar[Metric]
    """The metric by which the report ranks the inputs."""
    leak_metric: ClassVar[Metric]
    """The metric by which the report judges each feature alone."""

    @staticmethod
    def named(name: str) -> Task:
        """The task of this name, not yet fitted. Its class is in the file of the same name."""
        if name not in get_args(TaskName):
            raise InputError(f"There is no task {name!r}. Use one of: {', '.join(get_args(TaskName))}.")
        module = importlib.import_module(f"jaxdomain.tasks.{name}")
        return getattr(module, name.capitalize())(task=name)

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _read_as_own_class(cls, keys: Any, validate: Callable[[Any], Self]) -> Task:
        if cls is Task and isinstance(keys, dict) and keys.get("task") in get_args(TaskName):
            return type(Task.named(keys["task"])).model_validate(keys)
        return validate(keys)

    # From labels to numbers.

    def fit(self, labels: pl.Series, train: pl.Series) -> Self:
        """Checks the `labels` of all examples, and learns how to encode them from those of the `train` examples."""
        raise NotImplementedError

    def scoring(self, positive: str) -> Self:
        """This task with its score made the chance of the label `positive`."""
        raise InputError(f"labels.positive chooses one of two classes, but the task is {self.task}. Remove the key.")

    def encode(self, labels: pl.Series) -> np.ndarray:
        """The labels as the loss takes them: class numbers in int32, or scaled values in float32."""
        raise NotImplementedError

    def truths(self, labels: pl.Series) -> np.ndarray:
        """The labels as the metrics take them: class numbers, or values in their own unit."""
        raise NotImplementedError

    def is_uncommon(self, labels: np.ndarray) -> np.ndarray:
        """Which of these encoded labels count towards what can be learned. Those of the commonest class do not."""
        return np.ones(len(labels), bool)

    # The loss and the link, each with its twin for the PyTorch export.

    def loss(self, logits: Float[Array, "*B O"], labels: Shaped[Array, "*B"]) -> Float[Array, "*B"]:
        """The loss of each prediction, for encoded labels."""
        raise NotImplementedError

    def torch_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The twin of `loss` in PyTorch."""
        raise NotImplementedError

    def link(self, logits: np.ndarray) -> np.ndarray:
        """The outputs that these logits stand for, both [..., O]."""
        raise NotImplementedError

    def torch_link(self, logits: Tensor) -> Tensor:
        """The twin of `link` in PyTorch."""
        raise NotImplementedError

    # From outputs to the columns of a table.

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def score_columns(self) -> list[str]:
        """The name of each output's column in a table of scores."""
        return ["score"]

    @property
    def positive(self) -> Label | None:
        """The label whose chance the score is, if there is one such label."""
        return None

    def describe(self) -> str:
        """A sentence that tells the user what the scores mean."""
        raise NotImplementedError

    def rescale(self, outputs: Outputs) -> Outputs:
        """The scores for these outputs. Probabilities stay as they are."""
        return outputs * self.std + self.mean

    def columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """The columns that users get for outputs of [N, O]."""
        scores = self.rescale(np.asarray(outputs, np.float64))
        return dict(zip(self.score_columns, scores.T, strict=True))

    def decode(self, outputs: np.ndarray) -> pl.DataFrame:
        """The `columns` as a table."""
        return pl.DataFrame(self.columns(outputs))

    # Judging scores.

    @property
    def main_metric(self) -> Metric:
        return next(iter(self.metrics.values()))

    def leading_metric(self, labels: np.ndarray, weights: np.ndarray) -> Metric:
        """The metric that a report on these examples leads with."""
        return self.main_metric

    def measure(self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> dict[str, float]:
        """The value of each of the `metrics`, by its name."""
        return {name: float(metric(labels, scores, weights)) for name, metric in self.metrics.items()}

    def check_scores(self, labels: np.ndarray, scores: np.ndarray, name: str) -> None:
        """Refuses a caller's labels and scores, [N, O], if the metrics would misread them."""
        if scores.shape[1] != 1:
            raise InputError(f"`{name}` has {scores.shape[1]} columns. Give it one column (of two, that of label 1).")

    def perfect_scores(self, labels: np.ndarray) -> np.ndarray:
        """The scores of a model that is always right, [N, O]."""
        return labels[:, None]

    def observed(self, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """What each example's greatest score should be on average, if the model is calibrated."""
        return labels

    def mean_label(self, labels: np.ndarray, weights: np.ndarray) -> float | None:
        """The weighted mean of the labels, or None if that means nothing."""
        return float(np.average(labels, weights=weights))

    def without_long_tail(self, labels: np.ndarray) -> np.ndarray:
        """The labels in a form that a few bins of a feature can follow."""
        return labels

    # The models that are fitted without gradient steps: the head's linear start, its votes, and the report's trees.

    def fit_linear(
        self, x: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The kernel, [F, O], and the bias, [O], of a linear model from `x` to logits, with an L2 `penalty`."""
        raise NotImplementedError

    def surprise(self, labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> float:
        """The mean negative log-likelihood of encoded labels under these outputs, up to a constant."""
        raise NotImplementedError

    def trees(self, **settings: Any) -> Any:
        """scikit-learn's gradient boosting with this task's objective, not yet fitted."""
        raise NotImplementedError

    def tree_scores(self, trees: Any, table: np.ndarray) -> Iterator[np.ndarray]:
        """The scores of fitted `trees` after each round, [N, O]."""
        raise NotImplementedError

    def is_learnable(self, labels: np.ndarray, train: np.ndarray) -> np.ndarray:
        """Which of these labels the trees could predict after learning from the labels `train`."""
        return np.ones(len(labels), bool)
