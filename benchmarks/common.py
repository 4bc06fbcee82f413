"""What the benchmarks share."""

import pathlib
import subprocess
import sys
import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

import jaxdomain as jd
from jaxdomain.config.presets import SHAPES
from jaxdomain.workflows import demo

if TYPE_CHECKING:
    from jaxdomain.workflows.pretraining import Pretraining

CONFIGS = pathlib.Path(__file__).resolve().parents[1] / "configs"
NUM_FEATURES = 300
LONG_VISIT = "60d"  # which holds about as many of the made-up events as a basket of groceries has lines
_MEASURED = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0)
print(status, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float
    """Peak resident memory."""


def command(*arguments: object, source: pathlib.Path | None = None) -> Cost:
    """Runs the command line in a process of its own, by default this checkout's."""
    start = time.monotonic()
    # A child's peak memory starts from its parent's, which may have made a large log. A bare Python stands between.
    line = [sys.executable, "-c", _MEASURED, sys.executable, "-m", "jaxdomain", *map(str, arguments)]
    status, cpu_seconds, kilobytes = map(float, subprocess.run(line, stdout=subprocess.PIPE, cwd=source).stdout.split())
    if status:
        raise SystemExit(f"jaxdomain {arguments[0]} failed")
    return Cost(time.monotonic() - start, cpu_seconds, kilobytes / 1e6)


def shipped_config(data: pathlib.Path, name: str) -> jd.RunConfig:
    """A config from configs/, pointed at the folder of logs."""
    paths = {table: {"path": str(data / name / f"{table}.parquet")} for table in ("events", "labels")}
    return jd.RunConfig.read(CONFIGS / f"{name}.yaml", paths)


def pretraining_of(data: pathlib.Path, name: str, preset: str, output: str, **keys: object) -> "Pretraining":
    """The stage that `run` would pre-train for a shipped config under this preset, with these keys of `pretrain`."""
    tables = shipped_config(data, name).model_dump(include={"events", "labels"}, exclude_unset=True)
    return jd.pretraining(jd.RunConfig(**tables, output=output, model={"preset": preset}, pretrain=keys))


def accelerator_configs(folder: pathlib.Path) -> dict[str, jd.RunConfig]:
    """The paper's configs and the default model at each preset, on a made-up log that fills the paper's vocabulary."""
    rng, (events, labels) = np.random.default_rng(0), demo.generate()
    words = ["".join(letters) for letters in rng.choice(list("abcdefghijklmnop"), (10_000, 8))]
    paths = {name: {"path": str(folder / f"{name}.parquet")} for name in ("events", "labels")}
    events = events.rename({"card": "user"}).with_columns(description=rng.choice(words, len(events)))
    labels = labels.rename({"card": "user"}).hstack(pl.DataFrame(rng.normal(size=(len(labels), NUM_FEATURES - 1))))
    events.write_parquet(paths["events"]["path"])
    labels.write_parquet(paths["labels"]["path"])

    configs = {name: jd.RunConfig.read(CONFIGS / f"{name}.yaml", paths) for name in ("paper_24m", "paper_330m")}
    shared = configs["paper_24m"].model_dump(include={"output", "events", "labels"}, exclude_unset=True)
    for preset in SHAPES:
        name = f"default_{preset.replace('-', '_')}"
        configs[name] = jd.RunConfig(**shared, model={"preset": preset, "layout": "event"})
        configs[f"{name}_visits"] = jd.RunConfig(**shared, model={"preset": preset, "visit": LONG_VISIT})
    for name in ("paper_330m", "default_330m_wide"):
        sharded = {key: getattr(configs[name], key).replace(parallelism="fsdp") for key in ("pretrain", "finetune")}
        configs[f"{name}_fsdp"] = configs[name].replace(**sharded)
    return configs


def save_config(config: jd.RunConfig, output: pathlib.Path) -> pathlib.Path:
    """Writes the config beside `output`, with that as its run's folder. JSON is YAML too."""
    output.parent.mkdir(parents=True, exist_ok=True)
    path = output.with_name(f"{output.name}.yaml")
    path.write_text(config.replace(output=str(output)).model_dump_json(exclude_unset=True), encoding="utf-8")
    return path
