"""The rows that the default model is pre-trained on."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np

from jaxdomain.histories import Plan
from jaxdomain.objectives.objective import Objective, ObjectiveBatch, Observed
from jaxdomain.packer import pack_pieces


@dataclasses.dataclass(frozen=True)
class ObjectiveRows:
    """Every observed event in one row, with each objective's targets. Those depend on the seed, epoch and row alone."""

    observed: Observed
    objectives: Mapping[str, Objective]
    plan: Plan
    seed: int
    epoch: int = 0

    @classmethod
    def pack(cls, observed: Observed, objectives: Mapping[str, Objective], seed: int) -> Self:
        """Cuts the observed histories into pieces that fit a row, and fills rows with them."""
        timeline = observed.timeline
        starts, lengths = observed.pieces()
        sizes = {"entries": lengths, "positions": timeline.positions_in(starts, starts + lengths)}
        rows = pack_pieces(sizes, room={"entries": timeline.capacity, "positions": timeline.length})
        plan = Plan.of([[(starts[piece], lengths[piece]) for piece in row] for row in rows], timeline.capacity)
        return cls(observed, objectives, plan, seed)

    def in_epoch(self, epoch: int) -> Self:
        return dataclasses.replace(self, epoch=epoch)

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, index: int) -> ObjectiveBatch:
        row = self.observed.timeline.row(*self.plan.pieces(index))
        rng = np.random.default_rng([self.seed, self.epoch, index])
        targets = {name: objective.targets(self.observed, row, rng) for name, objective in self.objectives.items()}
        return ObjectiveBatch(row.events, targets)
