"""`jaxdomain compare`: several runs side by side, on the test examples that they share."""

import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import yaml

from jaxdomain import storage
from jaxdomain.config.model import MAY_DIFFER
from jaxdomain.config.stages import SIDE_EFFECTS
from jaxdomain.errors import InputError
from jaxdomain.evaluation import bootstrap
from jaxdomain.evaluation.metrics import METRICS as FUNCTIONS
from jaxdomain.evaluation.wording import figure
from jaxdomain.storage.runs import METRICS, PREDICTIONS
from jaxdomain.tasks import Task

logger = logging.getLogger(__name__)

_NO_SETTINGS = {*SIDE_EFFECTS, "output", "seed", "distributed", "cluster"}


class _Run(NamedTuple):
    name: str
    metrics: dict[str, Any]
    settings: dict[str, str]
    seeds: list[int | None]
    predictions: pl.DataFrame

    @classmethod
    def read(cls, path: storage.PathLike) -> "_Run":
        folder = storage.as_path(path)
        if not all((folder / name).exists() for name in (METRICS, PREDICTIONS)):
            raise InputError(f"{path} has no {PREDICTIONS}. Name the output of a finished run that had labels.")
        metrics, keys = json.loads((folder / METRICS).read_bytes()), dict[str, Any]()
        for file in reversed(storage.starting_with(folder, "resolved.")):  # that of pre-training may be the older
            keys |= yaml.safe_load(file.read_bytes())
        keys |= {key.lower(): metrics["facts"]["Model"].get(key) for key in ("Backbone", "Own objectives")}
        train = metrics["splits"].get("train", {}).get("examples")  # a backtest has none
        keys["data"] = {"events": metrics["facts"]["Data"]["Events"], "train": train}  # a path's content may change
        table = pl.read_parquet((folder / PREDICTIONS).read_bytes())
        table = table.filter(split=metrics["split"]).drop("split") if "split" in table else table
        seeds = [keys.get(stage, {}).get("seed") for stage in ("pretrain", "finetune")]
        settings = dict(_flattened(keys))
        settings = {key: value for key, value in settings.items() if not _is_inherited(key, settings)}
        return cls(str(path), metrics, settings, seeds, table)


def compare(*runs: storage.PathLike) -> pl.DataFrame:
    """A row for each set of runs that differ in their seeds alone, in the order given.

    It has their `runs`, the mean of the main metric, its `seed_sd`, the `difference` from the first row with its
    paired 95% interval from `low` to `high`, and each setting that is not the same in all rows.
    """
    if len(runs) < 2:
        raise InputError("Name at least two runs to compare.")
    first, *_ = read = list(map(_Run.read, runs))
    for run in read:
        if changed := [key for key in ("task", "classes", "split") if run.metrics[key] != first.metrics[key]]:
            raise InputError(f"{run.name} and {first.name} differ in their {changed[0]}, so they cannot be compared.")
    tables, groups = _shared(read), dict[str, list[int]]()
    for number, run in enumerate(read):
        repeats = sum((each.settings, each.seeds) == (run.settings, run.seeds) for each in read[:number])  # other data
        groups.setdefault(storage.digest([run.settings, repeats]), []).append(number)

    shared, task, metric = tables[0], first.metrics["task"], first.metrics["metric"]
    target = Task.named(task).replace(classes=first.metrics["classes"])
    labels = target.truths(shared["label"])
    weights = shared["weight"].to_numpy().astype(float) if "weight" in shared else np.ones(len(shared))
    scores = target.score_columns
    outputs = [np.stack([tables[number][scores].to_numpy() for number in group]) for group in groups.values()]
    users = shared.to_series(shared.get_column_index("label") - 2).rank("dense").to_numpy()
    pairs = [
        None,
        *(bootstrap.compare(task, labels, each, outputs[:1], users, weights, metric)[0] for each in outputs[1:]),
    ]
    differing = [
        key
        for key in sorted({key for run in read for key in run.settings})
        if len({run.settings.get(key) for run in read if not _is_inherited(key, run.settings)}) > 1
    ]
    rows = []
    for group, seeds, pair in zip(groups.values(), outputs, pairs, strict=True):
        values = [float(FUNCTIONS[task][metric](labels, each, weights)) for each in seeds]
        low, high = (pair and pair["interval"]) or (None, None)
        rows.append(
            {
                "runs": ", ".join(read[number].name for number in group),
                metric: np.mean(values),
                "seed_sd": np.std(values, ddof=1) if values[1:] else None,
                "difference": pair and pair["difference"],
                "low": low,
                "high": high,
                **{key: read[group[0]].settings.get(key) for key in differing},
            }
        )
    logger.info("On %s %s examples of %s users:", f"{len(shared):,}", first.metrics["split"], f"{users.max():,}")
    return pl.DataFrame(rows, schema_overrides=dict.fromkeys(("seed_sd", "difference", "low", "high"), pl.Float64))


def as_text(table: pl.DataFrame) -> str:
    """With a column for each set of runs, since their settings may be many."""

    def cell(name: str, value: Any) -> str:
        return (
            figure(value, "+" * (name in ("difference", "low", "high"))) if isinstance(value, float) else value or "-"
        )

    lines = [[column.name, *(cell(column.name, value) for value in column)] for column in table]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _shared(runs: list[_Run]) -> list[pl.DataFrame]:
    """Each run's rows of the examples that all have, in one order. Those with the same keys go by their turn."""

    def keyed(run: _Run) -> pl.DataFrame:
        keys = run.predictions[:, : run.predictions.get_column_index("label")]
        key = pl.concat_str(pl.all().cast(pl.String).fill_null(""), separator="\0")
        times = keys.with_columns(pl.selectors.temporal().dt.epoch("us")).select(key=key)
        return times.with_columns(turn=pl.int_range(pl.len()).over("key")).with_row_index()

    frames = list(map(keyed, runs))
    common = pl.concat(frames).group_by("key", "turn", maintain_order=True).len().filter(len=len(runs))
    if common.is_empty():
        raise InputError("These runs share no test example. Give them the same labels and split.")
    if len(common) < (most := max(map(len, frames))):
        logger.warning("The runs have up to %s test examples, and share only %s.", f"{most:,}", f"{len(common):,}")
    joined = (common.join(frame, ["key", "turn"], maintain_order="left")["index"] for frame in frames)
    tables = [run.predictions[rows] for run, rows in zip(runs, joined, strict=True)]
    for run, table in zip(runs, tables, strict=True):
        for name in ("label", "weight"):
            if not table.select(f"^{name}$").equals(tables[0].select(f"^{name}$")):
                raise InputError(f"{run.name} and {runs[0].name} give the same examples different {name}s.")
    return tables


def _is_inherited(key: str, settings: Mapping[str, str]) -> bool:
    """Whether the model that a run starts from decides this, whatever the run's config says."""
    section, _, name = key.partition(".")
    if section == "pretrain" or (section == "tokenizer" and name != "min_users"):  # the features use that too
        return "finetune.pretrained" in settings
    is_shape = section == "model" and name not in MAY_DIFFER
    return is_shape and ("finetune.pretrained" in settings or "init_from" in settings)


def _flattened(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in keys.items():
        if value is None or (name in _NO_SETTINGS and prefix in ("", "pretrain.", "finetune.")):
            continue
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(value, ensure_ascii=False).strip('"')
