"""How to train."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxdomain.schema import Record


class TrainConfig(Record):
    """The settings of one training stage. The names follow transformers' `TrainingArguments`."""

    output_dir: str | None = None
    """Where checkpoints and log.jsonl go. None writes nothing."""
    num_epochs: PositiveInt = 10
    """Passes over the rows."""
    max_steps: PositiveInt | None = None
    """Optimizer steps; overrides `num_epochs`."""
    per_device_batch_size: PositiveInt = 32
    """Rows on one device at a time."""
    gradient_accumulation_steps: PositiveInt = 4
    """Micro-batches in one step."""
    learning_rate: PositiveFloat = 3e-4
    """The peak of the schedule."""
    lr_scheduler_type: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup_steps: NonNegativeInt = 500
    """Steps of linear warm-up. Unless it is set, at most a tenth of the run."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's decay; not on norms or biases."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are clipped to this norm."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of activations; weights stay fp32. `auto` is fp32 on a CPU and bf16 on accelerators."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    parallelism: Literal["data", "fsdp", "pmap"] = "data"
    """`fsdp` also shards weights and optimizer state over the devices."""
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
    dataloader_num_workers: NonNegativeInt = 0
    """Threads that build batches ahead of the step."""
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where else to send the log."""
    profile: bool = False
    """Write a profiler trace of a few early steps into the output."""
    run_name: str | None = None
    """The run's name in TensorBoard and wandb."""
    seed: NonNegativeInt = 42
    """Decides initial weights, the order of rows and dropout."""
