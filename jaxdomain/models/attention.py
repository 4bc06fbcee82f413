"""Causal attention within segments, with a kernel for each platform."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdomain.config.presets import Attention
from jaxdomain.models.block_attention import ATTENDED, block_attention
from jaxdomain.models.placement import device_kind, on_each_device, platform

Heads = Float[Array, "B T H K"]

_SPLASH_TILE = 128

keep_attention = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.save_only_these_names(ATTENDED),
    lambda primitive, *_, **__: primitive.name == "dot_product_attention_fwd_wrapper",  # cuDNN's outputs have no name
)
"""A policy for `jax.checkpoint`, under which the backward pass does not run a fused kernel's forward pass again."""


def attend(q: Heads, k: Heads, v: Heads, segment_ids: Int[Array, "B T"], kernel: Attention = "auto") -> Heads:
    """Each position attends to itself and to the earlier positions of its own segment."""
    if kernel == "auto":
        kernel = best_kernel(q)
    return on_each_device(_KERNELS[kernel], q, k, v, segment_ids)


def best_kernel(q: Heads) -> Attention:
    """Chooses the fused kernel of the devices that are being traced for, if it takes these queries."""
    if platform() == "cpu":
        return "blocks"
    if platform() == "tpu":
        return "xla" if q.dtype == jnp.float16 else "splash"
    _, length, _, head_size = q.shape
    is_half = q.dtype in (jnp.bfloat16, jnp.float16)
    suits_cudnn = is_half and head_size <= 128 and head_size % 8 == 0 and length % 2 == 0
    return "cudnn" if suits_cudnn and _is_ampere_or_later(device_kind()) else "xla"


def masked_attention(
    q: Heads, k: Heads, v: Heads, segment_ids: Int[Array, "B T"], implementation: Literal["cudnn", "xla"] = "xla"
) -> Heads:
    same_segment = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=same_segment, is_causal=True, implementation=implementation)


@functools.partial(jax.checkpoint, policy=keep_attention)  # or every layer would keep its own [T, T] mask
def cudnn_attention(q: Heads, k: Heads, v: Heads, segment_ids: Int[Array, "B T"]) -> Heads:
    """The GPU's flash kernel, which takes the mask as a bias."""
    with _without_bias_gradient():
        return masked_attention(q, k, v, segment_ids, "cudnn")


def splash_attention(q: Heads, k: Heads, v: Heads, segment_ids: Int[Array, "B T"], *, interpret: bool = False) -> Heads:
    """The TPU's flash kernel, with one backward kernel for all three gradients. With `interpret` it runs anywhere."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, num_heads, head_size = q.shape
    extra = -length % _SPLASH_TILE  # padding comes last, where causal attention never looks
    padded = length + extra
    block = next(size for size in (512, 256, _SPLASH_TILE) if padded % size == 0)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute")
    sizes: dict[str, Any] = {f"block_{name}": block for name in names}
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((padded, padded))] * num_heads),
        block_sizes=splash.BlockSizes(**sizes, use_fused_bwd_kernel=True),
        residual_checkpoint_name=ATTENDED,
        interpret=interpret,
    )

    def heads_first(x: Heads) -> Float[Array, "B H padded K"]:
        return jnp.pad(x, ((0, 0), (0, extra), (0, 0), (0, 0))).swapaxes(1, 2)

    q, k, v = heads_first(q * head_size**-0.5), heads_first(k), heads_first(v)
    segment_ids = jnp.pad(segment_ids, ((0, 0), (0, extra)))
    precision = jax.config.values["jax_default_matmul_precision"]
    with jax.default_matmul_precision("highest" if precision == "high" else precision):  # a kernel has no `high`
        out = jax.vmap(kernel)(q, k, v, splash.SegmentIds(segment_ids, segment_ids))
    return out.swapaxes(1, 2)[:, :length]


_KERNELS: dict[Attention, Callable[..., Heads]] = {
    "xla": masked_attention,
    "blocks": block_attention,
    "splash": splash_attention,
    "cudnn": cudnn_attention,
}


def _is_ampere_or_later(kind: str) -> bool:
    """Asks a card of that kind. If there is none here, it is one that `plan` describes, and those all are."""
    card = next((device for device in jax.local_devices() if device.device_kind == kind), None)
    if card is None:
        return kind.startswith("NVIDIA")
    return "cuda" in card.client.platform_version and float(card.compute_capability) >= 8


@contextlib.contextmanager
def _without_bias_gradient() -> Iterator[None]:
    """Keeps JAX before 0.12 from having cuDNN compute a [T, T] gradient of the mask, for which it has no switch."""
    if jax.__version_info__ >= (0, 12):
        yield
        return
    from jax._src.cudnn import fused_attention_stablehlo

    names = vars(fused_attention_stablehlo)
    original = names.get("should_export_dbias")
    names["should_export_dbias"] = lambda *shapes: False
    try:
        yield
    finally:
        names["should_export_dbias"] = original
