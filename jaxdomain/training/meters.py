"""From the totals of many steps to the numbers of one record."""

import collections
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxdomain.errors import InputError, RunError
from jaxdomain.training.compiled import StepResult
from jaxdomain.training.peaks import PEAK_TFLOPS
from jaxdomain.training.progress import Progress
from jaxdomain.training.step import Totals

LAG = 2
"""How many steps the host may be ahead of the devices: enough to keep them busy, few enough to stop soon."""

COUNTS = ("events", "tokens")
"""Entries of a loss's `aux` that are logged as rates."""

DATA_WAIT = "data_wait"
"""The seconds spent waiting for data. As a rate, they are a share of the time."""

Sums = dict[str, list[float]]
"""By name, `[sum]` or `[sum, weight]`."""


def add(sums: Sums, totals: Totals) -> None:
    """Adds one batch's totals, in float64. As in `train_step`, no entry of `aux` stands in for the loss."""
    aux = {name: value for name, value in totals.aux.items() if name not in ("loss", *COUNTS)}
    for name, value in {"loss": (totals.loss_sum, totals.weight), **aux}.items():
        parts = [_number(name, part) for part in (value if isinstance(value, tuple) else (value,))]
        sums[name] = [old + new for old, new in zip(sums.get(name, (0.0, 0.0)), parts, strict=False)]


def report(sums: Sums, prefix: str = "") -> dict[str, float]:
    """Returns sums as they are and pairs as their ratio. A ratio with no weight behind it is left out."""
    metrics = {}
    for name, parts in sums.items():
        match parts:
            case [total]:
                metrics[prefix + name] = total
            case [total, weight] if weight:
                metrics[prefix + name] = total / weight
    return metrics


class Meter:
    """Leaves the steps' results on the devices until they are needed, and then adds them to `progress`.

    Rates are over the time spent on steps: compiling, evaluating and saving do not count.
    """

    def __init__(self, progress: Progress, flops_per_row: float | None, devices: Sequence[Any]) -> None:
        self._progress = progress
        self._flops_per_row = flops_per_row
        self._peak = PEAK_TFLOPS.get(devices[0].device_kind, 0) * 1e12 * len(devices)
        self._pending: list[StepResult] = []
        self._latest: dict[str, float] = {}
        self._counts: dict[str, float] = collections.defaultdict(float)
        self._seconds = 0.0
        self.start()

    def start(self) -> None:
        """Starts the clock."""
        self._started = time.perf_counter()

    def timing(self, batches: Iterable[PyTree]) -> Iterator[PyTree]:
        """Yields the batches, and counts the time spent waiting for those that came after the devices had run dry."""
        asked = time.perf_counter()
        for batch in batches:
            newest_loss: Any = self._pending[-1].totals.loss_sum if self._pending else None
            devices_are_busy = newest_loss is not None and not newest_loss.is_ready()
            self._counts[DATA_WAIT] += 0 if devices_are_busy else time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def push(self, result: StepResult) -> None:
        """Takes a step that has been started, and waits for the one `LAG` before it."""
        self._pending.append(result)
        if len(self._pending) > LAG:
            self._pending[-1 - LAG].totals.loss_sum.block_until_ready()

    def collect(self) -> None:
        """Waits for the steps under way, stops the clock, and raises if any of them was not finite."""
        progress = self._progress
        results = jax.device_get(self._pending)
        self._seconds += time.perf_counter() - self._started
        self._pending.clear()
        for step, (totals, metrics) in enumerate(results, progress.step - len(results) + 1):
            is_overflow = metrics["skipped"] and metrics.get("loss_scale", 1) > 1  # routine, while the scale can fall
            if math.isfinite(totals.loss_sum) and math.isfinite(metrics["grad_norm"]):
                add(progress.sums, totals)
            elif not is_overflow:
                raise RunError(
                    f"The loss or its gradient is no longer finite at step {step}. No checkpoint was written from "
                    "that step on. Lower learning_rate, or look for extreme values in the data."
                )
            progress.skipped_steps += int(metrics.pop("skipped"))
            self._latest = {name: float(value) for name, value in metrics.items()}
            self._counts["steps"] += 1
            self._counts["rows"] += progress.rows_at(step)
            for name in COUNTS:
                if name in totals.aux:
                    self._counts[name] += _number(name, totals.aux[name])

    def report(self) -> dict[str, float]:
        """The sums in `progress`, the last step's own metrics, and the rates since the last report."""
        metrics = report(self._progress.sums) | self._latest
        if self._progress.skipped_steps:
            metrics["skipped_steps"] = self._progress.skipped_steps
        metrics |= {f"{name}_per_second": count / self._seconds for name, count in self._counts.items()}
        if self._flops_per_row:
            metrics["flops_per_second"] = metrics["rows_per_second"] * self._flops_per_row
            if self._peak:
                metrics["mfu"] = metrics["flops_per_second"] / self._peak
        self._counts.clear()
        self._seconds = 0.0
        return metrics


def _number(name: str, value: Any) -> float:
    if getattr(value, "shape", None) != ():
        raise InputError(
            f"The loss's aux[{name!r}] cannot be logged: it has the shape {jax.tree.map(np.shape, value)}. "
            "Return a sum over the batch, or a (sum, weight) pair."
        )
    return float(value)
