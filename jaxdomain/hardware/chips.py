"""The published figures of accelerators."""

from typing import NamedTuple

from jaxdomain.training.peaks import PEAK_TFLOPS


class Chip(NamedTuple):
    """A generation of TPU."""

    name: str
    """In an accelerator type, such as v5litepod-8."""
    cores: int
    """How many that type counts for each chip."""
    memory: float
    """In GiB."""
    tflops: float
    width: int
    """Of its matrix unit."""
    ring: float
    """The GB/s that it sends to its two neighbours together (Austin et al., 2025: How to Scale Your Model)."""


TPUS = {
    "v4": Chip("v4", 2, 32, PEAK_TFLOPS["TPU v4"], 128, 90),
    "v5e": Chip("v5litepod", 1, 16, PEAK_TFLOPS["TPU v5e"], 128, 90),
    "v5p": Chip("v5p", 2, 95, PEAK_TFLOPS["TPU v5p"], 128, 180),
    "v6e": Chip("v6e", 1, 32, PEAK_TFLOPS["TPU v6e"], 256, 180),
}
