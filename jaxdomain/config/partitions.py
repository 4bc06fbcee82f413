"""How the data is divided, and where the parts are worked on."""

import pydantic

from jaxdomain.record import Record

SHARD_EVENTS = 1_000_000


class PartitionsConfig(Record):
    """How much is in memory at a time. A log or a label table of up to a few partitions is trained on as one."""

    events: pydantic.PositiveInt | None = SHARD_EVENTS
    """Events in a partition. Null keeps one token store for a log of any size."""
    examples: pydantic.PositiveInt | None = 50_000
    """Examples in a partition. The first has up to five times as many. Null keeps all in memory."""

    @property
    def shard_events(self) -> int:
        """The events that are parsed and stored together, also in a log that is trained on as one."""
        return self.events or SHARD_EVENTS

    @property
    def shuffle_from(self) -> int | None:
        """The number of events beyond which users are dealt out to partitions by a hash of their id."""
        return None if self.events is None else 6 * self.events

    def divides(self, num_examples: int) -> bool:
        """Whether so many examples are too many for the first partition."""
        return self.examples is not None and num_examples > 5 * self.examples


class ClusterConfig(Record):
    """Ray, for the work on partitions."""

    address: str | None = None
    """As `ray.init` takes it: auto, or HOST:PORT. Without one, everything runs in this process."""
