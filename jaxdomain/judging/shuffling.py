"""Scores some valid examples again with an input shuffled, to show what the model relies on."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import polars as pl

from jaxdomain.data import FinetuneDataset
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.tables import Shard
from jaxdomain.tasks.metrics import pr_auc

_SAMPLE = 1000  # passes of the Transformer
_RARE_POSITIVES = 100


class ShuffledSample:
    """A sample of a dataset's valid examples, which gives the `ShuffledScores` of a report."""

    def __init__(self, dataset: FinetuneDataset, scorer: Scorer) -> None:
        self.dataset = dataset
        self.scorer = scorer
        self.sample = _draw_sample(dataset)
        self.fields: Sequence[str] = list(dataset.corpus.log.schema.fields)
        self.time = dataset.corpus.log.schema.time
        self.sources: Mapping[str, str] = dataset.featurizer.sources
        self._order = np.random.default_rng(0).permutation(len(self.sample))
        self._embeddings = scorer.embed_examples(dataset.corpus.log, dataset.examples.take(self.sample))
        self._shards = _events_seen(dataset, self.sample)

    def with_fields_shuffled(self, names: Sequence[str]) -> np.ndarray:
        """The sample's scores when both the tokens and the history summaries see these fields shuffled."""
        rng = np.random.default_rng(0)

        def shuffled(shard: Shard) -> Shard:
            order = rng.permutation(len(shard.times))
            columns = {name: shard.fields.get_column(name).alias("").gather(order) for name in names}
            return dataclasses.replace(shard, fields=pl.DataFrame(shard.fields.to_dict() | columns))

        log = self.dataset.corpus.log.with_shards(map(shuffled, self._shards))
        examples = self.dataset.examples.take(self.sample)
        return self.dataset.target.rescale(self.scorer.predict_partition(log, examples))

    def with_histories_swapped(self) -> np.ndarray:
        """The sample's scores when its examples swap all that comes from the log."""
        return self._score(self._embeddings[self._order], shuffled=self.sources)

    def with_features_shuffled(self, names: Sequence[str]) -> np.ndarray:
        """The sample's scores when its examples swap these features."""
        return self._score(self._embeddings, shuffled=names)

    def _score(self, embeddings: np.ndarray, shuffled: Collection[str]) -> np.ndarray:
        featurizer = self.dataset.featurizer
        features = self.dataset.features.take(self.sample)
        for values, known in zip(features, (featurizer.numeric_names, featurizer.categorical_names), strict=True):
            columns = [place for place, name in enumerate(known) if name in shuffled]
            values[:, columns] = values[:, columns][self._order]
        return self.dataset.target.rescale(self.scorer.outputs(embeddings, features))


def _draw_sample(dataset: FinetuneDataset) -> np.ndarray:
    examples = dataset.examples
    valid = dataset.indices("valid")
    sample = examples.sample(valid, _SAMPLE * examples.per_pass)
    if dataset.target.leading_metric(dataset.labels, examples.weights) is pr_auc:  # the sample might hold no positive
        positives = valid[dataset.labels[valid] == 1]
        sample = np.union1d(sample, examples.sample(positives, _RARE_POSITIVES))
    return sample


def _events_seen(dataset: FinetuneDataset, sample: np.ndarray) -> list[Shard]:
    """The log's shards with only the events that these examples see."""
    log, examples = dataset.corpus.log, dataset.examples
    limits = np.full(len(log.users) + 1, np.iinfo(np.int64).min)  # the last stands for users with no events
    np.maximum.at(limits, examples.users[sample], examples.limits[sample])
    return [shard.filter(shard.times < limits[shard.first_user + shard.owners]) for shard in log.shards()]
