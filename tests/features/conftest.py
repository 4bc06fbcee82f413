import numpy as np
import polars as pl
import pytest

from jaxdomain.features import Featurizer
from jaxdomain.labels import Holdout, read_examples
from jaxdomain.schema import Schema
from jaxdomain.tables import read_events


@pytest.fixture(scope="package")
def schema():
    fields = {"amount": "amount", "shop": "text", "kind": "category", "unit": "category", "size": "number"}
    return Schema(user="user", time="time", fields=fields | {"value": {"type": "number", "per": "unit"}})


@pytest.fixture(scope="package")
def events():
    """Two years of 12 users of very different activity, with equal times, missing values and a huge first user."""
    random = np.random.default_rng(0)
    users = np.repeat(np.arange(12), [40, 1, 2, 3, 9, 30, 60, 61, 100, 150, 200, 300])
    hours = 24 * random.integers(730, size=len(users)) // 72 * 72 + random.choice([0, 9, 30], len(users))
    amounts = random.normal(20, 30, len(users)) * (random.random(len(users)) < 0.9) * np.where(users == 0, 1e15, 1)

    def gappy(values):
        return pl.Series(values).scatter(np.flatnonzero(random.random(len(users)) < 0.1), None)

    return pl.DataFrame(
        {
            "user": users,
            "time": (np.datetime64("2022-01-01", "us") + hours.astype("timedelta64[h]")),
            "amount": gappy(amounts),
            "shop": gappy(random.integers(40, size=len(users)).astype(str)),
            "kind": gappy(np.where(users == 11, "private", random.choice(["a", "it's"], len(users)))),
            "unit": gappy(random.choice(["kg", "cm"], len(users))),
            "size": gappy(1e6 + random.normal(size=len(users))),
            "value": gappy(random.normal(size=len(users))),
        }
    ).sort("user", "time", maintain_order=True)


@pytest.fixture(scope="package")
def labels():
    """User 12 has no events. Cutoffs fall on events, within a day of events, and before all of them."""
    hours = np.tile(24 * np.array([0, 99, 300, 450, 600, 720]) + [0, 0, 9, 5, 30, 0], 13)
    users = np.repeat(np.arange(13), 6)
    return pl.DataFrame(
        {
            "user": users,
            "cutoff": np.datetime64("2022-01-01", "us") + hours.astype("timedelta64[h]"),
            "label": np.arange(len(users)) % 2,
            "split": np.where(users == 6, "valid", np.where(users == 9, "test", "train")),
            "age": 20.0 + users,
            "region": np.where(users % 2, "north", "south"),
        }
    )


@pytest.fixture(scope="package")
def fit(schema):
    def fit(events, labels, schema=schema, shard_events=10**6, **options):
        log = read_events(events, schema, shard_events=shard_events)
        examples = read_examples(labels, log)
        return Featurizer.fit(log, examples, Holdout.of(log, examples), **options)

    return fit


@pytest.fixture(scope="package")
def fitted(fit, events, labels):
    return fit(events, labels)
