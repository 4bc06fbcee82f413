"""Features as small integer codes, which the trees and the search for leaks both work on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from jaxdomain.evaluation.evidence import ScoredExamples

NUM_BINS = 63
MISSING = NUM_BINS
NUM_FOLDS = 5
MAX_TARGETS = 8
SMOOTHING = 10  # a category with this many examples gets the average of its own mean and the overall one


class Binned(NamedTuple):
    """C columns of codes below `NUM_BINS`, or `MISSING`. Features that are constant in training have none."""

    codes: np.ndarray  # uint8 [N, C]
    names: list[str]  # the feature behind each column
    categorical: list[bool]

    def beside(self, other: "Binned") -> "Binned":
        codes = np.hstack([self.codes, other.codes])
        return Binned(codes, self.names + other.names, self.categorical + other.categorical)


class _Column(NamedTuple):
    codes: np.ndarray
    feature: str
    is_categorical: bool = False


def bin_features(features: pl.DataFrame, examples: ScoredExamples) -> Binned:
    """Bins numbers by quantile, and numbers categories by frequency, both from the train examples alone.

    A feature with more categories than codes becomes each category's frequency and mean label instead. Trees that split
    on such categories directly learn the users who have them by heart.
    """
    train = examples.counted("train")
    columns = [column for feature in features for column in _columns_of(feature, examples, train)]
    varying = [column for column in columns if np.ptp(column.codes[train])]
    return Binned(
        codes=np.array([column.codes for column in varying], np.uint8).reshape(len(varying), len(train)).T,
        names=[column.feature for column in varying],
        categorical=[column.is_categorical for column in varying],
    )


def _columns_of(feature: pl.Series, examples: ScoredExamples, train: np.ndarray) -> Iterator[_Column]:
    if feature.dtype != pl.String:
        yield _Column(_quantile_codes(feature.to_numpy().astype(float), train), feature.name)
        return
    ranks = _frequency_ranks(feature, train)
    if ranks[train].max() < NUM_BINS:
        codes = np.where(ranks < 0, MISSING, np.minimum(ranks, NUM_BINS - 1))
        yield _Column(codes, feature.name, is_categorical=True)
        return
    for statistic in _category_statistics(ranks + 1, examples, train):
        yield _Column(_quantile_codes(statistic, train), feature.name)


def _quantile_codes(values: np.ndarray, train: np.ndarray) -> np.ndarray:
    known = np.sort(values[train & ~np.isnan(values)])
    distinct = np.unique(known)
    if len(distinct) <= NUM_BINS:
        edges = distinct[1:]
    else:
        # Half of the edges ignore repeats, so that a column of mostly zeros keeps bins for its other values.
        half = (NUM_BINS + 1) // 2
        steps = np.arange(1, half) / half
        with_repeats = known[(steps * len(known)).astype(int)]
        without_repeats = distinct[((steps - 0.015) * len(distinct)).astype(int)]  # about half a step earlier
        edges = np.union1d(with_repeats, without_repeats)
    return np.where(np.isnan(values), MISSING, np.searchsorted(edges, values, side="right")).astype(np.uint8)


def _frequency_ranks(feature: pl.Series, train: np.ndarray) -> np.ndarray:
    """0 for the most frequent category in training, and so on; -1 where missing."""
    # The alias keeps polars from taking a name such as ^a.*$ for a pattern.
    category = feature.alias("value").rank("dense").fill_null(0).to_numpy().astype(int)
    counts = np.bincount(category[train], minlength=category.max() + 1)[1:]
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    return np.r_[-1, ranks][category]


def _category_statistics(category: np.ndarray, examples: ScoredExamples, train: np.ndarray) -> np.ndarray:
    """[1 + targets, N]: the frequency of each example's category, and its smoothed mean of each target.

    Every example gets these from the train users outside its own user's fold, held-out ones too, so that they mean
    the same in every split. scikit-learn's `TargetEncoder` takes no weights and no groups.
    """
    folds = np.zeros(len(train), int)
    for rows in (train, ~train):
        folds[rows] = np.unique(examples.users[rows], return_inverse=True)[1] % NUM_FOLDS
    weights = examples.weights[train] / examples.weights[train].mean()
    targets = [target - np.average(target, weights=weights) for target in _targets(examples, train)]

    num_categories = category.max() + 1
    statistics = np.zeros((1 + len(targets), len(train)))
    for fold in range(NUM_FOLDS):
        outside = weights * (folds[train] != fold)
        counts = np.bincount(category[train], outside, num_categories)
        sums = [np.bincount(category[train], outside * target, num_categories) for target in targets]
        by_category = np.array([counts, *(each / (counts + SMOOTHING) for each in sums)])
        statistics[:, folds == fold] = by_category[:, category[folds == fold]]
    return statistics


def _targets(examples: ScoredExamples, train: np.ndarray) -> np.ndarray:
    """[targets, train examples]: the label, or an indicator of each of the most frequent classes."""
    perfect = examples.task.perfect_scores(examples.labels[train])
    frequent = np.argsort(-perfect.sum(axis=0).astype(float))[:MAX_TARGETS]
    return perfect.T[frequent].astype(float)
