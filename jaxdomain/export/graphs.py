"""What a model computes, as a few functions of named arrays. PyTorch runs them, and each may be an ONNX graph.

`embed` reads the embeddings out of rows, and `head` turns those and the features into scores. A pre-trained model has
no head, but more graphs that take the same rows: one for each objective that answers, and `query` for ranking.
"""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from jaxdomain.batch import Features
from jaxdomain.rows.windows import WindowRows

Arrays = dict[str, np.ndarray]

EMBED = "embed"
HEAD = "head"
QUERY = "query"
AXES = {
    "input_ids": ("rows", "entries"),
    "segment_ids": ("rows", "positions"),
    "positions": ("rows", "positions"),
    "values": ("rows", "entries"),
    "places": ("rows", "entries"),
    "elapsed": ("rows", "positions"),
    "newest": ("rows", "anchors"),
    "idle": ("rows", "anchors"),
    "calendar": ("rows", "anchors"),
    "embeddings": ("examples",),
    "numeric": ("examples",),
    "categorical": ("examples",),
}
"""The first axes of each input, which may have any size. `jaxdomain.batch` says what the inputs hold."""


class Runtime(Protocol):
    """Something that runs a model's graphs."""

    def run(self, graph: str, inputs: Arrays) -> Arrays: ...


def row_inputs(rows: WindowRows, numbers: Iterable[int]) -> Arrays:
    """These rows and their anchors, as a batch."""
    items = []
    for number in numbers:
        row, anchors = rows[number]
        items.append(row._asdict() | rows.layout.named_anchors(anchors))
    return {name: _batch([item[name] for item in items]) for name in items[0]}


def head_inputs(embeddings: np.ndarray, features: Features) -> Arrays:
    return {name: _batch(values) for name, values in {"embeddings": embeddings, **features._asdict()}.items()}


def _batch(items: np.ndarray | list[np.ndarray]) -> np.ndarray:
    """A graph takes float32 and int64."""
    return np.array(items, np.float32 if items[0].dtype.kind == "f" else np.int64)
