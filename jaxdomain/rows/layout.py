"""How pieces of histories become a model's input.

An index into `Histories.tokens` is called an entry here. A position of a row holds one entry, or those of a visit.
"""

import abc
import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxdomain.batch import Tokens
from jaxdomain.histories import Histories, Pieces

Entries = Int[np.ndarray, " N"]
Positions = Int[np.ndarray, " N"]
"""Positions that are counted through all histories, as if those filled one long row."""


class Layout(abc.ABC):
    """Histories, for rows of `length` positions. Unless a subclass pools them, each entry has its own position."""

    histories: Histories
    length: int

    @property
    def has_visits(self) -> bool:
        """Whether entries may share a position."""
        return False

    @property
    def capacity(self) -> int:
        """How many entries a row has room for."""
        return self.length

    def position(self, entries: Entries) -> Positions:
        """The position of each entry."""
        return entries

    def first_entry(self, positions: Positions) -> Entries:
        """The first entry of each position."""
        return positions

    def positions_in(self, starts: Entries, stops: Entries) -> Int[np.ndarray, " N"]:
        """How many positions each of these ranges of entries takes."""
        return self.position(stops - 1) - self.position(starts) + 1

    @abc.abstractmethod
    def inputs(self, pieces: Pieces, newest: Int[np.ndarray, " E"], cutoffs: Int[np.ndarray, " E"]) -> tuple[Any, Any]:
        """A row of these pieces, and its anchors: each stands at a cutoff, and sees the row up to its newest entry."""

    @abc.abstractmethod
    def named_anchors(self, anchors: Any) -> dict[str, np.ndarray]:
        """The anchors of `inputs`, by the names that an exported graph takes them under."""

    @abc.abstractmethod
    def named_inputs(self, row: Any, anchors: Any) -> dict[str, np.ndarray]:
        """What the PyTorch module takes beside the ids, from the `inputs` of a row with one example."""


@dataclasses.dataclass(frozen=True, eq=False)
class PlainLayout(Layout):
    """A plain language model takes ids alone, and knows no cutoff. So its anchors are just positions."""

    histories: Histories
    length: int

    def inputs(self, pieces: Pieces, newest: np.ndarray, cutoffs: np.ndarray) -> tuple[Tokens, np.ndarray]:
        return self.histories.tokens_of(pieces, self.length), newest

    def named_anchors(self, anchors: np.ndarray) -> dict[str, np.ndarray]:
        return {"newest": anchors}

    def named_inputs(self, row: Tokens, anchors: np.ndarray) -> dict[str, np.ndarray]:
        return {}
