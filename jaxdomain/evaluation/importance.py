"""Which inputs matter: what the model loses when one of them is shuffled."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from jaxdomain.evaluation.evidence import ScoredExamples
from jaxdomain.evaluation.single_features import SingleFeatures

MAX_GIVEN = 32
MAX_DERIVED = 12
"""So many features of either kind are shuffled singly. A derived one is also shuffled with its column."""


class ShuffledScores(Protocol):
    """Scores a sample of the valid examples again, with some inputs shuffled."""

    sample: np.ndarray
    """The indices of those examples."""
    fields: Sequence[str]
    """The names of the log's fields."""
    time: str
    """The name of its time column."""
    sources: Mapping[str, str]
    """The column of the log that each derived feature summarises."""

    def with_fields_shuffled(self, names: Sequence[str]) -> np.ndarray:
        """The sample's scores, [N, O], with these fields' values shuffled between the events."""

    def with_histories_swapped(self) -> np.ndarray:
        """The sample's scores, [N, O], when each example has its own given features and another's history."""

    def with_features_shuffled(self, names: Sequence[str]) -> np.ndarray:
        """The sample's scores, [N, O], with these features shuffled between its examples."""


def permutation_importance(
    examples: ScoredExamples, shuffled: ShuffledScores, features: Sequence[str], singles: SingleFeatures
) -> dict[str, Any] | None:
    """How much worse the model gets on the sample when a column or feature is shuffled. None if that is undefined."""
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

    given = [name for name in features if name not in shuffled.sources]
    derived = [name for name in features if name in shuffled.sources]
    singly = singles.most_promising(given, MAX_GIVEN) + singles.most_promising(derived, MAX_DERIVED)
    of_features = _ranked(
        {"name": name, "harm": harm(shuffled.with_features_shuffled([name])), "column": shuffled.sources.get(name)}
        for name in singly
    )
    of_fields = _ranked({"name": name, "harm": harm(shuffled.with_fields_shuffled([name]))} for name in shuffled.fields)
    # Times cannot be shuffled alone, since they decide which events an example sees.
    of_time = harm(shuffled.with_histories_swapped()) - harm(shuffled.with_fields_shuffled(shuffled.fields))
    columns = [
        {"name": shuffled.time, "harm": of_time, "kind": "time"},
        *(row | {"kind": "field"} for row in of_fields),
        *({"name": row["name"], "harm": row["harm"], "kind": "feature"} for row in of_features if not row["column"]),
    ]
    result = {
        "metric": metric.name,
        "examples": len(rows),
        "intact": intact,
        "columns": _ranked(columns),
        "fields": of_fields,
        "features": of_features,
    }
    if features:
        result["all_features"] = harm_of_group(features)
    if others := [feature for feature in features if feature not in singly]:
        result["other_features"] = harm_of_group(others)
    return result


def _ranked(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: -row["harm"])
