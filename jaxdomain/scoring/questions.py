"""Scoring all questions of a run from Python."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import polars as pl

from jaxdomain.config.questions import UNNAMED
from jaxdomain.config.tables import Parsing
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import listing
from jaxdomain.scoring.one_table import Workloads, naming
from jaxdomain.scoring.products import Scores
from jaxdomain.scoring.request import Cutoff, Request
from jaxdomain.scoring.scorer import Scored, Scorer
from jaxdomain.scoring.workload import log_warnings

Model = TypeVar("Model")


class Questions(Mapping[str, Scorer]):
    """The models of a run with questions, by their names. `load` makes one of the run's folder.

    Its methods take the arguments of `Scorer`'s, and give each question's columns with its name: `score_churn`.
    """

    def __init__(self, scorers: Mapping[str, Scorer]) -> None:
        self._scorers = dict(scorers)

    def __getitem__(self, name: str) -> Scorer:
        return self._scorers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scorers)

    def __len__(self) -> int:
        return len(self._scorers)

    def __repr__(self) -> str:
        return f"Questions({', '.join(self)})"

    def only(self, *names: str) -> Self:
        """The questions of these names."""
        return type(self)(choose(self, names))

    def predict(
        self,
        events: Any,
        examples: Any = None,
        features: Any = None,
        *,
        cutoff: Cutoff = None,
        since: Cutoff = None,
        reasons: int = 0,
        parsing: Parsing | None = None,
        accept: Collection[str] = (),
    ) -> pl.DataFrame:
        """A row for each example, by default each user, with `score_NAME` for each question. The log is read once."""
        options = {"cutoff": cutoff, "since": since, "parsing": parsing, "accept": accept}
        return self.score(events, examples, features, reasons=reasons, **options).table

    def score(
        self, events: Any, examples: Any = None, features: Any = None, *, reasons: int = 0, **options: Any
    ) -> Scored:
        """What `predict` returns, and the drift report. It takes the same `options`."""
        table, drift = Workloads.read(self, Scores(reasons), Request(events, examples, features, **options)).run()
        log_warnings(drift)
        return Scored(table, drift)

    def score_one(
        self, events: Any, cutoff: Cutoff = None, features: Mapping[str, Any] | None = None, *, reasons: int = 0
    ) -> dict[str, Any]:
        """One user's `score_NAME` for each question, for a service. `features` holds those of all questions."""
        given = {name: scorer.saved.featurizer.given for name, scorer in self.items() if scorer.saved.featurizer}
        known = {feature for each in given.values() for feature in each}
        scores: dict[str, Any] = {}
        for name, scorer in self.items():
            # A key that no question knows stays, so that it is refused.
            own = features and {key: each for key, each in features.items() if key in given[name] or key not in known}
            with naming(name):
                row = scorer.score_one(events, cutoff, own, reasons=reasons)
            scores |= {f"{column}_{name}": value for column, value in row.items()}
        return scores


def choose(models: Mapping[str, Model], names: Sequence[str]) -> dict[str, Model]:
    """The models of the questions that the user has named, or with no name all."""
    if names and UNNAMED in models:
        raise InputError("This is a single model, not a run with questions. Leave --question out.")
    if unknown := [name for name in names if name not in models]:
        raise InputError(f"The run has no model for the question '{unknown[0]}'. It has {listing(models)}.")
    return {name: models[name] for name in names or models}
