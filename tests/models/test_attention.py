import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxdomain as jd
from jaxdomain.models import attention
from jaxdomain.models.attention import attend, splash_attention
from jaxdomain.training.devices import make_mesh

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
    q, k, v, direction = rng.normal(size=(4, 2, 330, 2, 8)).astype(np.float32)  # no multiple of any block size
    segment_ids = np.array([np.repeat([1, 2, 3, 0], [1, 200, 120, 9]), np.ones(330)], np.int32)

    def both(function):
        out, backward = jax.vjp(lambda *inputs: function(*inputs, segment_ids), q, k, v)
        return out, *backward(direction)

    with jax.numpy_rank_promotion("allow"):  # JAX's own kernels rely on it
        actual, expected = jax.jit(lambda: (both(KERNELS[kernel]), both(reference)))()
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def lowered(platform, kernel, remat=False, dtype=jnp.bfloat16):
    """The text of a small model's gradient on four devices, with two rows on each."""
    config = jd.DomainTransformerConfig.from_preset("tiny", vocab_size=30, num_layers=1, attention=kernel)
    model, mesh = jd.DomainTransformerForCausalLM(config, dtype, remat), make_mesh()
    ids = jax.ShapeDtypeStruct((8, 256), np.int32, sharding=NamedSharding(mesh, PartitionSpec("data")))
    with jax.numpy_rank_promotion("allow"), jax.set_mesh(mesh):
        variables = jax.eval_shape(model.init, jax.random.key(0), ids)
        gradient = jax.jit(jax.grad(lambda variables, ids: model.apply(variables, ids, ids).sum()))
        return gradient.trace(variables, ids).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("remat", [False, True])
def test_a_tpu_runs_one_kernel_forward_and_one_backward(remat):
    assert sorted(re.findall(r'kernel_name = "splash_mha_([a-z]+)', lowered("tpu", "splash", remat))) == ["dkv", "fwd"]


def test_splash_lowers_in_the_precision_of_scoring():
    inputs = *np.ones((3, 1, 128, 1, 128), np.float32), np.ones((1, 128), np.int32)
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("high"):
        assert (
            "tpu_custom_call" in jax.export.export(jax.jit(splash_attention), platforms=["tpu"])(*inputs).mlir_module()
        )


@pytest.mark.parametrize("remat", [False, True])
def test_cudnn_runs_once_on_a_devices_own_rows_and_gives_the_mask_no_gradient(remat, monkeypatch):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91_200)
    forward, backward = re.findall(r"custom_call @__cudnn.* -> \((.*)\)", lowered("cuda", "cudnn", remat))
    heads, workspace = "tensor<2x2x256x32xbf16>", "tensor<0xui8>"
    assert forward.startswith(heads) and backward.split(", ") == [heads, heads, heads, workspace]


@pytest.mark.parametrize(
    ("platform", "capability", "shape", "dtype", "expected"),
    [
        ("gpu", "8.0", (128, 16), "bfloat16", "cudnn"),
        ("gpu", "10.0", (2048, 128), "float16", "cudnn"),
        ("gpu", "7.5", (128, 16), "float16", "xla"),
        ("gpu", "gfx942", (128, 16), "bfloat16", "xla"),
        ("gpu", "9.0", (128, 16), "float32", "xla"),
        ("gpu", "9.0", (127, 16), "bfloat16", "xla"),
        ("gpu", "9.0", (128, 12), "bfloat16", "xla"),
        ("gpu", "8.0", (128, 256), "bfloat16", "xla"),
        ("tpu", "", (127, 12), "bfloat16", "splash"),
        ("tpu", "", (128, 16), "float16", "xla"),
    ],
)
def test_auto_is_the_fused_kernel_where_that_can_run(platform, capability, shape, dtype, expected, monkeypatch):
    client = types.SimpleNamespace(platform_version="rocm 7" if "gfx" in capability else "PJRT C API\ncuda 13000")
    card = types.SimpleNamespace(device_kind="a card", client=client, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    device = jax.sharding.AbstractDevice("a card", None, platform)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("data",), abstract_device=device)):
        assert attention.best_kernel(jax.ShapeDtypeStruct((1, shape[0], 2, shape[1]), dtype)) == expected


def test_auto_follows_the_mesh_and_not_this_machine():
    device = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 132, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((8,), ("data",), abstract_device=device)):
        assert attention.best_kernel(jax.ShapeDtypeStruct((8, 2048, 4, 128), "bfloat16")) == "cudnn"
