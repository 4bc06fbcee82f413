"""The heads that fuse a user's embedding with tabular features.

N is examples, F numeric features, C categorical ones, M members of the ensemble and O outputs.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from jaxdomain.config.model import HeadConfig
from jaxdomain.config.presets import GATE_SPEED, MAX_DEVIATION, NORM_EPSILON, USER_SCALE
from jaxdomain.export.twins.tabular import PLR, DCNv2, EnsembleDense


class HeadShape(NamedTuple):
    """The sizes of a head's inputs and outputs, which Flax would take from its first call."""

    embedding_size: int
    num_numeric: int
    cardinalities: tuple[int, ...]
    num_outputs: int


class Head(nn.Module):
    """The layers that both heads have."""

    def __init__(self, config: HeadConfig, shape: HeadShape) -> None:
        super().__init__()
        num_features = shape.num_numeric + len(shape.cardinalities)
        self.feature_dropout = config.feature_dropout
        self.dropout = config.dropout
        self.user = EnsembleDense(shape.embedding_size, config.num_members, config.mlp_size)
        self.plr = PLR(shape.num_numeric, config.plr_size, config.plr_frequencies) if shape.num_numeric else None
        self.categories = nn.Embedding(sum(shape.cardinalities), config.plr_size) if shape.cardinalities else None
        self.first_ids = nn.Buffer(torch.tensor((0, *shape.cardinalities)).cumsum(0)[:-1], persistent=False)
        self.gate = nn.Parameter(torch.zeros(num_features))
        self.dcn = DCNv2(num_features * config.plr_size, config)
        self.tabular = EnsembleDense(config.deep_sizes[-1], config.num_members, config.mlp_size)
        self.output = EnsembleDense(config.mlp_size, config.num_members, shape.num_outputs)

    def cross_features(self, numeric: Float[Tensor, "N F"], categorical: Int[Tensor, "N C"]) -> Float[Tensor, "N M D"]:
        """Embeds each feature, gates it, and passes all through the cross layers and each member's deep net."""
        embedded = []
        if self.plr is not None:
            embedded.append(self.plr(numeric))
        if self.categories is not None:
            embedded.append(self.categories(categorical + self.first_ids))
        x = torch.cat(embedded, dim=1) * torch.exp(GATE_SPEED * self.gate)[:, None]
        x = functional.dropout1d(x, self.feature_dropout, self.training)  # which hides whole features
        return self.dcn(x.flatten(1))

    def activate(self, x: Float[Tensor, "N M D"]) -> Float[Tensor, "N M D"]:
        return functional.dropout(x.relu(), self.dropout, self.training)


class FusionHead(Head):
    """The head of a plain language model, in which every member takes the embedding and the features."""

    def __init__(self, config: HeadConfig, shape: HeadShape) -> None:
        super().__init__(config, shape)
        self.user_norm = nn.LayerNorm(shape.embedding_size, NORM_EPSILON)

    def forward(
        self, embedding: Float[Tensor, "N R"], numeric: Float[Tensor, "N F"], categorical: Int[Tensor, "N C"]
    ) -> Float[Tensor, "N M O"]:
        user = functional.dropout(self.user_norm(embedding), self.feature_dropout, self.training)
        x = self.user(user) + self.tabular(self.cross_features(numeric, categorical))
        return self.output(self.activate(x))


class ExpertsHead(Head):
    """The head of the default model. It takes the last `num_scalars` numbers of the embedding as further features."""

    def __init__(self, config: HeadConfig, shape: HeadShape, num_scalars: int) -> None:
        vectors_size = shape.embedding_size - num_scalars
        num_numeric = shape.num_numeric + num_scalars
        super().__init__(config, shape._replace(embedding_size=vectors_size, num_numeric=num_numeric))
        self.sizes = [vectors_size, num_scalars]
        self.user_gate = nn.Parameter(torch.zeros(vectors_size))
        self.joined = EnsembleDense(config.deep_sizes[-1], config.num_members, config.mlp_size)
        self.joint_output = EnsembleDense(config.mlp_size, config.num_members, shape.num_outputs)

        # These are fitted before the first step, and left alone by the steps.
        num_linear_inputs = shape.embedding_size + shape.num_numeric + 1
        self.center = nn.Parameter(torch.zeros(shape.embedding_size), requires_grad=False)
        self.spread = nn.Parameter(torch.ones(shape.embedding_size), requires_grad=False)
        self.linear = nn.Parameter(torch.zeros(num_linear_inputs * shape.num_outputs), requires_grad=False)

    def forward(
        self, embedding: Float[Tensor, "N R"], numeric: Float[Tensor, "N F"], categorical: Int[Tensor, "N C"]
    ) -> Float[Tensor, "N M O"]:
        user = ((embedding - self.center) / self.spread).clamp(-MAX_DEVIATION, MAX_DEVIATION)
        vectors, scalars = user.split(self.sizes, dim=-1)

        crossed = self.cross_features(torch.cat([numeric, scalars], dim=-1), categorical)
        vectors = vectors * USER_SCALE * torch.exp(GATE_SPEED * self.user_gate)
        vectors = functional.dropout(vectors, self.feature_dropout, self.training)

        features_members = self.output(self.activate(self.tabular(crossed)))
        joint_members = self.joint_output(self.activate(self.user(vectors) + self.joined(crossed)))
        linear_inputs = torch.cat([user, numeric.masked_fill(numeric.isnan(), 0), torch.ones_like(user[:, :1])], dim=-1)
        linear_member = linear_inputs @ self.linear.view(linear_inputs.shape[-1], -1)
        return torch.cat([features_members, joint_members, linear_member[:, None]], dim=1)
