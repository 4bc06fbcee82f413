"""`jaxdomain demo`: a synthetic card log, and a config that runs on it."""

import datetime
import json

import numpy as np
import polars as pl

from jaxdomain import storage
from jaxdomain.config.run import RunConfig
from jaxdomain.errors import InputError

_SHOPS = {  # kind: typical amount, merchants
    "groceries": (35, ["Green Basket", "Corner Market", "Daily Fresh"]),
    "fuel": (55, ["Northway Fuel", "Ring Road Services"]),
    "dining": (22, ["Blue Spoon", "Noodle Yard", "Station Cafe"]),
    "transport": (6, ["City Transit", "Quick Cabs"]),
    "clothes": (70, ["Thread and Co", "Shoe Depot"]),
    "cash": (100, ["Cash Machine"]),
    "betting": (40, ["Lucky Star Bets"]),
}
_CUTOFF = datetime.datetime(2024, 7, 1)

_CONFIG = """\
# The demo, on a synthetic card log that `jaxdomain demo` generates.
output: {output}
events:
  path: {events}
  user: card
  time: time
  fields:
    amount: amount
    merchant: text
    kind: category
labels:
  path: {labels}
  use_features: [utilisation]
tokenizer: {{text_vocab_size: 384, text_slots: 4}}
model: {{preset: tiny, context: 32}}
pretrain: {{max_steps: 150}}
finetune: {{max_steps: 120, eval_steps: 40}}
"""


def generate(num_users: int = 3000, seed: int = 0) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Made-up events and labels.

    Every card has one cash withdrawal and one bet, logged at the same time, shortly before the cutoff. The label, a
    missed payment, is likely if the bet came first, and more so the higher the feature `utilisation`.
    """
    rng = np.random.default_rng(seed)
    counts = rng.integers(10, 31, num_users)
    users, lasts = np.repeat(np.arange(num_users), counts), np.cumsum(counts) - 1
    kinds = rng.integers(0, len(_SHOPS) - 2, len(users))
    minutes = rng.exponential(3 * 24 * 60, len(users)).astype(int) + 1  # until the next event, or the cutoff

    bet_first, pairs = rng.random(num_users) < 0.5, lasts - rng.integers(1, 6, num_users)
    cash, betting = len(_SHOPS) - 2, len(_SHOPS) - 1
    kinds[pairs], kinds[pairs + 1] = np.where(bet_first, betting, cash), np.where(bet_first, cash, betting)
    minutes[pairs] = 0
    elapsed = np.cumsum(minutes)
    ago = (elapsed[lasts][users] - elapsed + minutes).astype("timedelta64[m]")

    shops = list(_SHOPS.values())
    events = {
        "card": users,
        "time": np.datetime64(_CUTOFF, "us") - ago,
        "amount": (np.array([amount for amount, _ in shops])[kinds] * rng.lognormal(0, 0.5, len(users))).round(2),
        "merchant": [
            shops[kind][1][pick % len(shops[kind][1])]
            for kind, pick in zip(kinds, rng.integers(0, 6, len(users)), strict=True)
        ],
        "kind": np.array(list(_SHOPS))[kinds],
    }
    utilisation = rng.beta(2, 2, num_users).round(3)
    labels = {
        "card": np.arange(num_users),
        "cutoff": [_CUTOFF] * num_users,
        "label": (rng.logistic(size=num_users) < 3.5 * bet_first + 6 * utilisation - 5.5).astype(int),
        "split": rng.choice(["train", "valid", "test"], num_users, p=[0.6, 0.15, 0.25]),
        "utilisation": utilisation,
    }
    return pl.DataFrame(events), pl.DataFrame(labels)


def config_text(output: str) -> str:
    paths = {"output": output, "events": f"{output}/data/events.parquet", "labels": f"{output}/data/labels.parquet"}
    return _CONFIG.format(**{name: json.dumps(path, ensure_ascii=False) for name, path in paths.items()})


def set_up(output: str) -> RunConfig:
    """Writes the data and its config into `output/data`, unless they are there, and returns the config."""
    folder = storage.as_path(output) / "data"
    if not folder.exists():
        with storage.write_folder(folder, "demo") as draft:
            for name, table in zip(("events", "labels"), generate(), strict=True):
                table.write_parquet(draft / f"{name}.parquet")
            (draft / "config.yaml").write_text(config_text(output), encoding="utf-8")
    elif not (folder / storage.MANIFEST).exists():
        raise InputError(f"{folder} exists and is not the demo's. Choose another --output.")
    paths = {name: {"path": str(folder / f"{name}.parquet")} for name in ("events", "labels")}
    return RunConfig.read(folder / "config.yaml", {"output": output, **paths})
