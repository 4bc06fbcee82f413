"""Weights in one safetensors file."""

import hashlib
import json
import urllib.parse
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from flax import traverse_util
from jaxtyping import PyTree

from jaxdomain import storage
from jaxdomain.errors import DamagedError, InputError
from jaxdomain.training import hosts
from jaxdomain.training.devices import to_host

_DTYPES = {"BOOL": np.bool_, "BF16": jnp.bfloat16, "C64": np.complex64} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}


def save_params(params: PyTree, path: storage.PathLike) -> None:
    """Writes a pytree of arrays, with a checksum. The file appears whole or not at all."""
    # safetensors writes an array's memory as it lies, so a transposed view would come out wrong.
    arrays = {name: np.asarray(x, order="C") for name, x in _by_name(to_host(_unwrap_keys(params))).items()}
    if hosts.is_first_host():
        with storage.write_file(path) as file:
            file.write_bytes(safetensors.numpy.save(arrays, metadata={"sha256": _checksum(arrays)}))


def load_params(path: storage.PathLike, like: PyTree = None) -> PyTree:
    """Reads weights as nested dicts of NumPy arrays or, checking names and shapes, in the structure of `like`."""
    arrays = _read(storage.as_path(path))
    if like is None:
        paths = {tuple(map(urllib.parse.unquote, name.split("/"))): x for name, x in arrays.items()}
        return arrays[""] if "" in arrays else traverse_util.unflatten_dict(paths)
    wanted = _by_name(_unwrap_keys(like))
    for name in {**wanted, **arrays}:
        found, needed = (f"shape {np.shape(tree[name])}" if name in tree else "nothing" for tree in (arrays, wanted))
        if found != needed:
            raise InputError(f"{path} is of another model: at {name} it has {found}, where the model has {needed}.")
    stored = jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])
    return jax.tree.map(
        lambda x, data: jax.random.wrap_key_data(data, impl=jax.random.key_impl(x)) if _is_key(x) else data,
        like,
        stored,
    )


def _is_key(x: object) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _unwrap_keys(tree: PyTree) -> PyTree:
    """Random keys as their integers. Some optimizers keep one in their state, and NumPy has no dtype for it."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, tree)


def _read(path: epath.Path) -> dict[str, np.ndarray]:
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no file at {path}. Name one that save_params wrote.")
    data = path.read_bytes()
    try:
        # safetensors' own reader of bytes knows neither bfloat16 nor the metadata.
        views = safetensors.deserialize(data)
        arrays = {name: np.frombuffer(x["data"], _DTYPES[x["dtype"]]).reshape(x["shape"]) for name, x in views}
    except (safetensors.SafetensorError, KeyError) as error:
        raise DamagedError(f"{path} is damaged, or is not a safetensors file: {error}") from error
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    if "sha256" in metadata and metadata["sha256"] != _checksum(arrays):
        raise DamagedError(f"{path} is damaged: it does not match its checksum.")
    return arrays


def _by_name(tree: PyTree) -> dict[str, np.ndarray]:
    def part(key: object) -> str:
        return jax.tree_util.keystr((key,), simple=True).replace("%", "%25").replace("/", "%2F")

    return {"/".join(map(part, path)): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    checksum = hashlib.sha256()
    for name in sorted(arrays):
        checksum.update(f"{name}{arrays[name].dtype.name}{arrays[name].shape}".encode() + arrays[name].tobytes())
    return checksum.hexdigest()
