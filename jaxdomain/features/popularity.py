"""How common each value of a field is among users at large."""

import bisect
import zlib
from typing import Self

import numpy as np
import polars as pl

from jaxdomain.record import Record
from jaxdomain.tables.coded import Coded

MAX_VALUES = 50_000
LEAST_USERS = 5


class Popularity(Record):
    """The number of events with each value, coarsened so that it hardly tells whether any one user was counted.

    A train user's events are among the counted ones and a new user's are not, and a feature must mean the same for
    both. So a value needs several users, its heaviest user is left out, and the count is rounded to a power of two.
    """

    checksums: tuple[int, ...]
    """The values' CRC-32, ascending: a saved model spells out no text of the log."""
    exponents: tuple[int, ...]
    num_events: int

    @classmethod
    def fit(cls, values: pl.Series, users: np.ndarray, min_users: int, max_values: int = MAX_VALUES) -> Self:
        pairs = pl.DataFrame({"value": values, "user": users}).drop_nulls().group_by("value", "user").len("events")
        events = pl.col("events")
        counts = pairs.group_by("value").agg(events.sum() - events.max(), users=pl.len())
        counts = counts.filter(pl.col("users") >= max(min_users, LEAST_USERS))
        counts = counts.sort("events", "value", descending=[True, False]).head(max_values)
        exponents = np.log2(counts["events"].to_numpy()).round().astype(int).tolist()
        found = dict(sorted(zip(map(_checksum, counts["value"]), exponents, strict=True)))
        return cls(checksums=tuple(found), exponents=tuple(found.values()), num_events=len(values))

    def share(self, column: Coded, codes: np.ndarray) -> np.ndarray:
        """The share of the events with the value of each code. One that was not kept counts as one event."""
        return column.map_codes(self._count, codes, missing=np.nan) / max(self.num_events, 1)

    def _count(self, value: str | float) -> float:
        key = _checksum(str(value))
        place = bisect.bisect_left(self.checksums, key)
        return 2.0 ** self.exponents[place] if self.checksums[place : place + 1] == (key,) else 1.0


def _checksum(value: str) -> int:
    return zlib.crc32(value.encode())  # Polars' own hash changes between its versions
