"""Pytrees of arrays on the host: their leaves' names, and their checksum."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree


def by_name(tree: PyTree) -> dict[str, Any]:
    """Returns each leaf under its path, joined by slashes. A slash within a key is quoted as in a URL."""

    def quoted(key: object) -> str:
        return jax.tree_util.keystr((key,), simple=True).replace("%", "%25").replace("/", "%2F")

    return {"/".join(map(quoted, path)): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def checksum(arrays: Mapping[str, Any]) -> str:
    """Returns the SHA-256 of these arrays' names, dtypes, shapes and values."""
    sha = hashlib.sha256()
    for name in sorted(arrays):
        array = np.asarray(arrays[name])
        sha.update(f"{name}{array.dtype.name}{array.shape}".encode())
        sha.update(array.tobytes())
    return sha.hexdigest()


def is_key(x: object) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def unwrap_keys(tree: PyTree) -> PyTree:
    """Replaces random keys by their integers. Some optimizers keep one in their state, and NumPy has no such dtype."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)
