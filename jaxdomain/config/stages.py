"""The settings of pre-training and fine-tuning. `sizing.py` fills in those that are left open."""

from typing import Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxdomain.config.model import HeadConfig, Rate
from jaxdomain.config.presets import Preset
from jaxdomain.config.recipe import DEFAULT_RECIPE, Recipe
from jaxdomain.config.training import TrainConfig
from jaxdomain.record import Record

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
    keep_best: bool = True
    """Keep the weights that had the lowest held-out loss, and not those of the last step."""
    hub_model_id: str | None = None
    """Export the pre-trained model and upload it to this repository on the Hugging Face Hub."""
    hub_private: bool = True
    """A vocabulary holds values from your data, so the repository is private unless this is false."""

    def sized(self, preset: Preset, num_rows: int, *, recipe: Recipe = DEFAULT_RECIPE, row_cost: float = 1) -> Self:
        """Returns a copy with the preset's values for the keys that were not set."""
        if preset not in recipe.pretrain:
            return self
        return recipe.pretrain[preset].apply(self, num_rows, row_cost)


class FinetuneConfig(TrainConfig):
    """Fine-tuning. The head is first trained on the frozen Transformer, and then both are trained together."""

    mode: Literal["full", "lora", "frozen"] = "full"
    """What is trained beside the head: the whole Transformer, low-rank adapters on it, or nothing.

    With `questions`, all but the first are `frozen` unless you set this.
    """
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
    embedding_dropout: Rate | None = None
    """In the joint steps, this replaces the model's rate, unless it is null. In `full` mode, `tiny` sets 0.4."""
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
        self,
        preset: Preset,
        num_rows: int,
        num_examples: int,
        *,
        recipe: Recipe = DEFAULT_RECIPE,
        row_cost: float = 1,
        num_devices: int = 1,
    ) -> Self:
        """Returns a copy with the preset's values for the keys of the joint steps that were not set."""
        if preset not in recipe.finetune:
            return self
        stage = recipe.finetune[preset]
        batch = {"per_device_batch_size": recipe.rows_in_joint_step(num_rows, num_examples)}
        values = batch | stage.values
        if self.mode == "lora":  # whose embeddings are frozen, and learn nothing by heart
            values.pop("embedding_dropout", None)
        return stage.replace(values=values).apply(self, num_rows, row_cost, num_devices)
