"""What an evaluation is given: the scored examples, what the model is set against, and what to tell of the run."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import polars as pl

from jaxdomain.drift.monitoring import as_times
from jaxdomain.labels import Examples
from jaxdomain.tasks import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoredExamples:
    """N labelled examples of any split, with the model's scores. Each array has a row for each."""

    task: Task
    labels: np.ndarray
    """Class numbers, or values in the labels' unit."""
    scores: np.ndarray
    """[N, O]: probabilities, or values in the labels' unit. NaN for train examples."""
    splits: np.ndarray
    """`train`, `valid` or `test`."""
    users: np.ndarray
    """A number for each example's user."""
    weights: np.ndarray
    cutoffs: np.ndarray
    """datetime64; NaT if there is none."""
    history_lengths: np.ndarray
    """The number of events before the cutoff."""
    segments: pl.DataFrame = dataclasses.field(default_factory=pl.DataFrame)
    """A column of text for each way in which the user wants them divided."""

    @classmethod
    def of(cls, task: Task, examples: Examples, scores: np.ndarray, history_lengths: np.ndarray) -> Self:
        assert examples.labels is not None
        return cls(
            task=task,
            labels=task.truths(examples.labels),
            scores=scores,
            splits=examples.splits,
            users=examples.groups,
            weights=examples.weights,
            cutoffs=as_times(examples.cutoffs),
            history_lengths=history_lengths,
            segments=examples.segments,
        )

    def counted(self, split: str) -> np.ndarray:
        """Which examples are in this split and have a weight."""
        return (self.splits == split) & (self.weights > 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rivals:
    """What a model is set against: the trees' inputs, and the scores of its head alone. A row is an example."""

    features: pl.DataFrame
    """The model's features, given and derived, as raw float or String columns."""
    tree_features: pl.DataFrame = dataclasses.field(default_factory=pl.DataFrame)
    """More such columns that only the trees get, in place of the events that the Transformer reads."""
    without_transformer: np.ndarray | None = None
    """[N, O]: the scores of the same head, trained on the features alone."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunDescription:
    """What a report shows of a run without measuring it."""

    title: str = "Evaluation"
    question: str | None = None
    """What the model was asked, as a sentence."""
    synthetic: bool = False
    """Whether the data is made up."""
    facts: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    """Sections of facts, each by its heading."""
    warnings: Sequence[str] = ()
    cases: Sequence[Mapping[str, Any]] = ()
    """A few examples, each with its score, its label, its reasons and the times of its events."""
    history: Sequence[Mapping[str, Any]] = ()
    """The records of log.jsonl."""
