"""Scores with an export: in ONNX Runtime if it has graphs, and otherwise in PyTorch."""

import functools
import types
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxdomain.batch import PAD, Features
from jaxdomain.catalogue.ranker import TokenWeights
from jaxdomain.catalogue.search import OutputLayer, Search, search_on_host
from jaxdomain.errors import InputError
from jaxdomain.export.graphs import AXES, EMBED, HEAD, QUERY, Arrays, Runtime, head_inputs, row_inputs
from jaxdomain.export.names import Tensors
from jaxdomain.export.packages import torch_problem
from jaxdomain.rows.windows import WindowRows
from jaxdomain.saved import SavedModel

if TYPE_CHECKING:
    from jaxdomain.export.modules import JointFusionModel

_BATCH_POSITIONS = 4096
_BATCH_ENTRIES = 32_768  # which are more than the positions where events are pooled into visits
_BATCH_EXAMPLES = 256


class ExportBackend:
    """An export's weights at work.

    Once its `module` has been asked for, which may then be trained or moved, that runs in place of any `graphs`.
    """

    def __init__(self, saved: SavedModel, tensors: Tensors, graphs: Runtime | None = None) -> None:
        self._saved = saved
        self._tensors = tensors
        self._runtime: Runtime = graphs or self.module

    @functools.cached_property
    def module(self) -> "JointFusionModel":
        """The model in PyTorch."""
        if problem := torch_problem():
            raise InputError(f"This needs the model in PyTorch, but {problem}")
        from jaxdomain.export.modules import JointFusionModel

        self._runtime = module = JointFusionModel.of(self._saved, self._tensors)
        self._tensors = {}
        return module

    def tensors(self) -> Tensors:
        """The weights as they are now."""
        return self._tensors or self.module.tensors()

    def embed(self, rows: WindowRows) -> np.ndarray:
        """float [N, D], for each example of the rows."""
        return self.answer(EMBED, rows).embeddings

    def answer(self, graph: str, rows: WindowRows) -> Any:
        """That graph's outputs for each example of the rows, as attributes with arrays [N, ...]."""
        size = max(min(_BATCH_POSITIONS // rows.layout.length, _BATCH_ENTRIES // rows.layout.capacity), 1)
        batches = (range(len(rows))[start : start + size] for start in range(0, len(rows), size))
        outputs = self._run(graph, (_without_padding(row_inputs(rows, batch)) for batch in batches))
        return types.SimpleNamespace(**{name: rows.by_example(values) for name, values in outputs.items()})

    def head(self, embeddings: np.ndarray, features: Features) -> np.ndarray:
        """float [N, M, O], for each example and member of the ensemble."""
        batches = (slice(start, start + _BATCH_EXAMPLES) for start in range(0, len(embeddings), _BATCH_EXAMPLES))
        return self._run(HEAD, (head_inputs(embeddings[batch], features.take(batch)) for batch in batches))["logits"]

    def typical_embedding(self) -> np.ndarray:
        """The mean embedding in training, or zero for a head that does not keep it."""
        return self.tensors().get("head.center", np.zeros((), np.float32))

    def queries(self, rows: WindowRows) -> np.ndarray:
        """float [N, D]: what the default model expects of each example's next event."""
        return self.answer(QUERY, rows).queries

    def token_weights(self) -> TokenWeights:
        """The weights that turn a query into logits."""
        tensors = self.tensors()
        return TokenWeights(tensors["model.embed_tokens.weight"], tensors["anchored.next_event.bias"])

    def search(self, layer: OutputLayer) -> Search:
        return search_on_host(layer)

    def singly(self) -> Self:
        return self

    def _run(self, graph: str, batches: Iterable[Arrays]) -> Arrays:
        outputs = [self._runtime.run(graph, batch) for batch in batches]
        return {name: np.concatenate([each[name] for each in outputs]) for name in outputs[0]}


def _without_padding(inputs: Arrays) -> Arrays:
    """Cuts off the entries and the positions that no row fills. A graph takes any length."""
    lengths = {
        "entries": (inputs["input_ids"][..., 0] != PAD).sum(axis=1).max(),
        "positions": (inputs["segment_ids"] != 0).sum(axis=1).max(),
    }
    return {name: values[:, : lengths.get(AXES[name][1])] for name, values in inputs.items()}
