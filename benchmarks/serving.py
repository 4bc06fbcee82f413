"""`score_one` for one card of some 360 events: python benchmarks/serving.py DATA_DIR --release CHECKOUT

The release trains the default model for a few steps, and this checkout exports it. Each way of scoring then has a
process of its own, and they take turns call by call. A model under --output is reused.
"""

import argparse
import datetime
import json
import os
import pathlib
import pickle
import subprocess
import sys

import numpy as np
import polars as pl
import yaml
from common import CONFIGS, command

NUM_EVENTS = 364
NUM_LABELS = 1500
# JAX computes in other threads than the caller's, which only the first two clocks count.
CLOCKS = ("wall", "process", "thread")

# For each line that it reads, it times so many calls. This must run in the release too.
WORKER = """
import json, pickle, sys, time, jaxdomain
scorer = jaxdomain.load(sys.argv[1])
with open(sys.argv[2], "rb") as file:
    requests = pickle.load(file)
clocks = time.perf_counter, time.process_time, time.thread_time
for line in sys.stdin:
    name, count = json.loads(line)
    taken = []
    for _ in range(count):
        before = [clock() for clock in clocks]
        score = scorer.score_one(*requests[name])["score"]
        taken.append([clock() - start for clock, start in zip(clocks, before)])
    print(json.dumps({"score": score, "seconds": taken}), flush=True)
"""


class Worker:
    """A process that has loaded a model with the code of some checkout."""

    def __init__(self, checkout: pathlib.Path, model: pathlib.Path, requests: pathlib.Path) -> None:
        line = sys.executable, "-c", WORKER, model, requests
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(line, cwd=checkout, env=environment, text=True, **pipes)

    def time(self, request: str, count: int) -> dict:
        print(json.dumps([request, count]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def train(cards: pathlib.Path, folder: pathlib.Path, release: pathlib.Path) -> pathlib.Path:
    """The whole log shapes the model and its summaries. How well it is trained does not change its speed."""
    if not (folder / "run" / "model").exists():
        pl.read_parquet(cards / "labels.parquet").sample(NUM_LABELS, seed=0).write_parquet(folder / "labels.parquet")
        config = yaml.safe_load((release / "configs" / "birmingham_cards.yaml").read_bytes())
        config["events"]["path"] = str(cards / "events.parquet")
        config["labels"]["path"] = str(folder / "labels.parquet")
        config["output"] = str(folder / "run")
        config["pretrain"] = {"max_steps": 10}
        config["finetune"] = {"max_steps": 1, "head_first_steps": 10}
        (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
        command("finetune", folder / "config.yaml", source=release)
    return folder / "run" / "model"


def requests_of_a_card(cards: pathlib.Path) -> dict[str, tuple]:
    """The same request with its times as objects, and as the text that JSON would bring."""
    events, labels = (pl.read_parquet(cards / f"{name}.parquet") for name in ("events", "labels"))
    user, time = events.columns[:2]
    card = events[user].value_counts().sort((pl.col("count") - NUM_EVENTS).abs(), user)[0, 0]
    own = events.filter(pl.col(user) == card)
    cutoff = str(own[time].max() + datetime.timedelta(days=1))
    features = labels.filter(pl.col(user) == card).select("directorate").row(0, named=True)
    as_text = own.with_columns(pl.col(time).dt.to_string("%Y-%m-%dT%H:%M:%S"))
    return {"datetimes": (own.to_dicts(), cutoff, features), "ISO text": (as_text.to_dicts(), cutoff, features)}


def report(request: str, turns: dict[str, list[dict]]) -> None:
    """Prints each worker's milliseconds, and compares its median and its score with those of the first."""
    seconds = {name: np.concatenate([turn["seconds"] for turn in own]) for name, own in turns.items()}
    first = next(iter(turns))
    for name, own in turns.items():
        figures = {"times as": request, "scorer": name}
        for clock, taken, by_first in zip(CLOCKS, seconds[name].T, seconds[first].T, strict=True):
            median, slowest = np.percentile(1e3 * taken, [50, 99]).round(2)
            speedup = np.median(by_first) / np.median(taken)
            figures[clock] = {"median": median, "p99": slowest, "x": round(speedup, 1)}
        print(json.dumps(figures | {"score differs by": abs(own[0]["score"] - turns[first][0]["score"])}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("--release", type=pathlib.Path, required=True, help="a checkout of the release")
    parser.add_argument("--output", type=pathlib.Path, default="runs/serving")
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument(
        "--calls", type=int, default=1, help="in each turn; the first finds the processor's caches cold"
    )
    options = parser.parse_args()
    cards, folder = options.data.resolve() / "birmingham_cards", options.output.resolve()
    release, checkout = options.release.resolve(), CONFIGS.parent
    folder.mkdir(parents=True, exist_ok=True)

    model = train(cards, folder, release)
    for name, flags in {"torch": (), "onnx": ("--onnx",)}.items():
        if not (folder / name).exists():
            command("export", model, "--output", folder / name, *flags)
    requests = requests_of_a_card(cards)
    (file := folder / "requests.pickle").write_bytes(pickle.dumps(requests))

    workers = {
        "the release, JAX": Worker(release, model, file),
        "JAX": Worker(checkout, model, file),
        "PyTorch": Worker(checkout, folder / "torch", file),
        "ONNX": Worker(checkout, folder / "onnx", file),
    }
    for request in requests:
        for worker in workers.values():
            worker.time(request, 3)  # the first call compiles
        turns = {name: [] for name in workers}
        for _ in range(options.turns):
            for name, worker in workers.items():
                turns[name].append(worker.time(request, options.calls))
        report(request, turns)
    for worker in workers.values():
        worker.process.communicate()


if __name__ == "__main__":
    main()
