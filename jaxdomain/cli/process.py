"""Settings of the whole process, which a command may choose and a library may not."""

import ctypes
import importlib.util
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8  # from glibc's malloc.h
_MOST_KEPT = 2**31 - 1


def keep_freed_memory() -> None:
    """XLA frees its scratch memory after each step on a CPU. glibc would hand it back and fault it in again.

    Call this before importing what starts threads: the arenas that they have made by then ignore it. A host that
    feeds accelerators is left alone, since its many threads would queue for the one arena.
    """
    if platform.libc_ver()[0] == "glibc" and not _may_use_accelerator():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
        # A larger block stays out of the heap, which would grow by its size whenever a small one split its place.
        if not mallopt(_M_MMAP_THRESHOLD, _MOST_KEPT):  # an old glibc takes at most 32 MiB
            mallopt(_M_MMAP_MAX, 0)


def cache_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxdomain", "compiled")


def _may_use_accelerator() -> bool:
    """Asking JAX would start its threads."""
    has_runtime = any(importlib.util.find_spec(name) for name in ("libtpu", "jax_plugins"))
    return has_runtime and os.environ.get("JAX_PLATFORMS") != "cpu"
