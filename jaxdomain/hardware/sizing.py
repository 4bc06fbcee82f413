"""What a stage would take on some chips: its memory, its traffic, and the most MFU that they and their host allow."""

import bisect
import dataclasses
import functools
import math
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdomain.config.training import TrainConfig
from jaxdomain.hardware import costs
from jaxdomain.hardware.topology import Topology
from jaxdomain.training.batches import Rows, take
from jaxdomain.training.feeding import WORKERS_PER_CHIP
from jaxdomain.workflows.stage import Stage

_GIB = 2**30
_TIMED_ROWS = 32
_MOST_CORES = 256  # of a large host


class StepPlan(NamedTuple):
    """A step with one size of micro-batch, on one chip. If the compiler refused it, only its memory may be known.

    Attributes:
        needed: Its memory, in GiB.
        sent: The bytes that it sends.
        seconds: The time of its matrix products or of its traffic, whichever is the slower.
        held: The GiB of its weights, optimizer state and batch, which stay on the chip between steps.
    """

    config: TrainConfig
    fits: bool
    needed: float | None
    sent: float = math.nan
    seconds: float = math.nan
    held: float = 0


class Speed(NamedTuple):
    """The most that one host and its chips can do, in rows a second.

    Attributes:
        peak: What the chips would take at an MFU of 100%.
        chips: What they can take, by their matrix products and their traffic.
        core: What one core makes.
        workers: How many cores make rows.
    """

    peak: float
    chips: float
    core: float
    workers: int

    @property
    def ceiling(self) -> float:
        """On the MFU."""
        return min(self.peak, self.chips, self.core * self.workers) / self.peak

    @property
    def cores_needed(self) -> int:
        """How many cores it would take to keep the chips busy."""
        return math.ceil(min(self.peak, self.chips) / self.core)

    def __str__(self) -> str:
        is_starved = self.cores_needed > self.workers
        lines = [
            f"MFU at most {100 * self.ceiling:.3g}% (an estimate), set by {'the host' if is_starved else 'the chips'}.",
            f"A core like this machine's makes {self.core:,.0f} rows a second.",
            f"Cores that a host needs to keep its chips busy: {self.cores_needed:,}.",
            f"Workers that the run starts there, each on a core: {self.workers}.",
        ]
        if self.cores_needed > _MOST_CORES:
            lines.append("No host has so many. Choose a larger preset, or fewer chips.")
        elif is_starved:
            lines.append("Raise dataloader_num_workers, if the host has the cores.")
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class StagePlan:
    """A stage's step as it is configured, and with the largest micro-batch that fits and gives the same batch.

    Attributes:
        rows_per_core: How many rows one core of this machine makes in a second.
        largest: That of one row if none fits, and None if it was not looked for.
    """

    stage: str
    topology: Topology
    flops_per_row: float
    rows_per_core: float
    given: StepPlan
    largest: StepPlan | None = None

    @property
    def fits(self) -> bool:
        return self.given.fits

    def speed(self, step: StepPlan) -> Speed:
        num_chips = self.topology.chips_per_host
        workers = step.config.dataloader_num_workers
        return Speed(
            peak=num_chips * self.topology.chip.peak / self.flops_per_row,
            chips=num_chips * step.config.rows_per_device / step.seconds,
            core=self.rows_per_core,
            workers=WORKERS_PER_CHIP * num_chips if workers is None else max(workers, 1),
        )

    def __str__(self) -> str:
        return "\n  ".join(self._lines())

    def _lines(self) -> Iterator[str]:
        config = self.given.config
        batch = f"{config.per_device_batch_size} rows x {config.gradient_accumulation_steps} micro-batches"
        yield f"{self.stage}: {batch} {verdict(self.given.needed, self.topology.chip.usable_memory, self.fits)}"
        if self.fits:
            yield from self._costs(self.given)
        if self.largest is not None:
            yield from self._advice(self.largest)

    def _costs(self, step: StepPlan) -> Iterator[str]:
        yield f"Each chip sends {step.sent / 1e9:.3g} GB in a step."
        yield from str(self.speed(step)).splitlines()

    def _advice(self, largest: StepPlan) -> Iterator[str]:
        config = largest.config
        flag = f"--{self.stage}."
        if self.fits and self.given.config.gradient_accumulation_steps == 1:
            yield "The whole batch is one micro-batch already."
        elif self.fits and largest is self.given:
            yield "No larger micro-batch fits and gives the same batch."
        elif largest.fits:
            yield f"The largest micro-batch that fits and gives the same batch needs {largest.needed:.2f} GiB:"
            yield (
                f"  {flag}per-device-batch-size {config.per_device_batch_size} "
                f"{flag}gradient-accumulation-steps {config.gradient_accumulation_steps}"
            )
            yield from (f"  {line}" for line in self._costs(largest))
        else:
            yield "Not even one row fits. Try:"
            if not config.gradient_checkpointing:
                yield f"  {flag}gradient-checkpointing True, to keep little more than one layer's activations"
            if config.parallelism != "fsdp":
                yield f"  {flag}parallelism fsdp, to spread weights and optimizer state over the chips"
            yield "  a shorter --model.context, or chips with more memory"


