"""A run's stages, as they would be built on accelerators."""

import dataclasses
from collections.abc import Iterator

from jaxdomain.data import FinetuneDataset, Partitions
from jaxdomain.workflows.finetuning import Finetuning
from jaxdomain.workflows.inputs import RunTables
from jaxdomain.workflows.joint import JointStage
from jaxdomain.workflows.pretraining import Pretraining
from jaxdomain.workflows.stage import Stage


def accelerator_stages(inputs: RunTables) -> Iterator[Stage]:
    """Yields each stage that trains the Transformer."""
    config = inputs.spec.config
    corpus = inputs.corpus()
    for name in ("pretrain", "finetune"):
        settings = getattr(config, name)
        if settings.precision == "auto":  # which would choose for this machine
            config = config.replace(**{name: settings.replace(precision="bf16")})
    spec = dataclasses.replace(inputs.spec, config=config)

    if spec.base is None:
        yield Pretraining.of_run(spec, corpus.log, corpus.holdout, Partitions.whole(corpus, corpus.log.num_events))
    if inputs.labelled and config.finetune.mode != "frozen":
        examples, target, _ = inputs.labelled
        dataset = FinetuneDataset(corpus, examples, target, spec.example_config())
        datasets = Partitions.whole(dataset, len(dataset.indices("train")))
        yield JointStage(Finetuning.of_run(spec, datasets, spec.base, config.finetune))
