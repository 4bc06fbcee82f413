"""Fixtures for the tests of ingest, tables, labels and drafting."""

import datetime

import polars as pl
import pytest

from jaxdomain.config.tables import Parsing
from jaxdomain.drafting import Hints
from jaxdomain.drafting.several_tables import open_tables, propose_tables
from jaxdomain.schema import Schema
from jaxdomain.tables import read_events


@pytest.fixture
def schema():
    return Schema(user="user", time="time", fields={"amount": "amount", "shop": "text"})


@pytest.fixture
def rows_of():
    """A log as (user, time, *fields) tuples."""

    def rows(log):
        return [
            (log.users[int(shard.first_user + owner)], time, *fields)
            for shard in log.shards()
            for owner, time, fields in zip(
                shard.owners, shard.times.astype("M8[us]").tolist(), shard.fields.rows(), strict=True
            )
        ]

    return rows


@pytest.fixture
def read_text(tmp_path, schema):
    def read(content, name="log.csv", shard_events=1000, **keys):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_events(tmp_path / name, schema, Parsing(**keys), shard_events=shard_events)

    return read


@pytest.fixture
def propose(tmp_path):
    """What `init` proposes for one table: a path, or a frame that is written as CSV first."""

    def propose(events, label_columns=(), **keys):
        if isinstance(events, pl.DataFrame):
            events.write_csv(tmp_path / "log.csv")
            events = tmp_path / "log.csv"
        hints = Hints(**keys)
        (proposal,) = propose_tables(open_tables([str(events)], hints), hints, label_columns).values()
        return proposal

    return propose


@pytest.fixture
def read_proposed():
    def read(proposal):
        schema = Schema(user=proposal.user, time=proposal.time, fields=proposal.fields)
        return read_events(proposal.path, schema, proposal.parsing)

    return read


@pytest.fixture
def log(schema):
    """Users 0 to 19, who each spend their own number on the first 30 days of 2024."""
    rows = [(user, datetime.date(2024, 1, day), user, "ab"[day % 2]) for user in range(20) for day in range(1, 31)]
    return read_events(pl.DataFrame(rows, schema=["user", "time", "amount", "shop"], orient="row"), schema)
