"""What the compiler's program says of a stage on some chips: its memory, its traffic and the most MFU it allows."""

import bisect
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxdomain.config.training import TrainConfig
from jaxdomain.hardware import costs
from jaxdomain.hardware.chips import Chip
from jaxdomain.workflows.stage import Stage

_GIB = 2**30


class StepPlan(NamedTuple):
    """A step with one size of micro-batch, on one chip. What the compiler did not say, as it refused it, is None."""

    config: TrainConfig
    fits: bool
    needed: float | None
    """In GiB."""
    traffic: float | None = None
    """The GB that it sends."""
    ceiling: float | None = None
    """On MFU."""

    @property
    def speed(self) -> str:
        return f"{self.traffic:.2f} GB sent by each chip in a step; MFU at most {self.ceiling:.0%} (an estimate)"


@dataclasses.dataclass(frozen=True)
class StagePlan:
    """A stage's step as it is configured, and with the largest micro-batch that fits and gives the same batch."""

    stage: str
    available: float
    """In GiB."""
    given: StepPlan
    largest: StepPlan | None = None
    """That of one row if none fits, and None if it was not looked for."""

    @property
    def fits(self) -> bool:
        return self.given.fits

    def __str__(self) -> str:
        return "\n  ".join(self._lines())

    def _lines(self) -> Iterator[str]:
        given, largest, config, flag = self.given, self.largest, self.given.config, f"--{self.stage}."
        batch = f"{config.per_device_batch_size} rows x {config.gradient_accumulation_steps} micro-batches"
        needed = "more than it has" if given.needed is None else f"{given.needed:.2f} GiB"
        verdict = "it fits" if self.fits else "it does not fit"
        yield f"{self.stage}: {batch} need {needed} on each chip, of {self.available:g} GiB: {verdict}."
        if self.fits:
            yield given.speed
        if largest is None:
            return
        if self.fits and largest is given:
            yield "No larger micro-batch fits and gives the same batch."
        elif largest.fits:
            rows, steps = largest.config.per_device_batch_size, largest.config.gradient_accumulation_steps
            yield f"The largest micro-batch that fits and gives the same batch needs {largest.needed:.2f} GiB:"
            yield f"  {flag}per-device-batch-size {rows} {flag}gradient-accumulation-steps {steps}"
            yield f"  {largest.speed}"
        else:
            yield "Not even one row fits. Try:"
            if not config.gradient_checkpointing:
                yield f"  {flag}gradient-checkpointing True, to keep little more than one layer's activations"
            if config.parallelism != "fsdp":
                yield f"  {flag}parallelism fsdp, to spread weights and optimizer state over the chips"
            yield "  a shorter --model.context, or chips with more memory"


def plan_stage(stage: Stage, devices: Sequence[Any], chip: Chip, search: bool = True) -> StagePlan:
    """Compiles the step as configured, and with `search` bisects the micro-batches that divide a device's rows."""
    total, usual = stage.config.rows_per_device, stage.config.per_device_batch_size

    @functools.cache
    def step(rows: int) -> StepPlan:
        config = stage.config.replace(per_device_batch_size=rows, gradient_accumulation_steps=total // rows)
        return plan_step(stage.trace(devices, config), config, stage.flops_per_row, devices, chip)

    if not search:
        return StagePlan(stage.name, chip.memory, step(usual))
    sizes = [rows for rows in range(1, total + 1) if total % rows == 0]
    low, high = (sizes.index(usual) + 1, len(sizes)) if step(usual).fits else (0, sizes.index(usual))
    fitting = bisect.bisect_left(sizes, True, low, high, key=lambda rows: not step(rows).fits)
    return StagePlan(stage.name, chip.memory, step(usual), step(sizes[max(fitting - 1, 0)]))


def plan_step(
    traced: jax.stages.Traced, config: TrainConfig, flops_per_row: float, devices: Sequence[Any], chip: Chip
) -> StepPlan:
    try:
        compiled = traced.lower().compile()
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        used = re.search(r"(?:Used |temporaries \()([\d.]+)G", str(error))
        return StepPlan(config, False, float(used[1]) if used else None)
    usage: Any = compiled.memory_analysis()
    kept = usage.argument_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
    needed = (kept + usage.temp_size_in_bytes + usage.generated_code_size_in_bytes) / _GIB
    sent = sum(costs.traffic(compiled.as_text() or "", len(devices)).values())
    ceiling = mfu_ceiling(traced, flops_per_row * config.rows_per_device, sent, len(devices), chip)
    return StepPlan(config, needed <= chip.memory, needed, sent / 1e9, ceiling)


def mfu_ceiling(traced: jax.stages.Traced, flops: float, sent: float, num_devices: int, chip: Chip) -> float:
    """The MFU of a step in which a chip does these FLOPs and sends these bytes, if only the slower took any time."""
    peak = chip.tflops * 1e12
    seconds = max(costs.matrix_flops(traced.jaxpr, num_devices, chip.width) / peak, sent / (chip.ring * 1e9))
    return flops / peak / seconds
