import functools

import jax
import numpy as np
import pytest

from jaxdomain.models.attention import attend, splash_attention

KERNELS = {
    "xla": functools.partial(attend, kernel="xla"),
    "blocks": functools.partial(attend, kernel="blocks"),
    "splash": functools.partial(splash_attention, interpret=True),
}


def reference(q, k, v, segment_ids):
    allowed = (segment_ids[:, :, None] == segment_ids[:, None, :]) & np.tri(q.shape[1], dtype=bool)[None]
    scores = jax.numpy.einsum("bqhk,bthk->bhqt", q, k) / q.shape[-1] ** 0.5
    return jax.numpy.einsum("bhqt,bthk->bqhk", jax.nn.softmax(scores, where=allowed[:, None]), v)


@pytest.mark.parametrize("kernel", KERNELS)
def test_values_and_gradients_match_the_definition(kernel):
    rng = np.random.default_rng(0)
    q, k, v, direction = rng.normal(size=(4, 2, 150, 2, 8)).astype(np.float32)  # no multiple of any block size
    segment_ids = np.array([np.repeat([1, 2, 3, 0], [1, 100, 40, 9]), np.ones(150)], np.int32)

    def both(function):
        out, backward = jax.vjp(lambda *inputs: function(*inputs, segment_ids), q, k, v)
        return out, *backward(direction)

    with jax.numpy_rank_promotion("allow"):  # JAX's own kernels rely on it
        actual, expected = jax.jit(lambda: (both(KERNELS[kernel]), both(reference)))()
    np.testing.assert_allclose(actual, expected, atol=2e-5)
