"""The causal Transformer, laid out as a Llama: pre-RMSNorm, SwiGLU, no biases, tied embeddings."""

import functools
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdomain.batch import PAD, Tokens
from jaxdomain.config.presets import NORM_EPSILON, ROPE_THETA
from jaxdomain.errors import InputError
from jaxdomain.models.attention import attend, keep_attention
from jaxdomain.models.lora import Params, adapted_product
from jaxdomain.models.placement import on_each_device, pin_rows, pin_whole, platform

if TYPE_CHECKING:
    from jaxdomain.config.model import DomainTransformerConfig

_INIT = nn.initializers.normal(0.02)
_UNROLLED_LAYERS = 4  # a loop over so few costs more at each step than it saves in compiling

# Norms and activations are cheaper to compute again than to carry through the scan to the backward pass.
_keep_only_products = functools.partial(nn.remat, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)


def rotate(x: Float[Array, "B T H K"], positions: Int[Array, "B T"]) -> Float[Array, "B T H K"]:
    """Rotary position embedding (Su et al., 2021), pairing the two halves of a head as Llama does."""
    half = x.shape[-1] // 2
    frequencies = 1 / (ROPE_THETA ** (np.arange(half) / half)).astype(np.float32)  # rounded as in transformers
    angles = np.arange(x.shape[1], dtype=np.float32)[:, None, None] * frequencies
    cos = jnp.asarray(np.cos(angles))[positions]
    sin = jnp.asarray(np.sin(angles))[positions]
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class FieldEmbedding(nn.Module):
    """Embeds a position as the sum over its fields. A field with several slots gives their average."""

    config: "DomainTransformerConfig"

    def setup(self) -> None:
        self.embedding = pin_whole(self.param("embedding", _INIT, (self.config.vocab_size, self.config.hidden_size)))

    def __call__(self, input_ids: Int[Array, "B T S"]) -> Float[Array, "B T D"]:
        slots = self.config.field_slots
        if input_ids.shape[-1] != sum(slots):
            raise InputError(
                f"A position has {input_ids.shape[-1]} slots, but the model was built for {sum(slots)}. "
                "Build its config with field_slots=tokenizer.field_slots."
            )
        return self.add_up(input_ids, slots)

    def add_up(self, input_ids: Int[Array, "B T S"], slots: tuple[int, ...]) -> Float[Array, "B T D"]:
        """Embeds the ids of some fields, where `slots` says how many slots each of those fields takes."""
        is_used = (input_ids != PAD).astype(jnp.float32)
        by_field = jnp.split(is_used, np.cumsum(slots[:-1], dtype=int), axis=-1)
        shares = jnp.concatenate([used / used.sum(axis=-1, keepdims=True).clip(1) for used in by_field], axis=-1)
        table = jnp.asarray(self.embedding)
        if platform() == "cpu":
            return on_each_device(_add_slot_by_slot, input_ids, shares, shared=(table,))
        return jnp.sum(table[input_ids] * shares[..., None], axis=-2)


def _add_slot_by_slot(
    input_ids: Int[Array, "B T S"], shares: Float[Array, "B T S"], table: Float[Array, "V D"]
) -> Float[Array, "B T D"]:
    """The same sum with no array of [B, T, S, D], which would not fit into a CPU's cache."""

    def add(total: Array, slot: tuple[Array, Array]) -> tuple[Array, None]:
        ids, share = slot
        return total + table[ids] * share[..., None], None

    zeros = jnp.zeros_like(shares, shape=(*shares.shape[:-1], table.shape[-1]))
    by_slot = jnp.moveaxis(input_ids, -1, 0), jnp.moveaxis(shares, -1, 0)
    return jax.lax.scan(add, zeros, by_slot)[0]


