"""A run's stages, as they would be built on accelerators."""

import dataclasses
from typing import NamedTuple

from jaxdomain.data import FinetuneDataset, Partitions
from jaxdomain.workflows.finetuning import Finetuning
from jaxdomain.workflows.inputs import RunTables
from jaxdomain.workflows.joint import JointStage
from jaxdomain.workflows.pretraining import Pretraining
from jaxdomain.workflows.stage import Stage


class Stages(NamedTuple):
    """A run lacks the first if it is given a pre-trained model, and the second if it has no labels."""

    pretraining: Pretraining | None
    tuning: Finetuning | None

    @property
    def joint(self) -> JointStage | None:
        """The joint steps of fine-tuning, unless the Transformer stays frozen."""
        return None if self.tuning is None or self.tuning.config.mode == "frozen" else JointStage(self.tuning)

    @property
    def of_transformer(self) -> list[Stage]:
        """Each stage that trains the Transformer."""
        return [stage for stage in (self.pretraining, self.joint) if stage is not None]


def accelerator_stages(inputs: RunTables) -> Stages:
    """Builds the stages with the precision that accelerators would get."""
    config = inputs.spec.config
    corpus = inputs.corpus()
    for name in ("pretrain", "finetune"):
        settings = getattr(config, name)
        if settings.precision == "auto":  # which would choose for this machine
            config = config.replace(**{name: settings.replace(precision="bf16")})
    spec = dataclasses.replace(inputs.spec, config=config)

    pretraining = tuning = None
    if spec.base is None:
        corpora = Partitions.whole(corpus, corpus.log.num_events)
        pretraining = Pretraining.of_run(spec, corpus.log, corpus.holdout, corpora)
    if inputs.labelled:
        examples, target, _ = inputs.labelled
        dataset = FinetuneDataset(corpus, examples, target, spec.example_config())
        datasets = Partitions.whole(dataset, len(dataset.indices("train")))
        tuning = Finetuning.of_run(spec, datasets, spec.base, config.finetune)
    return Stages(pretraining, tuning)
