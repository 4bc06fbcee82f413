"""Which events must stay unseen by whatever is fitted."""

import dataclasses
from typing import Any, Self

import numpy as np
import polars as pl

from jaxdomain.labels.examples import NO_CUTOFF, Examples
from jaxdomain.labels.reading import read_splits
from jaxdomain.tables.dates import known_before
from jaxdomain.tables.log import EventLog, Shard, checksum


@dataclasses.dataclass(frozen=True, eq=False)
class Holdout:
    """Hides a valid or test user's events from their first such example on, and everyone's from a split by time on."""

    limits: np.ndarray
    """int64, for each of the log's users: only events strictly before it may be fitted on."""
    examples: Examples | None = None
    """The examples that it was made for."""

    @classmethod
    def of(cls, log: EventLog, examples: Any = None) -> Self:
        """Makes the holdout of `Examples` or of a label table. With None it hides nothing."""
        if isinstance(examples, cls):
            return examples
        limits = np.full(len(log.users), NO_CUTOFF)
        if examples is not None:
            examples = examples if isinstance(examples, Examples) else read_splits(examples, log)
            held = (examples.splits != "train") & (examples.users >= 0)
            np.minimum.at(limits, examples.users[held], examples.asked_from[held])
            if examples.split_time is not None:
                limits = np.minimum(limits, known_before(np.array([examples.split_time]), log.parsing))
        return cls(limits, examples)

    def apply(self, shard: Shard) -> Shard:
        return shard.filter(shard.times < self.limits[shard.first_user + shard.owners])

    def fingerprint(self) -> str:
        return checksum(pl.Series(self.limits))[:16]
