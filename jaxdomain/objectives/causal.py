"""The plain model's pre-training loss, in the form that `train_step` takes."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdomain.batch import BOS, PAD, SEP, UNSEEN, LossFn, Part, PretrainBatch
from jaxdomain.models.placement import on_each_device, platform
from jaxdomain.objectives.contract import Sums, dropout_mode

if TYPE_CHECKING:
    from jaxdomain.tokenizer import DomainTokenizer

_MAX_LOGITS = 2**20  # of one row at any moment, on a CPU, where they should stay in the cache
_MAX_ACCELERATOR_LOGITS = 2**28  # of all its rows, which need only fit


def causal_lm_loss(tokenizer: "DomainTokenizer") -> LossFn:
    """The pre-training loss of a `DomainTransformerForCausalLM` on a `PretrainBatch`, whose ids are [B, T, S].

    In the flat layout it is next-token cross-entropy. In the event layout it is the cross-entropy of each part of the
    next event over that part's own ids, where a text's pieces together weigh as one. Its aux has the loss of each
    field as `loss/FIELD`, and the counts `events` and `tokens`.
    """
    is_flat = tokenizer.layout == "flat"
    by_part = functools.partial(_flat_sums if is_flat else _event_sums, parts=tokenizer.parts)

    def loss_fn(params: Any, apply_fn: Callable[..., Any], batch: PretrainBatch, key: Array | None) -> Sums:
        hidden, embedding = apply_fn({"params": params}, *batch.tokens, method="factored_logits", **dropout_mode(key))
        losses, weights = _in_blocks(by_part, hidden, embedding, batch.targets)
        fields: dict[str, list[int]] = collections.defaultdict(list)
        for index, part in enumerate(tokenizer.parts):
            fields[f"loss/{part.field}"].append(index)
        # An amount's sign and magnitude add up to one loss an event. In the flat layout every loss is of one token.
        aux: dict[str, Any] = {
            name: (losses[np.array(parts)].sum(), weights[np.array(parts if is_flat else parts[:1])].sum())
            for name, parts in fields.items()
        }
        ids = batch.tokens.input_ids
        aux["events"] = jnp.sum(ids == SEP if is_flat else ids[..., 0] > BOS)
        aux["tokens"] = jnp.sum(ids != PAD)
        return losses.sum(), weights.sum(), aux

    return loss_fn


def _in_blocks(
    sums: Callable[..., Array], hidden: Float[Array, "B T D"], embedding: Float[Array, "V D"], targets: Array
) -> Array:
    """Adds up `sums` over blocks of positions. The backward pass recomputes a block's logits rather than keep all.

    Each device goes through its own rows, so that the embedding's gradient passes between them once.
    """

    def own_sums(hidden: Array, targets: Array, embedding: Array) -> Array:
        num_rows, length, _ = hidden.shape
        limit = num_rows * _MAX_LOGITS if platform() == "cpu" else _MAX_ACCELERATOR_LOGITS
        num_blocks = -(-num_rows * length * len(embedding) // limit)
        if num_blocks == 1:
            return sums(hidden, embedding, targets)[None]
        num_blocks = min(1 << (num_blocks - 1).bit_length(), length)

        def blocks(x: Array) -> Array:
            x = jnp.pad(x, ((0, 0), (0, -length % num_blocks), (0, 0)))
            return x.reshape(len(x), num_blocks, -1, x.shape[-1]).swapaxes(0, 1)

        table = embedding.astype(jnp.float32)  # the blocks' gradients are added up in its dtype
        block_sums = jax.checkpoint(lambda x: sums(x[0], table.astype(embedding.dtype), x[1]), prevent_cse=False)
        return jax.lax.map(block_sums, (blocks(hidden), blocks(targets)))

    return on_each_device(own_sums, hidden, targets, shared=(embedding,)).sum(axis=0)


def cross_entropies(
    logits_of: Callable[[slice], Array], targets: Int[Array | np.ndarray, "B T S"], parts: Sequence[Part]
) -> Iterator[tuple[Array, Array]]:
    """Each part's targets, and their cross-entropies over its own ids. `logits_of` gives those ids' float32 logits."""
    for part, ids in zip(parts, jnp.split(targets, np.cumsum([part.slots for part in parts])[:-1], -1), strict=True):
        logits = logits_of(slice(part.start, part.stop))
        total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        own = jnp.where(ids < part.stop, jnp.maximum(ids - part.start, 0), UNSEEN)  # beyond lie values added later
        yield ids, total - jnp.take_along_axis(logits, own, axis=-1, mode="clip")


def _logits(hidden: Array, embedding: Array) -> Callable[[slice], Array]:
    return lambda ids: jnp.einsum("btd,vd->btv", hidden, embedding[ids], preferred_element_type=jnp.float32)


def _flat_sums(hidden: Array, embedding: Array, targets: Array, parts: Sequence[Part]) -> Float[Array, "2 P"]:
    starts, stops = np.array([(part.start, part.stop) for part in parts]).T[:, None, None, :]
    in_part = (starts <= targets) & (targets < stops)
    ((_, losses),) = cross_entropies(_logits(hidden, embedding), targets, [Part("", 0, len(embedding), 1)])
    return jnp.stack([jnp.where(in_part, losses, 0).sum(axis=(0, 1)), in_part.sum(axis=(0, 1))])


def _event_sums(hidden: Array, embedding: Array, targets: Array, parts: Sequence[Part]) -> Float[Array, "2 P"]:
    sums = []
    for ids, losses in cross_entropies(_logits(hidden, embedding), targets, parts):
        used, total = (ids != PAD).sum(axis=-1), jnp.where(ids != PAD, losses, 0).sum(axis=-1)
        sums.append(jnp.stack([jnp.sum(total / used.clip(1)), jnp.sum(used > 0)]))
    return jnp.stack(sums, axis=1)
