import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxdomain.training import enable_compilation_cache

SETTINGS = ("jax_compilation_cache_dir", "jax_compilation_cache_max_size", "jax_persistent_cache_min_compile_time_secs")


@pytest.fixture
def restart():
    """Enables the cache as a new process would, and gives the other tests theirs back."""
    before = {name: jax.config.values[name] for name in SETTINGS}

    def restart(folder):
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()
        enable_compilation_cache(folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)

    yield restart
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.mark.filterwarnings("error")  # JAX only warns of an entry that it cannot read
def test_an_entry_that_a_kill_cut_short_is_mended(restart, tmp_path):
    def compute():
        restart(tmp_path)
        assert float(jax.jit(lambda x: x * 2 + 1)(3.0)) == 7

    compute()
    (entry,), (stamp,) = tmp_path.glob("*-cache"), tmp_path.glob("*-atime")
    entry.write_bytes(entry.read_bytes()[:100])
    stamp.unlink()
    compute()
    assert entry.stat().st_size > 100
    compute()  # reads the mended entry


def test_a_cache_that_is_set_already_is_left_alone(tmp_path):
    before = jax.config.values["jax_compilation_cache_dir"]
    enable_compilation_cache(tmp_path)
    assert jax.config.values["jax_compilation_cache_dir"] == before and not list(tmp_path.iterdir())
