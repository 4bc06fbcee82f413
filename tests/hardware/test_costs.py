import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxdomain.hardware.costs import matrix_flops, traffic
from jaxdomain.models.attention import splash_attention
from jaxdomain.training.devices import make_mesh


@pytest.mark.parametrize(
    ("kind", "collective", "sent"),
    [
        ("all-reduce", lambda x: jax.lax.psum(x, "data"), 1.5),
        ("all-gather", lambda x: jax.lax.all_gather(x, "data").prod(axis=0), 3),
        ("reduce-scatter", lambda x: jnp.tile(jax.lax.psum_scatter(x, "data", tiled=True), 4), 0.75),
        ("all-to-all", lambda x: jax.lax.all_to_all(x, "data", 0, 0, tiled=True), 0.75),
        ("collective-permute", lambda x: jax.lax.ppermute(x, "data", [(0, 1), (1, 2), (2, 3), (3, 0)]), 1),
    ],
)
def test_a_collective_counts_once_for_each_turn_of_its_loops(kind, collective, sent):
    def repeat(fn, times):
        return lambda x: jax.lax.scan(lambda x, _: (jnp.sin(fn(x)), None), x, length=times)[0]

    specs = dict(mesh=make_mesh(), in_specs=P("data"), out_specs=P("data"), check_vma=False)
    program = jax.jit(jax.shard_map(repeat(repeat(collective, 5), 3), **specs))
    text = program.lower(np.ones(4 * 100, np.float32)).compile().as_text()
    assert traffic(text, 4) == traffic(text.replace("known_trip_count", ""), 4) == {kind: 15 * 400 * sent}


def test_an_asynchronous_collective_counts_once():
    gather = "  %all-gather.1 = bf16[8,128]{1,0:T(8,128)(2,1)S(1)} all-gather(%p), dimensions={0}"
    text = f"""
%start (p: bf16[2,128]) -> bf16[8,128] {{
{gather}
  ROOT %c = bf16[8,128] custom-call(%all-gather.1), custom_call_target="AsyncCollectiveStart"
}}
%done (p: bf16[2,128]) -> bf16[8,128] {{
{gather}
  ROOT %c = bf16[8,128] custom-call(%all-gather.1), custom_call_target="AsyncCollectiveDone"
}}
ENTRY %main (p: bf16[2,128]) -> f32[10] {{
  %a = bf16[8,128] fusion(%p), kind=kCustom, calls=%start
  %b = bf16[8,128] fusion(%a), kind=kCustom, calls=%done
  %c = (f32[10], f32[10], u32[], u32[]) collective-permute-start(%b)
  ROOT %d = f32[10] collective-permute-done(%c)
}}
"""
    assert traffic(text, 4) == {"all-gather": 6 * 128 * 2, "collective-permute": 40}


def flops(fn, *shapes, devices=1, dtype=np.float32):
    return matrix_flops(jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)), devices, 128)


def test_products_are_padded_repeated_and_shared():
    def three_times(x, w):
        return jax.lax.scan(lambda x, _: (x @ w, None), x, length=3)[0]

    whole, shapes = 2 * 1000 * 128 * 128, [(1000, 128), (128, 128)]
    assert flops(jnp.matmul, *shapes) == flops(jnp.matmul, (1000, 16), (16, 100)) == whole
    assert flops(three_times, *shapes, devices=4) == 3 * whole / 4
    assert flops(lambda x, w: jnp.matmul(x, w, precision="highest"), *shapes) == 6 * whole
    each = jax.shard_map(jnp.matmul, mesh=make_mesh(), in_specs=(P("data"), P()), out_specs=P("data"))
    assert flops(each, *shapes, devices=4) == whole / 4


@pytest.mark.parametrize("head_size", [16, 128])
def test_splash_takes_seven_products_for_each_block_on_or_below_the_diagonal(head_size):
    gradient = jax.grad(lambda q: splash_attention(q, q, q, jnp.ones((3, 2048), int)).sum())
    with jax.numpy_rank_promotion("allow"):
        assert flops(gradient, (3, 2048, 2, head_size)) == pytest.approx(3 * 2 * 10 * 7 * 2 * 512**2 * 128, rel=0.07)
