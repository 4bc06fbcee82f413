"""How long chips would wait for the default model's rows: python benchmarks/feeding.py DATA [--workers 0 1 2 4]

A stand-in step sleeps for as long as a v5e-8 would take over a batch at 35% MFU, and the real loader feeds it. For each
number of worker processes, a line has the rows a second with no step at all, and the share of the stand-in's time that
went on waiting. It needs no accelerator.
"""

import argparse
import json
import math
import pathlib
import tempfile
import time
from collections.abc import Iterator

import numpy as np
from common import pretraining_of

from jaxdomain.hardware.chips import TPUS
from jaxdomain.training.batches import Batches
from jaxdomain.training.feeding import Workers, read_ahead

NUM_CHIPS = 8
MFU = 0.35


def seconds_for(batches: Iterator[object], count: int, step_seconds: float) -> float:
    """As in the loop, the host fetches the next batch while the step on the last one runs."""
    start = time.perf_counter()
    step_ends = start
    for _ in range(count):
        next(batches)
        now = time.perf_counter()
        time.sleep(max(step_ends - now, 0))
        step_ends = max(step_ends, now) + step_seconds
    return step_ends - start


def measure(batches: Batches, num_workers: int, num_steps: int, step_seconds: float) -> dict[str, float]:
    warm_up = 4 * num_workers + 1  # until all have started, and what they read ahead meanwhile is used up
    ahead = read_ahead(batches, range(warm_up + 2 * num_steps), Workers(num_workers, are_processes=True))
    seconds_for(ahead, warm_up, 0)
    unhindered = seconds_for(ahead, num_steps, 0)
    with_step = seconds_for(ahead, num_steps, step_seconds)
    ahead.close()
    return {"rows/s": num_steps * batches.size / unhindered, "data wait": 1 - num_steps * step_seconds / with_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path, help="the folder of logs")
    parser.add_argument("--log", default="complete_journey")
    parser.add_argument("--preset", default="330m-wide")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        stage = pretraining_of(options.data, options.log, options.preset, folder)
        size = min(NUM_CHIPS * stage.config.rows_per_device, len(stage.rows))
        batches = Batches(stage.rows.source, size, np.arange(size), seed=0)
        wanted = MFU * NUM_CHIPS * TPUS["v5e"].peak / stage.flops_per_row
        for count in options.workers:
            result = measure(batches, count, options.steps, step_seconds=size / wanted)
            cores = math.ceil(wanted * max(count, 1) / result["rows/s"])
            print(json.dumps({"workers": count, **result, "rows/s wanted": wanted, "cores needed": cores}), flush=True)


if __name__ == "__main__":
    main()
