"""The one path from events and examples to a model's outputs, which every way of scoring takes."""

import dataclasses
from typing import Any, Protocol

import numpy as np

from jaxdomain.batch import Features
from jaxdomain.catalogue.ranker import TokenWeights
from jaxdomain.catalogue.search import OutputLayer, Search
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.tables import Parsing, Spelling
from jaxdomain.labels import Examples
from jaxdomain.rows.windows import WindowRows
from jaxdomain.saved import SavedConfig, SavedModel
from jaxdomain.scoring.blocks import rows_of
from jaxdomain.seen import Seen
from jaxdomain.tables import EventLog, read_events
from jaxdomain.tables.sources import respelled
from jaxdomain.tokenizer import DomainTokenizer


class Backend(Protocol):
    """A model's two halves in some framework."""

    def embed(self, rows: WindowRows) -> np.ndarray: ...

    def answer(self, objective: str, rows: WindowRows, /) -> Any: ...

    def head(self, embeddings: np.ndarray, features: Features) -> np.ndarray: ...

    def typical_embedding(self) -> np.ndarray: ...

    def singly(self) -> "Backend": ...

    def queries(self, rows: WindowRows) -> np.ndarray: ...

    def token_weights(self) -> TokenWeights: ...

    def search(self, layer: OutputLayer) -> Search: ...


@dataclasses.dataclass(frozen=True, repr=False)
class Predictor:
    """A saved model on a backend. It reads its input as training did, and checks nothing."""

    saved: SavedModel
    backend: Backend
    shares_rows: bool = dataclasses.field(default=True, kw_only=True)
    """Whether a user's examples are read out of one pass. A single example is faster without."""

    @property
    def tokenizer(self) -> DomainTokenizer:
        return self.saved.tokenizer

    @property
    def seen(self) -> Seen:
        """The record of what its weights have learned from."""
        return self.saved.seen

    def predict_partition(self, log: EventLog, examples: Examples, features: Features | None = None) -> np.ndarray:
        """float [N, O]: the outputs for examples whose features fit into memory. Those are computed if not given."""
        featurizer, task = self.saved.featurizer, self.saved.config.target
        assert featurizer is not None and task is not None
        if features is None:
            features = featurizer.features(log, examples)
        outputs = np.zeros((len(examples), task.num_outputs))
        for block, rows in rows_of(self.saved, log, examples, shared=self.shares_rows):
            outputs[block] = self.outputs(self.backend.embed(rows), features.take(block))
        return outputs

    def embed_examples(self, log: EventLog, examples: Examples) -> np.ndarray:
        """float [N, D]: what the Transformer makes of each example's history."""
        embeddings = np.zeros((len(examples), self.saved.config.transformer.embedding_size), np.float32)
        for block, rows in rows_of(self.saved, log, examples, shared=self.shares_rows):
            embeddings[block] = self.backend.embed(rows)
        return embeddings

    def outputs(self, embeddings: np.ndarray, features: Features) -> np.ndarray:
        """float [N, O]: the head's probabilities, or its standardised value."""
        return average_members(self.backend.head(embeddings, features), self.saved.config)

    def read_log(self, events: Any, parsing: Parsing | None, with_ids: bool) -> EventLog:
        """Reads events as in training, but for the keys that are set in `parsing`. Their ids are read `with_ids`."""
        changes = parsing.model_dump(exclude_unset=True) if parsing else {}
        if not with_ids:
            changes["id"] = None
        reading = respelled(self.saved.config.parsing, changes)
        return read_events(events, self.tokenizer.schema, reading, dimensions=self.saved.dimensions)

    def labels_config(self, parsing: Parsing | None) -> LabelsConfig:
        """How the model reads a table of examples, with the keys that are set in `parsing`."""
        keys = parsing.model_dump(include=set(Spelling.model_fields), exclude_unset=True) if parsing else {}
        return self.saved.config.labels.replace(**keys)


def average_members(outputs: np.ndarray, config: SavedConfig) -> np.ndarray:
    """From each member's outputs, [N, M, O], to the ensemble's probabilities or value, [N, O]."""
    assert config.target is not None
    outputs = config.target.link(outputs.astype(np.float64))
    return (outputs * config.member_shares[:, None]).sum(axis=1)
