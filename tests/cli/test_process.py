import platform
import subprocess
import sys
import types

import pytest

from jaxdomain.cli.process import keep_freed_memory


@pytest.mark.parametrize(
    ("installed", "platforms", "tuned"),
    [(None, "", True), ("libtpu", "", False), ("jax_plugins", "cuda,cpu", False), ("jax_plugins", "cpu", True)],
)
def test_malloc_is_tuned_for_cpus_alone(installed, platforms, tuned, monkeypatch):
    calls = []
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr("ctypes.CDLL", lambda _: types.SimpleNamespace(mallopt=lambda *pair: calls.append(pair)))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name == installed)
    keep_freed_memory()
    assert bool(calls) == tuned


_HEAP = """
import ctypes
from jaxdomain.cli.process import keep_freed_memory
keep_freed_memory()
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_size_t
for size in (2**28, 2**31):
    print(libc.malloc(ctypes.c_size_t(size)) < libc.sbrk(0))
"""


@pytest.mark.skipif(platform.libc_ver()[1] < "2.36", reason="An old glibc keeps every block in the heap.")
def test_only_the_largest_blocks_stay_out_of_the_heap():
    assert subprocess.check_output([sys.executable, "-c", _HEAP], text=True).split() == ["True", "False"]
