"""Times the default model on a real log and all devices: python benchmarks/accelerator.py DATA [--preset 330m-wide]

It is the loop of `run`, with its rows and its workers, and in bf16 on accelerators. The line that it prints is of the
second half of the steps.
"""

import argparse
import json
import pathlib
import tempfile

import jax
from common import pretraining_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path, help="the folder of logs")
    parser.add_argument("--log", default="complete_journey")
    parser.add_argument("--preset", default="330m-wide")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        keys = {"max_steps": options.steps, "logging_steps": options.steps // 2, "eval_share": 0}
        stage = pretraining_of(options.data, options.log, options.preset, folder, **keys)
        stage.config = stage.config.replace(output_dir=None)  # a checkpoint in the background would slow the steps
        run, _ = stage.train()

    record = run.history[-1]
    memory = jax.local_devices()[0].memory_stats()  # a CPU has none
    result = {
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "rows/s": record["rows_per_second"],
        "TFLOP/s": record["flops_per_second"] / 1e12,
        "mfu": record.get("mfu"),
        "data wait": record["data_wait_per_second"],
        "peak GiB": memory["peak_bytes_in_use"] / 2**30 if memory else None,
        "loss": record["loss"],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
