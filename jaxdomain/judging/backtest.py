"""`jaxdomain backtest`: a finished model against labels that came later."""

import datetime
import functools
import json
from collections.abc import Collection, Sequence
from typing import Any

import polars as pl
from etils import epath

from jaxdomain import storage
from jaxdomain.config.durations import SECOND
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.tables import Parsing
from jaxdomain.drift.inspection import needs_cutoffs
from jaxdomain.drift.monitoring import histories_of
from jaxdomain.errors import InputError
from jaxdomain.evaluation import RunDescription, ScoredExamples, assess_backtest
from jaxdomain.evaluation.holding import Tested
from jaxdomain.evaluation.question import in_a_sentence
from jaxdomain.evaluation.report import plain
from jaxdomain.judging.reports import Facts, cases_of, facts_of, write_report
from jaxdomain.labels import NO_CUTOFF, Examples, read_test_examples, subject_of
from jaxdomain.labels.cutoffs import parse_cutoff
from jaxdomain.saved import TESTED, SavedModel
from jaxdomain.scoring.files import open_inputs
from jaxdomain.scoring.products import Scores
from jaxdomain.scoring.request import Cutoff
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.scoring.workload import Workload
from jaxdomain.seen import ALWAYS, NEVER
from jaxdomain.storage.runs import CHECKPOINTS, METRICS, MODEL, PREDICTIONS, PREPARED, REPORT, TOKENS
from jaxdomain.tables import EventLog
from jaxdomain.tokenizer.unseen import unseen_shares

_FILES = (PREDICTIONS, REPORT, METRICS)
_REMEDY = (
    "Give labels with later cutoffs, or only the test rows of the run that trained it. Where it has no record, --since "
    "DATE says from when on the examples are new."
)


def backtest(
    scorer: Scorer,
    events: Any,
    labels: Any = None,
    features: Any = None,
    *,
    since: Cutoff = None,
    segments: Sequence[str] = (),
    parsing: Parsing | None = None,
    accept: Collection[str] = (),
    **columns: str,
) -> tuple[dict[str, Any], pl.DataFrame]:
    """Judges a model on the labelled examples that it has not learned from, against its own test figure.

    Returns the content of a metrics.json, with the drift report under `drift`, and the predictions.

    Args:
        scorer: From `load`.
        events: The log.
        labels: A label table. If it has splits, only its test rows count. Without one, the model's rule makes the
            labels of the new cutoffs, and a model of events finds them in the log.
        features: More features, keyed as the labels are.
        since: Only the examples from this date or time on count.
        segments: Columns of the two tables, or fields of the log, within whose values to measure the model too.
        parsing: The keys that are set override the model's.
        accept: Changes that look like broken input but are real, by the names that the refusal gives.
        columns: The names of the `label`, `cutoff`, `split` or `weight` columns, where they differ from training's.
    """
    saved = scorer.saved
    task = saved.config.target
    if task is None:
        raise InputError("This model is only pre-trained, so it has no scores to judge. Give the run's `model`.")
    tested = Tested.model_validate(saved.statistics[TESTED]) if TESTED in saved.statistics else None
    config = _labels_config(scorer, parsing, columns).replace(segments=segments)
    log = scorer.read_log(events, parsing, subject_of(config).needs_event_ids)
    if labels is None and config.rule is not None and since is None:
        examples = _read_examples(saved, log, None, features, config, _first_new_moment(saved, tested, log))
    else:
        examples = _read_examples(saved, log, labels, features, config, since)
    is_vouched = examples.is_marked or since is not None
    examples = scorer.seen.leave_out(log, examples, "the model", _REMEDY, is_vouched=is_vouched)
    assert examples.labels is not None

    table, scores, drift = Workload.check(scorer, Scores(), log, examples, accept=accept).run()
    assert scores is not None
    predictions = table.insert_column(examples.keys.width, examples.labels.alias("label"))
    if config.weight is not None:
        predictions = predictions.with_columns(weight=examples.weights)

    history_lengths, _ = histories_of(log, examples)
    description = RunDescription(
        facts=_facts(saved, log, examples, has_drift=bool(drift["warnings"])),
        cases=cases_of(scorer, log, examples, scores),
        warnings=list(drift["warnings"]),
        title="Backtest",
        question=tested.question if tested and tested.question else in_a_sentence(config, task, log.schema.user),
    )
    metrics = assess_backtest(ScoredExamples.of(task, examples, scores, history_lengths), description, tested)
    return metrics | {"drift": plain(drift)}, predictions


