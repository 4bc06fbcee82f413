"""Causal attention within segments, with a kernel for each platform."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxdomain.config.presets import Attention
from jaxdomain.models.block_attention import block_attention

Heads = Float[Array, "B T H K"]

_SPLASH_TILE = 128


def attend(q: Heads, k: Heads, v: Heads, segment_ids: Int[Array, "B T"], kernel: Attention = "auto") -> Heads:
    """Each position attends to itself and to the earlier positions of its own segment."""
    if kernel == "auto":
        by_platform: dict[str, Attention] = {"cpu": "blocks", "tpu": "splash"}
        kernel = by_platform.get(jax.default_backend(), "xla")
        if kernel == "splash" and q.dtype == jnp.float16:  # TPU kernels have no fp16
            kernel = "xla"
    if kernel == "blocks":
        return _on_each_device(block_attention, q, k, v, segment_ids)
    if kernel == "splash":
        return _on_each_device(splash_attention, q, k, v, segment_ids)
    same_segment = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    implementation: Literal["cudnn", "xla"] = "cudnn" if kernel == "cudnn" else "xla"
    return jax.nn.dot_product_attention(q, k, v, mask=same_segment, is_causal=True, implementation=implementation)


def splash_attention(q: Heads, k: Heads, v: Heads, segment_ids: Int[Array, "B T"], *, interpret: bool = False) -> Heads:
    """The TPU's flash kernel. With `interpret` it runs anywhere, slowly."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, num_heads, head_size = q.shape
    extra = -length % _SPLASH_TILE  # padding comes last, where causal attention never looks
    padded = length + extra
    block = next(size for size in (512, 256, _SPLASH_TILE) if padded % size == 0)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    sizes: dict[str, Any] = {f"block_{name}": block for name in names}
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((padded, padded))] * num_heads),
        block_sizes=splash.BlockSizes(**sizes),
        interpret=interpret,
    )
    q, k, v = (jnp.pad(x, ((0, 0), (0, extra), (0, 0), (0, 0))).swapaxes(1, 2) for x in (q * head_size**-0.5, k, v))
    segment_ids = jnp.pad(segment_ids, ((0, 0), (0, extra)))
    return jax.vmap(kernel)(q, k, v, splash.SegmentIds(segment_ids, segment_ids)).swapaxes(1, 2)[:, :length]


def _on_each_device(kernel: Callable[..., Heads], *inputs: Array) -> Heads:
    """Runs a kernel that the compiler cannot partition on each device's own rows."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1 or mesh.manual_axes or len(inputs[0]) % mesh.size:
        return kernel(*inputs)
    rows = PartitionSpec(mesh.axis_names)
    return jax.shard_map(kernel, in_specs=rows, out_specs=rows, check_vma=False)(*inputs)
