"""From a model's scored examples to the content of metrics.json."""

import functools
from typing import Any

import numpy as np

from jaxdomain.errors import InputError, RunError
from jaxdomain.evaluation import breakdown, groups, holding, wording
from jaxdomain.evaluation.acting import lift
from jaxdomain.evaluation.baseline import constant_scores, fit_baseline
from jaxdomain.evaluation.binning import bin_features
from jaxdomain.evaluation.bootstrap import compare_scores
from jaxdomain.evaluation.breakdown import Comparison
from jaxdomain.evaluation.curves import learning
from jaxdomain.evaluation.evidence import Rivals, RunDescription, ScoredExamples
from jaxdomain.evaluation.holding import Tested
from jaxdomain.evaluation.importance import ShuffledScores, permutation_importance
from jaxdomain.evaluation.question import frequency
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
    metric = _leading_metric(examples, "train")
    measured = _measure(examples, metric, baseline.scores, rivals.without_transformer)
    return _summarise(measured | findings, examples, run)


def assess_backtest(examples: ScoredExamples, run: RunDescription, tested: Tested | None = None) -> dict[str, Any]:
    """Measures a model on test examples alone. The verdict says whether it has held since it was `tested`.

    With nothing to train trees on, the baseline is the examples' own mean label.
    """
    test = examples.counted("test")
    if not test.any():
        raise InputError("A backtest needs examples with a weight above 0, and there are none. Add some.")
    metric = examples.task.metrics[tested.metric] if tested else _leading_metric(examples, "test")
    findings = {"baseline": {"models": []}, "leaks": [], "importance": {}}
    result = _summarise(_measure(examples, metric, constant_scores(examples, test)) | findings, examples, run)
    own_test = plain(holding.against_test(result["test"], metric, tested)) if tested else None
    outcome, verdict = holding.verdict(result["test"], own_test, metric)
    return result | {"verdict": verdict, "outcome": outcome, "own_test": own_test}


def _check(examples: ScoredExamples, rivals: Rivals) -> None:
    for split in ("train", "valid"):
        if not examples.counted(split).any():
            raise InputError(f"Evaluation needs {split} examples with a weight above 0, and there are none. Add some.")
    held_out = examples.counted("valid") | examples.counted("test")
    for whose, scores in (("model", examples.scores), ("head alone", rivals.without_transformer)):
        if scores is not None and not np.isfinite(scores[held_out]).all():
            raise RunError(f"Some scores of the {whose} are not finite. Train it again with a lower learning rate.")


def _leading_metric(examples: ScoredExamples, split: str) -> Metric:
    rows = examples.counted(split)
    return examples.task.leading_metric(examples.labels[rows], examples.weights[rows])


def _measure(
    examples: ScoredExamples, metric: Metric, baseline: np.ndarray, head_alone: np.ndarray | None = None
) -> dict[str, Any]:
    """The figures of each held-out split, and the breakdowns of the test split or else the valid one."""
    task = examples.task
    splits = {name: rows for name in ("train", "valid", "test") if (rows := examples.counted(name)).any()}
    held_out: list[str] = [name for name in ("test", "valid") if name in splits]
    figures = {name: _figures(examples, splits[name], metric, baseline, head_alone) for name in held_out}

    rows = splits[held_out[0]]
    users = examples.users[rows]
    main = Comparison(task, examples.labels, examples.scores, baseline, examples.weights).take(rows)
    within = functools.partial(groups.measure_groups, main, metric, users)
    return {
        "frequency": frequency(task, main.labels, main.weights, held_out[0], len(np.unique(users))),
        "metric": metric.name,
        "split": held_out[0],
        **figures,
        "calibration": breakdown.calibration(main),
        "lift": lift(main, users),
        "by_class": breakdown.by_class(main) if task.num_outputs > 1 else [],
        "by_period": within(groups.periods(examples.cutoffs[rows])),
        "by_history": within(groups.histories(examples.history_lengths[rows])),
        "by_segment": {column.name: within(groups.segments(column.filter(rows))) for column in examples.segments},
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
    """Adds the run's description to the figures, and puts the sentences first."""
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
        "question": run.question,
        "frequency": result["frequency"],
        "verdict": verdict,
        "outcome": outcome,
        "transformer_verdict": wording.transformer_verdict(result, examples.task),
        "warnings": [*run.warnings, *wording.warnings(result, examples.task)],
        **result,
    }