def plan_stage(stage: Stage, topology: Topology, search: bool = True) -> StagePlan:
    """Compiles the step as configured, and with `search` bisects the micro-batches that divide a device's rows."""
    total = stage.config.rows_per_device
    usual = stage.config.per_device_batch_size

    @functools.cache
    def step(rows: int) -> StepPlan:
        config = stage.config.replace(per_device_batch_size=rows, gradient_accumulation_steps=total // rows)
        return plan_step(stage.trace(topology.devices, config), config, topology)

    plan = StagePlan(stage.name, topology, stage.flops_per_row, _rows_per_core(stage.rows.source), step(usual))
    if not search:
        return plan
    sizes = [rows for rows in range(1, total + 1) if total % rows == 0]
    place = sizes.index(usual)
    low, high = (place + 1, len(sizes)) if plan.fits else (0, place)
    num_fitting = bisect.bisect_left(sizes, True, low, high, key=lambda rows: not step(rows).fits)
    return dataclasses.replace(plan, largest=step(sizes[max(num_fitting - 1, 0)]))


def plan_step(traced: jax.stages.Traced, config: TrainConfig, topology: Topology) -> StepPlan:
    """Compiles a traced step, and reads its costs off the program."""
    chip = topology.chip
    num_devices = len(topology.devices)
    compiled, needed = compile_for(traced, topology)
    if compiled is None or needed is None:
        return StepPlan(config, fits=False, needed=needed)
    sent = sum(costs.traffic(compiled.as_text() or "", num_devices).values())
    multiplying = costs.matrix_flops(traced.jaxpr, num_devices, chip.width) / chip.peak
    sending = sent / (chip.ring * 1e9)
    usage: Any = compiled.memory_analysis()
    held = usage.argument_size_in_bytes / _GIB
    return StepPlan(config, needed <= chip.usable_memory, needed, sent, max(multiplying, sending), held)


def compile_for(traced: jax.stages.Traced, topology: Topology) -> tuple[jax.stages.Compiled | None, float | None]:
    """Returns the program, unless it needs too much memory to be compiled, and its GiB, if the compiler says them."""
    try:
        compiled = traced.lower().compile(topology.compiler_options)
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        used = re.search(r"(?:Used |temporaries \()([\d.]+)G", str(error))
        return None, float(used[1]) if used else None
    usage: Any = compiled.memory_analysis()
    kept = usage.argument_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
    return compiled, (kept + usage.temp_size_in_bytes + usage.generated_code_size_in_bytes) / _GIB


def verdict(needed: float | None, usable: float, fits: bool) -> str:
    """Says whether a program's memory fits a chip, as the end of a sentence."""
    amount = "more than it has" if needed is None else f"{needed:.2f} GiB"
    return f"need {amount} on each chip, of {usable:.3g} GiB usable: {'it fits' if fits else 'it does not fit'}."


def _rows_per_core(rows: Rows) -> float:
    """Times the making of a batch, after one that loads whatever is loaded only once."""
    indices = np.arange(2 * _TIMED_ROWS) % len(rows)
    take(rows, indices[:_TIMED_ROWS])
    start = time.process_time()
    take(rows, indices[_TIMED_ROWS:])
    return _TIMED_ROWS / max(time.process_time() - start, 1e-6)
