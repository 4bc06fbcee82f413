"""Layers for tabular features. N is examples, F features, M members of an ensemble."""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class PLR(nn.Module):
    """Periodic embeddings of numbers (Gorishniy et al., 2022): relu([cos v, sin v] W + b), where v = 2 pi c x.

    Each feature has its own frequencies c, W and b. Beyond the paper, a NaN gets a learned embedding.
    """

    size: int = 8
    num_frequencies: int = 48
    frequency_scale: float = 0.02

    @nn.compact
    def __call__(self, x: Float[Array, "N F"]) -> Float[Array, "N F D"]:
        count = x.shape[-1]
        init = nn.initializers.normal
        frequencies = self.param("frequencies", init(self.frequency_scale), (count, self.num_frequencies))
        kernel = self.param("kernel", init(self.num_frequencies**-0.5), (count, 2 * self.num_frequencies, self.size))
        # Every unit starts just above its kink at x = 0, so none is dead and typical values embed near zero.
        bias = self.param("bias", lambda _: 0.1 - kernel[:, : self.num_frequencies].sum(axis=1))
        missing = self.param("missing", nn.initializers.zeros, (count, self.size))

        is_missing = jnp.isnan(x)
        by_feature = jnp.where(is_missing, 0, x).T  # so that each feature's W is one matrix product
        v = 2 * jnp.pi * frequencies[:, None, :] * by_feature[..., None]
        periodic = jnp.concatenate([jnp.cos(v), jnp.sin(v)], axis=-1)
        embedded = nn.relu(periodic @ kernel + bias[:, None, :]).swapaxes(0, 1)
        return jnp.where(is_missing[..., None], missing[None], embedded)


class CrossLayer(nn.Module):
    """One low-rank cross layer of DCNv2 (Wang et al., 2021): x0 * (U V x + b) + x."""

    rank: int

    @nn.compact
    def __call__(self, x0: Float[Array, "N D"], x: Float[Array, "N D"]) -> Float[Array, "N D"]:
        low = nn.Dense(self.rank, use_bias=False, name="v")(x)
        return x0 * nn.Dense(x.shape[-1], kernel_init=nn.initializers.zeros, name="u")(low) + x


class EnsembleDense(nn.Module):
    """A dense layer for each member. An input that all members share takes a single matrix product."""

    num_members: int
    size: int

    @nn.compact
    def __call__(self, x: Float[Array, "N I"] | Float[Array, "N M I"]) -> Float[Array, "N M O"]:
        init = nn.initializers.normal((3 * x.shape[-1]) ** -0.5)
        kernel = self.param("kernel", init, (x.shape[-1], self.num_members, self.size))
        bias = self.param("bias", nn.initializers.zeros, (self.num_members, self.size))
        return jnp.einsum("ni,imo->nmo" if x.ndim == 2 else "nmi,imo->nmo", x, kernel) + bias[None]


class DCNv2(nn.Module):
    """Cross layers, then a deep net: the stacked form of Wang et al., 2021. Each member has its own deep net."""

    cross_layers: int = 3
    cross_rank: int = 64
    deep_sizes: Sequence[int] = (1024, 512, 256, 128)
    num_members: int = 1
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x0: Float[Array, "N D"], *, train: bool = False) -> Float[Array, "N M O"]:
        x = x0
        for index in range(self.cross_layers):
            x = CrossLayer(self.cross_rank, name=f"cross_{index}")(x0, x)
        for index, size in enumerate(self.deep_sizes):
            x = nn.relu(EnsembleDense(self.num_members, size, name=f"deep_{index}")(x))
            if train:
                x = drop(self.make_rng("dropout"), x, self.dropout)
        return x


def drop(key: Array, x: Array, rate: float, shape: Sequence[int] | None = None) -> Array:
    """Dropout with a mask of this shape, which takes a byte of randomness an element: a quarter of the usual cost.

    The rate is rounded to a 256th.
    """
    threshold = min(round(rate * 256), 255)
    if threshold == 0:
        return x
    shape = x.shape if shape is None else shape
    num_examples, size = shape[0], math.prod(shape[1:])
    words = jax.random.bits(key, (num_examples, math.ceil(size / 4)), jnp.uint32)
    noise = jax.lax.bitcast_convert_type(words, jnp.uint8).reshape(num_examples, -1)
    noise = noise[:, :size].reshape(shape)
    return jnp.where(noise >= threshold, x * (256 / (256 - threshold)), 0)
