"""The valid examples of a fine-tuning. They choose the step that is kept and the members' votes."""

import dataclasses
import functools

import numpy as np

from jaxdomain.config.presets import EXPERTS
from jaxdomain.data import FinetuneDataset
from jaxdomain.drift import monitoring
from jaxdomain.rows.windows import WindowRows
from jaxdomain.saved import SavedModel
from jaxdomain.scoring.jax_backend import JaxBackend
from jaxdomain.scoring.predictor import average_members
from jaxdomain.workflows.experts import Supervision, fit_level, fit_votes


class Validation:
    """Judges weights for the model `untrained` on the valid examples of the first partition."""

    def __init__(self, dataset: FinetuneDataset, untrained: SavedModel) -> None:
        self.dataset = dataset
        self.config = untrained.config
        self.examples = dataset.indices("valid")
        self.features = dataset.features.take(self.examples)

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def metric(self) -> str:
        """The name of the metric that chooses the step."""
        return f"eval_{self.dataset.target.stopping_metric}"

    @functools.cached_property
    def windows(self) -> WindowRows:
        return self.dataset.rows(self.examples, self.config.transformer.anchoring).windows

    def metrics(self, backend: JaxBackend, embeddings: np.ndarray) -> dict[str, float]:
        """The metrics of the backend's head on these embeddings of the examples, and what was fitted to give them."""
        target = self.dataset.target
        labels = self.dataset.labels[self.examples]
        weights = self.dataset.examples.weights[self.examples]
        members = backend.head(embeddings, self.features)
        votes = self._votes(members)
        outputs = average_members(members, self.config.replace(votes=votes or None))
        fitted = {f"vote/{name}": vote for name, vote in votes.items()}
        if target.adds_up:
            fitted["level"] = fit_level(outputs, Supervision.of(self.dataset, self.examples))
            outputs = outputs * fitted["level"]
        truths, scores = target.rescale(labels.astype(float)), target.rescale(outputs)
        metrics = {f"eval_{name}": float(each(truths, scores, weights)) for name, each in target.valid_metrics.items()}
        return metrics | fitted

    def with_profile(self, saved: SavedModel) -> SavedModel:
        """The model with a record of what the train and valid examples look like, and of the valid ones' scores."""
        dataset, corpus = self.dataset, self.dataset.corpus
        scores = np.full((len(dataset), dataset.target.num_outputs), np.nan)
        if len(self):
            backend = JaxBackend(JaxBackend.of(saved).model, saved.params)  # on all hosts, each with its share
            members = backend.head(backend.embed(self.windows), self.features)
            scores[self.examples] = dataset.target.rescale(average_members(members, saved.config))
        used = np.flatnonzero(dataset.examples.splits != "test")
        examples, features = dataset.examples.take(used), dataset.raw_features[used]
        profile = monitoring.profile_examples(corpus.log, corpus.holdout, examples, saved, features, scores[used])
        statistics = saved.statistics | {"profile": profile.model_dump()}
        if columns := dataset.config.labels.model_dump(include={"label", "split", "weight"}, exclude_defaults=True):
            statistics["columns"] = columns
        return dataclasses.replace(saved, statistics=statistics)

    def _votes(self, members: np.ndarray) -> dict[str, float]:
        if len(self.config.transformer.kind.experts) == 1:  # which has no one to outvote
            return {}
        alone = (self.config.replace(votes={name: name == expert for name in EXPERTS}) for expert in EXPERTS)
        experts = np.stack([average_members(members, config) for config in alone], axis=1)
        train = Supervision.of(self.dataset, self.dataset.indices("train"))
        return fit_votes(experts, Supervision.of(self.dataset, self.examples), train.effective_size)
