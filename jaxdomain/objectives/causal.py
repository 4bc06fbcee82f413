"""The plain model's pre-training loss, in the form that `train_step` takes."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree, Shaped

from jaxdomain.batch import BOS, PAD, SEP, UNSEEN, LossFn, Part, PretrainBatch
from jaxdomain.models.placement import on_each_device, platform
from jaxdomain.objectives.contract import Sums, dropout_mode

if TYPE_CHECKING:
    from jaxdomain.tokenizer import DomainTokenizer

_MAX_LOGITS = 2**20  # of one row at any moment, on a CPU, where they should stay in the cache
_MAX_ACCELERATOR_LOGITS = 2**28  # of all its rows, which need only fit


class PartSums(NamedTuple):
    """For each of the vocabulary's P parts, the sum of its losses and how many they are."""

    losses: Float[Array, " P"]
    weights: Float[Array, " P"]


def causal_lm_loss(tokenizer: "DomainTokenizer") -> LossFn:
    """The pre-training loss of a `DomainTransformerForCausalLM` on a `PretrainBatch`, whose ids are [B, T, S].

    In the flat layout it is next-token cross-entropy. In the event layout it is the cross-entropy of each part of the
    next event over that part's own ids, where a text's pieces together weigh as one. Its aux has the loss of each
    field as `loss/FIELD`, and the counts `events` and `tokens`.
    """
    is_flat = tokenizer.layout == "flat"
    sum_by_part = functools.partial(_flat_sums if is_flat else _event_sums, parts=tokenizer.parts)
    parts_of: dict[str, list[int]] = collections.defaultdict(list)
    for index, part in enumerate(tokenizer.parts):
        parts_of[part.field].append(index)

    def loss_fn(params: Any, apply_fn: Callable[..., Any], batch: PretrainBatch, key: Array | None) -> Sums:
        hidden, embedding = apply_fn({"params": params}, *batch.tokens, method="factored_logits", **dropout_mode(key))
        sums = add_up_in_blocks(sum_by_part, hidden, embedding, batch.targets)

        ids = batch.tokens.input_ids
        ends_event = ids == SEP if is_flat else ids[..., 0] > BOS
        aux: dict[str, Any] = {"events": jnp.sum(ends_event), "tokens": jnp.sum(ids != PAD)}
        for field, parts in parts_of.items():
            # An amount's sign and magnitude add up to one loss an event. In the flat layout each token has its own.
            counted = parts if is_flat else parts[:1]
            aux[f"loss/{field}"] = sums.losses[np.array(parts)].sum(), sums.weights[np.array(counted)].sum()
        return sums.losses.sum(), sums.weights.sum(), aux

    return loss_fn


def add_up_in_blocks(
    sums_of: Callable[[Array, Array, Array], PyTree],
    hidden: Float[Array, "B T D"],
    embedding: Float[Array, "V D"],
    targets: Int[Array, "B T S"],
) -> PyTree:
    """Adds up `sums_of(hidden, embedding, targets)` over blocks of positions, whose logits fit into memory.

    The backward pass recomputes a block's logits rather than keep all. Each device goes through its own rows, so that
    the embedding's gradient passes between devices once.
    """

    def sums_by_block(hidden: Array, targets: Array, embedding: Array) -> PyTree:
        num_rows, length, _ = hidden.shape
        num_blocks = _num_blocks(num_rows, length, vocab_size=len(embedding))
        if num_blocks == 1:
            return jax.tree.map(lambda x: x[None], sums_of(hidden, embedding, targets))

        def in_blocks(x: Shaped[Array, "B T K"]) -> Shaped[Array, "blocks B T/blocks K"]:
            x = jnp.pad(x, ((0, 0), (0, -length % num_blocks), (0, 0)))
            return x.reshape(num_rows, num_blocks, -1, x.shape[-1]).swapaxes(0, 1)

        table = embedding.astype(jnp.float32)  # the blocks' gradients are added up in its dtype

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def block_sums(block: tuple[Array, Array]) -> PyTree:
            block_hidden, block_targets = block
            return sums_of(block_hidden, table.astype(embedding.dtype), block_targets)

        return jax.lax.map(block_sums, (in_blocks(hidden), in_blocks(targets)))

    by_block = on_each_device(sums_by_block, hidden, targets, shared=(embedding,))
    return jax.tree.map(lambda x: x.sum(axis=0), by_block)


def cross_entropies(
    logits_of: Callable[[slice], Array], targets: Int[Array | np.ndarray, "B T S"], parts: Sequence[Part]
) -> Iterator[tuple[Array, Array]]:
    """Each part's targets, and their cross-entropies over its own ids. `logits_of` gives those ids' float32 logits."""
    boundaries = np.cumsum([part.slots for part in parts])[:-1]
    for part, ids in zip(parts, jnp.split(targets, boundaries, axis=-1), strict=True):
        logits = logits_of(slice(part.start, part.stop))
        log_norm = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        is_added_later = ids >= part.stop  # a refreshed tokenizer puts new values beyond all parts
        ids_in_part = jnp.where(is_added_later, UNSEEN, jnp.maximum(ids - part.start, 0))
        yield ids, log_norm - jnp.take_along_axis(logits, ids_in_part, axis=-1, mode="clip")


def _num_blocks(num_rows: int, length: int, vocab_size: int) -> int:
    """The least power of two that keeps a block's logits within the limit, but no more than there are positions."""
    limit = num_rows * _MAX_LOGITS if platform() == "cpu" else _MAX_ACCELERATOR_LOGITS
    needed = math.ceil(num_rows * length * vocab_size / limit)
    return min(2 ** math.ceil(math.log2(needed)), length)


def _logits(hidden: Float[Array, "B T D"], embedding: Float[Array, "V D"]) -> Callable[[slice], Array]:
    return lambda ids: jnp.einsum("btd,vd->btv", hidden, embedding[ids], preferred_element_type=jnp.float32)


def _flat_sums(hidden: Array, embedding: Array, targets: Int[Array, "B T 1"], parts: Sequence[Part]) -> PartSums:
    """One softmax covers the whole vocabulary. A loss counts toward the part that its target lies in."""
    vocabulary = Part("", start=0, stop=len(embedding), slots=1)
    ((_, losses),) = cross_entropies(_logits(hidden, embedding), targets, [vocabulary])
    starts = np.array([part.start for part in parts])[None, None]
    stops = np.array([part.stop for part in parts])[None, None]
    in_part = (starts <= targets) & (targets < stops)
    return PartSums(jnp.where(in_part, losses, 0).sum(axis=(0, 1)), in_part.sum(axis=(0, 1), dtype=jnp.float32))


def _event_sums(hidden: Array, embedding: Array, targets: Int[Array, "B T S"], parts: Sequence[Part]) -> PartSums:
    """Each part has its own softmax. The pieces of a text share the weight of one loss."""
    sums, weights = [], []
    for ids, losses in cross_entropies(_logits(hidden, embedding), targets, parts):
        num_pieces = jnp.sum(ids != PAD, axis=-1)
        by_position = jnp.where(ids != PAD, losses, 0).sum(axis=-1) / num_pieces.clip(1)
        sums.append(by_position.sum())
        weights.append(jnp.sum(num_pieces > 0, dtype=jnp.float32))
    return PartSums(jnp.stack(sums), jnp.stack(weights))
