"""How well a pre-trained model ranks what comes next, beside popularity and the user's own most frequent values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.evaluation import wording
from jaxdomain.evaluation.bootstrap import compare_scores
from jaxdomain.tasks.metrics import metric

TOP = 10
_RIVALS = {"popular": "the most popular values", "frequent": "each user's own most frequent values"}


@metric(f"hit rate at {TOP}")
def hit_rate(_: np.ndarray, ranks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The share of events whose value was among the first `TOP`."""
    return weights @ (ranks[:, 0] <= TOP) / weights.sum(axis=-1)


@metric(f"NDCG at {TOP}")
def ndcg(_: np.ndarray, ranks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The same, where a hit counts for less the lower its rank is."""
    gains = (ranks[:, 0] <= TOP) / np.log2(1 + ranks[:, 0])
    return weights @ gains / weights.sum(axis=-1)


def assess_rankings(tables: Mapping[str, pl.DataFrame]) -> dict[str, Any]:
    """The `ranking` of metrics.json. Its verdict is on the first field.

    Args:
        tables: For each field, a row for each held-out event: its `user`, whether its value `is_new` to the user, and
            that value's rank by `model`, `popular` and `frequent`; and among the new values alone, by `model_new` and
            `popular_new`. A value that was not ranked has an infinite rank.
    """
    field, events = next(iter(tables.items()))
    outcome, verdict = _verdict(field, events)
    fields = [{"field": name, "groups": _groups(table)} for name, table in tables.items()]
    return {"outcome": outcome, "verdict": verdict, "top": TOP, "fields": fields}


def _groups(events: pl.DataFrame) -> dict[str, dict[str, Any]]:
    groups = {
        "all": events.select("model", *_RIVALS),
        "new": events.filter("is_new").select(model="model_new", popular="popular_new"),
        "repeats": events.filter(~pl.col("is_new")).select("model", *_RIVALS),
    }
    return {
        name: {"events": len(ranks)} | {each.name: _measure(each) for each in ranks}
        for name, ranks in groups.items()
        if len(ranks)
    }


def _measure(ranks: pl.Series) -> dict[str, float]:
    ones = np.ones(len(ranks))
    return {each.name: float(each(ones, ranks.to_numpy()[:, None], ones)) for each in (hit_rate, ndcg)}


def _verdict(field: str, events: pl.DataFrame) -> tuple[wording.Outcome, str]:
    """Against the better of the two rivals."""
    rival = max(_RIVALS, key=lambda name: _measure(events[name])[ndcg.name])
    ours, theirs = events.select("model").to_numpy(), events.select(rival).to_numpy()
    ones = np.ones(len(events))
    (paired,) = compare_scores(ndcg, ones, ours, [theirs], events["user"].to_numpy(), ones)
    figures = (
        f"for the next '{field}' of held-out users, {ndcg.title} is "
        f"{wording.figure(paired.ours)} against {wording.figure(paired.theirs)}"
    )
    if paired.interval is None:
        return "unknown", f"There are too few users to judge the recommendations against {_RIVALS[rival]}: {figures}."
    outcome, detail = wording.judge(ndcg, paired.difference, paired.interval)
    return outcome, f"The recommendations are {wording.RELATIONS[outcome]} {_RIVALS[rival]}: {figures} ({detail})."
