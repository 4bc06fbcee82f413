"""Which task a column of labels poses: the one place where that is decided."""

import itertools
import logging

import numpy as np
import polars as pl

from jaxdomain.config.labels import LabelsConfig, TaskName
from jaxdomain.errors import InputError
from jaxdomain.tasks.ids import sign_of_ids
from jaxdomain.tasks.task import Task
from jaxdomain.tasks.values import plain_labels

logger = logging.getLogger(__name__)

MAX_INFERRED_CLASSES = 20


def fit_task(labels: pl.Series, is_train: np.ndarray, config: LabelsConfig, infers_totals: bool = True) -> Task:
    """The task that the config names or the labels show, fitted on the train examples. An error names their table.

    `infers_totals` is that of the run's recipe.
    """
    try:
        labels = plain_labels(labels)
        train = labels.filter(is_train)
        _check_train(train)
        task = Task.named(_choose_task(labels, train, config, infers_totals)).fit(labels, train)
        if config.positive is not None:
            task = task.scoring(config.positive)
    except InputError as error:
        raise InputError(f"{_source(config)}: {error}") from None
    logger.info("The task is %s. %s", task.task, task.describe())
    return task


def infer_task(labels: pl.Series, column: str = "label") -> TaskName:
    """Two values are binary. Text, or up to 20 whole numbers that repeat, is multiclass. The rest is regression.

    `fit_task` goes on to ask the train labels whether they are totals.
    Whole numbers are refused if they, or the name of their `column`, give a sign that they are ids.
    """
    labels = plain_labels(labels)
    num_values = labels.n_unique()
    if num_values <= 2:
        return "binary"
    if labels.dtype == pl.String:
        return "multiclass"
    if not labels.dtype.is_integer():
        return "regression"
    if num_values <= MAX_INFERRED_CLASSES and num_values < len(labels):
        return "multiclass"
    if sign := sign_of_ids(labels.to_numpy(), column):
        raise InputError(
            f"The labels are {num_values:,} different whole numbers, such as {labels[0]}, and may be ids: "
            f"{sign}. Set labels.task to multiclass if each names a class, or to regression if they are quantities."
        )
    return "regression"


def _choose_task(labels: pl.Series, train: pl.Series, config: LabelsConfig, infers_totals: bool) -> TaskName:
    if config.task is not None:
        return config.task
    is_added_up = config.rule is not None and config.rule.target in ("count", "sum")
    name = "regression" if is_added_up else infer_task(labels, config.label_column)
    are_quantities = name == "regression" or _are_small_counts(train)
    if not (infers_totals and are_quantities) or (labels < 0).any():
        return name
    return "total" if is_added_up or _has_long_tail(train) else name


def _are_small_counts(train: pl.Series) -> bool:
    """Whether whole numbers are ever rarer from 0 to 4, and trail off in one that is too rare to learn as a class."""
    if not train.dtype.is_integer():
        return False
    frequencies = [(train == count).sum() for count in range(5)]
    is_falling = all(more > fewer > 0 for more, fewer in itertools.pairwise(frequencies))
    return is_falling and (train == train.max()).sum() <= 3


def _has_long_tail(train: pl.Series) -> bool:
    """Whether quantities vary by more than their mean."""
    values = train.cast(pl.Float64).to_numpy()
    return bool(values.std() > values.mean())


def _check_train(train: pl.Series) -> None:
    if train.is_empty():
        raise InputError("There are no train examples. Give some examples the split 'train'.")
    if train.n_unique() == 1:
        raise InputError(
            f"Every train example has the label {train[0]!r}, and one class only leaves nothing to learn. "
            "Check the label column, or add train examples with other labels."
        )


def _source(config: LabelsConfig) -> str:
    if config.path:
        return f"{config.path}, column '{config.label_column}'"
    return f"The log's column '{config.label_column}'" if config.is_in_log else "The labels"
