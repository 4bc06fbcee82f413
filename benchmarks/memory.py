"""Compiles the paper's two configs for a v5e:2x4 slice, on a made-up log that fills their vocabulary: make plan"""

import pathlib
import tempfile

import numpy as np
import polars as pl
from common import CONFIGS

import jaxdomain as jd
from jaxdomain.workflows import demo
from jaxdomain.workflows.plan import plan

NUM_FEATURES = 300


def main() -> None:
    rng, (events, labels), fits = np.random.default_rng(0), demo.generate(), True
    words = ["".join(letters) for letters in rng.choice(list("abcdefghijklmnop"), (10_000, 8))]
    events = events.rename({"card": "user"}).with_columns(description=rng.choice(words, len(events)))
    labels = labels.rename({"card": "user"}).hstack(pl.DataFrame(rng.normal(size=(len(labels), NUM_FEATURES - 1))))
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: {"path": str(pathlib.Path(folder, f"{name}.parquet"))} for name in ("events", "labels")}
        events.write_parquet(paths["events"]["path"])
        labels.write_parquet(paths["labels"]["path"])
        for preset in ("24m", "330m"):
            for stage in plan(jd.RunConfig.read(CONFIGS / f"paper_{preset}.yaml", paths), "v5e:2x4"):
                print(preset, stage, flush=True)
                fits &= stage.fits
    raise SystemExit(0 if fits else "A shipped config does not fit.")


if __name__ == "__main__":
    main()
