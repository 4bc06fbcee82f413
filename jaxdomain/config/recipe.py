"""The numbers behind the presets. A run stores them when it starts, and keeps them for good."""

import math
from typing import Any, TypeVar

import pydantic

from jaxdomain.config.anchoring import Anchoring
from jaxdomain.config.presets import SHAPES, Preset
from jaxdomain.config.training import TrainConfig
from jaxdomain.record import Record

Config = TypeVar("Config", bound=TrainConfig)


class Length(Record):
    """How long a stage runs if its config sets no length: its default epochs, within these bounds."""

    max_steps: int
    min_steps: int = 0
    min_epochs: int = 0
    """The cap on steps is raised so that one device makes at least this many epochs."""
    evaluations: int | None = None
    """How often the stage is evaluated along the way."""
    patience: int | None = None
    """It stops after this many evaluations without a new best."""

    def step_bounds(self, steps_per_epoch: int, row_cost: float) -> tuple[int, int]:
        """Returns the fewest and the most steps. Rows that cost more get fewer."""
        fewest = round(self.min_steps / row_cost)
        most = max(round(self.max_steps / row_cost), self.min_epochs * steps_per_epoch, 1)
        return fewest, most


class StageRecipe(Record):
    """What a preset chooses for pre-training or for the joint steps of fine-tuning."""

    values: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Values for the keys that the stage's config leaves unset."""
    length: Length | None = None

    def apply(self, given: Config, num_rows: int, row_cost: float, num_devices: int = 1) -> Config:
        """Fills in the keys that were not set. Only `eval_steps` depends on the devices, so a run can move."""
        config = given.with_defaults(**self.values)
        if self.length is None or given.sets_length:
            return config
        steps_per_epoch = math.ceil(num_rows / config.rows_per_device)
        config = config.with_defaults(step_bounds=self.length.step_bounds(steps_per_epoch, row_cost))
        if self.length.evaluations is not None and "eval_steps" not in given.model_fields_set:
            steps = config.steps_for(num_rows, config.rows_per_device * num_devices)
            config = config.replace(eval_steps=min(math.ceil(steps / self.length.evaluations), given.eval_steps))
        if self.length.patience is None:
            return config
        return config.with_defaults(early_stopping_patience=self.length.patience)


def _joint_length(max_steps: int) -> Length:
    """Joint steps never stop early: while the rate is high, their noise hides what they have learned."""
    return Length(max_steps=max_steps, min_steps=200, min_epochs=1, evaluations=1)


# 16 rows a device, in micro-batches that are meant for 16 GiB without recomputing a layer.
_LARGE: dict[Preset, StageRecipe] = {
    "24m": StageRecipe(values=dict(per_device_batch_size=8, gradient_accumulation_steps=2)),
    "330m": StageRecipe(values=dict(per_device_batch_size=2, gradient_accumulation_steps=8)),
    "24m-wide": StageRecipe(values=dict(per_device_batch_size=8, gradient_accumulation_steps=2)),
    "330m-wide": StageRecipe(values=dict(per_device_batch_size=2, gradient_accumulation_steps=8)),
}
_PRETRAIN: dict[Preset, StageRecipe] = {
    "tiny": StageRecipe(
        values=dict(
            gradient_accumulation_steps=1,
            per_device_batch_size=16,
            optimizer="muon",
            learning_rate=1.2e-2,
            lr_scheduler_type="linear",
            eval_steps=200,
            weight_decay=0.1,
            num_epochs=6,
        ),
        length=Length(max_steps=1000, min_steps=150, evaluations=4, patience=2),
    ),
    "small": StageRecipe(
        values=dict(gradient_accumulation_steps=1, learning_rate=1e-3),
        length=Length(max_steps=20_000),
    ),
    **_LARGE,
}
# The rates are high enough for the Transformer to learn what pre-training did not. If that does harm, step 0 is kept.
# Without the dropout, the embeddings of a large field learn the train labels by heart.
_FINETUNE: dict[Preset, StageRecipe] = {
    "tiny": StageRecipe(
        values=dict(
            learning_rate=1e-3,
            head_learning_rate=5e-4,
            embedding_dropout=0.4,
            lr_scheduler_type="linear",
            num_epochs=2,
            eval_steps=50,
        ),
        length=_joint_length(max_steps=1000),
    ),
    "small": StageRecipe(
        values=dict(learning_rate=5e-4, head_learning_rate=2.5e-4, eval_steps=50),
        length=_joint_length(max_steps=10_000),
    ),
    **_LARGE,
}
_ANCHORING = Anchoring().model_dump(include={"num_lags", "base_losses"})
_DISCOVERY_ANCHORING = dict(
    input_scale=8.0, content_norm=1.5, reads_calendar=False, num_others=512, hidden_time=0.9, num_lags=0, base_losses=()
)


