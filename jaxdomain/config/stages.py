"""The settings of pre-training and fine-tuning, and the defaults that suit each preset."""

import math
from typing import Any, Literal, Self, TypeVar

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxdomain.config.model import HeadConfig, Rate
from jaxdomain.config.presets import Preset
from jaxdomain.config.recipe import Recipe
from jaxdomain.config.training import TrainConfig
from jaxdomain.record import Defaults, Record

Config = TypeVar("Config", bound=TrainConfig)

SIDE_EFFECTS = {
    "output_dir",
    "logging_steps",
    "save_steps",
    "save_total_limit",
    "resume_from_checkpoint",
    "dataloader_num_workers",
    "report_to",
    "profile",
    "run_name",
    "hub_model_id",
    "hub_private",
    "parallelism",
    "gradient_checkpointing",
}
"""Keys that leave the result as it is, so that a finished stage stays finished when they change."""


class ObjectivesConfig(Record):
    """The weight of each objective in pre-training; 0 turns it off. A plain language model has only the first."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False)

    next_event: NonNegativeFloat = 1.0
    """Each field of the next event."""
    forecast: NonNegativeFloat = 1.0
    """From random cutoffs and at several horizons: how many events, how much, which categories and what values."""
    contrastive: NonNegativeFloat = 0.0
    """Two slices of one history against those of other users."""


class PretrainConfig(TrainConfig):
    """Pre-training."""

    objectives: ObjectivesConfig = ObjectivesConfig()
    """What is learned without labels."""
    eval_share: Rate = 0.05
    """The share of users whose events are kept for evaluation, up to 256 rows of them."""
    hub_model_id: str | None = None
    """Export the pre-trained model and upload it to this repository on the Hugging Face Hub."""
    hub_private: bool = True
    """A vocabulary holds values from your data, so the repository is private unless this is false."""

    def sized(self, preset: Preset, num_rows: int, defaults: Defaults | None = None, cost: float = 1) -> Self:
        """With the preset's values for the keys that were not set. Rows that `cost` more get fewer steps."""
        return _with_preset(self, num_rows, cost, **Recipe().under(defaults).pretrain.get(preset, {}))


