"""Data in partitions of whole users. A small log has one."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

Part = TypeVar("Part")
Other = TypeVar("Other")


@dataclasses.dataclass(frozen=True)
class Partitions(Generic[Part]):
    """The first partition is a random sample of users and stays in memory. A later one is loaded when it is asked for.

    Attributes:
        first: Whatever is fitted without gradient steps is fitted on it.
        sizes: Of every partition, in events or in train examples.
        load: Gives a later partition by its number.
        fingerprint: Of all that the later partitions hold, if there are any.
    """

    first: Part
    sizes: Sequence[int]
    load: Callable[[int], Part]
    fingerprint: str | None = None

    @staticmethod
    def whole(part: Other, size: int) -> "Partitions[Other]":
        """All the data as one partition."""
        return Partitions(part, [size], [part].__getitem__)

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Part]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: int) -> Part:
        return self.load(number) if number else self.first

    def map(self, function: Callable[[Part], Other], *, first: Other) -> "Partitions[Other]":
        """The partitions that start with `first`, and go on with what `function` makes of each later one."""
        return Partitions(first, self.sizes, lambda number: function(self.load(number)), self.fingerprint)
