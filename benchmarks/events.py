"""Labels for events, and answers without labels, from `init` and `run`: python benchmarks/events.py DATA_DIR [CASE ...]

Finished runs under --output are reused. Run it under `taskset -c 0` for the CPU minutes of one core.
"""

import argparse
import datetime
import json
import pathlib
import time

import numpy as np
import polars as pl
from common import Cost, command

import jaxdomain as jd
from jaxdomain.drafting import Hints, propose_config
from jaxdomain.tasks.metrics import auc

CARDS = "cards_swapped"
Figures = dict[str, object]


def run(events: pathlib.Path, folder: pathlib.Path, **flags: str) -> Figures:
    """`init` with these flags, and `run`."""
    config, note = folder.with_suffix(".yaml"), folder.with_suffix(".cost.json")
    if not note.exists():
        parsing = jd.Parsing(id="event_id") if flags else jd.Parsing()
        hints = Hints(parsing=parsing, output=str(folder), **flags)
        config.write_text(propose_config([str(events)], hints), encoding="utf-8")
        note.write_text(json.dumps(command("run", config)))
    cost = Cost(*json.loads(note.read_text()))
    return {"CPU minutes": cost.cpu_seconds / 60, "GB": cost.gigabytes}


def split_aucs(table: pl.DataFrame, label: str, score: pl.Expr) -> Figures:
    parts = {split: table.filter(split=split).drop_nulls(label) for split in ("valid", "test")}
    return {
        split: auc(rows[label].to_numpy().astype(float), rows.select(score).to_numpy(), np.ones(len(rows)))
        for split, rows in parts.items()
    }


def swapped(events: pathlib.Path, folder: pathlib.Path) -> Figures:
    cost = run(events, folder, event_label="swapped")
    metrics, log = json.loads((folder / "metrics.json").read_bytes()), pl.read_parquet(events)
    test, held = metrics["test"], log.filter(pl.col("split") != "train")
    odd = held.with_columns(jd.load(folder / "pretrained").surprise(held)["surprise"])
    scored = pl.read_parquet(folder / "predictions.parquet").filter(split="test")
    return cost | {
        "valid": metrics["valid"]["auc"],
        "test": {key: test[key] for key in ("auc", "pr_auc", "alert_recall")},
        "trees": {key: test["baseline"][key] for key in ("auc", "pr_auc", "alert_recall")},
        "without the Transformer": test["without_transformer"]["auc"],
        "positives, and their expected number": [scored["label"].sum(), scored["score"].sum()],
        "surprise": split_aucs(odd, "swapped", pl.col("surprise")),
    }


def rare(data: pathlib.Path, folder: pathlib.Path) -> Figures:
    """The card log without most of its swapped rows, so that one in a thousand is left."""
    log = pl.read_parquet(data / CARDS / "events.parquet")
    is_kept = pl.Series(np.random.default_rng(0).random(len(log)) < 1 / 40)
    log.filter(pl.col("swapped").ne_missing(1) | is_kept).write_parquet(events := folder.with_suffix(".parquet"))
    return swapped(events, folder)


def forecast(data: pathlib.Path, folder: pathlib.Path) -> Figures:
    """Pre-trained on the train cards alone, and asked whether the others go unused for 28 days."""
    log, labels = (pl.read_parquet(data / "birmingham_cards" / f"{name}.parquet") for name in ("events", "labels"))
    log.join(labels.filter(split="train"), log.columns[0], "semi").write_parquet(
        events := folder.with_suffix(".parquet")
    )
    cost, held = run(events, folder), labels.filter(pl.col("split") != "train")
    table = jd.load(folder / "pretrained").forecast(log, held)
    horizon = min(table["horizon"].unique(), key=lambda each: abs(each - datetime.timedelta(28)))
    held = held.with_columns(table.filter(horizon=horizon)["p_any"])
    means = held.filter(split="test").select(1 - pl.mean("label"), pl.mean("p_any")).row(0)
    verdict = json.loads((folder / "metrics.json").read_bytes())["verdict"]
    figures = {"days": horizon.days, "active, and p_any": means, "verdict": verdict}
    return cost | split_aucs(held, "label", -pl.col("p_any")) | figures


def one_user(data: pathlib.Path, folder: pathlib.Path) -> Figures:
    """The CPU seconds to score all events of one card, which has the whole log's over and over."""
    run(events := data / CARDS / "events.parquet", folder.with_name(CARDS), event_label="swapped")
    scorer, log, figures = jd.load(folder.with_name(CARDS) / "model"), pl.read_parquet(events), {}
    for count in (1000, 100_000, 1_000_000):  # the first compiles
        own = log.sample(count, with_replacement=True, seed=0).with_columns(user=0, event_id=np.arange(count))
        start = time.process_time()
        scorer.predict(own)
        figures[str(count)] = time.process_time() - start
    return figures


def main() -> None:
    others = {"forecast": forecast, "rare": rare, "one_user": one_user}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("cases", nargs="*", default=[CARDS, "groceries_swapped", *others])
    parser.add_argument("--output", type=pathlib.Path, default="runs/events")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    for case in options.cases:
        data, folder = options.data, options.output / case
        figures = others[case](data, folder) if case in others else swapped(data / case / "events.parquet", folder)
        rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 4))
        print(json.dumps({"case": case} | rounded), flush=True)


if __name__ == "__main__":
    main()
