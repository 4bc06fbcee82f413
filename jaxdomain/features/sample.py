"""A bounded sample of a log's events, in which to count categories."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from jaxdomain.tables import Shard

MAX_EVENTS = 1_000_000
MAX_EVENTS_PER_USER = 500


class EventSample:
    """The newest events of every 2^k-th user who has any, with the smallest k that keeps the sample small.

    Attributes:
        events: The sampled events' fields.
        users: A number for each sampled event's user.
    """

    def __init__(self, fields: Sequence[str], max_events: int = MAX_EVENTS) -> None:
        self.events = pl.DataFrame(schema=dict.fromkeys(fields, pl.Null))
        self.users = np.zeros(0, np.int64)
        self._max_events = max_events
        self._stride = 1
        self._num_users_seen = 0

    def add(self, shard: Shard) -> None:
        """Takes in the next users of the log. The result does not depend on where one shard ends and another starts."""
        if not self.events.width:
            return
        lengths = np.diff(shard.offsets)
        ends = shard.offsets[1:][lengths > 0]
        users = self._num_users_seen + np.arange(len(ends))
        self._num_users_seen += len(users)

        counts = np.where(users % self._stride == 0, np.minimum(lengths[lengths > 0], MAX_EVENTS_PER_USER), 0)
        rows = np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())
        newest = pl.DataFrame({name: shard.fields[name][rows] for name in self.events.columns})
        self.events = pl.concat([self.events, newest], how="vertical_relaxed")
        self.users = np.concatenate([self.users, np.repeat(users, counts)])

        while len(self.users) > self._max_events:
            self._stride *= 2
            kept = self.users % self._stride == 0
            self.events = self.events.filter(kept)
            self.users = self.users[kept]
