"""Accelerators that are not here, described to their compiler: libtpu, or XLA's CUDA plugin.

JAX is imported only once the environment is set, as both read it when they start.
"""

import contextlib
import importlib.util
import math
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxdomain.errors import InputError
from jaxdomain.hardware.chips import GPUS, TPUS, Chip, Gpu, Tpu

_GPUS_PER_HOST = 8
# Tuning would run kernels on a card. Without it, XLA may pick tiles that a Triton product cannot take, and fail.
_UNTUNED = {"xla_gpu_autotune_level": "0", "xla_gpu_enable_triton_gemm": False}


class Topology(NamedTuple):
    """Some chips of one kind, as devices that a program can be compiled for, and the options to compile it with."""

    chip: Chip
    devices: list[Any]
    compiler_options: dict[str, Any] | None = None

    @property
    def chips_per_host(self) -> int:
        return len(self.devices) // len({device.process_index for device in self.devices})


def describe(name: str) -> contextlib.AbstractContextManager[Topology]:
    """Gives the topology of a name such as `v5e:2x4` or `h100:8`. From then on JAX runs on the CPU."""
    kind, _, size = name.lower().partition(":")
    if kind in TPUS and re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", size):
        return _tpu_slice(TPUS[kind], f"{kind}:{size}", math.prod(map(int, size.split("x"))))
    if kind in GPUS and re.fullmatch(r"[1-9]\d*", size):
        return contextlib.nullcontext(_gpus(GPUS[kind], int(size)))
    raise InputError(
        f"'{name}' is not a topology. Write a TPU slice like v5e:2x4 (for {', '.join(TPUS)}), "
        f"or a number of GPUs like h100:8 (for {', '.join(GPUS)})."
    )


@contextlib.contextmanager
def _tpu_slice(tpu: Tpu, name: str, count: int) -> Iterator[Topology]:
    if importlib.util.find_spec("libtpu") is None:
        raise InputError("`plan` needs libtpu. Install jaxdomain with its `tpu` extra, in an environment of its own.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as logs:
        os.environ.update(  # told all this, libtpu does not ask the cloud's metadata server
            TPU_SKIP_MDS_QUERY="1",
            TPU_ACCELERATOR_TYPE=f"{tpu.family}-{tpu.cores * count}",
            TPU_WORKER_ID="0",
            TPU_WORKER_HOSTNAMES="localhost",
            ALLOW_MULTIPLE_LIBTPU_LOAD="1",
            TPU_LOG_DIR=logs,
        )
        yield Topology(tpu, _devices(name, "tpu"))


def _gpus(gpu: Gpu, count: int) -> Topology:
    per_host = min(count, _GPUS_PER_HOST)
    if count % per_host:
        raise InputError(f"{count} GPUs do not fill hosts of {per_host}. Give at most {per_host}, or a multiple.")
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        raise InputError("`plan` needs XLA's CUDA plugin, though no GPU. Install jaxdomain with its `cuda` extra.")
    layout = f"1x{count // per_host}x{per_host}"  # slices, hosts, cards
    devices = _devices(gpu.kind, "cuda", target_config=_target_config(gpu), topology=layout)
    return Topology(gpu, devices, _UNTUNED)


def _devices(name: str, platform: str, **description: str) -> list[Any]:
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax
    from jax.experimental import topologies

    from jaxdomain.training.devices import in_ring_order

    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # loads the plugins
    try:
        return in_ring_order(topologies.get_topology_desc(name, platform, **description).devices)
    except jax.errors.JaxRuntimeError as error:
        raise InputError(f"The compiler does not know the topology {name}: {error}") from None


def _target_config(gpu: Gpu) -> str:
    """Writes XLA's `GpuTargetConfigProto` as text. The limits that are spelt out hold for every card since Ampere."""
    extension = "feature_extension: ACCELERATED_FEATURES" if gpu.capability >= 9 else ""
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.kind}"
        dnn_version_info {{ major: 9 minor: 12 }}
        runtime_version {{ major: 13 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {gpu.capability} {extension} }}
            core_count: {gpu.multiprocessors}
            fpus_per_core: {gpu.lanes}
            clock_rate_ghz: {gpu.clock}
            device_memory_size: {int(gpu.memory * 2**30)}
            memory_bandwidth: {gpu.bandwidth * 10**9}
            l2_cache_size: {gpu.cache * 2**20}
            shared_memory_per_core: {gpu.shared_memory * 1024}
            shared_memory_per_block_optin: {(gpu.shared_memory - 1) * 1024}
            shared_memory_per_block: 49152
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: 2048
            registers_per_block_limit: 65536
            registers_per_core_limit: 65536
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}
    """