class Projection(nn.Module):
    """A dense layer without a bias, plus its LoRA adapter if the collection `adapters` has one."""

    features: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Float[Array, "N I"]) -> Float[Array, "N O"]:
        kernel = self.param("kernel", _INIT, (x.shape[-1], self.features))
        x = pin_rows(x.astype(self.dtype))
        adapter = self.variables.get("adapters")
        y = adapted_product(x, kernel, **adapter) if adapter else x @ kernel.astype(self.dtype)
        return pin_rows(y)


class Layer(nn.Module):
    """Attention, then a gated MLP, each added to the residual stream.

    The stream has one axis for all rows' positions. With two, XLA transposes a copy of each activation for the
    weights' gradients, which costs a CPU a fifth of the step.
    """

    config: "DomainTransformerConfig"
    dtype: Any
    train: bool

    def setup(self) -> None:
        hidden_size, mlp_size = self.config.hidden_size, self.config.mlp_size
        self.attention_norm = nn.RMSNorm(NORM_EPSILON, self.dtype)
        self.query = Projection(hidden_size, self.dtype)
        self.key = Projection(hidden_size, self.dtype)
        self.value = Projection(hidden_size, self.dtype)
        self.out = Projection(hidden_size, self.dtype)
        self.mlp_norm = nn.RMSNorm(NORM_EPSILON, self.dtype)
        self.gate = Projection(mlp_size, self.dtype)
        self.up = Projection(mlp_size, self.dtype)
        self.down = Projection(hidden_size, self.dtype)
        self.dropout = nn.Dropout(self.config.dropout, deterministic=not self.train)

    def __call__(
        self, x: Float[Array, "B*T D"], segment_ids: Int[Array, "B T"], positions: Int[Array, "B T"]
    ) -> tuple[Float[Array, "B*T D"], None]:
        """Returns the stream and None, because `nn.scan` wants a carry and an output."""
        q, k, v = (each.reshape(*positions.shape, self.config.num_heads, -1) for each in self.project(x))
        if self.config.positions == "rope":
            q, k = rotate(q, positions), rotate(k, positions)
        attended = attend(q, k, v, segment_ids, self.config.attention)
        x += self.dropout(self.out(attended.reshape(x.shape)))
        x += self.dropout(self.mlp(x))
        return x, None

    @_keep_only_products
    def project(self, x: Float[Array, "N D"]) -> tuple[Float[Array, "N D"], ...]:
        h = self.attention_norm(x)
        return self.query(h), self.key(h), self.value(h)

    @_keep_only_products
    def mlp(self, x: Float[Array, "N D"]) -> Float[Array, "N D"]:
        h = self.mlp_norm(x)
        return self.down(nn.silu(self.gate(h)) * self.up(h))


class Transformer(nn.Module):
    """What every model is: it encodes rows of histories, and reads an embedding out of them at each anchor.

    This class has the embedding table and the layers. A subclass says what its rows and its anchors are.

    Attributes:
        config: The shape.
        dtype: The type of activations. Weights are always fp32.
        remat: Whether the backward pass recomputes each layer, but for its attention.
    """

    config: "DomainTransformerConfig"
    dtype: Any = jnp.float32
    remat: bool = False

    def setup(self) -> None:
        self.embed = FieldEmbedding(self.config)

    def encode(self, rows: Any, /, train: bool = False) -> Any:
        """Runs the layers over the rows."""
        raise NotImplementedError

    def read(self, encoded: Any, anchors: Any, /) -> Float[Array, "B E R"]:
        """The embedding at each anchor, in fp32, from what `encode` gave."""
        raise NotImplementedError

    def embed_at(self, rows: Any, anchors: Any, *, train: bool = False) -> Float[Array, "B E R"]:
        """Encodes the rows, and reads them at their anchors."""
        return self.read(self.encode(rows, train), anchors)

    @nn.nowrap
    def initial_weights(self, key: Array, rows: Any, anchors: Any) -> Params:
        """The weights to fine-tune from when nothing is pre-trained."""
        return self.init(key, rows, anchors, method="embed_at")["params"]

    @nn.compact
    def stack(
        self, x: Float[Array, "B T D"], segment_ids: Int[Array, "B T"], positions: Int[Array, "B T"], train: bool
    ) -> Float[Array, "B T D"]:
        """Runs the layers, or the backbone that takes their place, and the last norm."""
        norm = nn.RMSNorm(NORM_EPSILON, self.dtype, name="norm")
        if self.config.backbone is not None:
            backbone = self.config.backbone.copy(name="backbone")
            return norm(backbone(x, segment_ids, positions, train))

        num_layers = self.config.num_layers
        layers = nn.scan(  # which stacks their weights along a leading axis
            nn.remat(Layer, policy=keep_attention) if self.remat else Layer,
            variable_axes={"params": 0, "adapters": 0},
            split_rngs={"params": True, "dropout": True},
            in_axes=nn.broadcast,
            length=num_layers,
            unroll=num_layers if num_layers <= _UNROLLED_LAYERS else 1,
        )
        x = x.astype(self.dtype).reshape(-1, self.config.hidden_size)
        x, _ = layers(self.config, self.dtype, train, name="layers")(x, segment_ids, positions)
        return norm(x).reshape(*positions.shape, -1)


