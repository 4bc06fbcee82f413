"""Where arrays live: one mesh axis, over which rows are split and, under FSDP, weights too."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import InputError, check_count
from jaxdomain.training import hosts
from jaxdomain.training.batches import Batches, Rows, Split
from jaxdomain.training.trees import by_name, checksum, unwrap_keys

AXIS = "data"
_SMALL = 2**20  # numbers in a weight


def make_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """Returns a mesh of these devices, by default those of all hosts. Its axis is Auto, unlike `jax.make_mesh`'s."""
    if devices is None or set(devices) == set(jax.devices()):
        devices = in_ring_order(jax.devices())
    return Mesh(np.array(devices), (AXIS,))


def in_ring_order(devices: Sequence[Any]) -> list[Any]:
    """Orders the devices of whole slices so that a collective passes data between chips that are wired together."""
    slices = collections.defaultdict(list)
    for device in devices:
        slices[getattr(device, "slice_index", 0)].append(device)
    rings = [mesh_utils.create_device_mesh((len(chips),), chips) for chips in slices.values()]
    return [device for ring in rings for device in ring]


def shape_of(x: Any, sharding: NamedSharding | None = None, leading: tuple[int, ...] = ()) -> jax.ShapeDtypeStruct:
    """Describes an array or a number as JAX would hold it, behind some `leading` axes."""
    x = x if hasattr(x, "dtype") else jax.typeof(x)
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct((*leading, *x.shape), dtype, sharding=sharding)


def weight_shardings(tree: PyTree, mesh: Mesh, parallelism: str) -> PyTree:
    """Gives each device a copy or, under FSDP, cuts matrices along their longest axis that divides evenly."""

    def sharding(leaf: Any) -> NamedSharding:
        shape = np.shape(leaf)
        axes = [axis for axis, size in enumerate(shape) if size and size % mesh.size == 0]
        if parallelism != "fsdp" or len(shape) < 2 or not axes:
            return NamedSharding(mesh, P())
        longest = max(reversed(axes), key=lambda axis: shape[axis])  # on a tie, not the layers' axis of a scan
        return NamedSharding(mesh, P(*[None] * longest, AXIS))

    return jax.tree.map(sharding, tree)


def gather_small(params: PyTree) -> PyTree:
    """Inside a program, makes small weights whole on each device. Sharded, they would draw the rows to them."""
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, P()) if x.size < _SMALL else x, params)


def place(tree: PyTree, shardings: PyTree) -> PyTree:
    """Copies weights to the devices. If those are on several hosts, all must call it together, with equal weights."""
    if all(sharding.is_fully_addressable for sharding in jax.tree.leaves(shardings)):
        return jax.device_put(tree, shardings)

    # `device_put` would gather every host's copy on the devices to compare them. Checksums do that without the room.
    def is_local(x: Any) -> bool:
        return not isinstance(x, jax.Array) or x.is_fully_addressable

    local = {name: x for name, x in by_name(unwrap_keys(tree)).items() if is_local(x)}
    if local and not hosts.agree(checksum(local)):
        raise InputError("The hosts were given different weights. Load the same file, or use the same seed, on each.")

    def put(x: Any, sharding: NamedSharding) -> jax.Array:
        if not is_local(x):
            return jax.device_put(x, sharding)
        x = x if isinstance(x, jax.Array) else np.asarray(x)
        return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])

    return jax.tree.map(put, tree, shardings)


def place_weights(params: PyTree, devices: Sequence[Any] | None = None) -> PyTree:
    """Puts a copy on each device, of the weights that are not on a mesh already."""
    whole = NamedSharding(make_mesh(devices or _devices_of(params)), P())
    return place(params, jax.tree.map(lambda x: x.sharding if _devices_of(x) else whole, params))


def local_batches(rows: Rows, split: Split, mesh: Mesh, seed: int | None = None) -> Batches:
    """Selects the rows of each batch that belong on this host's devices."""
    is_local = np.array([device.process_index == jax.process_index() for device in mesh.devices])
    slots_by_device = np.arange(split.padded_size).reshape(mesh.size, -1)
    slots = slots_by_device[is_local].ravel()
    return Batches(rows, split.batch_size, slots, seed)


def training_batches(rows: Rows, config: TrainConfig, mesh: Mesh, batch_size: int, shuffle: bool = True) -> Batches:
    """Returns this host's share of the batches that a run trains on."""
    split = Split(batch_size, mesh.size, config.per_device_batch_size)
    return local_batches(rows, split, mesh, config.seed if shuffle else None)


def place_batch(batch: PyTree, mesh: Mesh) -> PyTree:
    """Starts to copy this host's rows to its devices, and returns the batch of all hosts."""
    sharding = NamedSharding(mesh, P(AXIS))
    if sharding.is_fully_addressable:
        return jax.device_put(batch, sharding)
    return jax.make_array_from_process_local_data(sharding, batch)


def to_host(tree: PyTree) -> PyTree:
    """Returns a NumPy copy, whole on every host. All hosts must call it together."""

    def fetch(x: Any) -> np.ndarray:
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            x = multihost_utils.process_allgather(x, tiled=True)
        return np.array(x)

    return jax.tree.map(fetch, tree)


def map_rows(
    fn: Callable[[PyTree, PyTree], PyTree],
    params: PyTree,
    rows: Rows,
    batch_size: int,
    *,
    devices: Sequence[Any] | None = None,
    pad: bool = False,
) -> PyTree:
    """Runs `fn(params, batch)` over all rows on all devices, and returns its outputs for each row, in order.

    Args:
        fn: From a batch, whose arrays are [B, ...], to a pytree of arrays [B, ...]. It is compiled once for each
            shape, so pass the same function object every time.
        params: Weights that are on a mesh already stay there, and decide the devices.
        rows: As for `train`.
        batch_size: Rows on one device at a time.
        devices: By default all.
        pad: Fill a whole batch even for a few rows, so that one compilation serves any number of them.

    Returns:
        The same pytree, of NumPy arrays [len(rows), ...].
    """
    batch_size = check_count("batch_size", batch_size)
    if not len(rows):
        raise InputError("There are no rows to run the model on.")
    mesh = make_mesh(devices or _devices_of(params))
    params = place_weights(params, devices)
    split = Split.for_inference(batch_size * mesh.size if pad else len(rows), mesh.size, batch_size)
    outputs: list[PyTree] = []
    for batch in local_batches(rows, split, mesh).one_epoch():
        placed = place_batch(batch, mesh)
        with jax.set_mesh(mesh):
            outputs.append(_jit(fn)(params, placed))
        if len(outputs) > 1:  # fetch one batch late, while the devices work on the next
            outputs[-2] = to_host(outputs[-2])
    outputs[-1] = to_host(outputs[-1])
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *outputs)


@functools.lru_cache(maxsize=32)
def _jit(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """JAX forgets a function's programs once nothing holds it, as happens to a bound method after each call."""
    return jax.jit(fn)


def _devices_of(tree: PyTree) -> list[Any] | None:
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(tree))
    return next((list(s.mesh.devices.flat) for s in shardings if isinstance(s, NamedSharding)), None)
