"""A joined table that tells of single users stays out of whatever is stored with a model."""

import dataclasses
import datetime
import io

import numpy as np
import polars as pl
import pytest

import jaxdomain as jd
from jaxdomain.rows.windows import Windowing
from jaxdomain.saved import SavedConfig, SavedModel

SCHEMA = jd.Schema(user="user", time="time", fields={"note": "category"})
USERS = np.arange(1200) % 120
RNG = np.random.default_rng(0)
KEYS = {
    "user": USERS,
    "card": 2 * USERS + RNG.integers(2, size=1200),
    "household": USERS // 3,
    "order": np.arange(1200),
    "shop": USERS % 6,
    "product": RNG.zipf(1.3, 1200) % 10_000,  # most are bought once
}
EVENTS = pl.DataFrame(KEYS).with_columns(time=datetime.datetime(2024, 1, 1))


def table_of(key):
    return EVENTS.select(pl.col(key).unique(maintain_order=True), note=pl.lit("asthma"))


def model_joined_on(key, events=EVENTS, table=None, **keys):
    parsing = jd.Parsing(join=[{"key": key, "name": "extra", **keys}])
    log = jd.read_events({"events": events, "extra": table_of(key) if table is None else table}, SCHEMA, parsing)
    tokenizer = jd.DomainTokenizer.fit(log, SCHEMA)
    shape = jd.DomainTransformerConfig.from_preset("tiny", vocab_size=tokenizer.vocab_size)
    config = SavedConfig(transformer=shape, windowing=Windowing(max_length=8), parsing=log.parsing)
    return SavedModel(config, tokenizer, dimensions=log.dimensions)


def stored_rows(saved):
    return pl.read_parquet(io.BytesIO(saved.files()["joined-0.parquet"])).height


@pytest.mark.parametrize("key", ["user", "card", "household", "order"])
def test_a_table_of_users_or_of_what_they_own_is_stored_without_rows(key):
    assert stored_rows(model_joined_on(key)) == 0


@pytest.mark.parametrize("key", ["shop", "product"])
def test_a_table_of_things_that_many_share_is_stored_whole(key):
    assert stored_rows(model_joined_on(key)) == len(table_of(key))


def test_a_table_that_supplies_the_user_is_personal():
    owners = EVENTS.select("card", "user", note=pl.lit("gold")).unique()
    assert stored_rows(model_joined_on("card", EVENTS.drop("user"), owners, personal=False)) == 0


def test_the_config_overrules_the_data():
    assert stored_rows(model_joined_on("shop", personal=True)) == 0
    assert stored_rows(model_joined_on("household", personal=False)) == 40


@pytest.mark.parametrize(("key", "rows"), [("user", 0), ("card", 0), ("shop", 6)])
def test_a_model_that_never_settled_it_goes_by_the_tables_size(key, rows):
    saved = model_joined_on(key)
    config = saved.config.replace(parsing=jd.Parsing(join=[{"key": key, "name": "extra"}]))
    statistics = {"profile": {"num_users": 120}}
    assert stored_rows(dataclasses.replace(saved, config=config, statistics=statistics)) == rows


def test_scoring_asks_for_the_table_or_its_columns():
    saved = SavedModel.from_files(model_joined_on("user").files(), {})

    def notes(events):
        (shard,) = jd.Scorer(saved, backend=None).read_log(events, None, False).shards()
        return set(shard.fields["note"])

    with pytest.raises(jd.InputError, match=r"'note' in the table extra.*extra=FILE"):
        notes(EVENTS)
    assert notes({"events": EVENTS, "extra": table_of("user")}) == {"asthma"}
    assert notes(EVENTS.with_columns(note=pl.lit("own"))) == {"own"}
