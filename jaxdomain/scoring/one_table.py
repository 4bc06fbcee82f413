"""The work of all questions of a run on one log, which gives one table. A single model is the case of one."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Self

import polars as pl

from jaxdomain.config.questions import UNNAMED
from jaxdomain.drift.inspection import RefusedInputError, Report
from jaxdomain.errors import InputError
from jaxdomain.labels import subject_of
from jaxdomain.scoring.predictor import Predictor
from jaxdomain.scoring.products import Product, beside
from jaxdomain.scoring.request import Request
from jaxdomain.scoring.workload import Workload

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Workloads:
    """A workload for each question, by its name. All have the same log, and examples with the same keys."""

    each: Mapping[str, Workload]

    @classmethod
    def read(cls, predictors: Mapping[str, Predictor], product: Product, request: Request) -> Self:
        """Reads the log once, and checks it for each question's model."""
        predictors = _of_one_subject(predictors, request)
        each: dict[str, Workload] = {}
        for name, predictor in predictors.items():
            if name != UNNAMED:
                logger.info("Checking the input for the question '%s'.", name)
            with naming(name):
                each[name] = workload = Workload.read(predictor, product, request)
                first = next(iter(each.values()))
                if not workload.examples.keys.equals(first.examples.keys):
                    raise InputError("Its examples are not those of the first question, so they cannot share a table.")
            request = dataclasses.replace(request, events=workload.log)
        return cls(each)

    @property
    def first(self) -> Workload:
        """The one whose log and keys stand for all."""
        return next(iter(self.each.values()))

    def run(self) -> tuple[pl.DataFrame, Report]:
        """The table of all examples, made in this process, and the drift report."""
        outcomes = {name: workload.run() for name, workload in self.each.items()}
        table = side_by_side({name: outcome.table for name, outcome in outcomes.items()}, self.first.examples.keys)
        return table, _one_report({name: outcome.drift for name, outcome in outcomes.items()})

    def drift_alone(self) -> Report:
        """The drift report that `run` would give, at the cost of scoring only the examples that it watches."""
        return _one_report({name: workload.drift_alone() for name, workload in self.each.items()})


def side_by_side(tables: Mapping[str, pl.DataFrame], keys: pl.DataFrame) -> pl.DataFrame:
    """The keys of some examples, and then each question's columns with its name added, as in `score_churn`."""
    if UNNAMED in tables:
        return tables[UNNAMED]
    joined = keys
    for name, table in tables.items():
        own = table.drop(keys.columns)
        joined = beside(joined, own.rename({column: f"{column}_{name}" for column in own.columns}))
    return joined


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Makes an error in this block say which question it is about."""
    try:
        yield
    except InputError as error:
        if name == UNNAMED:
            raise
        message = f"For the question '{name}': {error}"
        if isinstance(error, RefusedInputError):
            raise RefusedInputError(message, error.drift and _one_report({name: error.drift})) from None
        remedy = "If only this question fails, name the others with --question (in Python, with `only`)."
        raise InputError(f"{message}\n{remedy}") from None


def _of_one_subject(predictors: Mapping[str, Predictor], request: Request) -> Mapping[str, Predictor]:
    """Events and users cannot share a table. Of a run that asks about both, `since` chooses the former."""
    of_events = {name for name, each in predictors.items() if subject_of(each.saved.config.labels).needs_event_ids}
    if len(of_events) in (0, len(predictors)):
        return predictors
    wants_events = request.since is not None
    kept = {name: each for name, each in predictors.items() if (name in of_events) == wants_events}
    for name in (name for name in predictors if name not in kept):
        kind = "users" if wants_events else "events"
        logger.warning("The question '%s' is about %s, and so not in this table. Score it with --question.", name, kind)
    return kept


def _one_report(reports: Mapping[str, Report]) -> Report:
    """Each question's report under `questions`, and each of their `warnings` once, with the questions that gave it."""
    if UNNAMED in reports:
        return reports[UNNAMED]
    givers: dict[str, list[str]] = {}
    for name, report in reports.items():
        for warning in report["warnings"]:
            givers.setdefault(warning, []).append(name)
    warnings = [f"For {', '.join(names)}: {warning}" for warning, names in givers.items()]
    return {"warnings": warnings, "questions": dict(reports)}
