"""The three groups of options that `train` takes."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxtyping import PyTree

from jaxdomain.training.batches import Rows
from jaxdomain.training.step import PenaltyFn


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """What holds some weights back, as when a pre-trained model is fine-tuned.

    Attributes:
        frozen: Weights that are neither trained nor saved. `loss_fn` gets `functools.partial(apply_fn, frozen)`.
        learning_rates: Peak rates for top-level keys of the weights, in place of the config's.
        penalty_fn: A penalty on the weights, as for `train_step`.
    """

    frozen: PyTree = None
    learning_rates: Mapping[str, float] | None = None
    penalty_fn: PenaltyFn | None = None


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What a run is judged by, every `eval_steps` steps and at its end.

    Attributes:
        rows: Held-out rows, on which the loss gives `eval_loss`, and `eval_NAME` for each entry of its `aux`.
        fn: From the weights on the devices to more metrics, which are recorded under the names that it gives.
        metric: The name of the metric that decides the best step and early stopping.
        maximize: Whether greater is better; by default only for `eval_auc` and `eval_accuracy`.
        keep_best: Return the weights of the best evaluation, and not the last.
        at_start: Evaluate before the first step too, which may then be the best.
    """

    rows: Rows | None = None
    fn: Callable[[PyTree], Mapping[str, float]] | None = None
    metric: str = "eval_loss"
    maximize: bool | None = None
    keep_best: bool = False
    at_start: bool = False

    @property
    def num_rows(self) -> int:
        return 0 if self.rows is None else len(self.rows)

    @property
    def is_active(self) -> bool:
        """Whether there is anything to evaluate on."""
        return self.fn is not None or self.num_rows > 0

    @property
    def greater_is_better(self) -> bool:
        return self.metric in ("eval_auc", "eval_accuracy") if self.maximize is None else self.maximize

    def score(self, metrics: Mapping[str, float | None]) -> float | None:
        """Returns the metric, signed so that lower is better, or None if it is not finite and so never the best."""
        value = metrics.get(self.metric)
        if value is None or not math.isfinite(value):
            return None
        return -value if self.greater_is_better else value


@dataclasses.dataclass(frozen=True)
class Job:
    """What the loop is told about a run, for its log, its checkpoints and its workers.

    Attributes:
        name: Names the checkpoints' folder, and is the `stage` of this run's records in log.jsonl.
        fingerprint: Named JSON values that must be equal to resume, such as a digest of the tokenizer.
        attachments: Small files to keep in every checkpoint.
        flops_per_row: Of a forward and a backward pass, for FLOP/s and MFU.
        facts: More to say in the opening message.
        vouched: The caller vouches that `fingerprint` tells its weights, rows and loss from any others, and that the
            loss gives padding no weight. Then `train` need not read all rows before it starts.
        portable_rows: The rows can be pickled and are made without a device, so the workers may be processes.
    """

    name: str = "train"
    fingerprint: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    attachments: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    flops_per_row: float | None = None
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    vouched: bool = False
    portable_rows: bool = False
