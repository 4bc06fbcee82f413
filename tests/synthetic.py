"""Small made-up logs, models and configs that many tests share."""

import datetime

import jax
import numpy as np
import polars as pl
import yaml

import jaxdomain as jd
from jaxdomain.workflows.shaping import configure

SCHEMA = jd.Schema(
    user="card",
    time="date",
    fields={"amount": "amount", "shop": "text", "kind": "category", "size": {"type": "number", "per": "kind"}},
)
START = datetime.datetime(2024, 1, 1)
CUTOFFS = [START + datetime.timedelta(days=days) for days in (30, 45, 60)]
TOKENS = jd.TokenizerConfig(num_bins=4, text_vocab_size=280, text_slots=3, calendar=("weekday",))
SHAPE = dict(num_layers=1, num_heads=2, hidden_size=16, mlp_size=32)
HEAD = dict(num_members=2, plr_size=2, plr_frequencies=2, cross_rank=2, deep_sizes=[8], mlp_size=8)


def make_events(num_users=40, seed=0, longest=30):
    """Dates repeat within a user, as they do in real logs, and some values are missing."""
    rng = np.random.default_rng(seed)
    users = np.repeat(np.arange(num_users), rng.integers(1, longest + 1, num_users))
    kinds = rng.integers(0, 3, len(users))
    events = {
        "card": [f"u{user:04}" for user in users],
        "date": [START + datetime.timedelta(days=int(day)) for day in rng.integers(0, 90, len(users))],
        "amount": np.where(rng.random(len(users)) < 0.05, np.nan, rng.normal(30, 25, len(users)).round(2)),
        "shop": rng.choice(["corner shop", "fuel", "café élan", "a very long name of a shop"], len(users)),
        "kind": np.array(["food", "fuel", "rent"])[kinds],
        "size": rng.random(len(users)) * 10.0**kinds,
    }
    return pl.DataFrame(events).fill_nan(None).sort("card", "date", maintain_order=True)


def make_labels(num_users=40, seed=0):
    rng = np.random.default_rng(seed)
    users = np.repeat(np.arange(num_users), len(CUTOFFS))
    return pl.DataFrame(
        {
            "card": [f"u{user:04}" for user in users],
            "cutoff": CUTOFFS * num_users,
            "label": rng.integers(0, 2, len(users)),
            "split": np.array(["train", "train", "train", "valid", "test"])[users % 5],
            "age": np.where(rng.random(len(users)) < 0.1, np.nan, rng.normal(40, 10, len(users))),
            "region": rng.choice(["north", "south"], len(users)),
        }
    )


def fit_tokenizer(layout="event", events=None, **options):
    return jd.DomainTokenizer.fit(
        make_events() if events is None else events, SCHEMA, layout=layout, config=TOKENS, **options
    )


def model_config(tokenizer, **changes):
    sizes = dict(vocab_size=tokenizer.vocab_size, field_slots=tokenizer.field_slots)
    return jd.DomainTransformerConfig.from_preset("tiny", **sizes | SHAPE | changes)


def anchored(events=None, length=8, visit=0, holdout=None, tokenizer=None, **changes):
    """The corpus of a log, and the config of a model with anchors that is fitted to it."""
    events = make_events() if events is None else events
    tokenizer = tokenizer or fit_tokenizer(events=events, holdout=holdout)
    corpus = jd.prepare_clm_dataset(events, tokenizer, length, holdout=holdout).corpus
    shape = model_config(tokenizer, anchoring=jd.Anchoring(visit=visit), attention="xla", **changes)
    return corpus, configure(jd.JointFusionModel(shape), corpus, jd.TrainConfig(), length).config


def random_weights(init, *inputs, seed=0):
    """Far from the initial ones, so that every path counts. They cost no compiling."""
    shapes, rng = jax.eval_shape(init, jax.random.key(0), *inputs)["params"], np.random.default_rng(seed)

    def draw(path, x):
        name = path[-1].key
        spread = 0.05 if name.endswith("gate") else min(0.3, 3 / x.shape[0] ** 0.5)  # a gate is an exponent
        return rng.normal({"scale": 1, "spread": 3}.get(name, 0), spread, x.shape).astype(np.float32)

    return jax.tree.map_with_path(draw, shapes)


def stack(rows, indices=None):
    return jax.tree.map(lambda *each: np.stack(each), *(rows[row] for row in indices or range(len(rows))))


def write_run(folder, **changes):
    """Writes a log, labels and a config with dropout on, and returns the config's path. `changes` update sections."""
    make_events().write_parquet(folder / "events.parquet")
    make_labels().write_parquet(folder / "labels.parquet")
    steps = dict(per_device_batch_size=4, logging_steps=1, save_steps=4, eval_steps=4)
    config = {
        "output": str(folder / "run"),
        "events": {"path": str(folder / "events.parquet"), **SCHEMA.model_dump(exclude_none=True)},
        "labels": {"path": str(folder / "labels.parquet"), "use_features": "all"},
        "tokenizer": TOKENS.model_dump(mode="json"),
        "model": {**SHAPE, "context": 16, "dropout": 0.1},
        "pretrain": {**steps, "max_steps": 14},
        "finetune": {**steps, "max_steps": 10, "head_first_steps": 2, "head": HEAD, "summaries": False},
    }
    for section, keys in changes.items():
        config[section] = config.get(section, {}) | keys
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return folder / "config.yaml"
