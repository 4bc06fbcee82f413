"""Fills in the settings of a stage that the user left open, from the preset and the size of the data."""

import dataclasses
import math
from typing import Any

from jaxdomain.config.model import HeadConfig
from jaxdomain.config.presets import Preset
from jaxdomain.config.recipe import DEFAULT_RECIPE, Config, Discovery, Recipe
from jaxdomain.config.stages import SIDE_EFFECTS, FinetuneConfig, PretrainConfig

_GENTLER = 3  # the full rate would undo what the weights of a continued run know


@dataclasses.dataclass(frozen=True)
class Sizing:
    """All that decides those settings, apart from the data.

    Attributes:
        recipe: The numbers that the run started with.
        preset: Whose numbers apply. Without one, a config is taken as it is.
        share: Of the usual number of steps, which is less for a run that continues an earlier one.
    """

    recipe: Recipe = DEFAULT_RECIPE
    preset: Preset | None = None
    share: float = 1

    @property
    def discovery(self) -> Discovery | None:
        """The numbers for a catalogue whose items users seldom repeat, if the preset has any."""
        return self.recipe.discovery if self.preset == "tiny" else None

    def for_discovery(self) -> "Sizing":
        """Returns a copy that pre-trains by those numbers."""
        assert self.discovery is not None
        return dataclasses.replace(self, recipe=self.recipe.replace(pretrain={self.preset: self.discovery.stage}))

    def pretraining(self, config: PretrainConfig, num_rows: int, row_cost: float = 1) -> PretrainConfig:
        """Returns the settings of pre-training."""
        if self.preset is None:
            return config
        sized = config.sized(self.preset, num_rows, recipe=self.recipe, row_cost=row_cost)
        if self.share < 1 and sized.optimizer == "muon" and "learning_rate" not in config.model_fields_set:
            sized = sized.replace(learning_rate=sized.learning_rate / _GENTLER)
        return self._shortened(sized, config, num_rows)

    def finetuning(
        self, config: FinetuneConfig, num_rows: int, num_examples: int, row_cost: float = 1, num_devices: int = 1
    ) -> FinetuneConfig:
        """Returns the settings of the joint steps."""
        if self.preset is None or config.mode == "frozen":
            return config
        sized = config.sized(
            self.preset, num_rows, num_examples, recipe=self.recipe, row_cost=row_cost, num_devices=num_devices
        )
        return self._shortened(sized, config, num_rows)

    def head_alone(self, config: FinetuneConfig, num_examples: int, num_devices: int) -> FinetuneConfig | None:
        """Returns the settings of the head's steps on the frozen Transformer, or None if it takes none.

        A row is one example here.
        """
        recipe = self.recipe
        steps = config.head_first_steps
        if steps is None:
            steps = math.ceil(self.share * recipe.steps_of_head(num_examples))
        rate = config.head_first_learning_rate
        if self.share < 1 and "head_first_learning_rate" not in config.model_fields_set:
            rate /= _GENTLER
        usual: dict[str, Any] = {
            "per_device_batch_size": max(recipe.batch_size // num_devices, 1),
            "eval_steps": max(steps // recipe.head_evaluations, 1),
            "weight_decay": recipe.decay_of_head(num_examples),
        }
        if config.mode == "frozen":
            return _as_only_stage(config.with_defaults(**usual), steps, rate)
        if steps == 0:
            return None
        return _as_first_stage(config).replace(**usual, max_steps=steps, learning_rate=rate)

    def head(self, head: HeadConfig, num_examples: int) -> HeadConfig:
        """Returns the head's shape. The more examples there are, the fewer of their features need to be hidden."""
        scarcity = self.recipe.scarcity(num_examples)
        if self.preset is None or scarcity == 1:
            return head
        return head.with_defaults(feature_dropout=round(head.feature_dropout * scarcity, 2))

    def _shortened(self, sized: Config, given: Config, num_rows: int) -> Config:
        """Cuts a stage to `share` of its length on any number of devices, unless the user set a length."""
        if self.share == 1 or given.sets_length:
            return sized
        steps = math.ceil(self.share * sized.steps_for(num_rows, sized.rows_per_device))
        config = sized.replace(num_epochs=math.ceil(self.share * sized.num_epochs))
        if sized.step_bounds is not None:
            fewest, _ = sized.step_bounds
            config = config.replace(step_bounds=(math.ceil(self.share * fewest), steps))
        if "eval_steps" not in given.model_fields_set:
            config = config.replace(eval_steps=min(sized.eval_steps, math.ceil(steps / 2)))
        return config


def _as_only_stage(config: FinetuneConfig, steps: int, rate: float) -> FinetuneConfig:
    """In `frozen` mode the head's steps are all there is, so the keys that were set apply to them."""
    if "learning_rate" in config.model_fields_set:
        rate = config.learning_rate
    config = config.with_defaults(head_learning_rate=rate)
    if not config.sets_length:
        config = config.replace(max_steps=max(steps, 1))
    return config.replace(learning_rate=config.head_learning_rate)


def _as_first_stage(config: FinetuneConfig) -> FinetuneConfig:
    """The keys that were set are meant for the joint steps, but for the seed and those that change no result."""
    shared = {*SIDE_EFFECTS, "seed"} - {"resume_from_checkpoint"}
    given = {key: value for key, value in config if key in config.model_fields_set & shared}
    unset = {key: value for key, value in config if key not in config.model_fields_set}
    return FinetuneConfig(**given).fill(**unset)
