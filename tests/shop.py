"""A made-up shop's sales, calls and customers, and a model of them that has all but its weights."""

import dataclasses
import datetime
import functools
import json

import numpy as np
import polars as pl

import jaxdomain as jd
from jaxdomain.config.tables import EventsConfig
from jaxdomain.drift import monitoring
from jaxdomain.features import Featurizer
from jaxdomain.labels import Holdout, read_unlabelled
from jaxdomain.rows.windows import Windowing
from jaxdomain.saved import SavedConfig, SavedModel
from jaxdomain.tasks import Task
from tests.synthetic import model_config

START, TRAINED, NOW = (datetime.datetime(2024, month, 1) for month in (1, 4, 5))
USERS = 300
FIELDS = {
    "amount": "amount",
    "shop": "category",
    "probe": "category",
    "reading": {"type": "number", "per": "probe"},
}
TABLES = {
    "sales": {"path": "sales", "time": "time", "fields": FIELDS},
    "calls": {"path": "calls", "time": "time", "fields": {"topic": "category", "note": "text"}},
}
CONFIG = EventsConfig(user="user", tables=TABLES)
TIME = pl.col("time")


def make_tables():
    """Sales in the daytime, of which a quarter are refunds, and calls, from January to April."""
    rng = np.random.default_rng(0)

    def events(count):
        seconds = rng.integers(121, size=count) * 86_400 + rng.normal(13 * 3600, 2 * 3600, count).astype(int)
        return {"user": rng.integers(USERS, size=count), "time": np.datetime64(START) + seconds.astype("m8[s]")}

    sales = events(9000)
    is_heat = rng.random(9000) < 0.5
    sales |= {
        "amount": rng.lognormal(3 + sales["user"] % 2, 0.8).round(2) * rng.choice([1, 1, 1, -1], 9000),
        "shop": rng.choice(["grocer", "fuel", "cafe", "books"], 9000, p=[0.4, 0.3, 0.2, 0.1]),
        "probe": np.where(is_heat, "heat", "weight"),
        "reading": np.where(is_heat, rng.normal(37, 0.6, 9000), rng.normal(80, 10, 9000)).round(1),
    }
    calls = events(3000) | {
        "topic": rng.choice(["fault", "bill"], 3000),
        "note": rng.choice(["asked for a refund", "wants a call back", "moved house"], 3000),
    }
    return pl.DataFrame(sales), pl.DataFrame(calls)


SALES, CALLS = make_tables()
PEOPLE = pl.DataFrame(
    {"user": range(USERS), "income": np.linspace(2e4, 9e4, USERS), "plan": ["basic", "plus", "gold"] * (USERS // 3)}
)


def read(sales, calls, people, cutoff, skip_unreadable=False, **options):
    config = EventsConfig(user="user", tables=TABLES, skip_unreadable=True) if skip_unreadable else CONFIG
    log = jd.read_events({"sales": sales, "calls": calls}, config.to_schema(), config.to_parsing(), **options)
    kinds = {"income": "numeric", "plan": "categorical"}
    return log, read_unlabelled(people.with_columns(cutoff=cutoff), log, feature_kinds=kinds)


@functools.cache
def saved_model(lag_days=0):
    """As if it was fine-tuned on April's cutoff, with a log that ends so many days before that."""
    is_known = TRAINED - datetime.timedelta(lag_days) > TIME
    log, examples = read(SALES.filter(is_known), CALLS.filter(is_known), PEOPLE, TRAINED)
    examples = dataclasses.replace(examples, splits=np.full(USERS, "train"))
    tokenizer, holdout = jd.DomainTokenizer.fit(log, log.schema), Holdout.of(log, None)
    featurizer, features = Featurizer.fit(log, examples, holdout)
    config = SavedConfig(
        transformer=model_config(tokenizer),
        windowing=Windowing(max_length=8),
        parsing=log.parsing,
        head=jd.HeadConfig(),
        target=Task.named("binary").replace(classes=(0, 1)),
    )
    saved = SavedModel(config, tokenizer, featurizer=featurizer)
    profile = monitoring.profile_examples(log, holdout, examples, saved, features, np.linspace(0, 1, USERS))
    return dataclasses.replace(saved, statistics={"profile": json.loads(profile.model_dump_json())})
