"""Weights in one safetensors file."""

import json
import urllib.parse
from typing import Any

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
from jaxdomain.training.trees import by_name, checksum, is_key, unwrap_keys

_DTYPES = {"BOOL": np.bool_, "BF16": jnp.bfloat16, "C64": np.complex64} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}


def save_params(params: PyTree, path: storage.PathLike) -> None:
    """Writes a pytree of arrays, with a checksum. The file appears whole or not at all."""
    # safetensors writes an array's memory as it lies, so a transposed view would come out wrong.
    arrays = {name: np.asarray(x, order="C") for name, x in by_name(to_host(unwrap_keys(params))).items()}
    if hosts.is_first_host():
        with storage.write_file(path) as file:
            file.write_bytes(safetensors.numpy.save(arrays, metadata={"sha256": checksum(arrays)}))


def load_params(path: storage.PathLike, like: PyTree = None) -> PyTree:
    """Reads weights as nested dicts of NumPy arrays or, checking names and shapes, in the structure of `like`."""
    arrays = _read(storage.as_path(path))
    if like is None:
        paths = {tuple(map(urllib.parse.unquote, name.split("/"))): x for name, x in arrays.items()}
        return arrays[""] if "" in arrays else traverse_util.unflatten_dict(paths)
    wanted = by_name(unwrap_keys(like))
    for name in {**wanted, **arrays}:
        found = _describe(arrays, name)
        needed = _describe(wanted, name)
        if found != needed:
            raise InputError(f"{path} is of another model: at {name} it has {found}, where the model has {needed}.")
    stored = jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])
    return jax.tree.map(_as_key_if, like, stored)


def _describe(arrays: dict[str, np.ndarray], name: str) -> str:
    return f"shape {np.shape(arrays[name])}" if name in arrays else "nothing"


def _as_key_if(like: Any, data: Any) -> Any:
    """Turns stored integers back into a random key, where `like` is one."""
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like)) if is_key(like) else data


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
    header_size = int.from_bytes(data[:8], "little")
    metadata = json.loads(data[8 : 8 + header_size]).get("__metadata__") or {}
    if "sha256" in metadata and metadata["sha256"] != checksum(arrays):
        raise DamagedError(f"{path} is damaged: it does not match its checksum.")
    return arrays
