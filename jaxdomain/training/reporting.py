"""Where records go: the terminal, log.jsonl, TensorBoard and wandb. Only the first host sends them."""

import contextlib
import datetime
import importlib.util
import logging
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import rich.console
import rich.progress
from jaxtyping import PyTree

from jaxdomain import storage
from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import InputError
from jaxdomain.training import hosts, log
from jaxdomain.training.log import LogRecord, Sink

logger = logging.getLogger(__name__)

PROFILED_STEPS = range(2, 7)
"""Counted from 0, where a run starts or resumes."""
PACKAGES = {"tensorboard": "tensorboardX", "wandb": "wandb"}


def check_outputs(config: TrainConfig) -> None:
    """Refuses, before anything compiles, to report where it cannot."""
    if config.output_dir is None and (config.report_to or config.profile):
        raise InputError("report_to and profile write into the output, but output_dir is None. Set it.")
    for name in config.report_to:
        if importlib.util.find_spec(PACKAGES[name]) is None:
            raise InputError(f"report_to: {name} needs {PACKAGES[name]}. Run: pip install 'jaxdomain[{name}]'")


class Reporter(contextlib.ExitStack):
    """Shows a bar on a terminal and logs plain lines elsewhere, and passes each record on."""

    def __init__(self, config: TrainConfig, stage: str, step: int, num_steps: int) -> None:
        super().__init__()
        self._stage = stage
        self._num_steps = num_steps
        self._first_step = step + 1
        self._sinks: list[Sink] = []
        self._bar: rich.progress.Progress | None = None
        self._profiler = self.enter_context(contextlib.ExitStack())
        self._profile_folder = None
        if config.profile and config.output_dir is not None:
            self._profile_folder = storage.as_path(config.output_dir) / "profile" / stage
        if not hosts.is_first_host():
            return
        self._sinks.append(self._show)
        if config.output_dir is not None:
            self._sinks.append(self.enter_context(log.appending(config.output_dir)))
            for name in config.report_to:
                tracker = {"tensorboard": _tensorboard, "wandb": _wandb}[name]
                self._sinks.append(self.enter_context(tracker(config, config.output_dir, stage, step)))
        console = rich.console.Console(stderr=True)
        if console.is_terminal:
            self._bar = self.enter_context(_make_bar(console))
            self._task = self._bar.add_task(stage, total=num_steps, completed=step, status="")

    def advance(self, step: int, result: PyTree) -> None:
        """Notes that a step has been started."""
        upcoming = step + 1 - self._first_step
        if self._profile_folder is not None and upcoming in (PROFILED_STEPS.start, PROFILED_STEPS.stop):
            jax.block_until_ready(result)
            self._profiler.close()
            if upcoming in PROFILED_STEPS:
                self._profiler.enter_context(jax.profiler.trace(str(self._profile_folder)))
        if self._bar is not None:
            self._bar.update(self._task, completed=step)

    def write(self, record: LogRecord) -> None:
        for sink in self._sinks:
            sink(record)

    def _show(self, record: LogRecord) -> None:
        numbers = _numbers(record)
        status = _status(numbers)
        scores = [f"{name} {x:.4f}" for name, x in numbers.items() if name.startswith("eval_") and "/" not in name]
        where = f"{self._stage} step {record['step']}/{self._num_steps}"
        if self._bar is not None:
            self._bar.update(self._task, status=", ".join(status))
            if scores:
                self._bar.console.print(f"{where}: {', '.join(scores)}", markup=False, highlight=False)
            return
        if "steps_per_second" in numbers and record["step"] < self._num_steps:
            seconds = (self._num_steps - record["step"]) / numbers["steps_per_second"]
            status.append(f"{datetime.timedelta(seconds=round(seconds))} left")
        logger.info("%s: %s", where, ", ".join(status + scores))


def _status(numbers: dict[str, float]) -> list[str]:
    """Words the loss, the speed, and the share of the time that went on waiting for data."""
    status = [f"loss {numbers['loss']:.4f}"] if "loss" in numbers else []
    for unit in ("events", "tokens", "rows"):
        if f"{unit}_per_second" in numbers:
            status.append(f"{numbers[f'{unit}_per_second']:,.0f} {unit}/s")
            break
    if "data_wait_per_second" in numbers:
        status.append(f"data wait {numbers['data_wait_per_second']:.0%}")
    return status


def _make_bar(console: rich.console.Console) -> rich.progress.Progress:
    return rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TextColumn("{task.fields[status]}", markup=False),
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=300,
    )


@contextlib.contextmanager
def _tensorboard(config: TrainConfig, output: str, stage: str, step: int) -> Iterator[Sink]:
    import tensorboardX

    folder = storage.as_path(output) / "tensorboard" / (config.run_name or "") / stage
    # purge_step hides what a killed run logged after its last checkpoint.
    with tensorboardX.SummaryWriter(str(folder), purge_step=step + 1 if step else 0) as writer:

        def write(record: LogRecord) -> None:
            for name, value in _numbers(record).items():
                writer.add_scalar(name, value, record["step"])

        yield write


@contextlib.contextmanager
def _wandb(config: TrainConfig, output: str, stage: str, step: int) -> Iterator[Sink]:
    import wandb

    name = config.run_name or storage.as_path(output).name
    folder = tempfile.gettempdir() if storage.is_remote(output) else str(storage.as_path(output))
    options: dict[str, Any] = {"name": f"{name}/{stage}", "group": name, "job_type": stage, "dir": folder}
    with wandb.init(**options, config=config.model_dump(mode="json"), reinit="create_new") as run:
        yield lambda record: run.log(_numbers(record), step=record["step"])


def _numbers(record: LogRecord) -> dict[str, float]:
    return {name: value for name, value in record.items() if name not in ("stage", "step") and value is not None}
