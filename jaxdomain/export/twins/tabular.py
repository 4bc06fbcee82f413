"""Layers for tabular features. N is examples, F features, M members of an ensemble."""

import itertools
import math

import torch
from jaxtyping import Float
from torch import Tensor, nn

from jaxdomain.config.model import HeadConfig


class PLR(nn.Module):
    """Periodic embeddings of numbers. A NaN gets a learned embedding."""

    def __init__(self, num_features: int, size: int, num_frequencies: int) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(0.02 * torch.randn(num_features, num_frequencies))
        self.kernel = nn.Parameter(torch.randn(num_features, 2 * num_frequencies, size) * num_frequencies**-0.5)
        self.bias = nn.Parameter(torch.zeros(num_features, size))
        self.missing = nn.Parameter(torch.zeros(num_features, size))

    def forward(self, x: Float[Tensor, "N F"]) -> Float[Tensor, "N F D"]:
        is_missing = x.isnan()[..., None]
        v = 2 * math.pi * self.frequencies * x[..., None].masked_fill(is_missing, 0)
        periodic = torch.cat([v.cos(), v.sin()], dim=-1)
        embedded = _product_for_each(periodic, self.kernel) + self.bias
        return torch.where(is_missing, self.missing, embedded.relu())


class CrossLayer(nn.Module):
    """One low-rank cross layer: x0 * (U V x + b) + x."""

    def __init__(self, size: int, rank: int) -> None:
        super().__init__()
        self.v = nn.Linear(size, rank, bias=False)
        self.u = nn.Linear(rank, size)

    def forward(self, x0: Float[Tensor, "N D"], x: Float[Tensor, "N D"]) -> Float[Tensor, "N D"]:
        return x0 * self.u(self.v(x)) + x


class EnsembleDense(nn.Module):
    """A dense layer for each member."""

    def __init__(self, inputs: int, num_members: int, size: int) -> None:
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(inputs, num_members, size) * (3 * inputs) ** -0.5)
        self.bias = nn.Parameter(torch.zeros(num_members, size))

    def forward(self, x: Float[Tensor, "N I"] | Float[Tensor, "N M I"]) -> Float[Tensor, "N M O"]:
        if x.ndim == 2:
            return (x @ self.kernel.flatten(1)).unflatten(1, self.bias.shape) + self.bias
        return _product_for_each(x, self.kernel.transpose(0, 1)) + self.bias


class DCNv2(nn.Module):
    """Cross layers, then each member's deep net."""

    def __init__(self, inputs: int, config: HeadConfig) -> None:
        super().__init__()
        sizes = itertools.pairwise((inputs, *config.deep_sizes))
        self.cross = nn.ModuleList(CrossLayer(inputs, config.cross_rank) for _ in range(config.cross_layers))
        self.deep = nn.ModuleList(EnsembleDense(before, config.num_members, after) for before, after in sizes)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x0: Float[Tensor, "N D"]) -> Float[Tensor, "N M O"]:
        x = x0
        for layer in self.cross:
            x = layer(x0, x)
        for layer in self.deep:
            x = self.dropout(layer(x).relu())
        return x


def _product_for_each(x: Float[Tensor, "N G I"], kernels: Float[Tensor, "G I O"]) -> Float[Tensor, "N G O"]:
    """Multiplies each feature or member by its own kernel. ONNX Runtime is slower at an einsum."""
    return (x.transpose(0, 1) @ kernels).transpose(0, 1)
