"""Accuracy from `init` and `run` with no edits, beside trees and a GRU: python benchmarks/quality.py DATA_DIR

The metric is the AUC, or for a quantity the RMSE.
A case is LOG or LOG:VARIANT,VARIANT. Finished runs under --output are reused. Variants that pre-train alike share that
stage, and each is charged its time. With `few`, a seed also draws other labels.
Each case starts with nothing compiled. Run it under `taskset -c 0` for the CPU minutes of one core.
"""

import argparse
import dataclasses
import json
import os
import pathlib
import shutil
import tempfile

import numpy as np
import polars as pl
from common import Cost, command, save_config
from next_field import NUM_EXAMPLES, TASKS

import jaxdomain as jd
from jaxdomain import storage
from jaxdomain.drafting import Hints, propose_config
from jaxdomain.evaluation import paired_interval
from jaxdomain.saved import SavedModel

CARDS, GROCERIES, ICU, SWAPPED = "birmingham_cards", "complete_journey", "physionet2012", "groceries_swapped"
FEW = {"train": 200, "valid": 100}
VARIANTS = {
    "few": {},
    "shared": {},  # with `few`: the Transformer is that of the same ablation with all labels
    "frozen": {"finetune": {"mode": "frozen"}},  # no joint steps, on the default run's Transformer
    "no-summaries": {"finetune": {"summaries": False}},
    "no-pretraining": {"pretrain": {"max_steps": 1, "learning_rate": 1e-12}},
    "no-next-event": {"pretrain": {"objectives": {"next_event": 0}}},
    "no-forecast": {"pretrain": {"objectives": {"forecast": 0}}},
    "contrastive": {"pretrain": {"objectives": {"contrastive": 1}}},
    **{f"seed-{seed}": {"pretrain": {"seed": seed}, "finetune": {"seed": seed}} for seed in (1, 2)},
}
ABLATIONS = ("no-pretraining", "no-next-event", "no-forecast", "contrastive")
PARTS = {
    "table": [
        *(log + variant for log in (CARDS, GROCERIES, ICU) for variant in ("", ":no-summaries")),
        *(f"{CARDS}:few", f"{GROCERIES}:few", "physionet2019", "stackoverflow_badges", SWAPPED),
        *("rel_f1", "cdnow"),
    ],
    "next-field": list(TASKS),
    "ablations": [
        start + variant for start in (f"{CARDS}:", f"{CARDS}:few,shared,", f"{SWAPPED}:") for variant in ABLATIONS
    ],
    "seeds": [f"{CARDS}:few,shared{seed}" for seed in ("", ",seed-1", ",seed-2")],
}


@dataclasses.dataclass(frozen=True)
class Log:
    source: pathlib.Path
    output: pathlib.Path

    def tables(self, draw: int | None) -> tuple[pathlib.Path, pathlib.Path]:
        """The events and the labels: all of them, or the few of this draw."""
        events, labels = (self.source / f"{name}.parquet" for name in ("events", "labels"))
        if self.source.name in TASKS:
            events, labels = self._next_field()
        elif not labels.exists():
            events, labels = self._with_cutoffs(events)
        if draw is not None:
            table, rng = pl.read_parquet(labels), np.random.default_rng(draw)
            drawn = [rng.choice(np.flatnonzero(table["split"] == split), FEW[split], replace=False) for split in FEW]
            table = table[np.sort(np.concatenate([*drawn, np.flatnonzero(table["split"] == "test")]))]
            table.write_parquet(labels := self.output / f"few-{draw}.parquet")
        return events, labels

    def run(self, variants: list[str]) -> pathlib.Path:
        """The run's folder."""
        draw = sum(int(each[5:]) for each in variants if each.startswith("seed-")) if "few" in variants else None
        proposed = self.output / f"proposed-{draw}.yaml"
        if not proposed.exists():
            self.output.mkdir(parents=True, exist_ok=True)
            events, labels = map(str, self.tables(draw))
            proposed.write_text(propose_config([events], Hints(labels=labels)), encoding="utf-8")
        keys = {section: keys for variant in variants for section, keys in VARIANTS[variant].items()}
        config = jd.RunConfig.read(proposed, keys)
        folder = self.output / ("+".join(variants) or "default")
        shared = self.output / f"pretrained-{storage.digest([proposed.name, keys.get('pretrain')])}"
        if not (note := folder.with_suffix(".cost.json")).exists():
            before = Cost(0, 0, 0)
            if {"shared", "frozen"} & set(variants):
                base = self.run([each for each in variants if each in ABLATIONS])
                config = config.replace(finetune=config.finetune.replace(pretrained=str(base / "pretrained")))
            elif variants:
                before = self._once("pretrain", config, shared)
                shutil.copytree(shared, folder, dirs_exist_ok=True)
            after = command("finetune" if is_ablation(variants) else "run", save_config(config, folder))
            note.write_text(json.dumps([before[0] + after[0], before[1] + after[1], max(before[2], after[2])]))
        return folder

    def _once(self, stage: str, config: jd.RunConfig, folder: pathlib.Path, source: pathlib.Path | None = None) -> Cost:
        if not (note := folder.with_suffix(".cost.json")).exists():
            note.write_text(json.dumps(command(stage, save_config(config, folder), source=source)))
        return Cost(*json.loads(note.read_text()))

    def under_release(self, checkout: pathlib.Path) -> dict[str, float]:
        """The default run of another checkout, on the same config."""
        folder = (self.output / "release").resolve()
        config = jd.RunConfig.read(self.output / "proposed-None.yaml")
        cost = self._once("run", config, folder, source=checkout)
        metrics = json.loads((folder / "metrics.json").read_bytes())
        return {"test": metrics["test"][metrics["metric"]], "CPU minutes": cost.cpu_seconds / 60}

    def gru(self, folder: pathlib.Path) -> np.ndarray:
        """The GRU's scores of the test examples, from the fields that the run in this folder reads."""
        import gru

        config = jd.RunConfig.read(folder.with_name(f"{folder.name}.yaml"))
        user, fields = config.events.user, config.events.fields
        events = pl.read_parquet(config.events.path).select(*fields, user=user, time=config.events.time)
        examples = pl.read_parquet(config.labels.path).select("cutoff", "label", "split", user=user)
        if self.source.name in TASKS:  # every event of a train user is a label, which pre-training sees too
            every = TASKS[self.source.name].tables(self.source.parent)[1].filter(split="train")
            examples = pl.concat([examples.filter(pl.col("split") != "train"), every], how="diagonal")
        scores = gru.scores(events, {name: field.is_numeric for name, field in fields.items()}, examples)
        return scores[examples["split"] == "test"]

    def _next_field(self) -> tuple[pathlib.Path, pathlib.Path]:
        events, examples = TASKS[self.source.name].tables(self.source.parent)
        paths = (self.output / "events.parquet", self.output / "labels.parquet")
        events.write_parquet(paths[0])
        examples.sample(NUM_EXAMPLES, seed=0).write_parquet(paths[1])
        return paths

    def _with_cutoffs(self, source: pathlib.Path) -> tuple[pathlib.Path, pathlib.Path]:
        """A log with a label for each event: rows a microsecond apart, and a cutoff after each labelled one."""
        times = pl.col("time").cast(pl.Datetime("us")) + pl.duration(microseconds=pl.int_range(pl.len()).over("user"))
        log = pl.read_parquet(source).with_columns(times)
        paths = (self.output / "events.parquet", self.output / "labels.parquet")
        log.drop("event_id", "swapped", "split").write_parquet(paths[0])
        cutoffs = pl.col("time") + pl.duration(microseconds=1)
        log.select("user", "split", cutoff=cutoffs, label="swapped").drop_nulls().write_parquet(paths[1])
        return paths


