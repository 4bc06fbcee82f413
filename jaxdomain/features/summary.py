"""What a derived feature is: its name, its values, and what it is about."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Topic(enum.Enum):
    """What a summary of the events' times tells. Those of a field are all about its `HISTORY`."""

    HISTORY = enum.auto()
    """How much happened, and how regularly."""
    RECENCY = enum.auto()
    """How long ago something happened."""
    CALENDAR = enum.auto()
    """When the cutoff is."""


@dataclasses.dataclass(slots=True)
class Summary:
    """A derived feature of some examples. Saved models know it by its name, which must therefore never change."""

    name: str
    values: np.ndarray
    """One for each example, NaN where it is missing."""
    category: str | None = None
    """The category whose events it covers, if it covers only one's."""
    topic: Topic = Topic.HISTORY


Summaries = Iterator[Summary]


class FieldSummaries(NamedTuple):
    """Summaries of one field, which are computed only as they are read."""

    field: str | None
    """None for the events' times."""
    summaries: Summaries


class Description(NamedTuple):
    """What a derived feature is about. Features with the same description say much the same."""

    table: str | None
    """None in a log of one table, and for a feature of all tables' events."""
    field: str | None
    category: str | None
    topic: Topic
