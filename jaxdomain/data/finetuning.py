"""Labelled examples with their windows and features, as a Grain dataset."""

import dataclasses
import functools
from typing import Any, Self

import grain
import numpy as np
import polars as pl

from jaxdomain.batch import Features, FinetuneBatch
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.model import Anchoring
from jaxdomain.data.corpus import Corpus
from jaxdomain.features import Featurizer
from jaxdomain.features.featurizer import kinds_of
from jaxdomain.labels import Examples, Holdout
from jaxdomain.rows.sharing import Sharing
from jaxdomain.rows.windows import Windowing, WindowRows
from jaxdomain.seen import Seen
from jaxdomain.tables import EventLog
from jaxdomain.tasks import Task


@dataclasses.dataclass(frozen=True)
class ExampleConfig:
    """How examples are read and turned into rows. The keys are those of `prepare_finetune_dataset`."""

    labels: LabelsConfig
    max_length: int
    summaries: bool
    share_rows: bool | None
    min_users: int
    newest: bool = True
    stride: int | None = None
    """Of the windows. By default it follows from the examples."""
    earlier: Featurizer | None = None
    """That of a model to continue. Its features are kept if the same ones are given."""

    def fit_features(self, log: EventLog, examples: Examples, holdout: Holdout) -> tuple[Featurizer, pl.DataFrame]:
        if (old := self.earlier) and old.given == kinds_of(examples) and (old.plan is not None) == self.summaries:
            return old.refit(log, examples, holdout, self.min_users)
        return Featurizer.fit(log, examples, holdout, self.summaries, self.min_users, self.newest)


class FinetuneDataset(grain.MapDataset[dict[str, np.ndarray]]):
    """Examples in their table's order. An item is one example in a padded row of its own:

    - `input_ids`, int [T, S], and `attention_mask`, int [T]: its newest events before the cutoff;
    - `tabular_features`, float [F]: the given features in their order, scaled, or as ids if categorical;
    - `summaries`, float: the same for the features derived from its history;
    - `labels`: its class number, or the value of a quantity.

    Training reads `rows`, in which examples may share the Transformer's work.
    """

    def __init__(
        self,
        corpus: Corpus,
        examples: Examples,
        target: Task,
        config: ExampleConfig,
        fitted: tuple[Featurizer, pl.DataFrame] | None = None,
    ) -> None:
        super().__init__()
        assert examples.labels is not None
        self.corpus, self.examples, self.target, self.config = corpus, examples, target, config
        featurizer, raw = fitted or config.fit_features(corpus.log, examples, corpus.holdout)
        self.featurizer, self.raw_features, self.features = featurizer, raw, featurizer.encode(raw)
        # A stride pays only where users have several examples. Otherwise it would cost context for nothing.
        train = examples.groups[examples.splits == "train"]
        has_sharing = config.share_rows and len(train) >= 1.5 * len(np.unique(train))
        stride = config.stride or (config.max_length // 2 if has_sharing else examples.least_stride(config.max_length))
        windowing = Windowing(max_length=config.max_length, stride=stride)
        self.histories, self.windowing = corpus.histories, windowing
        self.counts = examples.count_in(self.histories)
        self.labels = target.encode(examples.labels)
        self._truths = target.truths(examples.labels).astype(self.labels.dtype)
        self._values = examples.labels.to_numpy() if examples.labels.dtype.is_numeric() else self.labels
        self._separate = windowing.rows(
            self.histories, None, examples.users, examples.limits, counts=self.counts, sharing=None
        )
        self.windows = self._separate.windows
        places = {name: place for place, name in enumerate(featurizer.numeric_names + featurizer.categorical_names)}
        self._given, self._derived = (
            [places[name] for name in each] for each in (featurizer.given, featurizer.sources)
        )

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        index %= len(self)  # Grain asks beyond the end when it repeats a dataset
        tokens, _ = self._separate[index]
        features = np.concatenate([values[index] for values in self.features], dtype=np.float32)
        return {
            "input_ids": tokens.input_ids,
            "attention_mask": tokens.segment_ids,
            "tabular_features": features[self._given],
            "summaries": features[self._derived],
            "labels": self._truths[index],
        }

    def replace(self, **changes: Any) -> Self:
        """The same examples under a config with some keys changed."""
        config = dataclasses.replace(self.config, **changes)
        return self if config == self.config else type(self)(self.corpus, self.examples, self.target, config)

    def with_examples(self, examples: Examples) -> Self:
        """The dataset of these examples of the same log."""
        return self if examples is self.examples else type(self)(self.corpus, examples, self.target, self.config)

    @functools.cached_property
    def seen(self) -> Seen:
        """The record of the labels that a model learns from. The first of several partitions is given that of all."""
        return Seen.of_labels(self.corpus.log, self.examples, self.config.labels)

    def indices(self, split: str) -> np.ndarray:
        """The examples of `train`, `valid` or `test`."""
        return np.flatnonzero(self.examples.splits == split)

    def rows(
        self, indices: np.ndarray, anchoring: Anchoring | None = None, capacity: int | None = None
    ) -> "FinetuneRows":
        """These examples, as rows of a `FinetuneBatch` for a model with this anchoring."""
        users, limits = self.examples.users[indices], self.examples.limits[indices]
        sharing = Sharing(capacity) if self.config.share_rows else None
        windows = self.windowing.rows(
            self.histories, anchoring, users, limits, counts=self.counts[indices], sharing=sharing
        )
        return FinetuneRows(windows, indices, self.features, self.labels, self.examples.weights)

    def get_stats(self) -> dict[str, Any]:
        """The numbers of examples and features, the labels' distribution, and the share of histories that were cut."""
        values = self._values.astype(np.float64)
        return {
            "n_samples": len(self),
            "max_length": self.windowing.max_length,
            "n_tabular_features": len(self._given),
            "n_summaries": len(self._derived),
            "label_distribution": {name: float(getattr(values, name)()) for name in ("mean", "std", "min", "max")},
            "share_cut": float(self.windows.is_cut.mean()),
        }


@dataclasses.dataclass(frozen=True)
class FinetuneRows:
    """Some of a dataset's examples, laid out for the model. An unused readout has a weight of zero."""

    windows: WindowRows
    indices: np.ndarray
    features: Features
    labels: np.ndarray
    weights: np.ndarray

    @property
    def capacity(self) -> int:
        """How many examples a row has room for."""
        return self.windows.examples.shape[1]

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, row: int) -> FinetuneBatch:
        picked = self.indices[members := self.windows.examples[row]]
        weights = np.where(members >= 0, self.weights[picked], np.float32(0))
        tokens, readout = self.windows[row]
        return FinetuneBatch(tokens, readout, self.features.take(picked), self.labels[picked], weights)
