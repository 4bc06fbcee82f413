"""Every test runs on four virtual CPU devices, and implicit rank promotion is an error."""

import gc
import os
import tempfile

import jax

pytest_plugins = ["tests.bucket", "tests.commands", "tests.logs"]

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_disable_most_optimizations", True)  # optimizing tiny programs takes longer than running them
_flags = ["--xla_cpu_opt_preset=FAST_COMPILE", "--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):  # XLA's older code generator takes half the time; `make test-newest` has the newer
    _flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*_flags, *os.environ.get("XLA_FLAGS", "").split()])

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would report to its maker

gc.set_threshold(50_000)  # tracing makes so many objects that collecting at Python's pace takes a tenth of the time

# Many tests compile the same small programs. The cache lasts for one test run, and its workers inherit it.
_cache = tempfile.TemporaryDirectory(prefix="jaxdomain-tests-")
jax.config.update("jax_compilation_cache_dir", os.environ.setdefault("JAXDOMAIN_TEST_CACHE", _cache.name))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def pytest_collection_modifyitems(items):
    """The files with slow tests go first, so that no worker is left alone with a long one at the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path.name != "test_processes.py", item.path not in slow))


def pytest_unconfigure():
    _cache.cleanup()