def backtest_files(
    model: str, events: Sequence[str], output: str, labels: str | None, features: str | None, **options: Any
) -> dict[str, Any]:
    """Writes a backtest's predictions, report and metrics to the folder `output`. The `options` are `backtest`'s."""
    folder = storage.as_path(output)
    _check_output(folder)
    scorer, tables = open_inputs(model, events, [folder / name for name in _FILES], labels, features)
    if TESTED not in scorer.saved.statistics and (tested := _tested_in_run(storage.as_path(model))):
        scorer.saved.statistics[TESTED] = tested.model_dump()
    metrics, predictions = backtest(scorer, tables, labels, features, **options)
    write_report(metrics, folder, predictions)
    return metrics


def _tested_in_run(model: epath.Path) -> Tested | None:
    """The test in the report beside a run's model. A run moves its report aside whenever its model changes."""
    metrics = _read_metrics(model.parent / METRICS) if model.name == MODEL else {}
    return Tested.of(metrics, last_cutoff=None) if "train" in metrics.get("splits", ()) else None


def _labels_config(scorer: Scorer, parsing: Parsing | None, columns: dict[str, str]) -> LabelsConfig:
    """How training read its labels, but with these names for their columns."""
    if unknown := columns.keys() - {"label", "cutoff", "split", "weight"}:
        raise InputError(
            f"There is no argument '{unknown.pop()}'. The columns to name are label, cutoff, split and weight."
        )
    config = scorer.labels_config(parsing)
    names = scorer.saved.columns | columns
    if "label" in columns:
        names[subject_of(config).label_key] = columns["label"]
    return config.replace(**names)


def _first_new_moment(saved: SavedModel, tested: Tested | None, log: EventLog) -> datetime.datetime:
    """The first whole second after all that the model has learned from, of anyone, and after its test's cutoffs.

    Its test users are unseen at earlier cutoffs too, but they would only repeat the figure that they are set against.
    """
    reaches = (saved.seen.events, saved.seen.trained, saved.seen.chosen)
    last = max(time for reach in reaches for time in (reach.latest, reach.assumed))
    if tested is not None and tested.last_cutoff is not None:
        last = max(last, tested.last_cutoff)
    if last in (NEVER, ALWAYS):
        raise InputError("This model has no record of how far it has learned. Give --since DATE, or --labels.")
    start = datetime.datetime(1970, 1, 1, tzinfo=None if log.clock == "naive" else datetime.UTC)
    return start + datetime.timedelta(seconds=last // SECOND + 1)


def _read_examples(
    saved: SavedModel, log: EventLog, labels: Any, features: Any, config: LabelsConfig, since: Cutoff
) -> Examples:
    """The test examples from `since` on."""
    assert saved.featurizer is not None
    read = functools.partial(read_test_examples, features=features, feature_kinds=saved.featurizer.given)
    if labels is None:
        return read(None, log, config, since=since)
    examples = read(labels, log, config.replace(rule=None))
    if examples.cutoffs[0] == NO_CUTOFF and (needs_cutoffs(saved) or since is not None):
        raise InputError(
            f"The labels have no column '{config.cutoff}', so examples would see what they are to foresee. Name the "
            "column of cutoffs with --cutoff."
        )
    if since is None:
        return examples
    is_recent = examples.cutoffs >= parse_cutoff(since, log, "`since`")
    if not is_recent.any():
        raise InputError(f"No test example is from {since} or later. Give an earlier `since`.")
    return examples.take(is_recent).noting(f"Only the {is_recent.sum():,} examples from {since} on are used.")


def _facts(saved: SavedModel, log: EventLog, examples: Examples, has_drift: bool) -> Facts:
    facts = facts_of(log, saved, unseen_shares(log, saved.tokenizer))
    if examples.notes:
        facts["Data"]["Notes"] = " ".join(examples.notes)
    facts["Data"]["Drift"] = "see the warnings" if has_drift else "none found"
    on_valid = saved.statistics.get("metrics", {})
    facts["On valid, in training"] = {name.removeprefix("eval_"): value for name, value in on_valid.items()}
    return facts


def _check_output(folder: epath.Path) -> None:
    """A backtest replaces the files of an earlier one, and nothing else."""
    remedy = "Name a new folder to write, or that of an earlier backtest."
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. {remedy}")
    if kind := storage.kind_of(folder):
        raise InputError(f"{folder} holds a {kind}. {remedy}")
    if any((folder / name).exists() for name in (PREPARED, TOKENS, CHECKPOINTS)) or storage.kind_of(folder / MODEL):
        raise InputError(f"{folder} is a run, with a report of its own. {remedy}")
    present = [name for name in _FILES if (folder / name).exists()]
    is_of_a_backtest = {"verdict", "drift"} <= _read_metrics(folder / METRICS).keys()  # only that has a drift report
    if present and not is_of_a_backtest:
        raise InputError(f"{folder} has a {present[0]} that is not a backtest's. {remedy}")


def _read_metrics(path: epath.Path) -> dict[str, Any]:
    """The content of a metrics.json, or nothing if there is no such file."""
    try:
        metrics = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return metrics if isinstance(metrics, dict) else {}
