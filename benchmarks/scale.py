"""How `prepare` and `predict` grow with the log, and how fast rows are loaded: python benchmarks/scale.py DATA_DIR

The large log is ten copies of the grocery log and its labels under new user ids. `predict` scores every user at one
cutoff, with a tiny model that was trained for one step.
"""

import argparse
import json
import pathlib
import tempfile
import time

import numpy as np
import polars as pl
from common import command, save_config, shipped_config

import jaxdomain as jd
from jaxdomain.training.batches import Batches

COPIES = 10


def enlarge(source: str, user: str, target: pathlib.Path) -> str:
    table = pl.scan_parquet(source)
    copies = [table.with_columns(pl.col(user).cast(pl.Int64) + copy * 10**6) for copy in range(COPIES)]
    pl.concat(copies).sink_parquet(target)
    return str(target)


def loader_rate(config: jd.RunConfig) -> float:
    """Positions a second in shuffled batches of 32 rows of 2,048, in the flat layout, where a position is a token."""
    log = jd.read_events(config.events.path, config.events.to_schema())
    rows = jd.prepare_clm_dataset(log, jd.DomainTokenizer.fit(log, log.schema, layout="flat"), 2048)
    start = time.perf_counter()
    tokens = sum(
        np.count_nonzero(batch.tokens.segment_ids) for batch in Batches(rows, 32, np.arange(32), seed=0).read()
    )
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    small, figures = shipped_config(parser.parse_args().data, "complete_journey"), {}
    small = small.replace(labels=small.labels.replace(use_features=()), model={"context": 32})
    with tempfile.TemporaryDirectory() as scratch:
        folder, user = pathlib.Path(scratch), small.events.user
        large = small.replace(
            events=small.events.replace(path=enlarge(small.events.path, user, folder / "events.parquet")),
            labels=small.labels.replace(path=enlarge(small.labels.path, user, folder / "labels.parquet")),
        )
        configs = {"1x": small, f"{COPIES}x": large}
        for name, config in configs.items():
            figures[f"prepare {name}"] = command("prepare", save_config(config, folder / name))._asdict()
            print(json.dumps(figures), flush=True)
        brief = "--pretrain.max-steps", 1, "--finetune.max-steps", 1, "--finetune.mode", "frozen"
        command("finetune", folder / "1x.yaml", *brief)
        for name, config in configs.items():
            flags = "--events", config.events.path, "--cutoff", "2017-12-04", "--output", folder / "scores.parquet"
            figures[f"predict {name}"] = command("predict", folder / "1x" / "model", *flags)._asdict()
    print(json.dumps(figures | {"loader tokens/s": loader_rate(small)}))


if __name__ == "__main__":
    main()
