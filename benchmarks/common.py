"""What the benchmarks share."""

import os
import pathlib
import subprocess
import sys
import time
from typing import NamedTuple

import jaxdomain as jd

CONFIGS = pathlib.Path(__file__).resolve().parents[1] / "configs"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float
    """Peak resident memory."""


def command(*arguments: object) -> Cost:
    """Runs the command line in a process of its own."""
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "jaxdomain", *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"jaxdomain {arguments[0]} failed")
    return Cost(time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)


def shipped_config(data: pathlib.Path, name: str) -> jd.RunConfig:
    """A config from configs/, pointed at the folder of logs."""
    paths = {table: {"path": str(data / name / f"{table}.parquet")} for table in ("events", "labels")}
    return jd.RunConfig.read(CONFIGS / f"{name}.yaml", paths)


def save_config(config: jd.RunConfig, output: pathlib.Path) -> pathlib.Path:
    """Writes the config beside `output`, with that as its run's folder. JSON is YAML too."""
    output.parent.mkdir(parents=True, exist_ok=True)
    path = output.with_name(f"{output.name}.yaml")
    path.write_text(config.replace(output=str(output)).model_dump_json(exclude_unset=True), encoding="utf-8")
    return path
