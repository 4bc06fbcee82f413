"""From a model's scored examples to the content of metrics.json."""

from typing import Any

import numpy as np

from jaxdomain.errors import InputError, RunError
from jaxdomain.evaluation import breakdown, wording
from jaxdomain.evaluation.baseline import constant_scores, fit_baseline
from jaxdomain.evaluation.binning import bin_features
from jaxdomain.evaluation.bootstrap import compare_scores
from jaxdomain.evaluation.breakdown import Comparison
from jaxdomain.evaluation.curves import learning
from jaxdomain.evaluation.evidence import Rivals, RunDescription, ScoredExamples
from jaxdomain.evaluation.importance import ShuffledScores, permutation_importance
from jaxdomain.evaluation.report import plain
from jaxdomain.evaluation.single_features import SingleFeatures
from jaxdomain.tasks import Metric


def assess(
    examples: ScoredExamples, rivals: Rivals, run: RunDescription, shuffled: ShuffledScores | None = None
) -> dict[str, Any]:
    """Trains the tree baseline and measures the model beside it. The result is plain data, with None for NaN.

    `result["test"]` and `result["valid"]` hold the model's metrics, the `baseline`'s, and the `difference` in the main
    metric with its `interval`, and the like for the head alone under `without_transformer`. `result["verdict"]` says
    who won. The same arguments give the same result.
    """
    _check(examples, rivals)
    features = bin_features(rivals.features, examples)
    tree_features = bin_features(rivals.tree_features, examples)
    baseline = fit_baseline(examples, features.beside(tree_features))
    singles = SingleFeatures(examples, features)
    findings = {
        "baseline": {
            "features": len(set(features.names)),
            "tree_features": len(set(tree_features.names)),
            "models": baseline.models,
        },
        "leaks": singles.leaks(),
        "importance": shuffled and permutation_importance(examples, shuffled, rivals.features.columns, singles),
    }
    return _summarise(_measure(examples, baseline.scores, rivals.without_transformer) | findings, examples, run)


def assess_backtest(examples: ScoredExamples, run: RunDescription) -> dict[str, Any]:
    """Measures a model on test examples alone. With nothing to train trees on, the baseline is their own mean label."""
    test = examples.counted("test")
    if not test.any():
        raise InputError("A backtest needs examples with a weight above 0, and there are none. Add some.")
    findings = {"baseline": {"models": []}, "leaks": [], "importance": {}}
    return _summarise(_measure(examples, constant_scores(examples, test)) | findings, examples, run)


def _check(examples: ScoredExamples, rivals: Rivals) -> None:
    for split in ("train", "valid"):
        if not examples.counted(split).any():
            raise InputError(f"Evaluation needs {split} examples with a weight above 0, and there are none. Add some.")
    held_out = examples.counted("valid") | examples.counted("test")
    for whose, scores in (("model", examples.scores), ("head alone", rivals.without_transformer)):
        if scores is not None and not np.isfinite(scores[held_out]).all():
            raise RunError(f"Some scores of the {whose} are not finite. Train it again with a lower learning rate.")


def _measure(examples: ScoredExamples, baseline: np.ndarray, head_alone: np.ndarray | None = None) -> dict[str, Any]:
    """The figures of each held-out split, and the breakdowns of the test split or else the valid one."""
    task = examples.task
    splits = {name: rows for name in ("train", "valid", "test") if (rows := examples.counted(name)).any()}
    first = next(iter(splits.values()))
    metric = task.leading_metric(examples.labels[first], examples.weights[first])
    held_out: list[str] = [name for name in ("test", "valid") if name in splits]
    figures = {name: _figures(examples, splits[name], metric, baseline, head_alone) for name in held_out}

    rows = splits[held_out[0]]
    main = Comparison(task, examples.labels, examples.scores, baseline, examples.weights).take(rows)
    return {
        "metric": metric.name,
        "split": held_out[0],
        **figures,
        "calibration": breakdown.calibration(main),
        "lift": breakdown.lift(main) if "lift" in task.breakdowns else [],
        "by_class": breakdown.by_class(main) if "by_class" in task.breakdowns else [],
        "by_period": breakdown.by_period(main, metric, examples.cutoffs[rows]),
        "by_history": breakdown.by_history(main, metric, examples.history_lengths[rows]),
        "splits": {name: _describe_split(examples, name) for name in splits},
    }


def _figures(
    examples: ScoredExamples, rows: np.ndarray, metric: Metric, baseline: np.ndarray, head_alone: np.ndarray | None
) -> dict[str, Any]:
    """The metrics of the model and its rivals on these rows, and their differences in `metric`."""
    labels = examples.labels[rows]
    weights = examples.weights[rows]
    rivals = [scores[rows] for scores in (baseline, head_alone) if scores is not None]
    pairs = compare_scores(metric, labels, examples.scores[rows], rivals, examples.users[rows], weights)

    def metrics_of(scores: np.ndarray, interval: list[float] | None) -> dict[str, Any]:
        return examples.task.measure(labels, scores[rows], weights) | {f"{metric.name}_interval": interval}

    figures = metrics_of(examples.scores, pairs[0].ours_interval)
    figures["baseline"] = metrics_of(baseline, pairs[0].theirs_interval)
    figures |= pairs[0].of_difference()
    if head_alone is not None:
        figures["without_transformer"] = metrics_of(head_alone, pairs[1].theirs_interval) | pairs[1].of_difference()
    return figures


def _describe_split(examples: ScoredExamples, split: str) -> dict[str, Any]:
    rows = examples.splits == split
    days = examples.cutoffs[rows & ~np.isnat(examples.cutoffs)].astype("datetime64[D]")
    return {
        "examples": rows.sum(),
        "users": len(np.unique(examples.users[rows])),
        "label_mean": examples.task.mean_label(examples.labels[rows], examples.weights[rows]),
        "median_history": np.median(examples.history_lengths[rows]),
        "cutoffs": [str(days.min()), str(days.max())] if len(days) else None,
    }


def _summarise(measured: dict[str, Any], examples: ScoredExamples, run: RunDescription) -> dict[str, Any]:
    """Adds the run's description to the figures, and puts the verdicts and the warnings first."""
    result = plain(
        {
            "title": run.title,
            "task": examples.task.task,
            "classes": examples.task.classes,
            "synthetic": run.synthetic,
            **measured,
            **learning(run.history, examples.task.main_metric),
            "cases": run.cases,
            "facts": run.facts,
        }
    )
    outcome, verdict = wording.verdict(result, examples.task)
    return {
        "verdict": verdict,
        "outcome": outcome,
        "transformer_verdict": wording.transformer_verdict(result, examples.task),
        "warnings": [*run.warnings, *wording.warnings(result, examples.task)],
        **result,
    }