class DomainTransformer(Transformer):
    """The plain model, and the simplest: its rows are ids, and its embedding is the hidden state at a position."""

    def __call__(
        self,
        input_ids: Int[Array, "B T S"] | Int[Array, "B T"],
        segment_ids: Int[Array, "B T"] | None = None,
        positions: Int[Array, "B T"] | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "B T D"]:
        """The hidden states. Without `segment_ids` and `positions`, each row is one history, padded at its end."""
        shape = input_ids.shape[:2]
        if segment_ids is None:
            segment_ids = jnp.ones(shape, jnp.int32)
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(shape[1]), shape)
        x = self.embed(input_ids.reshape(*shape, -1))
        return self.stack(x, segment_ids, positions, train)

    def encode(self, tokens: Tokens, train: bool = False) -> Float[Array, "B T D"]:
        return self(*tokens, train=train)

    def read(self, hidden: Float[Array, "B T D"], anchors: Int[Array, "B E"]) -> Float[Array, "B E D"]:
        return jnp.take_along_axis(hidden, anchors[..., None], axis=1).astype(jnp.float32)

    @nn.nowrap
    def initial_weights(self, key: Array, rows: Tokens, anchors: Int[Array, "B E"]) -> Params:
        """The weights that pre-training would start from under this key."""
        return DomainTransformerForCausalLM(self.config).init(key, *rows)["params"]["transformer"]


class DomainTransformerForCausalLM(nn.Module):
    """The Transformer, with its embeddings as the output layer.

    Attributes:
        config: The shape, usually `DomainTransformerConfig.from_preset(...)`.
        dtype: The type of activations. Weights are always fp32.
        remat: Whether the backward pass recomputes each layer, but for its attention.
    """

    config: "DomainTransformerConfig"
    dtype: Any = jnp.float32
    remat: bool = False

    def setup(self) -> None:
        self.transformer = DomainTransformer(self.config, self.dtype, self.remat)

    def __call__(self, *tokens: Array, train: bool = False) -> Float[Array, "B T V"]:
        """Logits of what follows each position, from `input_ids` and optionally `segment_ids` and `positions`."""
        hidden, embedding = self.factored_logits(*tokens, train=train)
        return jnp.matmul(hidden, embedding.T, preferred_element_type=jnp.float32)

    def factored_logits(self, *tokens: Array, train: bool = False) -> tuple[Float[Array, "B T D"], Float[Array, "V D"]]:
        """The two factors of the logits, for a loss that never forms all of their product."""
        hidden = self.transformer(*tokens, train=train)
        return hidden, self.transformer.embed.embedding.astype(self.dtype)