def is_ablation(variants: list[str]) -> bool:
    """Such a case needs no report."""
    return bool(set(variants) - {"few", "no-summaries"})


def test_rows(folder: pathlib.Path) -> pl.DataFrame:
    """The user, `label` and `score` of each test example."""
    if (folder / "predictions.parquet").exists():
        return pl.read_parquet(folder / "predictions.parquet").filter(split="test")
    config = jd.RunConfig.read(folder.with_name(f"{folder.name}.yaml"))
    examples = pl.read_parquet(config.labels.path).filter(split="test")
    return jd.load(folder / "model").predict(config.events.path, examples).with_columns(examples["label"])


def measure(log: Log, variants: list[str], with_gru: bool) -> dict[str, object]:
    folder = log.run(variants)
    saved = SavedModel.load(folder / "model")
    task = saved.config.target
    assert task is not None
    metric = task.main_metric.name
    if is_ablation(variants):
        ours, default = test_rows(folder), test_rows(log.run(variants[:-1]))
        scores = (each.select("score").to_numpy() for each in (ours, default))
        users = ours[:, 0].rank("dense") - 1
        paired = paired_interval(task.task, ours["label"].to_numpy(), *scores, users.to_numpy(), np.ones(len(ours)))
        valid = saved.statistics["metrics"][f"eval_{metric}"]
        return {"valid": valid, "test": paired["ours"], **{key: paired[key] for key in ("difference", "interval")}}
    metrics = json.loads((folder / "metrics.json").read_bytes())
    cost = Cost(*json.loads(folder.with_suffix(".cost.json").read_text()))
    test = metrics["test"]
    result = {"valid": metrics["valid"][metric], "test": test[metric], "trees": test["baseline"][metric]}
    if with_gru:
        labels = test_rows(folder)["label"].to_numpy()
        result["GRU"] = task.measure(labels, log.gru(folder)[:, None], np.ones(len(labels)))[metric]
    kept = saved.statistics["metrics"]
    result["joint step kept"], result["share of the way to it"] = kept["step"], kept.get("share", 1)
    if "total_error" in test:
        result["error of the total"] = test["total_error"]
    result["without the Transformer"] = {
        key: test["without_transformer"][key] for key in (metric, "difference", "interval")
    }
    return result | {"CPU minutes": cost.cpu_seconds / 60, "GB": cost.gigabytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Variants: {', '.join(VARIANTS)}.")
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("cases", nargs="*", default=["table"], help=f"cases, or the sets {', '.join(PARTS)}")
    parser.add_argument("--output", type=pathlib.Path, default="runs/quality")
    parser.add_argument("--gru", action="store_true", help="train the GRU too, which needs PyTorch")
    parser.add_argument("--release", type=pathlib.Path, help="a checkout whose default run follows each case")
    options = parser.parse_args()
    for case in (case for each in options.cases for case in PARTS.get(each, [each])):
        name, _, variants = case.partition(":")
        log = Log(options.data.resolve() / name, options.output / name)
        with tempfile.TemporaryDirectory() as cache:
            os.environ["XDG_CACHE_HOME"] = cache
            result = measure(log, variants.split(",") if variants else [], options.gru)
            if options.release:
                result["the release"] = log.under_release(options.release)
        rounded = json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 4))
        print(json.dumps({"case": case} | rounded), flush=True)


if __name__ == "__main__":
    main()
