"""The published figures of the accelerators that `plan` knows."""

import dataclasses

from jaxdomain.training.peaks import PEAK_TFLOPS

_JAX_SHARE = 0.75
"""Of a GPU's memory, JAX takes this much unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chip:
    """What limits a step on one accelerator.

    Attributes:
        kind: JAX's `device_kind`.
        memory: In GiB.
        width: Of the square matrix that it multiplies by at once.
        ring: The GB/s that it sends to its neighbours in a ring.
    """

    kind: str
    memory: float
    width: int
    ring: float

    @property
    def peak(self) -> float:
        """In FLOP/s, for dense bf16."""
        return PEAK_TFLOPS[self.kind] * 1e12

    @property
    def usable_memory(self) -> float:
        return self.memory


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tpu(Chip):
    """A generation of TPU. Its `ring` is from Austin et al., 2025: How to Scale Your Model.

    Attributes:
        family: Its name in an accelerator type, such as v5litepod-8.
        cores: How many that type counts for each chip.
    """

    family: str
    cores: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpu(Chip):
    """An NVIDIA card on NVLink, with what XLA must be told of it.

    Attributes:
        capability: The major number of its compute capability.
        multiprocessors: How many it has.
        lanes: The fp32 units of a multiprocessor.
        shared_memory: Of a multiprocessor, in KiB.
        cache: Its L2 cache, in MiB.
        clock: In GHz.
        bandwidth: Of its memory, in GB/s.
    """

    capability: int
    multiprocessors: int
    lanes: int
    shared_memory: int
    cache: int
    clock: float
    bandwidth: int
    width: int = 16

    @property
    def usable_memory(self) -> float:
        return _JAX_SHARE * self.memory


TPUS = {
    "v4": Tpu(kind="TPU v4", family="v4", cores=2, memory=32, width=128, ring=90),
    "v5e": Tpu(kind="TPU v5e", family="v5litepod", cores=1, memory=16, width=128, ring=90),
    "v5p": Tpu(kind="TPU v5p", family="v5p", cores=2, memory=95, width=128, ring=180),
    "v6e": Tpu(kind="TPU v6e", family="v6e", cores=1, memory=32, width=256, ring=180),
}

_A100 = Gpu(
    kind="NVIDIA A100-SXM4-40GB",
    memory=39.4,
    ring=300,
    capability=8,
    multiprocessors=108,
    lanes=64,
    shared_memory=164,
    cache=40,
    clock=1.41,
    bandwidth=1555,
)
_H100 = Gpu(
    kind="NVIDIA H100 80GB HBM3",
    memory=79.1,
    ring=450,
    capability=9,
    multiprocessors=132,
    lanes=128,
    shared_memory=228,
    cache=50,
    clock=1.98,
    bandwidth=3352,
)
GPUS = {
    "a100": _A100,
    "a100-80gb": dataclasses.replace(_A100, kind="NVIDIA A100-SXM4-80GB", memory=79.2, bandwidth=2039),
    "h100": _H100,
}
