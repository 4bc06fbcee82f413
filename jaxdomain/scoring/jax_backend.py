"""Runs a model's two halves in JAX: rows to user embeddings, and embeddings with features to outputs."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdomain import training
from jaxdomain.batch import Features
from jaxdomain.catalogue.ranker import TokenWeights
from jaxdomain.catalogue.search import EXCLUDED, Found, OutputLayer, Search
from jaxdomain.config.model import DomainTransformerConfig
from jaxdomain.histories import pad
from jaxdomain.models.anchored import AnchoredTransformer
from jaxdomain.models.fusion import JointFusionModel, head_of
from jaxdomain.models.heads import Head
from jaxdomain.objectives.pretraining import OBJECTIVES, PretrainingModel
from jaxdomain.rows.windows import WindowRows
from jaxdomain.saved import Params, SavedModel
from jaxdomain.training.devices import place_weights


class Budget(NamedTuple):
    """How much one device takes at a time. With visits a row has more entries than positions, and each needs memory."""

    positions: int
    entries: int


# A GPU's attention keeps all its logits in fp32, and a CPU gains nothing from more positions.
_BUDGETS = {
    "cpu": Budget(positions=2**12, entries=2**15),
    "gpu": Budget(positions=2**14, entries=2**16),
    "tpu": Budget(positions=2**16, entries=2**16),
}
_POSITIONS_PER_EXAMPLE = 16  # what one example costs the head


@dataclasses.dataclass(frozen=True)
class JaxBackend:
    """A model and its weights on some devices, by default those of all hosts. They are sent there once."""

    model: JointFusionModel
    params: Params
    devices: Any = None
    is_single: bool = False

    @classmethod
    def of(cls, saved: SavedModel) -> Self:
        """Runs a saved model on this host's devices and in fp32, whatever it was trained in."""
        config = saved.config
        model = JointFusionModel(config.transformer.replace(attention="auto"))
        if config.head is not None:
            assert config.target is not None and saved.featurizer is not None
            model = model.clone(
                head_config=config.head,
                num_outputs=config.target.num_outputs,
                cardinalities=saved.featurizer.cardinalities,
            )
        return cls(model, saved.params, jax.local_devices())

    def embed(self, rows: WindowRows) -> np.ndarray:
        """float [N, D], for each example of the rows."""
        return self._read(_embed(self.model), {"transformer": self.placed["transformer"]}, rows)

    def answer(self, objective: str, rows: WindowRows) -> Any:
        """What a pre-trained model has learned for this objective to say, as its `answer` with arrays [N, ...]."""
        return self._read(_answer(self.model.config, objective), self.placed, rows)

    def head(self, embeddings: np.ndarray, features: Features) -> np.ndarray:
        """float [N, M, O], for each example and member of the ensemble."""
        rows = training.Arrays((embeddings, features))
        batch_size = _BUDGETS[self._platform].positions // _POSITIONS_PER_EXAMPLE
        return self._map(_head(head_of(self.model)), self.placed["head"], rows, batch_size)

    def typical_embedding(self) -> np.ndarray:
        """The mean embedding in training, or zero for a head that does not keep it."""
        return np.asarray(self.params["head"].get("center", np.float32(0)))

    def queries(self, rows: WindowRows) -> np.ndarray:
        """float [N, D]: what the default model expects of each example's next event."""
        return self._read(_queries(self.model.config), self.placed["transformer"], rows)

    def token_weights(self) -> TokenWeights:
        """The weights that turn a query into logits."""
        transformer = self.params["transformer"]
        return TokenWeights(
            np.asarray(transformer["embed"]["embedding"]), np.asarray(transformer["next_event"]["bias"])
        )

    def search(self, layer: OutputLayer) -> Search:
        """A search on the first device, which is sent the layer once. Every block is padded to one shape."""
        placed = jax.device_put(layer, (self.devices or jax.local_devices())[0])

        def search(queries: np.ndarray, is_excluded: np.ndarray, top: int) -> Found:
            padded = (pad(each, layer.block_size, each.dtype.type) for each in (queries, is_excluded))
            with jax.default_matmul_precision(matmul_precision(self._platform, self.model.dtype)):
                found = jax.device_get(_search(placed, *padded, top=top))
            return Found(*(each[: len(queries)] for each in found))

        return search

    def singly(self) -> Self:
        """A backend for one row at a time, with the least delay: on one device, and with no padding."""
        return dataclasses.replace(self, devices=(self.devices or jax.local_devices())[:1], is_single=True)

    @functools.cached_property
    def placed(self) -> Params:
        """The weights, on the devices."""
        return place_weights(self.params, self.devices)

    @property
    def _platform(self) -> str:
        return (self.devices or jax.devices())[0].platform

    def _read(self, function: Any, params: Params, rows: WindowRows) -> Any:
        # The number of anchors follows from the examples. Rounded up, it lets similar sets of them share a program.
        rows = rows.with_anchors(2 ** math.ceil(math.log2(rows.examples.shape[1])))
        batch_size = rows_per_device(self._platform, rows.layout.length, rows.layout.capacity)
        return jax.tree.map(rows.by_example, self._map(function, params, rows, batch_size))

    def _map(self, function: Any, params: Params, rows: training.Rows, batch_size: int) -> Any:
        with jax.default_matmul_precision(matmul_precision(self._platform, self.model.dtype)):
            if self.is_single:
                return jax.device_get(_on_one_row(function)(params, rows[0]))
            return training.map_rows(function, params, rows, batch_size, devices=self.devices, pad=True)


