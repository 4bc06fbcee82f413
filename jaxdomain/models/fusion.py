"""Joint fusion (Braithwaite et al., 2025): a user embedding and tabular features, trained together on labels."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdomain.batch import Features, Tokens
from jaxdomain.config.model import DomainTransformerConfig, HeadConfig
from jaxdomain.config.presets import GATE_SPEED, NORM_EPSILON
from jaxdomain.models.tabular import PLR, DCNv2, EnsembleDense, drop
from jaxdomain.models.transformer import DomainTransformer

_FAINT = nn.initializers.constant(0.1)


class FusionHead(nn.Module):
    """An ensemble of small heads, as in TabM (Gorishniy et al., 2025). It always computes in fp32.

    The members share the feature embeddings and the cross layers. Each is trained on its own loss, and their
    predictions are averaged.
    """

    config: HeadConfig
    num_outputs: int = 1
    cardinalities: tuple[int, ...] = ()

    @nn.compact
    def __call__(
        self, embedding: Float[Array, "N D"], features: Features | None = None, *, train: bool = False
    ) -> Float[Array, "N M O"]:
        config = self.config
        # The embedding starts as faint as the features. At full strength the head would fit its noise first.
        norm = nn.LayerNorm(NORM_EPSILON, use_fast_variance=False, scale_init=_FAINT, name="user_norm")
        user = norm(embedding.astype(jnp.float32))
        x = EnsembleDense(config.num_members, config.mlp_size, name="user")(
            self._drop(user, config.feature_dropout, train)
        )
        if features is not None and (embedded := self._embed(features)):
            x0 = jnp.concatenate(embedded, axis=1)
            # Trees ignore useless features for free. A gate that learns much faster than the weights does that here.
            x0 *= jnp.exp(GATE_SPEED * self.param("gate", nn.initializers.zeros, x0.shape[1:2]))[None, :, None]
            x0 = self._drop(x0, config.feature_dropout, train, shape=(*x0.shape[:2], 1)).reshape(len(x0), -1)
            dcn = DCNv2(
                config.cross_layers,
                config.cross_rank,
                config.deep_sizes,
                config.num_members,
                config.dropout,
                name="dcn",
            )
            x += EnsembleDense(config.num_members, config.mlp_size, name="tabular")(dcn(x0, train=train))
        x = self._drop(nn.relu(x), config.dropout, train)
        return EnsembleDense(config.num_members, self.num_outputs, name="output")(x)

    def _embed(self, features: Features) -> list[Float[Array, "N F D"]]:
        embedded = []
        if features.numeric.shape[-1]:
            embedded.append(PLR(self.config.plr_size, self.config.plr_frequencies, name="plr")(features.numeric))
        if self.cardinalities:
            init = nn.initializers.normal(0.02)
            table = nn.Embed(sum(self.cardinalities), self.config.plr_size, embedding_init=init, name="categories")
            embedded.append(table(features.categorical + np.cumsum((0, *self.cardinalities[:-1]))[None]))
        return embedded

    def _drop(self, x: Array, rate: float, train: bool, shape: tuple[int, ...] | None = None) -> Array:
        return drop(self.make_rng("dropout"), x, rate, shape) if train else x


class JointFusionModel(nn.Module):
    """The Transformer, read out at each example's last event, under a `FusionHead`.

    Attributes:
        config: The Transformer's shape.
        head_config: The head's.
        num_outputs: 1 for a binary label or a regression, otherwise the number of classes.
        cardinalities: How many ids each categorical feature has.
        dtype: Of the Transformer's activations.
        remat: Whether the backward pass recomputes each layer.
    """

    config: DomainTransformerConfig
    head_config: HeadConfig = HeadConfig()
    num_outputs: int = 1
    cardinalities: tuple[int, ...] = ()
    dtype: Any = jnp.float32
    remat: bool = False

    def setup(self) -> None:
        self.transformer = DomainTransformer(self.config, self.dtype, self.remat)
        self.head = FusionHead(self.head_config, self.num_outputs, self.cardinalities)

    def __call__(
        self, tokens: Tokens, readout: Int[Array, "B E"], features: Features | None = None, *, train: bool = False
    ) -> Float[Array, "B E M O"]:
        """Each member's logits, or standardised value, for each example of each row."""
        embedding = self.embed(tokens, readout, train=train)
        if features is not None:
            features = Features(*(x.reshape(readout.size, x.shape[-1]) for x in features))
        outputs = self.head(embedding.reshape(readout.size, -1), features, train=train)
        return outputs.reshape(*readout.shape, *outputs.shape[1:])

    def embed(self, tokens: Tokens, readout: Int[Array, "B E"], *, train: bool = False) -> Float[Array, "B E D"]:
        """The user embeddings: the Transformer's final hidden states at these positions."""
        hidden = self.transformer(*tokens, train=train)
        return jnp.take_along_axis(hidden, readout[..., None], axis=1).astype(jnp.float32)
