"""Attention for CPUs, in pieces that stay in the cache.

Heads are taken a group at a time. Their queries go in blocks, each against only the keys up to its end, which
skips most of what the causal mask would discard. The backward pass recomputes the probabilities from their
log-normaliser, as FlashAttention does (Dao et al., 2022), so no [T, T] array is ever kept.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

Group = Float[Array, "G T K"]

ATTENDED = "attended"
"""The name under which a kernel offers its outputs to `jax.checkpoint`."""

_GROUP = 16
_MIN_BLOCK = 64
_MAX_BLOCKS = 16  # each is compiled on its own


def block_attention(
    q: Float[Array, "B T H K"], k: Float[Array, "B T H K"], v: Float[Array, "B T H K"], segment_ids: Int[Array, "B T"]
) -> Float[Array, "B T H K"]:
    """Causal attention within segments, computed in fp32."""
    num_rows, length, num_heads, head_size = q.shape
    group = math.gcd(num_rows * num_heads, _GROUP)

    def in_groups(x: Float[Array, "B T H K"]) -> Float[Array, "groups G T K"]:
        return x.astype(jnp.float32).swapaxes(1, 2).reshape(-1, group, length, head_size)

    segment_ids = jnp.repeat(segment_ids, num_heads, axis=0).reshape(-1, group, length)
    out = _attend(in_groups(q * head_size**-0.5), in_groups(k), in_groups(v), segment_ids)
    return out.reshape(num_rows, num_heads, length, head_size).swapaxes(1, 2).astype(q.dtype)


@jax.custom_vjp
def _attend(q: Array, k: Array, v: Array, segment_ids: Array) -> Array:
    out, _ = _attend_forward(q, k, v, segment_ids)
    return out


def _attend_forward(*inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    out, log_norm = jax.lax.map(lambda group: _forward(*group), inputs)
    out, log_norm = checkpoint_name(out, ATTENDED), checkpoint_name(log_norm, ATTENDED)
    return out, (*inputs, out, log_norm)


def _attend_backward(saved: tuple[Array, ...], d_out: Array) -> tuple[Array | None, ...]:
    d_q, d_k, d_v = jax.lax.map(lambda group: _backward(*group), (*saved, d_out))
    return d_q, d_k, d_v, None


_attend.defvjp(_attend_forward, _attend_backward)


def _scores(q: Group, k: Group, segment_ids: Int[Array, "G T"]) -> Iterator[tuple[slice, slice, Array]]:
    """Each block's queries, the keys that they may see, and their masked scores."""
    length = q.shape[1]
    index = jnp.arange(length)[None]
    block = max(_MIN_BLOCK, length // _MAX_BLOCKS)
    for start in range(0, length, block):
        queries, keys = slice(start, start + block), slice(start + block)
        is_earlier = index[:, None, keys] <= index[:, queries, None]
        allowed = is_earlier & (segment_ids[:, None, keys] == segment_ids[:, queries, None])
        yield queries, keys, jnp.where(allowed, q[:, queries] @ k[:, keys].mT, -1e30)


def _forward(q: Group, k: Group, v: Group, segment_ids: Int[Array, "G T"]) -> tuple[Group, Float[Array, "G T 1"]]:
    outs, log_norms = [], []
    for _, keys, scores in _scores(q, k, segment_ids):
        peak = scores.max(axis=-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        norm = weights.sum(axis=-1, keepdims=True)
        outs.append(weights @ v[:, keys] / norm)
        log_norms.append(peak + jnp.log(norm))
    return jnp.concatenate(outs, axis=1), jnp.concatenate(log_norms, axis=1)


def _backward(
    q: Group, k: Group, v: Group, segment_ids: Int[Array, "G T"], out: Group, log_norm: Array, d_out: Group
) -> tuple[Group, Group, Group]:
    expected = (d_out * out).sum(axis=-1, keepdims=True)
    d_q, d_k, d_v = [], jnp.zeros_like(k.mT), jnp.zeros_like(v.mT)
    for queries, keys, scores in _scores(q, k, segment_ids):
        probabilities = jnp.exp(scores - log_norm[:, queries])
        d_scores = probabilities * (d_out[:, queries] @ v[:, keys].mT - expected[:, queries])
        d_q.append(d_scores @ k[:, keys])
        # Transposed, so that the large operand of each product is read as it lies.
        d_k = d_k.at[..., keys].add(q[:, queries].mT @ d_scores)
        d_v = d_v.at[..., keys].add(d_out[:, queries].mT @ probabilities)
    return jnp.concatenate(d_q, axis=1), d_k.mT, d_v.mT
