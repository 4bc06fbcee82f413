"""The first stage of a fine-tuning: the head learns alone, on embeddings that the frozen Transformer makes once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxdomain import training
from jaxdomain.config.stages import FinetuneConfig
from jaxdomain.data import FinetuneDataset
from jaxdomain.models.fusion import head_of
from jaxdomain.models.heads import Head
from jaxdomain.objectives.directions import predicted_directions
from jaxdomain.rows.windows import WindowRows
from jaxdomain.saved import Params
from jaxdomain.scoring.jax_backend import JaxBackend
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.workflows.experts import Supervision, fit_start
from jaxdomain.workflows.finetuning import HEAD_STAGE, LAST_STAGE, Finetuning, FinetuningStage
from jaxdomain.workflows.stage import Weights, join_rows

_MAX_LINEAR_EXAMPLES = 20_000


class HeadStage(FinetuningStage):
    """A row is one example: its embedding, its features, its label and its weight."""

    portable_rows = False  # the devices make the embeddings

    def __init__(self, tuning: Finetuning, config: FinetuneConfig) -> None:
        super().__init__(tuning, config)
        self.name = LAST_STAGE if tuning.config.mode == "frozen" else HEAD_STAGE
        self.module = _HeadAlone(head_of(tuning.model))
        first_rows = _LazyArrays(tuning.datasets.sizes[0], self._first_rows)
        self.rows = join_rows(tuning.datasets.map(self._later_rows, first=first_rows))

    def make_weights(self) -> Weights:
        """A linear member, if the head has one, starts fitted: on a sample of users if there are many examples."""
        head, dataset = self.tuning.make_head(), self.tuning.dataset
        if "linear" not in head:
            return Weights({"head": head})
        examples, train = dataset.examples, dataset.indices("train")
        sample = examples.sample(train[examples.weights[train] > 0], _MAX_LINEAR_EXAMPLES)
        embeddings = self._train_embeddings[np.searchsorted(train, sample)]

        def fit() -> dict[str, list[float]]:
            numeric, directions = dataset.features.numeric[sample], self.directions(embeddings.mean(axis=0))
            start = fit_start(
                embeddings, numeric, directions, Supervision.of(dataset, sample), self.tuning.sizing.recipe
            )
            return {name: values.tolist() for name, values in start.items()}

        fitted = training.hosts.on_first_host(fit)
        return Weights({"head": head | {name: np.float32(values) for name, values in fitted.items()}})

    def directions(self, typical: np.ndarray) -> np.ndarray:
        """float [R, K]: those in which pre-training's predictions change, around the `typical` embedding."""
        base = self.tuning.base
        if base is None or not typical.any():  # nothing was pre-trained, or this head is blind to it
            return np.zeros((len(typical), 0), np.float32)
        return predicted_directions(self.tuning.model.config.default_kind, base.params, typical)

    def all_weights(self, params: Params) -> Params:
        return {"transformer": self.transformer, "head": params["head"]}

    def evaluate(self, params: Params) -> dict[str, float]:
        return self.tuning.validation.metrics(JaxBackend(self.tuning.model, params), self._valid_embeddings)

    def embed(self, windows: WindowRows, devices: Any = None) -> np.ndarray:
        """float [N, D]. A backend holds its weights on the devices, so none may outlast this call."""
        return JaxBackend(self.tuning.model, {"transformer": self.transformer}, devices).embed(windows)

    @functools.cached_property
    def _valid_embeddings(self) -> np.ndarray:
        return self.embed(self.tuning.validation.windows)

    @functools.cached_property
    def _train_embeddings(self) -> np.ndarray:
        return self.embed(self.tuning.first_rows.windows)

    def _first_rows(self) -> training.Arrays:
        return _rows_of(self.tuning.dataset, self._train_embeddings)

    def _later_rows(self, dataset: FinetuneDataset) -> training.Rows:
        """Hosts need a later partition at different steps, so they cannot share the work on it."""
        windows = self.tuning.train_rows_of(dataset).windows
        return _rows_of(dataset, self.embed(windows, jax.local_devices()))


class _BlindHeadStage(HeadStage):
    """The same head on embeddings of zeros."""

    def __init__(self, tuning: Finetuning, config: FinetuneConfig) -> None:
        super().__init__(tuning, config)
        self.name = "head without the Transformer"

    @property
    def transformer(self) -> Params:
        return {}

    def embed(self, windows: WindowRows, devices: Any = None) -> np.ndarray:
        return self.zeros(int(np.sum(windows.examples >= 0)))

    def zeros(self, count: int) -> np.ndarray:
        return np.broadcast_to(np.float32(0), (count, self.tuning.model.config.embedding_size))


def without_transformer(tuning: Finetuning) -> np.ndarray:
    """float [N, O]: the first partition's outputs from a head that never saw the Transformer. Nothing is written."""
    given = tuning.config.replace(head_first_steps=tuning.config.head_first_steps or None)
    config = dataclasses.replace(tuning.sizing, share=1).head_alone(given, tuning.num_train, jax.device_count())
    assert config is not None
    stage = _BlindHeadStage(tuning, unrecorded(config))
    saved = stage.model_of(stage.train())
    return Scorer(saved, JaxBackend.of(saved)).outputs(stage.zeros(len(tuning.dataset)), tuning.dataset.features)


def unrecorded(config: FinetuneConfig) -> FinetuneConfig:
    """The same settings for training that reads no checkpoint and writes nothing."""
    return config.replace(output_dir=None, resume_from_checkpoint=None, report_to=(), profile=False)


def _rows_of(dataset: FinetuneDataset, embeddings: np.ndarray) -> training.Arrays:
    train = dataset.indices("train")
    features, labels = dataset.features.take(train), dataset.labels[train]
    return training.Arrays((embeddings, features, labels, dataset.examples.weights[train]))


@dataclasses.dataclass(frozen=True, eq=False)
class _HeadAlone:
    """The head, with its weights under the name that they have in the whole model."""

    head: Head

    def apply(self, variables: Params, *inputs: Any, **mode: Any) -> Any:
        return self.head.apply({"params": variables["params"]["head"]}, *inputs, **mode)


class _LazyArrays(training.BatchedRows):
    """Rows that are made when the first is read, which a stage that has finished never does."""

    def __init__(self, length: int, make: Callable[[], training.Arrays]) -> None:
        self._length = length
        self._arrays = functools.cache(make)

    def __len__(self) -> int:
        return self._length

    def take(self, indices: np.ndarray) -> PyTree:
        return self._arrays().take(indices)
