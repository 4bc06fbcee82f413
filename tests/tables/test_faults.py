"""Real files that could be misread in silence."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.tables import Parsing
from jaxdomain.drafting import propose_schema
from jaxdomain.drafting.label_columns import propose_columns
from jaxdomain.errors import InputError
from jaxdomain.labels import read_examples, read_unlabelled
from jaxdomain.record import FIRST_DEFAULTS
from jaxdomain.tables import read_events

TIMES = [datetime(2023, 12, 1, 5, 7) + timedelta(hours=31 * row) for row in range(60)]
LOG = pl.DataFrame({"user": np.arange(60) % 6, "time": TIMES, "amount": np.arange(60) * 1.5, "shop": "a"})
TIME = pl.col("time")


def proposed(frame, tmp_path, **options):
    frame.write_csv(tmp_path / "log.csv")
    events = propose_schema(tmp_path / "log.csv", **options).events
    return events, read_events(events.path, events.to_schema(), events.to_parsing())


def test_the_time_is_the_one_that_changes_or_is_asked_for(tmp_path):
    began = TIME.min().over("user", pl.col("amount") > 40)
    assert proposed(LOG.select("user", "amount", began=began, read=TIME), tmp_path)[0].time == "read"
    with pytest.raises(InputError, match="several times: asked, answered"):
        proposed(LOG.select("user", "amount", asked=TIME, answered=TIME + timedelta(days=3)), tmp_path)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (dict(drawn=TIME, reported=TIME + timedelta(hours=9)), "several times: drawn, reported"),
        (dict(began=TIME.min().over("user")), "'began' .* hardly changes"),
        (dict(admit_time=TIME.min().over("user", pl.col("amount") > 40)), "'admit_time' .* hardly changes"),
        (dict(day_of_week=TIME.dt.weekday(), days_since_last=TIME.dt.day()), "No column .* looks like a time"),
        (dict(yr=TIME.dt.year() % 100, mo=TIME.dt.month(), day=TIME.dt.day()), r"--time yr\+mo\+day\."),
        (dict(year=pl.col("user") + 2010, day=pl.int_range(60) // 2), "start again with each 'year'"),
    ],
)
def test_a_doubtful_time_is_asked_about(columns, message, tmp_path):
    with pytest.raises(InputError, match=message):
        proposed(LOG.select("user", "amount", **columns), tmp_path)


@pytest.mark.parametrize("month", [TIME.dt.month(), TIME.dt.strftime("%b")])
def test_a_time_in_several_columns(month, tmp_path, rows_of):
    parts = dict(day=TIME.dt.day(), month=month, year=TIME.dt.year(), hour=TIME.dt.hour(), minute=TIME.dt.minute())
    events, log = proposed(LOG.select("user", "amount", **parts), tmp_path)
    assert events.time == "year+month+day+hour+minute" and sorted(row[1] for row in rows_of(log)) == TIMES


def test_rows_without_a_time_keep_their_order_or_come_first(tmp_path, rows_of):
    rows = rows_of(proposed(LOG.drop("time").reverse(), tmp_path, time="row-order")[1])
    assert [(time.second, amount) for _, time, amount in rows[:2]] == [(0, 81), (1, 72)]
    events, log = proposed(LOG.with_columns(pl.when(pl.col("amount") >= 9).then(TIME)), tmp_path)
    assert events.static_rows and rows_of(log)[:2] == [("0", TIMES[6], 0), ("0", TIMES[6], 9)]


@pytest.mark.parametrize("stray", [datetime(1985, 3, 1), datetime(2025, 1, 5)])
def test_a_stray_time_is_named_and_moves_no_cutoff(stray, schema, caplog):
    config = LabelsConfig(horizon="7d", rule={"target": "no_event", "every": "7d"})
    clean = read_examples(None, read_events(LOG, schema), config)
    assert not caplog.text
    log = read_events(pl.concat([LOG, LOG[0].with_columns(time=stray)]), schema)
    assert f"row 61 ({stray.date()})" in caplog.text
    assert read_examples(None, log, config).fingerprint() == clean.fingerprint()


def test_only_the_live_rows_of_a_folder_are_read(schema, tmp_path):
    pytest.importorskip("deltalake")
    LOG.write_delta(tmp_path / "delta")
    LOG[:7].write_delta(tmp_path / "delta", mode="overwrite")
    assert read_events(tmp_path / "delta", schema).num_events == 7
    for name in ("data/a.parquet", "data/_temporary/a.parquet"):
        LOG.write_parquet(tmp_path / "ice" / name, mkdir=True)
    assert read_events(f"{tmp_path}/ice/**/*.parquet", schema).num_events == 60
    LOG.write_parquet(tmp_path / "ice/metadata/v1.metadata.json", mkdir=True)
    for source, kind in (("ice/data", "Iceberg"), ("delta/**/*.parquet", "Delta")):
        with pytest.raises(InputError, match=f"{kind} table"):
            read_events(f"{tmp_path}/{source}", schema)


@pytest.mark.parametrize(
    ("one", "two"),
    [
        ("{}", "00{}"),
        ("{}", "{}.00"),
        ("AB-{}", "ab-{}"),
        ("{}", "'{}"),
        ("x{}", "b'x{}'"),
        ("100{}", "1 00{}"),
        ("0a1b2c3d-0000-4000-8000-00000000000{}", "0A1B2C3D00004000800000000000000{}"),
    ],
)
def test_files_that_spell_an_id_differently(one, two, schema, tmp_path):
    LOG[:30].with_columns(user=pl.format(one, "user")).write_parquet(tmp_path / "1.parquet")
    LOG[30:].with_columns(user=pl.format(two, "user")).write_csv(tmp_path / "2.csv")
    with pytest.raises(InputError, match=r"6 users.*id_spelling"):
        read_events(tmp_path, schema)
    log = read_events(tmp_path, schema, Parsing(id_spelling="loose"))
    assert read_unlabelled(pl.DataFrame({"user": [one.format(2), two.format(5)]}), log).users.tolist() == [2, 5]
    with pytest.raises(InputError, match=r"event id.*id_spelling"):
        read_events(LOG[:2].with_columns(tx=pl.Series([one.format(1), two.format(1)])), schema, Parsing(id="tx"))


def test_decimals_lose_their_zeros_but_for_a_stored_run(schema, rows_of):
    frame = LOG[1].with_columns(pl.col("user").cast(pl.Decimal(9, 3)), shop=pl.lit(50).cast(pl.Decimal(9, 3)))
    assert rows_of(read_events(frame, schema))[0][::3] == ("1", "50")
    assert rows_of(read_events(frame, schema, Parsing().under(FIRST_DEFAULTS)))[0][::3] == ("1.000", "50.000")


def test_the_label_tables_columns_are_found_or_asked_for(log, tmp_path):
    config = LabelsConfig(path=str(tmp_path / "labels.csv"))
    table = pl.DataFrame({"user": [1, 2], "as_of": date(2024, 1, 9), "left": [0, 1], "fold": ["train", "test"]})
    table.write_csv(config.path)
    found = propose_columns(config, log)
    assert (found.cutoff, found.label, found.split) == ("as_of", "left", "fold")
    table.rename({"as_of": "closed"}).write_csv(config.path)
    with pytest.raises(InputError, match="--cutoff"):
        propose_columns(config, log)


def test_a_compact_cutoff_and_an_odd_split_do_not_become_features(log, tmp_path):
    config = LabelsConfig(path=str(tmp_path / "labels.csv"))
    table = pl.DataFrame({"user": 1, "snapshot": 20240109, "label": [0, 1, 1], "part": ["train", "test", "spare"]})
    table.write_csv(config.path)
    found = propose_columns(config, log)
    assert (found.cutoff, found.split) == ("snapshot", "part")
    table.drop("snapshot").with_columns(month=pl.lit("2024-01")).write_csv(config.path)
    with pytest.raises(InputError, match="has dates in month"):
        propose_columns(config, log)


def test_odd_separators_endings_and_nested_keys(read_text, rows_of, schema):
    log = read_text('user::time::amount::shop\na::2024-01-02::1::"x::y"\n', "log.asc", separator="::")
    assert rows_of(log) == [("a", datetime(2024, 1, 2), 1, "x::y")]
    hive = read_text("user\x01time\x01amount\x01shop\na\x012024-01-02\x011\x01x\n", "000000_0", separator="\x01")
    assert rows_of(hive) == [("a", datetime(2024, 1, 2), 1, "x")]
    nested = LOG.select("user", "time", cart=pl.struct(sum=pl.struct("amount")))
    assert rows_of(read_events(nested, schema.replace(fields={"cart.sum.amount": "amount"})))[1][2] == 9
