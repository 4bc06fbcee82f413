"""Which examples form each partition, and examples as one frame that can be stored."""

import dataclasses
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.ingest.values import as_text
from jaxdomain.labels.examples import EventExamples, Examples
from jaxdomain.tables.ids import shuffled_order
from jaxdomain.tables.log import EventLog

_ROOM_IN_FIRST = {"train": 3.0, "valid": 0.8, "test": 1.2}  # in partitions
_ARRAYS = ("users", "groups", "cutoffs", "limits", "counts", "splits", "weights")


def divide(log: EventLog, examples: Examples, max_examples: int, max_events: int) -> list[np.ndarray]:
    """The examples of each partition: those of random users, up to about so many examples and events.

    The first is larger, and has users of every split, since it is the sample that stands for all.
    """
    _, firsts, owners = np.unique(examples.groups, return_index=True, return_inverse=True)
    users = examples.users[firsts]
    names = log.users.alias("")[users].zip_with(pl.Series(users >= 0), as_text(examples.ids[firsts]))
    order = shuffled_order(names)
    num_events = np.append(log.counts, 0)[users]  # the last stands for users with no events
    costs = np.maximum(np.bincount(owners) / max_examples, num_events / max_events)  # in partitions

    def spent_before(members: np.ndarray) -> np.ndarray:
        return np.cumsum(costs[members]) - costs[members]

    partition_of = np.ones(len(users), np.int32)
    for split, room in _ROOM_IN_FIRST.items():
        members = order[np.isin(order, owners[examples.splits == split])]
        partition_of[members[spent_before(members) < room]] = 0
    rest = order[partition_of[order] > 0]
    partition_of[rest] += spent_before(rest).astype(np.int32)

    rows = np.argsort(partition_of[owners], kind="stable")
    boundaries = np.flatnonzero(np.diff(partition_of[owners[rows]])) + 1
    return np.split(rows, boundaries)


def alone(log: EventLog, examples: Examples) -> tuple[EventLog, Examples, np.ndarray]:
    """The log of only these examples' users, the examples as they are in that, and which users those are."""
    users = np.unique(np.maximum(examples.users, 0))  # a log needs a user, even if no example has events
    own = np.where(examples.users < 0, -1, users.searchsorted(examples.users))
    _, groups = np.unique(examples.groups, return_inverse=True)
    return log.only(users), dataclasses.replace(examples, users=own, groups=groups), users


def to_frame(examples: Examples) -> pl.DataFrame:
    """Puts all that has a row for each example into a frame, but for the features."""
    arrays = {name: values for name in _ARRAYS if (values := getattr(examples, name)) is not None}
    if examples.segments.width:
        arrays["segments"] = examples.segments.to_struct()
    return pl.DataFrame({"keys": examples.keys.to_struct(), "labels": examples.labels, **arrays})


def from_frame(frame: pl.DataFrame, features: pl.DataFrame, **facts: Any) -> Examples:
    """The examples that `to_frame` stored, with their features and the `facts` that hold for all of them."""
    arrays: dict[str, Any] = {name: frame[name].to_numpy() for name in _ARRAYS if name in frame}
    arrays["splits"] = arrays["splits"].astype(str)
    if "segments" in frame:
        arrays["segments"] = frame["segments"].struct.unnest()
    kind = EventExamples if "counts" in frame else Examples
    return kind(keys=frame["keys"].struct.unnest(), labels=frame["labels"], features=features, **arrays, **facts)
