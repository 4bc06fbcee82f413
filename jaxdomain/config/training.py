"""How to train."""

import math
import os
from typing import Annotated, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxdomain.record import Record

Precision = Literal["auto", "fp32", "bf16", "fp16"]


class TrainConfig(Record):
    """The settings of one training stage. The names follow transformers' `TrainingArguments`."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False)

    output_dir: str | None = None
    """Where checkpoints and log.jsonl go. None writes nothing."""
    num_epochs: PositiveInt = 10
    """Passes over the rows."""
    max_steps: PositiveInt | None = None
    """Optimizer steps; overrides `num_epochs`."""
    step_bounds: tuple[NonNegativeInt, PositiveInt] | None = None
    """The fewest and the most steps that `num_epochs` may come to. A preset sets them, unless you set a length."""
    per_device_batch_size: PositiveInt = 32
    """Rows on one device at a time."""
    gradient_accumulation_steps: PositiveInt = 4
    """Micro-batches in one step."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` trains the dense layers' matrices by Muon, which needs fewer steps, and all other weights by AdamW."""
    learning_rate: PositiveFloat = 3e-4
    """The peak of the schedule."""
    lr_scheduler_type: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup_steps: NonNegativeInt = 500
    """Steps of linear warm-up. Unless it is set, at most a tenth of the run."""
    warmup_ratio: Annotated[float, pydantic.Field(ge=0, le=1)] | None = None
    """The warm-up as a share of the run; overrides `warmup_steps`."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled, as in AdamW; not on norms or biases."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are clipped to this norm."""
    precision: Precision = "auto"
    """Of activations; weights stay fp32. `auto` is fp32 on a CPU and bf16 on accelerators."""
    gradient_checkpointing: bool = False
    """Recompute each layer, but for its attention, in the backward pass, to save memory."""
    parallelism: Literal["data", "fsdp", "pmap"] = "data"
    """`fsdp` also shards weights and optimizer state over the devices. Use it only if they do not fit on one."""
    logging_steps: PositiveInt = 50
    """Steps between log records."""
    eval_steps: PositiveInt = 500
    """Steps between evaluations."""
    early_stopping_patience: PositiveInt | None = None
    """Stop after this many evaluations without a new best."""
    save_steps: PositiveInt = 500
    """Steps between checkpoints."""
    save_total_limit: PositiveInt = 3
    """How many of the newest checkpoints to keep, beside the best."""
    resume_from_checkpoint: str | None = None
    """A checkpoint's folder to start from, in place of the newest in the output."""
    dataloader_num_workers: NonNegativeInt | None = None
    """Workers that make batches ahead of the step. By default two for each accelerator, and none on a CPU."""
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where else to send the log."""
    profile: bool = False
    """Write a profiler trace of a few early steps into the output."""
    run_name: str | None = None
    """The run's name in TensorBoard and wandb."""
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)] = 42
    """Decides initial weights, the order of rows and dropout."""

    @pydantic.field_validator("output_dir", "resume_from_checkpoint", mode="before")
    @classmethod
    def _path_as_text(cls, value: object) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @pydantic.field_validator("report_to", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return () if value in (None, "none") else (value,) if isinstance(value, str) else value

    @pydantic.field_validator("step_bounds")
    @classmethod
    def _in_order(cls, bounds: tuple[int, int] | None) -> tuple[int, int] | None:
        if bounds is not None and bounds[0] > bounds[1]:
            raise ValueError("must give the fewest steps first, and then the most")
        return bounds

    @property
    def sets_length(self) -> bool:
        """Whether the steps or the epochs were set, so that no preset chooses them."""
        return not self.model_fields_set.isdisjoint({"num_epochs", "max_steps"})

    @property
    def rows_per_device(self) -> int:
        """Rows that one device takes in one step."""
        return self.per_device_batch_size * self.gradient_accumulation_steps

    def steps_for(self, num_rows: int, batch_size: int) -> int:
        """The length of the run, where `batch_size` counts the rows of one step on all devices."""
        if self.max_steps is not None:
            return self.max_steps
        steps = self.num_epochs * math.ceil(num_rows / batch_size)
        fewest, most = self.step_bounds or (steps, steps)
        return min(max(steps, fewest), most)

    def warmup_for(self, num_steps: int) -> int:
        """The length of the warm-up."""
        if self.warmup_ratio is not None:
            return round(self.warmup_ratio * num_steps)
        return self.warmup_steps if "warmup_steps" in self.model_fields_set else min(self.warmup_steps, num_steps // 10)


class DistributedConfig(Record):
    """Several hosts, each of which runs the same command."""

    enabled: bool = False
    """Join other hosts. On a TPU pod slice or under Slurm this is enough: JAX finds them."""
    coordinator_address: str | None = None
    """HOST:PORT of process 0. With it, nothing is detected, and the next two keys are needed."""
    num_processes: PositiveInt | None = None
    """How many processes there are in all."""
    process_id: NonNegativeInt | None = None
    """Which of them this is, from 0."""

    @pydantic.model_validator(mode="after")
    def _all_or_none(self) -> Self:
        given = [value is not None for value in (self.coordinator_address, self.num_processes, self.process_id)]
        if any(given) and not all(given):
            raise ValueError("give all of coordinator_address, num_processes and process_id, or none of them")
        if self.num_processes is not None and (self.process_id or 0) >= self.num_processes:
            raise ValueError(f"process_id counts from 0, so it must be less than num_processes ({self.num_processes})")
        return self

    @property
    def wanted(self) -> bool:
        """Naming a coordinator asks for several hosts too."""
        return self.enabled or self.coordinator_address is not None
