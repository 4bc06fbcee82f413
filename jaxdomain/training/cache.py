"""JAX's persistent compilation cache, made safe against a kill in the middle of a write."""

import logging
import pathlib

import filelock
import jax

from jaxdomain import storage

logger = logging.getLogger(__name__)

MAX_BYTES = 2 << 30


def enable_compilation_cache(folder: storage.PathLike) -> None:
    """Keeps compiled programs in a local folder, so that a rerun or a resumed run need not compile them again.

    The folder holds machine code: choose one that only you can write to. Call this before anything compiles. A cache
    that is set already, as through `JAX_COMPILATION_CACHE_DIR`, is left as it is.
    """
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = pathlib.Path(storage.as_path(folder))
    try:
        _remove_torn_entries(folder)
    except OSError as error:
        logger.warning("Compiled programs will not be kept, because %s cannot be written to: %s", folder, error)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _remove_torn_entries(folder: pathlib.Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # JAX writes an entry in place and never mends it. With a size limit it writes a time stamp after the entry, under
    # this lock, so an entry without a stamp was cut short.
    with filelock.FileLock(folder / ".lockfile"):
        for entry in folder.glob("*-cache"):
            if not entry.with_name(entry.name.removesuffix("-cache") + "-atime").exists():
                entry.unlink()
