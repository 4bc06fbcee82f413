"""What an evaluation needs to know about a finished run."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.config.labels import TaskName


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evidence:
    """Plain data about one run. Arrays have a row for each of its N examples, of every split."""

    task: TaskName
    classes: Sequence[Any] = ()
    """What each class number stands for."""
    labels: np.ndarray
    """Class numbers, or values in the label's units."""
    outputs: np.ndarray
    """[N, K]: probabilities, with K = 1 for a binary task, or values. NaN for train examples."""
    outputs_without_transformer: np.ndarray | None = None
    """Like `outputs`, from the same head trained on the features alone."""
    splits: np.ndarray
    """`train`, `valid` or `test`. There may be no test examples."""
    groups: np.ndarray
    """A number for each example's user."""
    weights: np.ndarray
    cutoffs: np.ndarray
    """datetime64; NaT if there is none."""
    history_lengths: np.ndarray
    """The number of events before the cutoff."""
    features: pl.DataFrame
    """The model's features, given and derived, as raw float or String columns."""
    tree_features: pl.DataFrame = dataclasses.field(default_factory=pl.DataFrame)
    """More such columns that only the trees get, in place of the events that the Transformer reads."""
    history: Sequence[Mapping[str, Any]] = ()
    """The records of log.jsonl."""
    facts: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    """Sections of facts to show, each by its heading."""
    cases: Sequence[Mapping[str, Any]] = ()
    """A few examples, each with its score, its label, its reasons and the times of its events."""
    warnings: Sequence[str] = ()
    synthetic: bool = False
    title: str = "Evaluation"

    sample: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    """The valid examples on which importance is measured."""
    fields: Sequence[str] = ()
    outputs_with_field_shuffled: Callable[[str], np.ndarray] | None = None
    """The outputs for `sample` with one field's values shuffled."""
    outputs_with_features_shuffled: Callable[[Sequence[str]], np.ndarray] | None = None
    """The outputs for `sample` with some features shuffled between its examples."""
