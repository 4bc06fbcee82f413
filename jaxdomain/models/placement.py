"""Keeps each row on its own device. Without a mesh, or inside `pmap` or `shard_map`, there is nothing to do."""

from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, PyTree


def platform() -> str:
    """What is being traced for: `cpu`, `gpu` or `tpu`. A mesh may hold devices that this machine does not."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.default_backend() if device is None else device.platform


def device_kind() -> str:
    """Names the kind of device that is being traced for, such as `NVIDIA H100 80GB HBM3`."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.local_devices()[0]
    return device.device_kind


def pin_rows(x: Array) -> Array:
    """Splits an array, and its gradient, by rows. Beside sharded weights the compiler might gather the rows instead."""
    rows = _by_rows(x)
    return x if rows is None else jax.lax.with_sharding_constraint(x, rows)


def pin_whole(x: Array) -> Array:
    """Gives each device all of a weight that FSDP may have sharded."""
    return jax.lax.with_sharding_constraint(x, PartitionSpec()) if _is_spread() else x


def on_each_device(fn: Callable[..., PyTree], *inputs: Array, shared: tuple[Array, ...] = ()) -> PyTree:
    """Runs `fn(*inputs, *shared)` on each device's own rows of `inputs`, and joins the results along axis 0."""
    rows = _by_rows(inputs[0])
    if rows is None:
        return fn(*inputs, *shared)
    specs = (rows,) * len(inputs) + (PartitionSpec(),) * len(shared)
    return jax.shard_map(fn, in_specs=specs, out_specs=rows, check_vma=False)(*inputs, *shared)


def _by_rows(x: Array) -> PartitionSpec | None:
    mesh = jax.sharding.get_abstract_mesh()
    return PartitionSpec(mesh.axis_names) if _is_spread() and len(x) % mesh.size == 0 else None


def _is_spread() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size > 1 and mesh.are_all_axes_auto
