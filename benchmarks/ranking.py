"""Next-item accuracy from `init`, `run` and `recommend` with no edits, and the memory that ranking takes.

python benchmarks/ranking.py DATA_DIR [amazon_beauty lastfm complete_journey scale] [--split valid]
"""

import argparse
import datetime
import pathlib
import subprocess
import sys
import tempfile

import numpy as np
import polars as pl
from common import command

TOP = 10
NAMES = ("lastfm", "amazon_beauty", "complete_journey", "scale")
GROCERY_CUTOFFS = {"valid": datetime.datetime(2017, 11, 1), "test": datetime.datetime(2017, 12, 1)}
MAX_GIGABYTES = 2


def pretrain(events: pathlib.Path, folder: pathlib.Path, *flags: str) -> pathlib.Path:
    """Runs the config that `init` drafts, and returns the model. A run that is finished already is kept."""
    config = folder / "config.yaml"
    if not config.exists():
        line = [sys.executable, "-m", "jaxdomain", "init", str(events), "--output", str(folder / "run")]
        config.write_bytes(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)
    print(f"{folder.name}: run took {command('run', config, *flags).cpu_seconds / 60:.1f} CPU minutes", flush=True)
    return folder / "run/pretrained"


def recommend(
    model: pathlib.Path, events: pathlib.Path, examples: pl.DataFrame, field: str, *flags: str
) -> pl.DataFrame:
    asked, output = model.parents[1] / "examples.parquet", model.parents[1] / "top.parquet"
    examples.write_parquet(asked)
    command("recommend", model, "--events", events, "--examples", asked, "--field", field, "--output", output, *flags)
    return pl.read_parquet(output)


def show(title: str, truths: pl.DataFrame, lists: pl.DataFrame) -> None:
    """Prints the hit rate and NDCG over the rows of `truths`, whose columns the lists have too."""
    ranks = truths.join(lists, on=truths.columns, how="left")["rank"].cast(pl.Float64).fill_null(np.inf).to_numpy()
    hits = ranks <= TOP
    print(f"{title}: hit rate {hits.mean():.4f}, NDCG {np.mean(hits / np.log2(1 + ranks)):.4f} of {len(ranks):,}")


def next_item(data: pathlib.Path, folder: pathlib.Path, split: str, *flags: str) -> None:
    """The published protocol: train without each user's last two events, and rank all items that the user lacks."""
    model = pretrain(data / "train_events.parquet", folder, *flags)
    labels = pl.read_parquet(data / "labels.parquet").filter(split=split)
    lists = recommend(model, data / "events.parquet", labels.select("user", "cutoff"), "item", "--new")
    show(f"{data.name}, {split}", labels.select("user", item="label"), lists)


def next_visit(data: pathlib.Path, folder: pathlib.Path, split: str, *flags: str) -> None:
    """Trains before the valid cutoff, and ranks the products of each household's first day from the split's cutoff."""
    user, time, item = "household_id", pl.col("transaction_timestamp"), "product_id"
    events, cutoff = pl.read_parquet(data / "events.parquet"), GROCERY_CUTOFFS[split]
    if not (folder / "train.parquet").exists():
        events.filter(time < GROCERY_CUTOFFS["valid"]).write_parquet(folder / "train.parquet")
    model = pretrain(folder / "train.parquet", folder, *flags)

    before = events.filter(time < cutoff)
    later = events.filter(time >= cutoff).join(before, on=user, how="semi")
    truths = later.filter(time.dt.date() == time.dt.date().min().over(user)).select(user, item).unique()
    own = before.group_by(user, item).len("own")
    new_truths = truths.join(own, on=[user, item], how="anti")
    popular = before.group_by(item).len("all").sort("all", item, descending=True)
    households = truths.select(user).unique()
    new_popular = households.join(popular.head(1000), how="cross").join(own, on=[user, item], how="anti")

    def ranked(table: pl.DataFrame, *by: str) -> pl.DataFrame:
        return table.sort(*by, item, descending=True).with_columns(rank=pl.int_range(1, pl.len() + 1).over(user))

    asked = model, data / "events.parquet", households.with_columns(cutoff=cutoff), item
    show(f"{data.name}, {split}", truths, recommend(*asked))
    show("  the household's most frequent", truths, ranked(own.join(popular, on=item), "own", "all"))
    show("  products new to the household", new_truths, recommend(*asked, "--new"))
    show("  the most popular of those", new_truths, ranked(new_popular, "all"))


def scale(folder: pathlib.Path, size: int = 100_000) -> None:
    """So many users, of four events each, against so many items. One step of training is enough to measure memory."""
    rng = np.random.default_rng(0)
    items = np.concatenate([rng.permutation(size) for _ in range(4)])
    times = np.datetime64("2024-01-01") + rng.integers(300, size=len(items))
    log = pl.DataFrame({"user": np.tile(np.arange(size), 4), "time": times, "item": items})
    log.with_columns(item="i" + pl.col("item").cast(pl.String)).write_parquet(folder / "events.parquet")
    (folder / "config.yaml").write_text(f"""
        output: {folder / "run"}
        events: {{path: {folder / "events.parquet"}, user: user, time: time, fields: {{item: category}}}}
        pretrain: {{max_steps: 1, objectives: {{forecast: 0}}}}
    """)
    command("pretrain", folder / "config.yaml")
    flags = "--events", folder / "events.parquet", "--field", "item", "--cutoff", "2024-10-27"
    cost = command("recommend", folder / "run/pretrained", *flags, "--output", folder / "top.parquet")
    assert len(pl.read_parquet(folder / "top.parquet")) == TOP * size
    print(f"{size:,} users against {size:,} items: {cost.gigabytes:.2f} GB, {cost.cpu_seconds:.0f} CPU seconds")
    if cost.gigabytes > MAX_GIGABYTES:
        raise SystemExit(f"Ranking took more than {MAX_GIGABYTES} GB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `jaxdomain run`.")
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME", help=f"by default {', '.join(NAMES)}")
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    parser.add_argument("--output", type=pathlib.Path, help="a folder to keep the runs in")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names:
            folder = (arguments.output or pathlib.Path(scratch)).resolve() / name
            folder.mkdir(parents=True, exist_ok=True)
            if name == "scale":
                scale(folder)
            else:
                measure = next_visit if name == "complete_journey" else next_item
                measure(arguments.data / name, folder, arguments.split, *flags)


if __name__ == "__main__":
    main()