class FinetuneConfig(TrainConfig):
    """Fine-tuning. The head is first trained on the frozen Transformer, and then both are trained together."""

    mode: Literal["full", "lora", "frozen"] = "full"
    """What is trained beside the head: the whole Transformer, low-rank adapters on it, or nothing."""
    pretrained: str | None = None
    """A pre-trained model to start from. The run then uses its tokenizer and shape, and does not pre-train."""
    num_epochs: PositiveInt = 3
    """Passes over the rows."""
    gradient_accumulation_steps: PositiveInt = 1
    """Micro-batches in one step."""
    learning_rate: PositiveFloat = 1e-4
    """The Transformer's peak learning rate."""
    head_learning_rate: PositiveFloat = 1.5e-4
    """The head's peak learning rate."""
    head_first_steps: NonNegativeInt | None = None
    """Steps of the head alone, before the joint ones. By default up to eight epochs, from 100 to 20,000 steps."""
    head_first_learning_rate: PositiveFloat = 6e-3
    """The peak learning rate of those steps."""
    head: HeadConfig = HeadConfig()
    """The head's shape."""
    cross_l2: NonNegativeFloat = 0.0
    """The weight of an L2 penalty on DCNv2's cross layers."""
    lora_rank: PositiveInt = 64
    """The rank of the adapters."""
    lora_dropout: Rate = 0.1
    """On the adapters' inputs."""
    summaries: bool = True
    """Whether to derive features from each example's whole history."""
    share_rows: bool = True
    """Let examples of one user share a pass of the Transformer, for which long histories give up some context."""

    def sized(
        self, preset: Preset, num_rows: int, num_examples: int, defaults: Defaults | None = None, cost: float = 1
    ) -> Self:
        """With the preset's values for the keys that were not set."""
        recipe = Recipe().under(defaults)
        if self.mode == "frozen" or preset not in recipe.finetune:
            return self
        rows = _clip(round(recipe.batch_size * num_rows / num_examples), *recipe.joint_rows)
        return _with_preset(self, num_rows, cost, **{"per_device_batch_size": rows} | recipe.finetune[preset])

    def for_head_alone(
        self, num_examples: int, num_devices: int, defaults: Defaults | None = None, share: float = 1
    ) -> Self | None:
        """The settings for training the head on a frozen Transformer, where a row is one example, or None for no steps.

        In `frozen` mode that is all there is, so the keys that were set apply to it.
        """
        recipe = Recipe().under(defaults)
        first_rate = self.head_first_learning_rate
        if share < 1 and "head_first_learning_rate" not in self.model_fields_set:
            first_rate /= 3  # the full rate would undo what a continued head knows
        epochs = max(recipe.head_epochs * math.sqrt(recipe.scarcity(num_examples)), 1)
        usual = _clip(round(epochs * math.ceil(num_examples / recipe.batch_size)), *recipe.head_steps)
        steps = math.ceil(share * usual) if self.head_first_steps is None else self.head_first_steps
        settings: dict[str, Any] = dict(
            per_device_batch_size=max(recipe.batch_size // num_devices, 1),
            eval_steps=max(steps // recipe.head_evaluations, 1),
            weight_decay=min(recipe.head_decay[0] / usual, recipe.head_decay[1]),
        )
        if self.mode == "frozen":
            rate = self.learning_rate if "learning_rate" in self.model_fields_set else first_rate
            config = self.with_defaults(head_learning_rate=rate, **settings)
            config = config if "num_epochs" in self.model_fields_set else config.with_defaults(max_steps=steps or 1)
            return config.replace(learning_rate=config.head_learning_rate)
        if not steps:
            return None
        kept = {key: getattr(self, key) for key in (*SIDE_EFFECTS, "seed") if key in self.model_fields_set}
        settings |= dict(max_steps=steps, learning_rate=first_rate, resume_from_checkpoint=None)
        return type(self)(**kept | settings).under(defaults)


def shortened(sized: Config, given: TrainConfig, num_rows: int, share: float) -> Config:
    """To this share of its steps, unless a length was `given`."""
    if share == 1 or {"num_epochs", "max_steps"} & given.model_fields_set:
        return sized
    steps = math.ceil(share * sized.steps_for(num_rows, sized.rows_per_device))
    every = sized.eval_steps if "eval_steps" in given.model_fields_set else min(sized.eval_steps, math.ceil(steps / 2))
    bounds = sized.step_bounds and (math.ceil(share * sized.step_bounds[0]), steps)
    return sized.replace(num_epochs=math.ceil(share * sized.num_epochs), step_bounds=bounds, eval_steps=every)


def _with_preset(
    config: Config,
    num_rows: int,
    cost: float,
    max_steps: int | None = None,
    min_steps: int = 0,
    min_epochs: int = 0,
    evaluations: int | None = None,
    patience: int | None = None,
    **keys: Any,
) -> Config:
    """Unless a length was set: bounds the default epochs, and ends early. Devices play no part, so a run can move."""
    sized = config.with_defaults(**keys)
    if max_steps is None or {"num_epochs", "max_steps"} & config.model_fields_set:
        return sized
    most = max(round(max_steps / cost), min_epochs * math.ceil(num_rows / sized.rows_per_device), 1)
    sized = sized.with_defaults(step_bounds=(round(min_steps / cost), most))
    if evaluations is None:
        return sized
    steps = sized.steps_for(num_rows, sized.rows_per_device)
    stopping = dict(eval_steps=min(math.ceil(steps / evaluations), config.eval_steps), early_stopping_patience=patience)
    return config.with_defaults(**keys | stopping, step_bounds=sized.step_bounds)


def _clip(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)
