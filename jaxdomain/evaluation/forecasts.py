"""How good a pre-trained model's forecasts are, beside "the same as this user's last period"."""

from typing import Any

import numpy as np
import polars as pl

from jaxdomain.evaluation import breakdown, wording
from jaxdomain.evaluation.bootstrap import compare_scores
from jaxdomain.evaluation.breakdown import Comparison
from jaxdomain.evaluation.curves import learning
from jaxdomain.evaluation.evidence import RunDescription
from jaxdomain.evaluation.report import plain
from jaxdomain.tasks import Task
from jaxdomain.tasks.metrics import auc, rmse

_TASKS = {"p_any": Task.named("binary"), "count": Task.named("regression"), "amount": Task.named("regression")}
"""How each column of a forecast is measured."""


def assess_forecasts(table: pl.DataFrame, run: RunDescription) -> dict[str, Any]:
    """The content of metrics.json for a run without labels.

    Args:
        table: A row for each forecast, shortest horizon first: `user`, `horizon` in words, `p_any`, and `count` and any
            `amount`, each also as `true_` and `last_`.
        run: What else the report shows.
    """
    horizons = table.partition_by("horizon", maintain_order=True)
    middle = horizons[(len(horizons) - 1) // 2]
    outcome, verdict = _verdict(middle)
    measured = {
        "outcome": outcome,
        "verdict": verdict,
        "horizon": middle["horizon"][0],
        "users": table["user"].n_unique(),
        "horizons": [_measure(rows) for rows in horizons],
        "calibration": {name: breakdown.calibration(each) for name, each in _comparisons(middle).items()},
    }
    return plain(measured | _described(run))


def without_forecasts(reason: str, run: RunDescription) -> dict[str, Any]:
    """The content of metrics.json for a run without labels whose forecasts cannot be judged, for this reason."""
    return plain({"verdict": reason, "outcome": "unknown", "horizons": [], "calibration": {}} | _described(run))


def _described(run: RunDescription) -> dict[str, Any]:
    return learning(run.history) | {"title": run.title, "facts": run.facts, "warnings": run.warnings}


def _comparisons(rows: pl.DataFrame) -> dict[str, Comparison]:
    rows = rows.with_columns(true_p_any=pl.col("true_count") > 0, last_p_any=pl.col("last_count") > 0)
    return {
        name: Comparison(
            task,
            labels=rows[f"true_{name}"].to_numpy().astype(float),
            model=rows.select(name).to_numpy().astype(float),
            baseline=rows.select(f"last_{name}").to_numpy().astype(float),
            weights=np.ones(len(rows)),
        )
        for name, task in _TASKS.items()
        if name in rows
    }


def _measure(rows: pl.DataFrame) -> dict[str, Any]:
    result: dict[str, Any] = {"horizon": rows["horizon"][0], "examples": len(rows)}
    comparisons = _comparisons(rows)
    for name, each in comparisons.items():
        result[name] = {
            **each.task.measure(each.labels, each.model, each.weights),
            "observed": each.labels.mean(),
            "predicted": each.model.mean(),
            "baseline": each.task.measure(each.labels, each.baseline, each.weights),
        }
    # The last period ranks users better by its count than by yes or no.
    any_event = comparisons["p_any"]
    result["p_any"]["baseline"]["auc"] = auc(any_event.labels, comparisons["count"].baseline, any_event.weights)
    return result


def _verdict(rows: pl.DataFrame) -> tuple[wording.Outcome, str]:
    counts = _comparisons(rows)["count"]
    users = rows["user"].to_numpy()
    (paired,) = compare_scores(rmse, counts.labels, counts.model, [counts.baseline], users, counts.weights)
    figures = (
        f"for the events in the next {rows['horizon'][0]}, RMSE on held-out users is "
        f"{wording.figure(paired.ours)} against {wording.figure(paired.theirs)}"
    )
    if paired.interval is None:
        return "unknown", f"There are too few users to judge the forecasts: {figures}."
    outcome, detail = wording.judge(rmse, paired.difference, paired.interval)
    relation = wording.RELATIONS[outcome]
    return outcome, f"The forecasts are {relation} repeating each user's last period: {figures} ({detail})."
