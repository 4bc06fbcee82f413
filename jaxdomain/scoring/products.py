"""What scoring makes of examples: the base class, and the scores and embeddings."""

import abc
import dataclasses
import numbers
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from jaxdomain.drift.inspection import needs_cutoffs
from jaxdomain.errors import InputError
from jaxdomain.labels import NO_CUTOFF, Examples
from jaxdomain.saved import SavedModel
from jaxdomain.scoring.predictor import Predictor
from jaxdomain.scoring.reasons import explain, reason_columns
from jaxdomain.scoring.request import Request
from jaxdomain.tables import EventLog

MAX_REASONS = 100


class Results(NamedTuple):
    """What was made of some examples, in their order."""

    table: pl.DataFrame
    """Their keys and the product's columns."""
    features: pl.DataFrame | None = None
    """Their raw features, if the product used any."""
    scores: np.ndarray | None = None
    """float [N, O], on the labels' scale, if the product has any."""
    owners: np.ndarray | None = None
    """The example of each row of the table, unless every example has the same number of rows."""

    def examples_of_rows(self, num_examples: int) -> np.ndarray:
        """The example of each row of the table."""
        if self.owners is not None:
            return self.owners
        return np.repeat(np.arange(num_examples), len(self.table) // num_examples)


class Product(abc.ABC):
    """Something that a model can say of examples, such as their scores. Its `repr` tells it from any other."""

    is_for_a_task = False
    """Whether it comes from fine-tuning, and so holds only for users like those of the labels."""

    def check_model(self, saved: SavedModel) -> None:  # noqa: B027 (any model will do)
        """Refuses a model that cannot make it."""

    def read(self, predictor: Predictor, request: Request) -> tuple[EventLog, Examples]:
        """Reads the log and the examples, and refuses examples of which it cannot be made."""
        return request.read(predictor, {})

    def suited_to(self, predictor: Predictor, log: EventLog) -> Self:
        """With what it must know of the whole log, such as the type of a column."""
        return self

    @abc.abstractmethod
    def make(self, predictor: Predictor, partition: EventLog, examples: Examples) -> Results:
        """Makes it for the examples of a log that has one shard."""


@dataclasses.dataclass(frozen=True)
class Embeddings(Product):
    """What the Transformer makes of each example's history."""

    def make(self, predictor: Predictor, partition: EventLog, examples: Examples) -> Results:
        return Results(examples.keys.with_columns(embedding=predictor.embed_examples(partition, examples)))


@dataclasses.dataclass(frozen=True)
class Scores(Product):
    """A fine-tuned model's score for each example, with so many `reasons`."""

    reasons: int = 0

    is_for_a_task = True

    def __post_init__(self) -> None:
        if not isinstance(self.reasons, numbers.Integral) or not 0 <= self.reasons <= MAX_REASONS:
            raise InputError(f"reasons is {self.reasons!r}. Ask for 0 to {MAX_REASONS}.")

    def check_model(self, saved: SavedModel) -> None:
        if saved.featurizer is None:
            raise InputError("This model is only pre-trained, so it has no scores. Use `embed`, or the run's `model`.")

    def read(self, predictor: Predictor, request: Request) -> tuple[EventLog, Examples]:
        saved = predictor.saved
        assert saved.featurizer is not None
        log, examples = request.read(predictor, saved.featurizer.given)
        if examples.cutoffs[0] == NO_CUTOFF and needs_cutoffs(saved):
            raise InputError(
                "The model was trained with cutoffs, and there are none here, so every user would look active a moment "
                f"ago. Give --cutoff (in Python, cutoff=), or examples with the column '{saved.config.labels.cutoff}'."
            )
        return log, examples

    def make(self, predictor: Predictor, partition: EventLog, examples: Examples) -> Results:
        featurizer, task = predictor.saved.featurizer, predictor.saved.config.target
        assert featurizer is not None and task is not None
        features = featurizer.compute(partition, examples)
        outputs = predictor.predict_partition(partition, examples, featurizer.encode(features))
        table = examples.keys.hstack(task.decode(outputs))
        if self.reasons:
            reasons = explain(predictor, partition, examples, self.reasons)
            table = table.hstack(reason_columns(reasons, self.reasons))
        return Results(table, features, task.rescale(outputs))


def beside(keys: pl.DataFrame, columns: pl.DataFrame) -> pl.DataFrame:
    """The keys, whose names are the user's, and then columns whose names are ours."""
    if taken := set(columns.columns) & set(keys.columns):
        raise InputError(f"A column of the log is called '{taken.pop()}', as a column of the results is. Rename it.")
    return keys.hstack(columns)
