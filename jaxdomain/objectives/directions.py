"""The directions of an embedding in which pre-training's own predictions change.

A label is often close to something that was predicted: that few events follow, or that the next has some value. A
few labels can tell which of those predictions matter long before they could find the same direction unaided.

R is the embedding's width, and K counts the predictions.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.special
from jaxtyping import Float

from jaxdomain.config.anchoring import Anchoring
from jaxdomain.objectives.outcomes import COUNT_EDGES, MAX_SHARES, RATIO_EDGES

_LEAST_CHANCE = 0.02  # of a value, for the typical user. Of a rarer one, little was learned

Directions = Float[np.ndarray, "width K"]


class _Softmax(NamedTuple):
    """A linear layer that chooses among classes, and its logits for the typical user."""

    kernel: Float[np.ndarray, "width classes"]
    logits: Float[np.ndarray, " classes"]

    def towards(self, classes: slice) -> Float[np.ndarray, " width"]:
        """The gradient of the logarithm of these classes' summed exponentials."""
        return self.kernel[:, classes] @ scipy.special.softmax(self.logits[classes])

    def of_values(self) -> Directions:
        """The gradient of the log chance of each class that is not rare."""
        is_common = scipy.special.softmax(self.logits) > _LEAST_CHANCE
        return self.kernel[:, is_common] - self.towards(slice(None))[:, None]

    def of_edges(self) -> Directions:
        """For each edge between two ordered classes, the gradient of the log odds of being above it."""
        edges = range(1, len(self.logits))
        return np.stack([self.towards(slice(edge, None)) - self.towards(slice(edge)) for edge in edges], axis=1)


def predicted_directions(
    anchoring: Anchoring, params: Mapping[str, Any], typical: Float[np.ndarray, " R"]
) -> Float[np.ndarray, "R K"]:
    """The predictions' gradients at the `typical` embedding. `params` are those of a pre-trained model."""
    transformer = params["transformer"]
    size = transformer["embed"]["embedding"].shape[1]
    state, plain_state, hidden, rest = np.split(typical, [2 * size, 4 * size, 5 * size])  # as `read` lays them out

    heads = params.get("objectives_forecast", {})
    blocks = [
        _side_by_side(state, _of_forecast(heads, state)),
        _side_by_side(plain_state, _of_forecast(heads, plain_state)),
        _side_by_side(hidden, _of_next_event(anchoring, transformer, hidden)),
        np.zeros((len(rest), 0)),
    ]
    return scipy.linalg.block_diag(*blocks).astype(np.float32)


def _of_forecast(heads: Mapping[str, Any], state: np.ndarray) -> Iterator[Directions]:
    """A model has only the heads that its log called for. `totals` is left out: it tells what `volume` does."""
    for name, head in heads.items():
        kernel = np.asarray(head["kernel"])
        logits = state @ kernel + np.asarray(head["bias"])
        if name in ("count", "volume"):
            num_classes = len(COUNT_EDGES if name == "count" else RATIO_EDGES) + 1
            yield from (each.of_edges() for each in _softmaxes(kernel, logits, len(logits) // num_classes))
        elif name == "categories":
            yield from (each.of_values() for each in _softmaxes(kernel, logits, len(logits) // MAX_SHARES))
        elif name in ("values", "present"):
            yield kernel


def _of_next_event(anchoring: Anchoring, transformer: Mapping[str, Any], hidden: np.ndarray) -> Iterator[Directions]:
    """Exact for the gap. For the fields, the hidden state stands in for the query, which needs the event's time."""
    kernel = np.asarray(transformer["embed"]["embedding"])[np.array(anchoring.small_ids)].T
    logits = hidden @ kernel + np.asarray(transformer["next_event"]["bias"])
    yield from (each.of_values() for each in _softmaxes(kernel, logits, np.cumsum(anchoring.small_sizes)[:-1]))


def _softmaxes(kernel: np.ndarray, logits: np.ndarray, sections: int | np.ndarray) -> Iterator[_Softmax]:
    """Cuts a layer that holds several softmaxes into its `sections`, as `np.split` takes them."""
    return map(_Softmax, np.split(kernel, sections, axis=1), np.split(logits, sections))


def _side_by_side(vector: np.ndarray, directions: Iterator[Directions]) -> Directions:
    return np.hstack([np.zeros((len(vector), 0)), *directions])
