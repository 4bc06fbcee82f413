"""From the totals of many steps to the numbers of one record."""

import collections
import math
import time
from collections.abc import Sequence
from typing import Any

from jaxdomain.training.step import Totals

COUNTS = ("events", "tokens")
"""Entries of a loss's `aux` that are logged as rates."""

# The makers' figures for dense bf16, in TFLOP/s, by JAX's `device_kind`. On a TPU v3, a device is half of a chip.
PEAK_TFLOPS = {
    "TPU v3": 123 / 2,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H200": 989,
    "NVIDIA L4": 121,
}

Sums = dict[str, list[float]]
"""By name, `[sum]` or `[sum, weight]`."""


def add(sums: Sums, totals: Totals) -> None:
    """Adds one batch's totals, in float64."""
    for name, value in {"loss": (totals.loss_sum, totals.weight), **totals.aux}.items():
        if name not in COUNTS:
            parts = value if isinstance(value, tuple) else (value,)
            sums[name] = [old + float(new) for old, new in zip(sums.get(name, (0.0, 0.0)), parts, strict=False)]


def report(sums: Sums, prefix: str = "") -> dict[str, float]:
    """Sums as they are and pairs as their ratio. A ratio with no weight behind it is left out."""
    return {prefix + name: parts[0] / math.prod(parts[1:]) for name, parts in sums.items() if all(parts[1:])}


class Speed:
    """Rates over the time spent on steps. Compiling, evaluating and saving are not counted."""

    def __init__(self, flops_per_row: float | None, devices: Sequence[Any]) -> None:
        self._flops_per_row = flops_per_row
        self._peak = PEAK_TFLOPS.get(devices[0].device_kind, 0) * 1e12 * len(devices)
        self._counts: dict[str, float] = collections.defaultdict(float)
        self._seconds = 0.0
        self.start()

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        self._seconds += time.perf_counter() - self._started

    def count(self, rows: int, totals: Totals) -> None:
        counts = {"steps": 1, "rows": rows} | {name: totals.aux[name] for name in COUNTS if name in totals.aux}
        for name, count in counts.items():
            self._counts[name] += float(count)

    def report(self) -> dict[str, float]:
        """The rates since the last report."""
        rates = {f"{name}_per_second": count / self._seconds for name, count in self._counts.items()}
        if self._flops_per_row:
            rates["flops_per_second"] = rates["rows_per_second"] * self._flops_per_row
            if self._peak:
                rates["mfu"] = rates["flops_per_second"] / self._peak
        self._counts.clear()
        self._seconds = 0.0
        return rates
