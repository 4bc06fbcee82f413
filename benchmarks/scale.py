"""How time and memory grow with the data, on made-up logs: python benchmarks/scale.py [CASE ...]

`beside` needs --release, a checkout of the release to compare with. The largest case needs 10 GB of temporary disk.
"""

import argparse
import json
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time

import numpy as np
import polars as pl
from common import command, save_config

import jaxdomain as jd

START, DAYS, CUTOFFS = np.datetime64("2024-01-01", "us"), 420, 12
SCHEMA = {"user": "user", "time": "time", "fields": {"amount": "amount", "shop": "category", "kind": "category"}}
NARROW = {"num_layers": 1, "hidden_size": 32, "mlp_size": 64, "context": 64}
Figures = dict[str, object]


def write_log(folder: pathlib.Path, num_events: int, num_users: int, num_files: int) -> dict[str, object]:
    """Each file has events of all users, in no order. Returns the config's `events`."""
    folder.mkdir(parents=True)
    for number in range(num_files):
        rng, size = np.random.default_rng(number), num_events // num_files
        users = rng.integers(num_users, size=size)
        columns = {
            "user": users,
            "time": START + rng.integers(DAYS * 86_400, size=size).astype("m8[s]"),
            "amount": rng.lognormal(2 + users % 3, 1).round(2),
            "shop": (users + rng.zipf(1.5, size)) % 2000,
            "kind": pl.Series(["food", "fuel", "rent", "cash"]).gather(rng.integers(4, size=size)),
        }
        pl.DataFrame(columns).write_parquet(folder / f"{number:04}.parquet")
    return {"path": str(folder), **SCHEMA}


def write_labels(path: pathlib.Path, num_users: int) -> str:
    rng, users = np.random.default_rng(0), np.repeat(np.arange(num_users), CUTOFFS)
    cutoffs = np.tile(START + (60 + 28 * np.arange(CUTOFFS)).astype("m8[D]"), num_users)
    labels = {"label": rng.logistic(size=len(users)) < users % 3 - 2, "age": rng.normal(45, 12, len(users))}
    pl.DataFrame({"user": users, "cutoff": cutoffs, **labels}).write_parquet(path)
    return str(path)


def examples(folder: pathlib.Path, _: argparse.Namespace) -> Figures:
    """Both stages of fine-tuning take one epoch, and so read every partition. `run` has no log to read."""
    figures: Figures = {}
    for count in (360_000, 3_600_000):
        own, users = folder / str(count), count // CUTOFFS
        events = write_log(own / "log", 30 * users, users, 10)
        labels = write_labels(own / "labels.parquet", users)
        tuning = {"num_epochs": 1, "eval_steps": 10**6, "head_first_steps": count * 7 // 10 // 128}
        stages = {"pretrain": {"max_steps": 100}, "finetune": tuning}
        table = {"path": labels, "use_features": ["age"]}
        config = jd.RunConfig(output="", events=events, labels=table, model=NARROW, **stages)
        costs = {"prepare": command("prepare", file := save_config(config, own / "run"))}
        (own / "log").rename(own / "away")
        costs["run"] = command("run", file)
        tables = "--events", own / "away", "--examples", labels, "--output", own / "scores.parquet"
        costs["predict"] = command("predict", own / "run" / "model", *tables)
        figures[f"{count:,}"] = {name: cost._asdict() for name, cost in costs.items()}
        print(json.dumps(figures), file=sys.stderr, flush=True)
    return figures


def events(folder: pathlib.Path, _: argparse.Namespace) -> Figures:
    """`prepare` without labels, and then the seconds from the start of `pretrain` to its first step."""
    figures: Figures = {}
    for count in (10_000_000, 100_000_000):
        own, steps = folder / str(count), {"max_steps": 1, "logging_steps": 1}
        config = jd.RunConfig(output="", events=write_log(own / "log", count, count // 100, 100), pretrain=steps)
        cost = command("prepare", file := save_config(config, own / "run"))
        shutil.rmtree(own / "log")
        start, log = time.monotonic(), own / "run" / "log.jsonl"
        with subprocess.Popen([sys.executable, "-m", "jaxdomain", "pretrain", file], stdout=sys.stderr) as process:
            while process.poll() is None and not (log.exists() and "loss" in log.read_text()):
                time.sleep(0.1)
            figures[f"{count:,}"] = cost._asdict() | {"first step": time.monotonic() - start}
        if process.returncode:
            raise SystemExit("jaxdomain pretrain failed")
        figures[f"{count:,} on disk"] = sum(each.stat().st_size for each in (own / "run").rglob("*.parquet")) / 1e9
    return figures


def beside(folder: pathlib.Path, options: argparse.Namespace) -> Figures:
    """`prepare` on 15 million events, here and in another release."""
    figures: Figures = {}
    for num_files in (1, 2000):
        own = folder / str(num_files)
        config = jd.RunConfig(output="", events=write_log(own / "log", 15_000_000, 150_000, num_files))
        for name, source in (("ours", None), ("release", options.release)):
            figures[f"{num_files:,} files, {name}"] = command(
                "prepare", save_config(config, own / name), source=source
            )._asdict()
    return figures


def main() -> None:
    cases = {case.__name__: case for case in (examples, events, beside)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["examples", "events"])
    parser.add_argument("--release", type=pathlib.Path, required="beside" in sys.argv)
    options = parser.parse_args()
    for name in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps({"case": name} | cases[name](pathlib.Path(scratch), options)), flush=True)


if __name__ == "__main__":
    main()
