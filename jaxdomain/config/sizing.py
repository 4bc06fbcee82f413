"""Fills in the settings of a stage that the user left open, from the preset and the size of the data."""

import dataclasses

from jaxdomain.config.model import HeadConfig
from jaxdomain.config.presets import Preset
from jaxdomain.config.recipe import Recipe
from jaxdomain.config.stages import FinetuneConfig, PretrainConfig, shortened
from jaxdomain.record import Defaults


@dataclasses.dataclass(frozen=True)
class Sizing:
    """All that decides those settings, apart from the data.

    Attributes:
        defaults: Those of the run's folder.
        preset: Whose numbers apply. Without one, a config is taken as it is.
        share: Of the usual number of steps, which is less for a run that continues an earlier one.
    """

    defaults: Defaults | None = None
    preset: Preset | None = None
    share: float = 1

    @property
    def recipe(self) -> Recipe:
        return Recipe().under(self.defaults)

    def pretraining(self, config: PretrainConfig, num_rows: int, row_cost: float) -> PretrainConfig:
        if self.preset is None:
            return config
        return shortened(config.sized(self.preset, num_rows, self.defaults, row_cost), config, num_rows, self.share)

    def finetuning(self, config: FinetuneConfig, num_rows: int, num_examples: int, row_cost: float) -> FinetuneConfig:
        if self.preset is None or config.mode == "frozen":
            return config
        sized = config.sized(self.preset, num_rows, num_examples, self.defaults, row_cost)
        return shortened(sized, config, num_rows, self.share)

    def head_alone(self, config: FinetuneConfig, num_examples: int, num_devices: int) -> FinetuneConfig | None:
        return config.for_head_alone(num_examples, num_devices, self.defaults, self.share)

    def head(self, head: HeadConfig, num_examples: int) -> HeadConfig:
        """The more examples there are, the fewer of their features need to be hidden."""
        if self.preset is None:
            return head
        scarcity = self.recipe.scarcity(num_examples)
        return head if scarcity == 1 else head.with_defaults(feature_dropout=round(head.feature_dropout * scarcity, 2))
