"""The part of a run that lives on the host."""

import dataclasses
import math
from typing import Any

from jaxdomain.provenance import Fingerprint

Digests = dict[str, dict[str, str | None]]
"""The digest of each of a run's inputs, grouped by the conditions under which it was taken."""


@dataclasses.dataclass
class Progress:
    """Where a run stands. With the state, it is all that a resumed run needs to go on as if nothing had happened."""

    fingerprint: Fingerprint
    """What must be equal to resume."""
    settings: dict[str, Any]
    """What must be equal too, unless the checkpoint is named in `resume_from_checkpoint`."""
    length: dict[str, Any] | None
    """The keys of the config that `num_steps` followed from."""
    num_rows: int
    batch_size: int
    rows_per_device: int
    num_steps: int
    step: int = 0
    """Also the position in the data and in the random stream: batches and dropout follow from it and the seed."""
    skipped_steps: int = 0
    best_step: int | None = None
    best_score: float | None = None
    """The metric at `best_step`, negated if greater is better."""
    evals_since_best: int = 0
    origin: str | None = None
    """The `resume_from_checkpoint` that this run started from."""
    sums: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """Of the steps since the last record."""
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    digests: Digests = dataclasses.field(default_factory=dict)
    """Like the settings, they must be equal unless the checkpoint is named."""

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.num_rows / self.batch_size)

    def rows_at(self, step: int) -> int:
        """Counts the rows of that step's batch, without padding."""
        rows_before = (step - 1) % self.steps_per_epoch * self.batch_size
        return min(self.batch_size, self.num_rows - rows_before)

    def note_score(self, score: float | None) -> bool:
        """Counts an evaluation at this step, and tells whether it is the best so far."""
        if score is None or (self.best_score is not None and score >= self.best_score):
            self.evals_since_best += 1
            return False
        self.best_step = self.step
        self.best_score = score
        self.evals_since_best = 0
        return True
