"""What the reports of a run and of a backtest share."""

import json
from typing import Any

import numpy as np
import polars as pl
from etils import epath

from jaxdomain import storage
from jaxdomain.config.durations import SECOND
from jaxdomain.config.model import describe
from jaxdomain.drift.monitoring import as_times
from jaxdomain.evaluation import render_report
from jaxdomain.evaluation.holding import Tested
from jaxdomain.features.plan import UNITS, duration
from jaxdomain.labels import NO_CUTOFF, Examples
from jaxdomain.labels.partitioning import alone
from jaxdomain.saved import KIND, TESTED, SavedModel, flatten
from jaxdomain.scoring.reasons import explain
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.storage.runs import METRICS, PREDICTIONS, REPORT
from jaxdomain.tables import EventLog, Shard, write_table
from jaxdomain.tokenizer.unseen import describe_unseen

Facts = dict[str, dict[str, Any]]

_NUM_REASONS = 4


def write_report(metrics: dict[str, Any], folder: epath.Path, predictions: pl.DataFrame | None = None) -> None:
    """Writes all the files or none of them. metrics.json comes last, and so marks the others as finished."""
    names = (REPORT, METRICS) if predictions is None else (PREDICTIONS, REPORT, METRICS)
    with storage.write_files(folder, *names) as draft:
        if predictions is not None:
            write_table(predictions, draft / PREDICTIONS)
        (draft / REPORT).write_text(render_report(metrics), encoding="utf-8")
        (draft / METRICS).write_text(json.dumps(metrics, indent=1), encoding="utf-8")


def record_test(model: epath.Path, metrics: dict[str, Any], examples: Examples) -> None:
    """Leaves the test figure in these `metrics` with the saved model, for its backtests to compare with."""
    last_cutoff = int(examples.cutoffs.max())
    tested = Tested.of(metrics, None if last_cutoff == NO_CUTOFF else last_cutoff)
    storage.add_facts(model, KIND, **{TESTED: tested and tested.model_dump()})


def cases_of(scorer: Scorer, log: EventLog, examples: Examples, scores: np.ndarray) -> list[dict[str, Any]]:
    """Describes the examples with the highest, the middle and the lowest score, with the reasons for each."""
    top_scores = scores.max(axis=1)
    ranks = np.unique([0, len(scores) // 2, len(scores) - 1])
    chosen = np.argsort(-top_scores, kind="stable")[ranks]
    log, examples, _ = alone(log, examples.take(chosen))
    assert examples.labels is not None
    (shard,) = log.shards()
    cases = []
    for number, reasons in enumerate(explain(scorer, log, examples, _NUM_REASONS)):
        times = _history_times(shard, examples, number)
        named = np.array([reason.time for reason in reasons if reason.time is not None])
        cases.append(
            {
                "score": top_scores[chosen[number]],
                "label": examples.labels[number],
                **_timeline(times, named, examples.cutoffs[number]),
                "reasons": [{"text": reason.text, "effect": reason.effect} for reason in reasons],
            }
        )
    return cases


def _history_times(shard: Shard, examples: Examples, number: int) -> np.ndarray:
    """The times of the events that one example sees."""
    if examples.users[number] < 0:
        return shard.times[:0]
    (start,), (end,) = examples.locate(shard, np.array([number]))
    return shard.times[start:end]


def _timeline(times: np.ndarray, named: np.ndarray, cutoff: int) -> dict[str, Any]:
    """The length of a history, and where in it, in percent, its events and those that reasons name lie."""
    if not len(times):
        return {"events": 0, "span": None, "places": [], "named": []}
    end = times[-1] if cutoff == NO_CUTOFF else cutoff
    span = int(end - times[0])
    unit = next((unit for unit in UNITS if span >= 2 * unit), SECOND)

    def places(moments: np.ndarray) -> np.ndarray:
        return np.unique((100 * (moments - times[0]) / max(span, 1)).round(1))

    return {
        "events": len(times),
        "span": duration(span // unit * unit) if span >= unit else None,
        "places": places(times),
        "named": places(named),
    }


def facts_of(log: EventLog, saved: SavedModel, unseen: dict[str, float]) -> Facts:
    """What any report says of its data and its model. `unseen` is each field's share of unseen values."""
    start, end = as_times(np.array([log.start, log.end])).astype("datetime64[m]")
    data = {
        "Events": log.num_events,
        "Users": len(log.users),
        "Period": f"{start} to {end}".replace("T", " "),
        "Fields": ", ".join(f"{name} ({field.type})" for name, field in log.schema.fields.items()),
        "Unseen values": describe_unseen(unseen),
    }
    return {"Data": data, "Model": _model_facts(saved)}


def _model_facts(saved: SavedModel) -> dict[str, Any]:
    shape = saved.config.transformer
    facts: dict[str, Any] = {
        "Layout": saved.layout,
        "Transformer": f"{shape.num_layers} layers of width {shape.hidden_size}, context {shape.context}",
    }
    if shape.backbone:
        facts["Backbone"] = f"{describe(shape.backbone)}, in place of those layers"
    if "objectives" in saved.statistics:
        facts["Own objectives"] = saved.statistics["objectives"]
    facts["Vocabulary"] = shape.vocab_size
    for part in ("transformer", "head"):
        if part in saved.params:
            facts[f"Parameters of the {part}"] = sum(x.size for x in flatten(saved.params[part]).values())
    return facts