class Discovery(Record):
    """How `tiny` is pre-trained without labels, where users keep taking new items from a large catalogue."""

    max_repeats: float = 0.1
    """A log is of that kind if at most this share of its events repeat an item of their user."""
    anchoring: dict[str, Any] = _DISCOVERY_ANCHORING
    """Keys of the model's `Anchoring`."""
    dropouts: tuple[float, float] = (0.5, 0.2)
    events_per_item: tuple[float, float] = (30, 200)
    """The dropout is the first of those up to so many events for each item, and falls to the second by so many."""
    held_out_users: int = 600
    """No more are held out unless `eval_share` is set, since every user's events teach something of their items."""
    # The held-out loss turns up long before the ranking stops gaining, so the last weights are kept.
    stage: StageRecipe = StageRecipe(
        values=dict(
            gradient_accumulation_steps=1,
            per_device_batch_size=16,
            learning_rate=4e-3,
            eval_steps=200,
            num_epochs=20,
            weight_decay=0.25,
            keep_best=False,
            objectives={"forecast": 0.25},
        ),
        length=Length(max_steps=8000, min_steps=300, evaluations=4),
    )


class Recipe(Record):
    """Every number that training takes from a preset or by rule, and not from a key of the config."""

    shapes: dict[Preset, dict[str, Any]] = SHAPES
    anchoring: dict[str, Any] = _ANCHORING
    """Keys of a new default model's `Anchoring`."""
    pretrain: dict[Preset, StageRecipe] = _PRETRAIN
    finetune: dict[Preset, StageRecipe] = _FINETUNE
    discovery: Discovery | None = Discovery()
    batch_size: int = 128
    """Examples in a step of fine-tuning: over all devices for the head alone, and on each in the joint steps."""
    joint_rows: tuple[int, int] = (4, 32)
    """The fewest and the most rows that hold those examples in a joint step."""
    head_epochs: int = 8
    """Passes over the examples while the head is trained alone."""
    head_steps: tuple[int, int] = (100, 20_000)
    """The fewest and the most steps that those passes may come to."""
    head_evaluations: int = 4
    """How often the head is evaluated while it is trained alone."""
    head_decay: tuple[float, float] = (200, 0.3)
    """Weight decay summed over the head's steps, so that a long run is pulled no more in all; and the most in one."""
    num_directions: int = 128
    """How many of pre-training's predictions the linear member takes."""
    repeat_credit: float = 0.5
    """In its fit, a user's examples count as their number to this power: 0 as one example, and 1 in full."""
    many_examples: int = 30_000
    """Beyond this many, the head needs fewer epochs (by their root) and less of its features hidden (in proportion)."""
    refresh_share: float = 0.2
    """The share of the usual steps that a run takes if it continues an earlier one."""
    newest: bool = True
    """Whether the summaries describe the newest events too."""
    infers_totals: bool = True
    """Whether labels that look like counts or spend get the task `total`, and not `regression`, if none is set."""

    def scarcity(self, num_examples: int) -> float:
        """Returns 1 up to `many_examples`, and less beyond."""
        return min(self.many_examples / num_examples, 1)

    def rows_in_joint_step(self, num_rows: int, num_examples: int) -> int:
        """Returns how many rows on a device hold about `batch_size` examples."""
        return _clip(round(self.batch_size * num_rows / num_examples), *self.joint_rows)

    def steps_of_head(self, num_examples: int) -> int:
        """Returns the usual length of the head's training."""
        epochs = max(self.head_epochs * math.sqrt(self.scarcity(num_examples)), 1)
        steps_per_epoch = math.ceil(num_examples / self.batch_size)
        return _clip(round(epochs * steps_per_epoch), *self.head_steps)

    def decay_of_head(self, num_examples: int) -> float:
        """Returns the weight decay of one of the head's steps."""
        in_all, most = self.head_decay
        return min(in_all / self.steps_of_head(num_examples), most)


DEFAULT_RECIPE = Recipe()
"""This release's."""


def _clip(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)
