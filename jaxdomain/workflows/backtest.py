"""`jaxdomain backtest`: a finished model against labels that came later."""

from collections.abc import Collection, Sequence
from typing import Any

import polars as pl

from jaxdomain import storage
from jaxdomain.config.tables import Parsing
from jaxdomain.drift.inspection import needs_cutoffs
from jaxdomain.drift.monitoring import histories_of
from jaxdomain.errors import InputError
from jaxdomain.evaluation import RunDescription, ScoredExamples, assess_backtest
from jaxdomain.evaluation.report import plain
from jaxdomain.judging.reports import cases_of, facts_of, overlap_warnings, write_report
from jaxdomain.labels import NO_CUTOFF, read_test_examples, subject_of
from jaxdomain.scoring.files import open_inputs
from jaxdomain.scoring.products import Scores
from jaxdomain.scoring.request import Cutoff
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.scoring.workload import Workload
from jaxdomain.storage.runs import METRICS, PREDICTIONS, REPORT
from jaxdomain.tokenizer.unseen import unseen_shares


def backtest(
    scorer: Scorer,
    events: Any,
    labels: Any = None,
    features: Any = None,
    *,
    since: Cutoff = None,
    parsing: Parsing | None = None,
    accept: Collection[str] = (),
    **columns: str,
) -> tuple[dict[str, Any], pl.DataFrame]:
    """The content of a metrics.json, with the drift report under `drift`; and the predictions.

    Args:
        scorer: From `load`.
        events: The log.
        labels: A label table. If it has splits, only its test rows count. A model of events may go without one.
        features: More features, keyed as the labels are.
        since: For a model of events: only those from this date or time on count. The rest are history.
        parsing: The keys that are set override the model's.
        accept: Changes that look like broken input but are real, by the names that the refusal gives.
        columns: The names of the `label`, `cutoff`, `split` or `weight` columns, where they differ from training's.
    """
    saved, target = scorer.saved, scorer.saved.config.target
    if saved.featurizer is None or target is None:
        raise InputError("This model is only pre-trained, so it has no scores to judge. Give the run's `model`.")
    if unknown := columns.keys() - {"label", "cutoff", "split", "weight"}:
        raise InputError(
            f"There is no argument '{unknown.pop()}'. The columns to name are label, cutoff, split and weight."
        )
    subject = subject_of(scorer.labels_config(parsing))
    if "label" in columns:
        columns[subject.label_key] = columns["label"]
    config = subject.config.replace(**saved.columns | columns).replace(rule=None)
    log = scorer.read_log(events, parsing, subject.needs_event_ids)
    examples = read_test_examples(
        labels, log, config, features=features, feature_kinds=saved.featurizer.given, since=since
    )
    assert examples.labels is not None
    if needs_cutoffs(saved) and examples.cutoffs[0] == NO_CUTOFF:
        raise InputError(
            f"The labels have no column '{config.cutoff}', so examples would see what they are to foresee. Name the "
            "column of cutoffs with --cutoff."
        )

    table, scores, drift = Workload.check(scorer, Scores(), log, examples, accept=accept).run()
    assert scores is not None
    facts = facts_of(log, saved, unseen_shares(log, saved.tokenizer))
    facts["Data"] |= {"Notes": " ".join(examples.notes)} if examples.notes else {}
    facts["Data"]["Drift"] = "see the warnings" if drift["warnings"] else "none found"
    facts["On valid, in training"] = {
        name.removeprefix("eval_"): value for name, value in saved.statistics.get("metrics", {}).items()
    }
    scored = ScoredExamples.of(target, examples, scores, histories_of(log, examples)[0])
    run = RunDescription(
        facts=facts,
        cases=cases_of(scorer, log, examples, scores),
        warnings=[*overlap_warnings(saved, log, examples), *drift["warnings"]],
        title="Backtest",
    )
    predictions = table.insert_column(examples.keys.width, examples.labels.alias("label"))
    if config.weight is not None:
        predictions = predictions.with_columns(weight=examples.weights)
    return assess_backtest(scored, run) | {"drift": plain(drift)}, predictions


def backtest_files(
    model: str,
    events: Sequence[str],
    output: str,
    labels: str | None,
    features: str | None,
    parsing: Parsing,
    **options: Any,
) -> dict[str, Any]:
    folder = storage.as_path(output)
    if folder.exists() and (not folder.is_dir() or (folder / "checkpoints").exists()):
        raise InputError(f"{output} is a file, or a run with a report of its own. Name a new folder to write.")
    outputs = [folder / name for name in (PREDICTIONS, REPORT, METRICS)]
    scorer, tables = open_inputs(model, events, outputs, labels, features)
    metrics, predictions = backtest(scorer, tables, labels, features, parsing=parsing, **options)
    write_report(metrics, folder, predictions)
    return metrics
