import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jaxdomain.errors import DamagedError, InputError
from jaxdomain.training import load_params, save_params
from tests.training import toy

PARAMS = {
    "a/b%2F": {"transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T, "scalar": np.int8(3)},
    "half": np.arange(3).astype(jnp.bfloat16),
}


@pytest.fixture
def path(tmp_path):
    save_params(PARAMS, tmp_path / "new" / "weights.safetensors")
    return tmp_path / "new" / "weights.safetensors"


def test_values_shapes_and_dtypes_come_back(path):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), load_params(path), PARAMS)
    assert list(path.parent.iterdir()) == [path]


def test_like_restores_the_structure_and_checks_shapes(path):
    params = [(np.ones(2), {}), np.zeros((1, 3))]
    save_params(params, path)
    toy.assert_equal(load_params(path, like=params), params)
    assert set(safetensors.numpy.load_file(path)) == {"0/0", "1"}
    with pytest.raises(InputError, match=r"at 1 it has shape \(1, 3\), where the model has shape \(3,\)"):
        load_params(path, like=[params[0], np.zeros(3)])


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"\xff", lambda data: b""])
def test_damage_is_noticed(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DamagedError, match=r"weights\.safetensors is damaged"):
        load_params(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"no file at .*absent"):
        load_params(tmp_path / "absent")
