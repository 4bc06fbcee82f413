"""Test AUC of the shipped configs beside LightGBM on engineered features: python benchmarks/quality.py DATA_DIR

Finished runs under --output are reused. Variants of one log that pre-train alike share that stage, and each is
charged its time. Needs the `benchmarks` extra.
"""

import argparse
import dataclasses
import json
import pathlib
import shutil

import lightgbm
import numpy as np
import polars as pl
from common import Cost, command, save_config, shipped_config

import jaxdomain as jd
from jaxdomain.evaluation import paired_interval
from jaxdomain.saved import SavedModel
from jaxdomain.workflows.init import propose_config

LOGS = ("birmingham_cards", "complete_journey", "physionet2012")


@dataclasses.dataclass(frozen=True)
class Log:
    data: pathlib.Path
    output: pathlib.Path
    name: str

    @property
    def config(self) -> jd.RunConfig:
        return shipped_config(self.data, self.name)

    def table(self, name: str) -> pathlib.Path:
        return self.data / self.name / f"{name}.parquet"

    def once(self, stage: str, variant: str, config: jd.RunConfig) -> Cost:
        """The cost of the stage when it first ran."""
        note = self.output / self.name / f"{variant}.cost.json"
        cost = command(stage, save_config(config, self.output / self.name / variant))
        if not note.exists():
            note.write_text(json.dumps(cost))
        return Cost(*json.loads(note.read_text()))

    def run(self, variant: str, config: jd.RunConfig, *, shared: bool = False) -> dict[str, object]:
        folder, before = self.output / self.name / variant, Cost(0, 0, 0)
        if shared:
            before = self.once("pretrain", "shared", self.config)
            if not folder.exists():
                shutil.copytree(folder.with_name("shared"), folder)
        cost = self.once("run", variant, config)
        metrics = json.loads((folder / "metrics.json").read_bytes())
        result = {
            "log": self.name,
            "variant": variant,
            "valid": metrics["valid"]["auc"],
            "test": metrics["test"]["auc"],
        }
        result |= {"trees on our features": metrics["test"]["baseline"]["auc"]}
        result |= {"minutes": (before.seconds + cost.seconds) / 60, "GB": max(before.gigabytes, cost.gigabytes)}
        return result | {"CPU minutes": (before.cpu_seconds + cost.cpu_seconds) / 60}

    def test_rows(self, variant: str) -> pl.DataFrame:
        return pl.read_parquet(self.output / self.name / variant / "predictions.parquet").filter(split="test")

    def against(self, variant: str, scores: np.ndarray) -> dict[str, object]:
        rows = self.test_rows(variant)
        labels, ours, users = rows["label"].to_numpy(), rows.select("score").to_numpy(), rows[:, 0].rank("dense")
        paired = paired_interval("binary", labels, ours, scores[:, None], users.to_numpy() - 1, np.ones(len(rows)))
        return {key: paired[key] for key in ("theirs", "difference", "interval")}

    def lightgbm_scores(self) -> np.ndarray:
        """Of the test examples, from one seed of the setting that the log's baseline.json chose on valid."""
        labels, chosen = (
            pl.read_parquet(self.table("labels")),
            json.loads((self.data / self.name / "baseline.json").read_bytes()),
        )
        table = labels[:, 4:].hstack(pl.read_parquet(self.table("features"))[:, 2:])
        texts = [place for place, dtype in enumerate(table.dtypes) if not dtype.is_numeric()]
        x, y = table.with_columns(pl.nth(texts).rank("dense")).cast(pl.Float64).to_numpy(), labels["label"].to_numpy()
        train, valid, test = ((labels["split"] == split).to_numpy() for split in ("train", "valid", "test"))
        settings = dict(objective="binary", metric="auc", learning_rate=0.03, feature_fraction=0.3, lambda_l2=10)
        settings |= dict(bagging_fraction=0.8, bagging_freq=1, max_bin=63, early_stopping_round=100, verbose=-1, seed=0)
        settings |= {key: chosen["features"][key] for key in ("num_leaves", "min_data_in_leaf")}
        sets = [lightgbm.Dataset(x[rows], y[rows], categorical_feature=texts) for rows in (train, valid)]
        return lightgbm.train(settings, sets[0], 2000, valid_sets=sets[1:]).predict(x[test])


