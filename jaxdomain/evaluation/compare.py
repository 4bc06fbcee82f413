"""`jaxdomain compare`: several runs side by side, on the test examples that they share."""

import dataclasses
import logging
from typing import Any

import numpy as np
import polars as pl

from jaxdomain import storage
from jaxdomain.errors import InputError
from jaxdomain.evaluation.bootstrap import Paired, compare_scores
from jaxdomain.evaluation.finished import FinishedRun
from jaxdomain.evaluation.report import task_of
from jaxdomain.evaluation.wording import figure

logger = logging.getLogger(__name__)

_SIGNED = ("difference", "low", "high")


def compare(*runs: storage.PathLike) -> pl.DataFrame:
    """A row for each set of runs that differ in their seeds alone, in the order given.

    It has their `runs`, the mean of the main metric, its `seed_sd`, the `difference` from the first row with its
    paired 95% interval from `low` to `high`, and each setting that is not the same in all rows.
    """
    if len(runs) < 2:
        raise InputError("Name at least two runs to compare.")
    finished = _on_shared_examples([FinishedRun.read(path) for path in runs])
    sets = _sets_of_seeds(finished)

    first = finished[0]
    task = task_of(first.metrics)
    metric = task.metrics[first.metrics["metric"]]
    labels = task.truths(first.predictions["label"])
    weights = first.predictions.get_column("weight", default=pl.ones(len(labels), eager=True)).to_numpy()
    users = _keys(first).to_series(-2).rank("dense").to_numpy()  # the user's column stands before the time's
    logger.info("On %s %s examples of %s users:", f"{len(labels):,}", first.metrics["split"], f"{users.max():,}")

    scores = [np.stack([run.predictions[task.score_columns].to_numpy() for run in seeds]) for seeds in sets]
    differing = _differing_settings(finished)
    rows = []
    for seeds, own_scores in zip(sets, scores, strict=True):
        values = [float(metric(labels, each, weights)) for each in own_scores]
        row = {
            "runs": ", ".join(run.name for run in seeds),
            metric.name: np.mean(values),
            "seed_sd": np.std(values, ddof=1) if len(values) > 1 else None,
            **dict.fromkeys(_SIGNED),
            **{key: seeds[0].settings.get(key) for key in differing},
        }
        if seeds is not sets[0]:
            (paired,) = compare_scores(metric, labels, own_scores, scores[:1], users, weights)
            row |= _difference(paired)
        rows.append(row)
    return pl.DataFrame(rows, schema_overrides=dict.fromkeys(("seed_sd", *_SIGNED), pl.Float64))


def as_text(table: pl.DataFrame) -> str:
    """The result of `compare` with a column for each set of runs, since their settings may be many."""

    def cell(name: str, value: Any) -> str:
        if isinstance(value, float):
            return figure(value, sign="+" if name in _SIGNED else "")
        return value or "-"

    lines = [[column.name, *(cell(column.name, value) for value in column)] for column in table]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _sets_of_seeds(runs: list[FinishedRun]) -> list[list[FinishedRun]]:
    sets: list[list[FinishedRun]] = []
    for run in runs:
        for seeds in sets:
            if all(run.is_other_seed_of(other) for other in seeds):
                seeds.append(run)
                break
        else:
            sets.append([run])
    return sets


def _differing_settings(runs: list[FinishedRun]) -> list[str]:
    keys = sorted({key for run in runs for key in run.recorded})
    return [key for key in keys if len({run.recorded.get(key) for run in runs if run.decides(key)}) > 1]


def _difference(paired: Paired) -> dict[str, float | None]:
    low, high = paired.interval or (None, None)
    return {"difference": paired.difference, "low": low, "high": high}


def _on_shared_examples(runs: list[FinishedRun]) -> list[FinishedRun]:
    """The runs with only the predictions for the examples that all of them have, in one order."""
    for run in runs:
        for key in ("task", "classes", "split"):
            if run.metrics[key] != runs[0].metrics[key]:
                raise InputError(f"{run.name} and {runs[0].name} differ in their {key}, so they cannot be compared.")

    identities = [_identities(run) for run in runs]
    shared = pl.concat(identities).group_by("key", "turn", maintain_order=True).len().filter(len=len(runs))
    if shared.is_empty():
        raise InputError("These runs share no test example. Give them the same labels and split.")
    most = max(map(len, identities))
    if len(shared) < most:
        logger.warning("The runs have up to %s test examples, and share only %s.", f"{most:,}", f"{len(shared):,}")

    matched = []
    for run, own in zip(runs, identities, strict=True):
        rows = shared.join(own, ["key", "turn"], maintain_order="left")["index"]
        matched.append(dataclasses.replace(run, predictions=run.predictions[rows]))
    for run in matched:
        for name in ("label", "weight"):
            if_present = pl.selectors.by_name(name, require_all=False)
            if not run.predictions.select(if_present).equals(matched[0].predictions.select(if_present)):
                raise InputError(f"{run.name} and {runs[0].name} give the same examples different {name}s.")
    return matched


def _identities(run: FinishedRun) -> pl.DataFrame:
    """Each prediction's `index`, its keys as one text, and its `turn` among those with the same `key`."""
    keys = _keys(run).with_columns(pl.selectors.temporal().dt.epoch("us"))
    texts = keys.select(key=pl.concat_str(pl.all().cast(pl.String).fill_null(""), separator="\0"))
    return texts.with_columns(turn=pl.int_range(pl.len()).over("key")).with_row_index()


def _keys(run: FinishedRun) -> pl.DataFrame:
    """The columns that say which example a prediction is for."""
    return run.predictions[:, : run.predictions.get_column_index("label")]
