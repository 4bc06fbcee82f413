"""Joint fusion (Braithwaite et al., 2025): a user embedding and tabular features, trained together on labels."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdomain.batch import Anchors, Events, Features, Tokens
from jaxdomain.config.model import DomainTransformerConfig, HeadConfig
from jaxdomain.models.anchored import AnchoredTransformer
from jaxdomain.models.heads import ExpertsHead, FusionHead, Head
from jaxdomain.models.transformer import DomainTransformer, Transformer


class Network(NamedTuple):
    """The classes that make up one kind of model."""

    transformer: type[Transformer]
    head: Callable[..., Head]


def network_of(config: DomainTransformerConfig) -> Network:
    """Chooses between the default model and a plain language model. No other JAX module does."""
    if config.anchoring is None:
        return Network(DomainTransformer, FusionHead)
    return Network(AnchoredTransformer, functools.partial(ExpertsHead, num_scalars=config.anchoring.num_scalars))


class JointFusionModel(nn.Module):
    """The Transformer, read out for each example, under a head.

    Attributes:
        config: The Transformer's shape.
        head_config: The head's shape.
        num_outputs: 1 for a binary label or a quantity, otherwise the number of classes.
        cardinalities: How many ids each categorical feature has.
        dtype: The type of the Transformer's activations.
        remat: Whether the backward pass recomputes each layer.
    """

    config: DomainTransformerConfig
    head_config: HeadConfig = HeadConfig()
    num_outputs: int = 1
    cardinalities: tuple[int, ...] = ()
    dtype: Any = jnp.float32
    remat: bool = False

    def setup(self) -> None:
        self.transformer = network_of(self.config).transformer(self.config, self.dtype, self.remat)
        self.head = head_of(self)

    def __call__(
        self,
        tokens: Tokens | Events,
        readout: Int[Array, "B E"] | Anchors,
        features: Features | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "B E M O"]:
        """Each member's logits, or standardised value, for each example of each row."""
        embeddings = self.embed(tokens, readout, train=train)
        by_example = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (embeddings, features))
        outputs = self.head(*by_example, train=train)
        return outputs.reshape(*embeddings.shape[:2], *outputs.shape[1:])

    def embed(
        self, tokens: Tokens | Events, readout: Int[Array, "B E"] | Anchors, *, train: bool = False
    ) -> Float[Array, "B E R"]:
        """The user's embedding for each example of each row."""
        return self.transformer.embed_at(tokens, readout, train=train)


def head_of(model: JointFusionModel) -> Head:
    """The model's head as a module of its own, to run on embeddings that are computed already."""
    return network_of(model.config).head(model.head_config, model.num_outputs, model.cardinalities)
