import jax
import numpy as np
import pytest

import jaxdomain as jd
from jaxdomain.models.tabular import drop

RNG = np.random.default_rng(0)


def random_weights(module, *inputs):
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)["params"]
    return jax.tree.map(lambda x: RNG.normal(size=x.shape).astype(np.float32), shapes)


def test_plr_matches_its_formula_and_a_missing_value_has_its_own_embedding():
    x, plr = RNG.normal(size=(5, 3)).astype(np.float32), jd.PLR(size=4, num_frequencies=6)
    x[2, 1] = np.nan
    weights = random_weights(plr, x)
    v = 2 * np.pi * weights["frequencies"] * x[..., None]
    expected = np.maximum(
        np.einsum("nfk,fkd->nfd", np.dstack([np.cos(v), np.sin(v)]), weights["kernel"]) + weights["bias"], 0
    )
    expected[2, 1] = weights["missing"][1]
    np.testing.assert_allclose(jax.jit(plr.apply)({"params": weights}, x), expected, atol=2e-5)
    grads = jax.jit(jax.grad(lambda weights: plr.apply({"params": weights}, x).sum()))(weights)
    assert all(np.isfinite(grad).all() for grad in grads.values())


def test_the_cross_layer_matches_its_formula():
    (x0, x), layer = RNG.normal(size=(2, 5, 7)).astype(np.float32), jd.CrossLayer(rank=2)
    weights = random_weights(layer, x0, x)
    expected = x0 * (x @ weights["v"]["kernel"] @ weights["u"]["kernel"] + weights["u"]["bias"]) + x
    np.testing.assert_allclose(jax.jit(layer.apply)({"params": weights}, x0, x), expected, atol=1e-5)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_hides_its_share_and_keeps_the_mean(rate):
    out = np.asarray(jax.jit(drop, static_argnums=2)(jax.random.key(0), np.ones((400, 101), np.float32), rate))
    assert (out == 0).mean() == pytest.approx(rate, abs=0.01)
    assert out.mean() == pytest.approx(1, abs=0.02)
