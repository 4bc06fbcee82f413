"""A run's stages, as they would be built on accelerators."""

import dataclasses
from collections.abc import Iterator

from jaxdomain.data import FinetuneDataset
from jaxdomain.workflows.finetuning import Finetuning
from jaxdomain.workflows.inputs import Inputs
from jaxdomain.workflows.joint import joint_flops
from jaxdomain.workflows.pretrain import Pretraining
from jaxdomain.workflows.stage import Stage


def accelerator_stages(inputs: Inputs) -> Iterator[tuple[Stage, int]]:
    """Each stage that trains the Transformer, and the FLOPs of a row that count towards its MFU."""
    config, corpus = inputs.setup.config, inputs.corpus()
    for name in ("pretrain", "finetune"):
        if (settings := getattr(config, name)).precision == "auto":  # which would choose for this machine
            config = config.replace(**{name: settings.replace(precision="bf16")})
    setup = dataclasses.replace(inputs.setup, config=config)

    if setup.base is None:
        pretraining = Pretraining.of_run(setup, corpus)
        yield pretraining.stage, pretraining.model.config.flops_per_position * pretraining.model.config.context
    if inputs.labelled and config.finetune.mode != "frozen":
        tuning = Finetuning.of_run(setup, FinetuneDataset(corpus, *inputs.labelled, setup.example_config()), setup.base)
        yield tuning.joint_stage(), joint_flops(tuning.model.config, tuning.config)