def matmul_precision(platform: str, dtype: Any) -> str | None:
    """The precision that the caller has set, or else one that keeps fp32 from being rounded.

    By default accelerators round the inputs of an fp32 product to 8 or 11 bits. On a TPU `high` keeps 16, in half the
    time of `highest`; on a GPU it is the default.
    """
    chosen = jax.config.values["jax_default_matmul_precision"]
    if chosen is not None or dtype != np.float32:
        return chosen
    return "high" if platform == "tpu" else "highest"


def rows_per_device(platform: str, positions: int, entries: int) -> int:
    """How many rows of so many positions and entries a device embeds at a time."""
    budget = _BUDGETS[platform]
    return max(min(budget.positions // positions, budget.entries // entries), 1)


@functools.lru_cache(maxsize=32)
def _on_one_row(function: Any) -> Any:
    return jax.jit(lambda params, row: function(params, jax.tree.map(lambda x: x[None], row)))


@functools.lru_cache(maxsize=32)  # the same function each time, so that it compiles once
def _embed(model: JointFusionModel) -> Any:
    return lambda params, batch: model.apply({"params": params}, *batch, method="embed")


@functools.lru_cache(maxsize=32)
def _answer(shape: DomainTransformerConfig, name: str) -> Any:
    model = PretrainingModel(shape, {name: OBJECTIVES[name](shape.default_kind)})
    return lambda params, batch: model.apply({"params": params}, *batch, method="answer")


@functools.lru_cache(maxsize=32)
def _queries(shape: DomainTransformerConfig) -> Any:
    model = AnchoredTransformer(shape)
    return lambda params, batch: model.apply({"params": params}, *batch, method="query_at")


@functools.partial(jax.jit, static_argnames="top")
def _search(layer: OutputLayer, queries: jax.Array, is_excluded: jax.Array, top: int) -> tuple[jax.Array, ...]:
    logits = jnp.where(is_excluded, EXCLUDED, queries @ layer.vectors.T + layer.biases[None])
    best, values = jax.lax.top_k(logits, top)
    return values, best, jax.nn.logsumexp(logits, axis=1)


@functools.lru_cache(maxsize=32)
def _head(head: Head) -> Any:
    return lambda params, batch: head.apply({"params": params}, *batch)
