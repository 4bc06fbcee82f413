"""Features that are the label in another form: how much one tells of it, and the refusal of one that tells all."""

from typing import NamedTuple, Self

import numpy as np
import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.ingest.names import listing
from jaxdomain.labels.examples import Examples

_QUANTILES = np.array([0.003, 0.01, 0.03, *np.arange(1, 10) / 10, 0.97, 0.99, 0.997])
"""Where numbers are cut into bins. Those at the ends are narrow, since a rare class would lie there."""
_COMMON_VALUES = 10
_NUM_BINS = len(_QUANTILES) + 2
_MAX_EXAMPLES = 20_000
_MOST_OF_IT = 0.6
"""A feature that removes this share of a binary label's entropy has an AUC of about 0.95."""
_MUCH_OF_IT = 0.1
"""And one that removes this share has an AUC of about 0.7."""


class Told(NamedTuple):
    """What one feature alone tells of the labels, in nats."""

    information: float
    """The entropy that it removes, beyond chance."""
    entropy: float
    """That of the labels."""

    @classmethod
    def of(cls, feature: pl.Series, labels: pl.Series) -> Self:
        rows = np.random.default_rng(0).choice(len(labels), min(len(labels), _MAX_EXAMPLES), replace=False)
        joint = np.zeros((_NUM_BINS, _NUM_BINS))
        np.add.at(joint, (_binned(feature[rows]), _binned(labels[rows])), 1 / len(rows))
        of_feature = joint.sum(1)
        of_labels = joint.sum(0)
        information = _entropy(of_feature) + _entropy(of_labels) - _entropy(joint)
        freedom = (np.count_nonzero(of_feature) - 1) * (np.count_nonzero(of_labels) - 1)
        by_chance = (freedom + 3 * np.sqrt(2 * freedom)) / (2 * len(rows))  # three deviations over a chi-square's mean
        return cls(information - by_chance if freedom else 0.0, _entropy(of_labels))

    @property
    def is_much(self) -> bool:
        """Whether it tells as much as another outcome would. Of labels with many values, a part of one bit counts."""
        return self.information > _MUCH_OF_IT * min(self.entropy, np.log(2))

    @property
    def is_nearly_all(self) -> bool:
        return self.information > _MOST_OF_IT * self.entropy


def refuse_giveaways(examples: Examples, name: str) -> None:
    """Stops at features that nobody has named, if one alone nearly gives the label away."""
    assert examples.labels is not None
    if leaks := [each.name for each in examples.features if Told.of(each, examples.labels).is_nearly_all]:
        raise InputError(
            f"These features each nearly give the label of {name} away, as an outcome would: {listing(leaks)}. List "
            "them in labels.ignore_features. If they really are known in advance, list all features in "
            "labels.use_features."
        )


def _binned(values: pl.Series) -> np.ndarray:
    """0 for a missing value. Then a number's bin, or one of the commonest values, or any other."""
    values = values.alias("value")
    if values.dtype.is_numeric() and values.n_unique() > _COMMON_VALUES:
        shares_below = ((values.rank() - 0.5) / values.count()).to_numpy()
        bins = pl.Series(_QUANTILES.searchsorted(shares_below) + 1)
    else:
        common = values.drop_nulls().value_counts().sort("count", "value").tail(_COMMON_VALUES)["value"]
        bins = values.replace_strict(common, range(1, len(common) + 1), default=_NUM_BINS - 1, return_dtype=pl.Int64)
    return np.where(values.is_null(), 0, bins.fill_null(0)).astype(int)


def _entropy(shares: np.ndarray) -> float:
    shares = shares[shares > 0]
    return abs(float((shares * np.log(shares)).sum()))