def main_table(log: Log) -> None:
    config, trees = log.config, log.lightgbm_scores()
    with_features = config.replace(labels=config.labels.replace(features=str(log.table("features"))))
    for variant, each in {"default": config, "features": with_features}.items():
        show(log.run(variant, each, shared=True) | {"against LightGBM": log.against(variant, trees)})


def ablations(log: Log) -> None:
    config = log.config
    log.run("default", config, shared=True)
    # With its last norm at zero, a frozen Transformer gives every example the same embedding.
    saved, blind = SavedModel.load(log.output / log.name / "shared" / "pretrained"), log.output / log.name / "blind"
    if not blind.exists():
        saved.params["transformer"]["norm"]["scale"] = np.zeros(saved.config.transformer.hidden_size, np.float32)
        saved.save(blind)
    variants = {
        "no-transformer": (config.replace(finetune={"pretrained": str(blind), "mode": "frozen"}), False),
        "no-summaries": (config.replace(finetune={"summaries": False}), True),
        "no-pretraining": (config.replace(pretrain={"max_steps": 1, "learning_rate": 1e-12}), False),
        "flat": (config.replace(model={"layout": "flat"}), False),
    }
    for variant, (each, shared) in variants.items():
        result = log.run(variant, each, shared=shared)
        show(result | {"against default": log.against(variant, log.test_rows("default")["score"].to_numpy())})


def ebes(log: Log) -> None:
    """Set A to train and validate on and set B to test on, without summaries."""
    user, path = log.config.events.user, log.output / log.name / "ebes.parquet"
    sets = pl.read_parquet(log.table("published_splits")).select(user, source=pl.col("source_set").str.to_uppercase())
    labels = (
        pl.read_parquet(log.table("labels")).join(sets, on=user, maintain_order="left").filter(pl.col("source") != "C")
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    labels.with_columns(split=pl.when(source="B").then(pl.lit("test")).otherwise("split")).drop("source").write_parquet(
        path
    )
    events = pl.scan_parquet(log.table("events")).join(labels.lazy(), on=user, how="semi", maintain_order="left")
    events.sink_parquet(path.with_name("ebes-events.parquet"))
    config = log.config.replace(labels={"path": str(path)}, finetune={"summaries": False})
    show(log.run("ebes", config.replace(events=config.events.replace(path=str(path.with_name("ebes-events.parquet"))))))


def from_init(log: Log) -> None:
    path = log.output / log.name / "proposed.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(propose_config(str(log.table("events")), labels=str(log.table("labels")), parsing=jd.Parsing()))
    config, default = jd.RunConfig.read(path), path.with_name("default")
    if config.events == log.config.events and default.exists() and not path.with_name("init").exists():
        shutil.copytree(default, path.with_name("init"))  # `run` skips whichever stages come out the same
    show(log.run("init", config))


def show(result: dict[str, object]) -> None:
    print(json.dumps(json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 4))), flush=True)


def main() -> None:
    parts = {
        "table": (main_table, LOGS),
        "ablations": (ablations, LOGS[:1]),
        "ebes": (ebes, LOGS[2:]),
        "init": (from_init, LOGS),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["table"])
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=LOGS)
    parser.add_argument("--output", type=pathlib.Path, default="runs/quality")
    options = parser.parse_args()
    for measure, names in map(parts.get, options.parts):
        for name in names:
            if name in options.logs:
                measure(Log(options.data, options.output, name))


if __name__ == "__main__":
    main()
