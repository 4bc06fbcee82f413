"""Runs an export in PyTorch, from NumPy arrays to NumPy arrays."""

import dataclasses
import functools
import pathlib
import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
import transformers

from jaxdomain.batch import Features, Tokens
from jaxdomain.catalogue.ranker import TokenWeights
from jaxdomain.catalogue.search import OutputLayer, Search, search_on_host
from jaxdomain.export.folder import read_tensors
from jaxdomain.export.modules import FieldEmbedding, JointFusionModel
from jaxdomain.export.sample import Sample
from jaxdomain.rows.windows import WindowRows
from jaxdomain.saved import SavedModel

_BATCH_POSITIONS = 4096
_BATCH_ENTRIES = 32_768  # which are more than the positions where events are pooled into visits
_BATCH_EXAMPLES = 256
_MODES = threading.Lock()  # or one thread would turn dropout back on under another


@dataclasses.dataclass(frozen=True)
class TorchBackend:
    """A module's two halves, with the weights that it has now and on the device where it is now."""

    module: JointFusionModel

    def embed(self, rows: WindowRows) -> np.ndarray:
        """float [N, D], for each example of the rows."""
        return self._read(self.module.embed, rows)

    def queries(self, rows: WindowRows) -> np.ndarray:
        """float [N, D]: what the default model expects of each example's next event."""
        return self._read(functools.partial(self.module.anchored.query_at, self.module.model), rows)

    def token_weights(self) -> TokenWeights:
        """The weights that turn a query into logits."""
        weights = self.module.model.get_input_embeddings().weight, self.module.anchored.next_event.bias
        return TokenWeights(*(each.detach().float().cpu().numpy() for each in weights))

    def search(self, layer: OutputLayer) -> Search:
        return search_on_host(layer)

    def _read(self, part: Callable[..., torch.Tensor], rows: WindowRows) -> np.ndarray:
        batch_size = max(min(_BATCH_POSITIONS // rows.layout.length, _BATCH_ENTRIES // rows.layout.capacity), 1)
        embeddings = []
        for start in range(0, len(rows), batch_size):
            items = [rows[row] for row in range(len(rows))[start : start + batch_size]]
            batch = _map(lambda *leaves: np.stack(leaves), *items)
            embeddings.append(self.run(part, *batch))
        return rows.by_example(np.concatenate(embeddings))

    def head(self, embeddings: np.ndarray, features: Features) -> np.ndarray:
        """float [N, M, O], for each example and member of the ensemble."""
        assert self.module.head is not None
        batches = (slice(start, start + _BATCH_EXAMPLES) for start in range(0, len(embeddings), _BATCH_EXAMPLES))
        return np.concatenate([self.run(self.module.head, embeddings[rows], *features.take(rows)) for rows in batches])

    def typical_embedding(self) -> np.ndarray:
        return getattr(self.module.head, "center", torch.zeros(())).detach().float().cpu().numpy()

    def singly(self) -> Self:
        return self

    def run(self, part: Callable[..., torch.Tensor], *arrays: Any) -> np.ndarray:
        """Without dropout or gradients, even in the middle of training."""
        model = self.module.model
        inputs = _map(
            lambda x: torch.tensor(x, dtype=model.dtype if x.dtype.kind == "f" else torch.int64, device=model.device),
            arrays,
        )
        with _MODES, torch.no_grad():
            training = [each for each in self.module.modules() if each.training]
            try:
                for each in training:
                    each.training = False
                return part(*inputs).float().cpu().numpy()
            finally:
                for each in training:  # `train()` would undo a frozen part's `eval()`
                    each.training = True


def run_sample(folder: pathlib.Path, saved: SavedModel, sample: Sample) -> dict[str, np.ndarray]:
    """What the files in a folder give: through stock transformers, and through the scorer."""
    backend = TorchBackend(JointFusionModel.of(saved, read_tensors(folder)))
    stock = _load_quietly(folder)
    fields = FieldEmbedding(stock.get_input_embeddings().weight, stock.config.field_slots)

    def logits(tokens: Tokens) -> torch.Tensor:
        return stock(inputs_embeds=fields(tokens.input_ids), position_ids=tokens.positions, use_cache=False).logits

    outputs = {
        "logits": backend.run(logits, sample.tokens)[sample.tokens.segment_ids > 0],
        "embeddings": backend.embed(sample.rows),
    }
    if sample.features is not None:
        outputs["head outputs"] = backend.head(outputs["embeddings"], sample.features)
    return outputs


def _load_quietly(folder: pathlib.Path) -> transformers.PreTrainedModel:
    """Without a progress bar. `disable_progress_bar` would also change the Hub's, which a caller may have set."""
    set_hook = transformers.utils.logging.set_tqdm_hook
    previous = set_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, local_files_only=True)
    finally:
        set_hook(previous)


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    """Over the arrays of nested tuples, which may be named."""
    if not isinstance(first := trees[0], tuple):
        return function(*trees)
    return getattr(first, "_make", tuple)(_map(function, *children) for children in zip(*trees, strict=True))
