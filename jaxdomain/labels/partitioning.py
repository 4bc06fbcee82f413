"""Which examples form each partition, and examples as one frame that can be stored."""

import dataclasses
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.ingest.values import as_text
from jaxdomain.labels.examples import Examples
from jaxdomain.tables.ids import shuffled_order
from jaxdomain.tables.log import EventLog

_SAMPLE = {"train": 3.0, "valid": 0.8, "test": 1.2}  # in partitions
_ARRAYS = ("users", "groups", "cutoffs", "limits", "counts", "splits", "weights")


def divide(log: EventLog, examples: Examples, max_examples: int, max_events: int) -> list[np.ndarray]:
    """The examples of each partition: those of random users, up to about so many examples and events.

    The first is larger, and has users of every split, since it is the sample that stands for all.
    """
    _, firsts, owners = np.unique(examples.groups, return_index=True, return_inverse=True)
    users = examples.users[firsts]
    order = shuffled_order(log.users.alias("")[users].zip_with(pl.Series(users >= 0), as_text(examples.ids[firsts])))
    costs = np.maximum(np.bincount(owners) / max_examples, np.append(log.counts, 0)[users] / max_events)

    def spent_before(members: np.ndarray) -> np.ndarray:
        return np.cumsum(costs[members]) - costs[members]

    numbers = np.ones(len(users), np.int32)
    for split, room in _SAMPLE.items():
        members = order[np.isin(order, owners[examples.splits == split])]
        numbers[members[spent_before(members) < room]] = 0
    rest = order[numbers[order] > 0]
    numbers[rest] += spent_before(rest).astype(np.int32)
    rows = np.argsort(numbers[owners], kind="stable")
    return np.split(rows, np.flatnonzero(np.diff(numbers[owners[rows]])) + 1)


def alone(log: EventLog, examples: Examples) -> tuple[EventLog, Examples, np.ndarray]:
    """The log of only these examples' users, the examples as they are in that, and which users those are."""
    users = np.unique(np.maximum(examples.users, 0))  # a log needs a user, even if no example has events
    own = np.where(examples.users < 0, -1, users.searchsorted(examples.users))
    groups = np.unique(examples.groups, return_inverse=True)[1]
    return log.only(users), dataclasses.replace(examples, users=own, groups=groups), users


def to_frame(examples: Examples) -> pl.DataFrame:
    """All that has a row for each example, but for the features."""
    arrays = {name: values for name in _ARRAYS if (values := getattr(examples, name)) is not None}
    return pl.DataFrame({"keys": examples.keys.to_struct(), "labels": examples.labels, **arrays})


def from_frame(frame: pl.DataFrame, features: pl.DataFrame, **facts: Any) -> Examples:
    arrays: dict[str, Any] = {name: frame[name].to_numpy() for name in _ARRAYS if name in frame}
    arrays["splits"] = arrays["splits"].astype(str)
    return Examples(keys=frame["keys"].struct.unnest(), labels=frame["labels"], features=features, **arrays, **facts)
