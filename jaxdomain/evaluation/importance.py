"""Which inputs matter: what the model loses when one of them is shuffled."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from jaxdomain.evaluation.evidence import ScoredExamples
from jaxdomain.evaluation.single_features import SingleFeatures

MAX_SHUFFLES = 48


class ShuffledScores(Protocol):
    """Scores a sample of the valid examples again, with some inputs shuffled."""

    sample: np.ndarray
    """The indices of those examples."""
    fields: Sequence[str]
    """The names of the log's fields."""

    def with_field_shuffled(self, name: str) -> np.ndarray:
        """The sample's scores, [N, O], with this field's values shuffled between the events."""

    def with_features_shuffled(self, names: Sequence[str]) -> np.ndarray:
        """The sample's scores, [N, O], with these features shuffled between its examples."""


def permutation_importance(
    examples: ScoredExamples, shuffled: ShuffledScores, features: Sequence[str], singles: SingleFeatures
) -> dict[str, Any] | None:
    """How much worse the model gets on the sample when a field or feature is shuffled. None if that is undefined."""
    rows = shuffled.sample
    metric = examples.task.importance_metric

    def measure(scores: np.ndarray) -> float:
        return float(metric(examples.labels[rows], scores, examples.weights[rows]))

    intact = measure(examples.scores[rows])
    if np.isnan(intact):
        return None

    def harm(scores: np.ndarray) -> float:
        return metric.gain(intact - measure(scores)) + 0.0  # no negative zero

    def harm_of_group(names: Sequence[str]) -> dict[str, Any]:
        return {"count": len(names), "harm": harm(shuffled.with_features_shuffled(names))}

    singly = features if len(features) < MAX_SHUFFLES else singles.most_promising(MAX_SHUFFLES - 2)
    result = {
        "metric": metric.name,
        "examples": len(rows),
        "intact": intact,
        "fields": _ranked({field: harm(shuffled.with_field_shuffled(field)) for field in shuffled.fields}),
        "features": _ranked({feature: harm(shuffled.with_features_shuffled([feature])) for feature in singly}),
    }
    if features:
        result["all_features"] = harm_of_group(features)
    if others := [feature for feature in features if feature not in singly]:
        result["other_features"] = harm_of_group(others)
    return result


def _ranked(harms: dict[str, float]) -> list[dict[str, Any]]:
    return [{"name": name, "harm": harms[name]} for name in sorted(harms, key=lambda name: -harms[name])]
