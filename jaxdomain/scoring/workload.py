"""Input that has been read and checked, and making a product of it one partition at a time."""

import dataclasses
import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from jaxdomain import workers
from jaxdomain.drift.inspection import Inspection, Report
from jaxdomain.labels import Examples
from jaxdomain.scoring.blocks import by_partition
from jaxdomain.scoring.caveats import CAVEAT, find_caveats, with_caveats
from jaxdomain.scoring.predictor import Predictor
from jaxdomain.scoring.products import Product, Results, Scores
from jaxdomain.scoring.request import Request
from jaxdomain.tables import EventLog

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """A product for all examples of a workload, in their order."""

    table: pl.DataFrame
    scores: np.ndarray | None
    drift: Report


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """A product to make of examples. There is a workload only of input that is not broken."""

    predictor: Predictor
    product: Product
    log: EventLog
    examples: Examples
    inspection: Inspection
    caveats: pl.Series | None

    @classmethod
    def read(cls, predictor: Predictor, product: Product, request: Request) -> Self:
        product.check_model(predictor.saved)
        log, examples = product.read(predictor, request)
        product = product.suited_to(predictor, log)
        everyone = request.examples is None
        return cls.check(predictor, product, log, examples, accept=request.accept, everyone=everyone)

    @classmethod
    def check(
        cls,
        predictor: Predictor,
        product: Product,
        log: EventLog,
        examples: Examples,
        *,
        accept: Collection[str] = (),
        everyone: bool = False,
    ) -> Self:
        """Refuses any fault of the input that is not named in `accept`, and finds the rows that need a caveat.

        With `everyone`, nobody chose the examples: they are all users of the log, long gone or not.
        """
        saved = predictor.saved
        inspection = Inspection.of(saved, log, examples, accept, everyone)
        caveats = find_caveats(saved, product, log, examples, everyone)
        if caveats is not None:
            for caveat, count in caveats.drop_nulls().value_counts().sort(CAVEAT).rows():
                logger.info(f"{count:,} of {len(examples):,} examples have the {CAVEAT} '{caveat}'.")
        return cls(
            predictor=predictor, product=product, log=log, examples=examples, inspection=inspection, caveats=caveats
        )

    def run(self) -> Outcome:
        """Makes the product of all examples, in this process."""
        watched = self.inspection.watched
        results = self._make(self.examples, watched)
        drift = self.inspection.report(results.features, None if results.scores is None else results.scores[watched])
        table = with_caveats(results.table, self.caveats, results.examples_of_rows(len(self.examples)))
        return Outcome(table, results.scores, drift)

    def drift_alone(self) -> Report:
        """The drift report that `run` would give, at the cost of scoring only the examples that it watches."""
        if not self.product.is_for_a_task:
            return self.inspection.report()
        sample = self.examples.take(self.inspection.watched)
        results = dataclasses.replace(self, product=Scores())._make(sample, np.arange(len(sample)))
        return self.inspection.report(results.features, results.scores)

    def _make(self, examples: Examples, watched: np.ndarray) -> Results:
        """The results, with the features of the `watched` examples alone, since those of all may not fit in memory."""
        places, owners, tables, features, scores = [], [], [], [], []
        for partition, indices in workers.progress("Scoring partitions", by_partition(self.log, examples)):
            own = self.log.with_shards([partition.load()])
            results = self.product.make(self.predictor, own, examples.take(indices))
            places.append(indices)
            owners.append(indices[results.examples_of_rows(len(indices))])
            tables.append(results.table)
            if results.features is not None and results.scores is not None:
                features.append(results.features.filter(np.isin(indices, watched)))
                scores.append(results.scores)
        table = in_order(tables, owners)
        if not scores:
            return Results(table, owners=np.sort(np.concatenate(owners)))
        order = np.concatenate(places)
        watched_order = order[np.isin(order, watched)]
        return Results(table, pl.concat(features)[watched_order.argsort()], np.concatenate(scores)[order.argsort()])


def in_order(tables: Sequence[pl.DataFrame], owners: Sequence[np.ndarray]) -> pl.DataFrame:
    """The partitions' tables as one, in the order of the examples. `owners` holds the example of each of their rows."""
    return pl.concat(tables)[np.concatenate(owners).argsort(kind="stable")]


def log_warnings(drift: Report) -> None:
    for warning in drift["warnings"]:
        logger.warning(warning)
