"""Logs whose every row can be read, and which would be wrong as a whole."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from jaxdomain.config.tables import Join, Parsing
from jaxdomain.errors import InputError
from jaxdomain.tables import read_events

HEADER = "user,time,amount,shop\n"
TIMES = [datetime(2024, 1, 1) + timedelta(hours=row) for row in range(6000)]
LOG = pl.DataFrame({"user": np.arange(6000) % 20, "time": TIMES, "amount": np.arange(6000) / 10, "shop": "a"})


def write(folder, files):
    for name, frame in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (frame.write_parquet if name.endswith("parquet") else frame.write_csv)(folder / name)


@pytest.mark.parametrize(
    "files",
    [
        {"log.csv": LOG[:2], "log.parquet": LOG[:2]},
        {"log.csv": LOG, "log (1).csv": LOG.reverse()},
        {"log.csv": LOG, "old/export.parquet": LOG[:500].cast({"amount": pl.Float32})},
        {"1.csv": LOG[:3000], "2.csv": LOG[3000:], "all.csv": LOG},
        {"january.csv": LOG[:3024], "february.csv": LOG[3000:]},
    ],
    ids=["format", "name", "backup", "total", "overlap"],
)
def test_files_that_repeat_each_other_are_refused(files, schema, tmp_path):
    write(tmp_path, files)
    with pytest.raises(InputError, match=r"hold the same rows.*events\.keep_copies"):
        read_events(tmp_path, schema)
    assert read_events(tmp_path, schema, Parsing(keep_copies=True)).num_events == sum(map(len, files.values()))


def test_parts_that_share_common_rows_are_no_copies(schema, tmp_path):
    days = np.random.default_rng(0).integers(0, 10, 6000)
    log = LOG.with_columns(time=pl.Series(TIMES[::24]).gather(days), amount=1.0)
    write(tmp_path, {"part.csv": log[:3000], "part.parquet": log[3000:]})
    assert read_events(tmp_path, schema).num_events == 6000


@pytest.mark.parametrize("name", ["2023.csv.zip", "2023.orc", "2024.csv.1", "000001_0"])
def test_a_file_that_may_hold_rows_is_not_passed_over(name, schema, tmp_path):
    write(tmp_path, {"2024.csv": LOG[:9], "2024.zip": LOG[:9], "README": LOG[:1]})
    assert read_events(tmp_path, schema).num_events == 9
    write(tmp_path, {name: LOG[9:20]})
    with pytest.raises(InputError, match=f"{name}, whose rows would be left out"):
        read_events(tmp_path, schema)
    assert read_events(f"{tmp_path}/*.csv", schema).num_events == 9


@pytest.mark.parametrize("credit", ["+9.00", "+ £9.00", "£+9.00", "9.00+"])
def test_a_plus_among_unsigned_amounts_is_asked_about(credit, read_text, rows_of, schema, tmp_path):
    content = HEADER + f"a,2024-01-02,1.50,x\na,2024-01-03,{credit},x\n"
    assert [row[2] for row in rows_of(read_text(content, plus_sign="negative"))] == [1.5, -9]
    assert [row[2] for row in rows_of(read_text(content, plus_sign="positive"))] == [1.5, 9]
    with pytest.raises(InputError, match=r"row 3, column 'amount'.*events\.plus_sign"):
        read_events(tmp_path / "log.csv", schema, shard_events=1)
    signed = content + "a,2024-01-04,-2,x\n"
    assert [row[2] for row in rows_of(read_text(signed))] == [1.5, 9, -2]
    with pytest.raises(InputError, match="others have a minus"):
        read_text(signed, plus_sign="negative")


def test_an_exponent_has_no_plus_sign(read_text):
    assert read_text(HEADER + "a,2024-01-02,1.5,x\na,2024-01-03,1e+03,x\n").num_events == 2


@pytest.mark.parametrize("word", ["NULL", "None", "<NA>", "\\N", "N/A", "undefined", "Guest"])
def test_a_word_for_no_id_is_no_user(word, read_text):
    content = HEADER + f"Nan,2024-01-02,1,x\n{word},2024-01-02,1,x\n"
    with pytest.raises(InputError, match=r"row 3, column 'user'.*names no user.*events\.literal_ids"):
        read_text(content)
    assert read_text(content, skip_unreadable=True).users.to_list() == ["Nan"]
    assert word in read_text(content, literal_ids=[word]).users


@pytest.mark.parametrize(("guest", "first", "is_nobody"), [(0, 100, True), (-1, 0, True), (0, 1, False)])
def test_a_number_for_no_id_is_no_user_unless_the_others_follow_it(guest, first, is_nobody, read_text):
    content = HEADER + "".join(f"{user},2024-01-02,1,x\n" for user in [*range(first, first + 12), *[guest] * 5])
    assert len(read_text(content, skip_unreadable=True).users) == 13 - is_nobody
    assert len(read_text(content, literal_ids=[str(guest)]).users) == 13
    if is_nobody:
        with pytest.raises(InputError, match=r"row 14, column 'user'.*names no user.*events\.literal_ids"):
            read_text(content)


def test_a_credit_has_a_plus_sign_and_a_debit_a_minus(read_text, rows_of):
    def amounts(*cells, **keys):
        log = read_text(HEADER + "".join(f'a,2024-01-02,"{cell}",x\n' for cell in cells), **keys)
        return [amount for _, _, amount, _ in rows_of(log)]

    assert amounts("1,200.50 CR", "$4.10DR", "3.00 Dr", "7 IDR") == [1200.5, -4.1, -3, 7]
    assert amounts("20.00 CR", "4.10", plus_sign="negative") == [-20, 4.1]
    with pytest.raises(InputError, match=r"events\.plus_sign"):
        amounts("20.00 CR", "4.10")


def test_two_spellings_of_an_id_in_one_file_are_asked_about(read_text):
    content = HEADER + "0042,2024-01-02,1,x\n42,2024-01-03,1,x\n"
    with pytest.raises(InputError, match=r"'0042' and '42'.*events\.id_spelling"):
        read_text(content)
    assert [len(read_text(content, id_spelling=key).users) for key in ("loose", "exact")] == [1, 2]


@pytest.mark.parametrize(
    "stray", [datetime(1, 1, 1), datetime(1970, 1, 1), datetime(2204, 1, 5), datetime(9999, 12, 31)]
)
def test_a_time_at_which_nothing_can_have_happened_is_unreadable(stray, schema):
    log = pl.concat([LOG[:600], LOG[:900].with_columns(time=stray)])
    with pytest.raises(InputError, match=r"row 601, column 'time'.*years from the rest.*skip_unreadable"):
        read_events(log, schema)
    skipped = read_events(log, schema, Parsing(skip_unreadable=True))
    assert skipped.fingerprint() == read_events(LOG[:600], schema).fingerprint()


def test_seconds_since_1970_need_more_than_32_bits(schema):
    with pytest.raises(InputError, match="float32 has rounded"):
        read_events(LOG.with_columns(pl.col("time").dt.epoch("s").cast(pl.Float32)), schema)
    hours = LOG.with_columns(time=pl.col("amount").cast(pl.Float32))
    assert read_events(hours, schema, Parsing(time_format="epoch-hours")).num_events == 6000


def test_a_joined_table_that_lacks_a_column_is_named(schema):
    schema = schema.replace(fields={"aisle": "category"})
    parsing = Parsing(join=[Join(key="shop", name="shops")])
    shops = pl.DataFrame({"shop": ["a"], "aisle": ["fruit"]})
    trained = read_events({"events": LOG, "shops": shops}, schema, parsing)
    lacking = {"events": LOG, "shops": shops.drop("aisle")}
    with pytest.raises(InputError, match="The table shops lacks 'aisle'"):
        read_events(lacking, schema, parsing, dimensions=trained.dimensions)
    with pytest.raises(InputError, match=r"'aisle' is not in.*joined table shops lacks it too"):
        read_events(lacking, schema, parsing)
