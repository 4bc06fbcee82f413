"""The heads that fuse a user's embedding with tabular features. They always compute in fp32.

N is examples, F features, M members of the ensemble and O outputs.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdomain.batch import Features
from jaxdomain.config.model import HeadConfig
from jaxdomain.config.presets import GATE_SPEED, MAX_DEVIATION, NORM_EPSILON, USER_SCALE
from jaxdomain.models.tabular import PLR, DCNv2, EnsembleDense, drop


class Head(nn.Module):
    """An ensemble of small heads, as in TabM (Gorishniy et al., 2025). This class has the layers that ours share.

    The members share the feature embeddings and the cross layers. Each is trained on its own loss, and their
    predictions are averaged.

    Attributes:
        config: The sizes of the layers.
        num_outputs: 1 for a binary label or a quantity, otherwise the number of classes.
        cardinalities: How many ids each categorical feature has.
    """

    config: HeadConfig
    num_outputs: int = 1
    cardinalities: tuple[int, ...] = ()

    def cross_features(self, features: Features, train: bool) -> Float[Array, "N M D"]:
        """Embeds each feature, gates it, and passes all through the cross layers and each member's deep net."""
        config = self.config
        x = self.embed_features(features)
        num_examples, num_features, _ = x.shape
        x *= self.gate("gate", num_features)[None, :, None]
        x = self.drop(x, config.feature_dropout, train, shape=(num_examples, num_features, 1))
        dcn = DCNv2(
            config.cross_layers, config.cross_rank, config.deep_sizes, config.num_members, config.dropout, name="dcn"
        )
        return dcn(x.reshape(num_examples, -1), train=train)

    def embed_features(self, features: Features) -> Float[Array, "N F D"]:
        size, embedded = self.config.plr_size, []
        if features.numeric.shape[-1]:
            embedded.append(PLR(size, self.config.plr_frequencies, name="plr")(features.numeric))
        if self.cardinalities:
            init = nn.initializers.normal(0.02)
            table = nn.Embed(sum(self.cardinalities), size, embedding_init=init, name="categories")
            first_ids = np.cumsum((0, *self.cardinalities[:-1]))
            embedded.append(table(features.categorical + first_ids[None]))
        return jnp.concatenate(embedded, axis=1)

    def gate(self, name: str, size: int) -> Float[Array, " F"]:
        """Trees ignore useless features for free. A gate that learns much faster than the weights does that here."""
        return jnp.exp(GATE_SPEED * self.param(name, nn.initializers.zeros, (size,)))

    def dense(self, name: str, x: Float[Array, "N I"] | Float[Array, "N M I"]) -> Float[Array, "N M D"]:
        return EnsembleDense(self.config.num_members, self.config.mlp_size, name=name)(x)

    def predict(self, name: str, x: Float[Array, "N M D"], train: bool) -> Float[Array, "N M O"]:
        x = self.drop(nn.relu(x), self.config.dropout, train)
        return EnsembleDense(self.config.num_members, self.num_outputs, name=name)(x)

    def drop(self, x: Array, rate: float, train: bool, shape: tuple[int, ...] | None = None) -> Array:
        return drop(self.make_rng("dropout"), x, rate, shape) if train else x


class FusionHead(Head):
    """The head of a plain language model, in which every member takes the embedding and the features."""

    @nn.compact
    def __call__(
        self, embedding: Float[Array, "N R"], features: Features | None = None, *, train: bool = False
    ) -> Float[Array, "N M O"]:
        # The embedding starts as faint as the features. At full strength the head would fit its noise first.
        faint = nn.initializers.constant(0.1)
        norm = nn.LayerNorm(NORM_EPSILON, use_fast_variance=False, scale_init=faint, name="user_norm")
        user = norm(embedding.astype(jnp.float32))
        user = self.drop(user, self.config.feature_dropout, train)

        x = self.dense("user", user)
        if features is not None and (features.numeric.shape[-1] or self.cardinalities):
            x += self.dense("tabular", self.cross_features(features, train))
        return self.predict("output", x, train)


class ExpertsHead(Head):
    """The head of the default model. It has three kinds of members, the `EXPERTS`, whose votes are fitted on valid.

    With few users a network fits the noise in a wide embedding before the signal in its features, and with many the
    embedding must count in full. So the `features` members take only the embedding's scalars, as further features,
    and the `joint` members take its vectors too. The last member is `linear`.

    Attributes:
        num_scalars: How many numbers at the end of the embedding each mean something alone.
    """

    num_scalars: int = 0

    @nn.compact
    def __call__(
        self, embedding: Float[Array, "N R"], features: Features | None = None, *, train: bool = False
    ) -> Float[Array, "N M O"]:
        num_examples, size = embedding.shape
        numeric, categorical = features or Features(jnp.zeros((num_examples, 0)), None)
        user = (embedding.astype(jnp.float32) - self.fitted("center", 0, size)) / self.fitted("spread", 1, size)
        user = user.clip(-MAX_DEVIATION, MAX_DEVIATION)
        vectors, scalars = jnp.split(user, [size - self.num_scalars], axis=-1)

        crossed = self.cross_features(Features(jnp.hstack([numeric, scalars]), categorical), train)
        vectors *= USER_SCALE * self.gate("user_gate", vectors.shape[-1])[None]
        vectors = self.drop(vectors, self.config.feature_dropout, train)

        features_members = self.predict("output", self.dense("tabular", crossed), train)
        joint_members = self.predict("joint_output", self.dense("user", vectors) + self.dense("joined", crossed), train)
        linear_member = self.linear(jnp.hstack([user, jnp.nan_to_num(numeric)]))
        return jnp.concatenate([features_members, joint_members, linear_member[:, None]], axis=1)

    def linear(self, x: Float[Array, "N I"]) -> Float[Array, "N O"]:
        x = jnp.hstack([x, jnp.ones((len(x), 1))])  # for the bias
        kernel = self.fitted("linear", 0, x.shape[-1] * self.num_outputs)
        return x @ kernel.reshape(-1, self.num_outputs)

    def fitted(self, name: str, initial: float, size: int) -> Float[Array, "1 size"]:
        """A weight that is set before the first step and left alone by the steps. As a vector it does not decay."""
        return jax.lax.stop_gradient(self.param(name, nn.initializers.constant(initial), (size,)))[None]
