import numpy as np
import polars as pl
import pytest

from jaxdomain.config.tables import Parsing
from jaxdomain.errors import InputError

ROWS = 1200


@pytest.fixture
def purchases():
    rng = np.random.default_rng(0)
    basket, kind = np.arange(ROWS) // 3, rng.integers(0, 8, ROWS)
    customer = rng.integers(100, 140, ROWS)[basket]
    time = pl.Series(np.datetime64("2024-01-01", "us") + rng.integers(0, 90 * 24, ROWS)[basket].astype("m8[h]"))
    paid = rng.lognormal(3, 1, ROWS).round(2)
    return pl.DataFrame(
        {
            "line": np.arange(ROWS),
            "InvoiceNo": 500_000 + basket,
            "born": [f"{1950 + each - 100}-01-01" for each in customer],
            "CustomerID": customer,
            "email": [f"c{each}@example.org" for each in customer],
            "bought": time,
            "week": time.dt.week(),
            "store": rng.integers(1, 60, ROWS)[basket],
            "kind_code": [f"K{each}" for each in kind],
            "kind": [f"kind number {each}" for each in kind],
            "note": [f"item {each} of many" for each in rng.integers(0, 900, ROWS)],
            "qty": rng.integers(1, 6, ROWS),
            "paid": paid,
            "billed": paid,
            "currency": "EUR",
            "spare": pl.Series([None] * ROWS, dtype=pl.String),
        }
    )


@pytest.mark.parametrize("name", ["log.parquet", "log.csv"])
def test_a_shop_log(name, purchases, tmp_path, propose, read_proposed):
    path = tmp_path / name
    if name.endswith("csv"):
        purchases.write_csv(path, separator=";", decimal_comma=True, datetime_format="%d/%m/%Y %H:%M")
    else:
        purchases.write_parquet(path)
    proposal = propose(path)
    assert (proposal.user, proposal.time) == ("CustomerID", "bought")
    types = {name: field.type for name, field in proposal.fields.items()}
    assert types == {"store": "category", "kind": "category", "note": "text", "qty": "number", "paid": "amount"}
    assert sorted([*proposal.reasons, *proposal.left_out]) == sorted(purchases.columns)
    causes = {"line": "row id", "InvoiceNo": "basket", "email": "the user", "week": "the time", "billed": "'paid'"}
    assert all(cause in proposal.left_out[name] for name, cause in causes.items())
    if name.endswith("csv"):
        assert (proposal.parsing.separator, proposal.parsing.decimal, proposal.parsing.time_format) == (
            ";",
            ",",
            "day-first",
        )
    assert read_proposed(proposal).num_events == ROWS


def test_a_value_is_per_the_category_that_sets_its_scale(tmp_path, propose):
    rng = np.random.default_rng(0)
    test = rng.integers(0, 4, ROWS)
    columns = {"who": np.arange(ROWS) // 40, "ts": 1_700_000_000 + rng.integers(0, 10**7, ROWS)}
    columns |= {"ward": rng.choice(["A", "B"], ROWS), "test": np.array(list("wxyz"))[test]}
    columns |= {"result": 10.0**test * rng.lognormal(0, 0.2, ROWS), "noise": rng.random(ROWS)}
    pl.DataFrame(columns).with_columns(tags=[1]).write_ndjson(tmp_path / "log.jsonl")
    proposal = propose(tmp_path / "log.jsonl")
    assert (proposal.user, proposal.time, proposal.parsing.time_format) == ("who", "ts", "epoch-seconds")
    assert (proposal.fields["result"].per, proposal.fields["noise"].per) == ("test", None)


def test_the_user_is_not_guessed_without_a_sign(purchases, tmp_path, propose, read_proposed):
    path = tmp_path / "log.csv"
    purchases.select("bought", "paid", "kind", holder="CustomerID").write_csv(path)
    with pytest.raises(InputError, match=r"no user column.*--user.*constant_user"):
        propose(path)
    assert propose(path, ["kind", "holder", "label"]).user == propose(path, user="Holder").user == "holder"
    proposal = propose(path, parsing=Parsing(constant_user="me"))
    assert read_proposed(proposal).users.to_list() == ["me"]


@pytest.mark.parametrize("name", ["log.parquet", "log.csv", "log.xlsx"])
def test_a_date_and_its_time_of_day_are_joined_or_pointed_out(name, purchases, tmp_path, propose, read_proposed):
    path, bought = tmp_path / name, pl.col("bought").dt

    def with_columns(**columns):
        frame = purchases.select("CustomerID", "paid", Date=bought.date(), **columns)
        {".parquet": frame.write_parquet, ".csv": frame.write_csv, ".xlsx": frame.write_excel}[path.suffix](path)
        return propose(path)

    proposal = with_columns(Time=bought.time())
    assert (proposal.time, proposal.parsing.time_of_day, list(proposal.fields)) == ("Date", "Time", ["paid"])
    log = read_proposed(proposal)
    assert log.end == purchases["bought"].dt.epoch("us").max()

    assert propose(path, parsing=Parsing(time_of_day="")).parsing.time_of_day is None

    unsure = with_columns(talk_time=bought.time())
    assert unsure.parsing.time_of_day is None and "set events.time_of_day" in unsure.left_out["talk_time"]
    assert propose(path, parsing=Parsing(time_of_day="talk_time")).parsing.time_of_day == "talk_time"


def test_a_duration_is_a_number_of_seconds(purchases, tmp_path, propose, read_proposed):
    purchases.select("CustomerID", "bought", duration=pl.duration(minutes="qty")).write_parquet(tmp_path / "log.pq")
    proposal = propose(tmp_path / "log.pq")
    (shard,) = read_proposed(proposal).shards()
    assert set(shard.fields["duration"]) == {60, 120, 180, 240, 300}


def test_a_column_of_raw_bytes_is_left_out(purchases, tmp_path, propose):
    purchases.with_columns(digest=b"\xff\x00").write_parquet(tmp_path / "log.parquet")
    assert "not UTF-8 text" in propose(tmp_path / "log.parquet").left_out["digest"]


def test_a_catalogues_codes_stay_beside_their_descriptions_unless_there_are_labels(propose):
    rng = np.random.default_rng(0)
    items = rng.integers(80, size=2000)
    days = np.datetime64("2024-01-01") + rng.integers(300, size=2000)
    log = pl.DataFrame({"user": rng.integers(100, size=2000), "time": days, "item": [f"i{item}" for item in items]})
    log = log.with_columns(title=pl.Series([f"the song number {item}" for item in items]), liked=items % 3 == 0)
    assert {"item", "title"} <= propose(log, user="user").fields.keys()
    assert propose(log, user="user", event_label="liked").left_out["item"] == "says the same as 'title'"


def test_the_long_description_of_a_large_catalogue_is_text(propose):
    rng = np.random.default_rng(0)
    items = rng.permutation(np.repeat(np.arange(1100), 4))
    days = np.datetime64("2024-01-01") + rng.integers(300, size=len(items))
    log = pl.DataFrame({"user": rng.integers(100, size=len(items)), "time": days})
    log = log.with_columns(title=pl.Series([f"the song number {item}" for item in items]))
    assert propose(log, user="user").fields["title"].type == "category"
    fields = propose(log.with_columns(item=pl.Series([f"i{item}" for item in items])), user="user").fields
    assert (fields["item"].type, fields["title"].type) == ("category", "text")
