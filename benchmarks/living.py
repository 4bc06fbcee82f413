"""A model in use, on the card log: python benchmarks/living.py DATA_DIR [CASE ...]

Finished runs under --output are reused.
"""

import argparse
import datetime
import json
import pathlib
import time
from collections.abc import Callable

import numpy as np
import polars as pl
from common import command, save_config, shipped_config

import jaxdomain as jd

Figures = dict[str, object]


class Cards:
    """Split by time. The earlier run has the log as it stood when today's valid examples begin."""

    def __init__(self, data: pathlib.Path, folder: pathlib.Path) -> None:
        self.folder, self.config = folder, shipped_config(data, "birmingham_cards")
        self.events, labels = (pl.read_parquet(each.path) for each in (self.config.events, self.config.labels))
        self.labels, self.user, self.time = labels.drop("split"), self.config.events.user, self.config.events.time

    def run(self, name: str, until: datetime.datetime = datetime.datetime.max, **keys: str) -> pathlib.Path:
        paths = {table: self.folder / f"{name}.{table}.parquet" for table in ("events", "labels")}
        if not (self.folder / name / "metrics.json").exists():
            self.events.filter(pl.col(self.time) < until).write_parquet(paths["events"])
            self.labels.filter(pl.col("cutoff") <= until - datetime.timedelta(28)).write_parquet(paths["labels"])
            labels = self.config.labels.replace(path=str(paths["labels"]), split_by="time", horizon="28d")
            config = self.config.replace(events=self.config.events.replace(path=str(paths["events"])), labels=labels)
            cost = command("run", save_config(config.replace(**keys), self.folder / name))
            (self.folder / f"{name}.minutes").write_text(str(cost.cpu_seconds / 60))
        return self.folder / name

    def refresh(self) -> Figures:
        anew = self.run("anew")
        earlier = self.run("earlier", pl.read_parquet(anew / "predictions.parquet")["cutoff"].min())
        runs, figures = [anew, self.run("refreshed", init_from=str(earlier))], {}
        for run in runs:
            metrics = json.loads((run / "metrics.json").read_bytes())
            records = pl.read_ndjson(run / "log.jsonl")
            figures[run.name] = {split: metrics[split]["auc"] for split in ("valid", "test")} | {
                "steps": dict(records.group_by("stage", maintain_order=True).agg(pl.max("step")).rows()),
                "CPU minutes": float(run.with_suffix(".minutes").read_text()),
            }
        for run in (earlier, anew):
            metrics, _ = jd.backtest(jd.load(run / "model"), self.events, self.test())
            figures[f"backtest of {run.name}"] = metrics["test"]["auc"]
        return figures | jd.compare(*runs).select("difference", "low", "high").row(1, named=True)

    def test(self) -> pl.DataFrame:
        tested = pl.read_parquet(self.run("anew") / "predictions.parquet").filter(split="test")
        return self.labels.join(tested, [self.user, "cutoff"], "semi", maintain_order="left")

    def reasons(self) -> Figures:
        """Their cost; and how far a score moves without the events of its first reason, or as many random ones."""
        scorer = jd.load(self.run("anew") / "model")
        examples = self.test()
        rng = np.random.default_rng(0)
        table = scorer.predict(self.events, examples, reasons=5).hstack(examples[:, 3:])
        moves = {"named": [], "random": []}
        plain, explained = (timed(scorer.predict, self.events, examples, reasons=count) for count in (0, 5))
        texts = pl.concat_list("^reason_.*$").list.eval(pl.element().str.extract(r"^(?:\d+ )?events? of .*", 0))
        table = table.with_columns(text=texts.list.drop_nulls().list.first()).drop_nulls("text")
        for row in table.sample(300, seed=0).iter_rows(named=True):
            own = self.events.filter(pl.col(self.user) == row[self.user], pl.col(self.time) < row["cutoff"])
            is_named = (
                own[self.time].dt.date() == datetime.date.fromisoformat(row["text"].split(" of ")[1][:10])
            ).to_numpy()
            for name, removed in (("named", is_named), ("random", rng.permutation(is_named))):
                moves[name].append(
                    scorer.score_one(own.filter(~removed).to_dicts(), row["cutoff"], row)["score"] - row["score"]
                )
        figures = {
            "examples": len(examples),
            "with an event among their reasons": len(table),
            "cost": explained / plain,
        }
        return figures | {f"mean move, {name}": np.abs(each).mean() for name, each in moves.items()}


def timed(function: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.process_time()
    function(*arguments, **options)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("cases", nargs="*", default=["refresh", "reasons"])
    parser.add_argument("--output", type=pathlib.Path, default="runs/living")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    cards = Cards(options.data.resolve(), options.output.resolve())
    for case in options.cases:
        rounded = json.loads(json.dumps(getattr(cards, case)()), parse_float=lambda text: round(float(text), 4))
        print(json.dumps({"case": case} | rounded), flush=True)


if __name__ == "__main__":
    main()
