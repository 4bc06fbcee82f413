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
from jaxdomain.features.plan import UNITS, duration
from jaxdomain.labels import NO_CUTOFF, Examples
from jaxdomain.labels.partitioning import alone
from jaxdomain.saved import SavedModel, flatten
from jaxdomain.scoring.reasons import explain
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.storage.runs import METRICS, PREDICTIONS, REPORT
from jaxdomain.tables import EventLog, write_table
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


def overlap_warnings(saved: SavedModel, log: EventLog, examples: Examples) -> list[str]:
    """Whether pre-training, as in another run, saw what the test examples are asked to foresee."""
    count = saved.seen.covers(log, examples, is_vouched=True).sum()
    return [f"The model has learned from {count:,} of these examples."] if count else []


def cases_of(scorer: Scorer, log: EventLog, examples: Examples, scores: np.ndarray) -> list[dict[str, Any]]:
    """The examples with the highest, the middle and the lowest score. Events are placed in percent of the history."""
    chosen = np.argsort(-scores.max(axis=1), kind="stable")[np.unique([0, len(scores) // 2, len(scores) - 1])]
    log, examples, _ = alone(log, examples.take(chosen))
    assert examples.labels is not None
    (shard,), cases = log.shards(), []
    for number, reasons in enumerate(explain(scorer, log, examples, _NUM_REASONS)):
        start, end = np.ravel(examples.locate(shard, np.array([number]))) if examples.users[number] >= 0 else (0, 0)
        times, cutoff = shard.times[start:end], examples.cutoffs[number]
        span = int((times[-1] if cutoff == NO_CUTOFF else cutoff) - times[0]) if len(times) else 0
        unit = next((unit for unit in UNITS if span >= 2 * unit), SECOND)
        named = np.array([reason.time for reason in reasons if reason.time is not None])
        places, named = (np.unique((100 * (each - times[:1].sum()) / max(span, 1)).round(1)) for each in (times, named))
        cases.append(
            {
                "score": scores[chosen[number]].max(),
                "label": examples.labels[number],
                "events": len(times),
                "span": duration(span // unit * unit) if span >= unit else None,
                "places": places,
                "named": named,
                "reasons": [{"text": reason.text, "effect": reason.effect} for reason in reasons],
            }
        )
    return cases


def facts_of(log: EventLog, saved: SavedModel, unseen: dict[str, float]) -> Facts:
    """What any report says of its data and its model."""
    shape, (start, end) = saved.config.transformer, as_times(np.array([log.start, log.end])).astype("datetime64[m]")
    sizes = {part: sum(x.size for x in flatten(tree).values()) for part, tree in saved.params.items()}
    return {
        "Data": {
            "Events": log.num_events,
            "Users": len(log.users),
            "Period": f"{start} to {end}".replace("T", " "),
            "Fields": ", ".join(f"{name} ({field.type})" for name, field in log.schema.fields.items()),
            "Unseen values": describe_unseen(unseen),
        },
        "Model": {
            "Layout": saved.layout,
            "Transformer": f"{shape.num_layers} layers of width {shape.hidden_size}, context {shape.context}",
            **({"Backbone": f"{describe(shape.backbone)}, in place of those layers"} if shape.backbone else {}),
            **({"Own objectives": saved.statistics["objectives"]} if "objectives" in saved.statistics else {}),
            "Vocabulary": shape.vocab_size,
            **{f"Parameters of the {part}": sizes[part] for part in ("transformer", "head") if part in sizes},
        },
    }
