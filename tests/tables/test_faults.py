"""Real files that could be misread in silence."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.tables import Parsing
from jaxdomain.errors import InputError
from jaxdomain.labels import read_examples, read_unlabelled
from jaxdomain.tables import read_events

TIMES = [datetime(2023, 12, 1, 5, 7) + timedelta(hours=31 * row) for row in range(60)]
LOG = pl.DataFrame({"user": np.arange(60) % 6, "time": TIMES, "amount": np.arange(60) * 1.5, "shop": "a"})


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
    assert rows_of(read_events(frame, schema, Parsing.from_json("{}")))[0][::3] == ("1.000", "50.000")


def test_odd_separators_endings_and_nested_keys(read_text, rows_of, schema):
    log = read_text('user::time::amount::shop\na::2024-01-02::1::"x::y"\n', "log.asc", separator="::")
    assert rows_of(log) == [("a", datetime(2024, 1, 2), 1, "x::y")]
    hive = read_text("user\x01time\x01amount\x01shop\na\x012024-01-02\x011\x01x\n", "000000_0", separator="\x01")
    assert rows_of(hive) == [("a", datetime(2024, 1, 2), 1, "x")]
    nested = LOG.select("user", "time", cart=pl.struct(sum=pl.struct("amount")))
    assert rows_of(read_events(nested, schema.replace(fields={"cart.sum.amount": "amount"})))[1][2] == 9
