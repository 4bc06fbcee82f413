"""Which events must stay unseen by whatever is fitted."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import polars as pl

from jaxdomain.labels.examples import NO_CUTOFF, Examples
from jaxdomain.labels.reading import read_splits
from jaxdomain.labels.run_split import RunSplit, splits_of_users
from jaxdomain.tables.dates import known_before
from jaxdomain.tables.log import EventLog, Shard, checksum


@dataclasses.dataclass(frozen=True, eq=False)
class Holdout:
    """Hides a valid or test user's events from their first such example on, and everyone's from a split by time on."""

    limits: np.ndarray
    """int64, for each of the log's users: only events strictly before it may be fitted on."""
    examples: Examples | None = None
    """The examples that it was made for."""
    split: RunSplit | None = None
    """In a run with questions, the split that it gives to those that have none of their own."""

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

    @classmethod
    def of_questions(cls, log: EventLog, questions: Sequence[Examples], split: RunSplit) -> Self:
        """Hides all that any of these questions needs hidden, and each held-out user's whole history.

        So a question that is added later finds those users, or that period, unseen at whatever cutoffs it has.
        """
        limits = np.minimum.reduce([cls.of(log, examples).limits for examples in questions])
        is_held_out = split.users > 0
        for examples in questions:
            is_held_out |= splits_of_users(log, examples) > 0
        limits[is_held_out] = np.minimum(limits[is_held_out], log.start)
        # The examples decide whether events are pooled into visits, which would lose what a label of an event is about.
        finest = next((examples for examples in questions if examples.are_events), questions[0])
        return cls(limits, finest, split)

    def apply(self, shard: Shard) -> Shard:
        return shard.filter(shard.times < self.limits[shard.first_user + shard.owners])

    def fingerprint(self) -> str:
        return checksum(pl.Series(self.limits))[:16]
