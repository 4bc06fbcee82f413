"""Quotes, times, types and file names that could be misread, or refused for the wrong cause."""

import gzip
import io
from datetime import datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxdomain.errors import InputError
from jaxdomain.tables import read_events

HEADER = "user,time,amount,shop\n"


def with_shops(shops, separator=","):
    rows = [f"u{row},2024-01-02,{row},{shop}\n" for row, shop in enumerate(shops)]
    return (HEADER + "".join(rows)).replace(",", separator)


def with_times(*times):
    return HEADER + "".join(f'a,"{time}",1,x\n' for time in times)


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("between", [0, 1, 300])
def test_stray_quotes_swallow_no_rows(between, separator, read_text, rows_of):
    shops = ["plain", '"Nails', *["plain"] * between, 'Pipes 12"', "plain"]
    with pytest.raises(InputError, match=rf"row 3 has a quote that would join {between + 2} lines.*events\.quotes"):
        read_text(with_shops(shops, separator))
    rows = rows_of(read_text(with_shops(shops, separator), quotes="none"))
    assert {amount: shop for _, _, amount, shop in rows} == dict(enumerate(shops))
    assert read_text(with_shops(shops, separator), quotes="doubled").num_events == 3


def test_a_cell_of_several_lines_with_commas_is_one_cell(read_text, rows_of):
    address = "Shop\n12 High St, Floor 2, Leeds, UK\nopen 9, 10, 11, 12"
    assert rows_of(read_text(with_shops([f'"{address}"'])))[0][3] == address


@pytest.mark.parametrize("shop", ['say "hi"', '12"', '{"a":1,"b":"c\\d"}', 'two\n"lines"'])
def test_quotes_may_be_escaped_with_a_backslash(shop, read_text, rows_of):
    cell = '"' + shop.replace("\\", "\\\\").replace('"', '\\"') + '"'
    assert [row[3] for row in rows_of(read_text(with_shops([cell, cell])))] == [shop, shop]
    late = with_shops(["plain"] * 300 + [cell])
    with pytest.raises(InputError, match=r"row 302 .*backslash.*events\.quotes"):
        read_text(late)
    assert shop in [row[3] for row in rows_of(read_text(late, quotes="backslash"))]


def test_a_backslash_that_ends_a_cell_escapes_nothing(read_text, rows_of):
    assert [row[3] for row in rows_of(read_text(with_shops(['"C:\\"', '"D:\\"'])))] == ["C:\\", "D:\\"]


@pytest.mark.parametrize(
    ("time", "keys"),
    [
        ("Jul 16, 2023 05:28:17 AM PDT", {}),
        ("2023-07-16 14:28:17 CEST", {}),
        ("16/07/2023 21:28:17 (JST)", {}),
        ("2023-07-16 13:28:17 Europe/London", {}),
        ("2023-07-16 07:28:17 -0500 CDT", {}),
        ("Sun Jul 16 08:28:17 EDT 2023", {}),
        ("Sun Jul 16 14:28:17 +0200 2023", {}),
        ("Sun Jul 16 12:28:17 2023", {}),
        ("Sun Jul 16 2023 05:28:17 GMT-0700 (Pacific Daylight Time)", {}),
        ("12:28:17 16/07/2023", {}),
        ("2023-07-16 05:28:17 PT", {"time_zone": "America/Los_Angeles"}),
        ("2023-07-16 20:28:17 PST", {"time_zone": "Asia/Manila"}),
        ("16|07|2023 05:28:17 PDT", {"time_format": "%d|%m|%Y %H:%M:%S %Z"}),
        ("16|07|2023 12:28:17 PDT", {"time_format": "%d|%m|%Y %H:%M:%S %-Z"}),
    ],
)
def test_named_zones_and_other_orders_of_a_time(time, keys, read_text, rows_of):
    assert rows_of(read_text(with_times(time), **keys))[0][1] == datetime(2023, 7, 16, 12, 28, 17)


@pytest.mark.parametrize("keys", [{}, {"time_format": "%Y-%m-%d %H:%M %Z"}])
@pytest.mark.parametrize(
    ("time", "zone"),
    [("06:00 CST", "America/Chicago"), ("20:00 CST", "Asia/Shanghai"), ("17:30 IST", "Asia/Kolkata")],
)
def test_a_zone_with_several_meanings_is_asked_about(time, zone, keys, read_text, rows_of):
    content = with_times(f"2023-01-16 {time}")
    for wrong in ({}, {"time_zone": "Europe/Paris"}):
        with pytest.raises(InputError, match=r"names a zone.*events\.time_zone"):
            read_text(content, **keys, **wrong)
    assert rows_of(read_text(content, time_zone=zone, **keys))[0][1] == datetime(2023, 1, 16, 12)


def test_an_hour_does_not_pass_for_a_year(read_text):
    with pytest.raises(InputError, match="is not a time"):
        read_text(with_times("Jan 29 10:20:30"))


@pytest.mark.parametrize(
    ("times", "pattern", "last"),
    [
        (["201101", "201102"], "%Y%m", "2011-02-01"),
        (["202311", "202402"], "%Y%m", "2024-02-01"),
        (["12019", "112019"], "%m%Y", "2019-11-01"),
        (["20121", "20123"], "%Y%q", "2012-07-01"),
        (["201209", "201220"], "%G%V", "2012-05-14"),
        (["2012001", "2012032"], "%Y%j", "2012-02-01"),
    ],
)
def test_a_month_or_the_like_is_not_taken_for_a_day(times, pattern, last, read_text, rows_of):
    with pytest.raises(InputError, match=rf"events\.time_format.*{pattern} \("):
        read_text(with_times(*times))
    assert rows_of(read_text(with_times(*times), time_format=pattern))[-1][1] == datetime.fromisoformat(last)


def test_compact_days_of_2020_are_still_days(read_text, rows_of):
    assert rows_of(read_text(with_times("200105", "200228", "201231")))[-1][1] == datetime(2020, 12, 31)


@pytest.mark.parametrize(
    ("writer", "name"),
    [
        ("write_csv", "log.xls"),
        ("write_csv", "log.json"),
        ("write_excel", "log.xls"),
        ("write_excel", "log.csv"),
        ("write_parquet", "log.csv"),
        ("write_ndjson", "log.txt"),
    ],
)
def test_a_misnamed_file_is_read_as_what_it_is(writer, name, read_text):
    content = with_shops(["a", "b"])
    file = io.BytesIO()
    getattr(pl.read_csv(content.encode()), writer)(file)
    assert read_text(file.getvalue(), name).fingerprint() == read_text(content).fingerprint()


def test_other_misnamed_files_are_read_or_told_for_what_they_are(read_text):
    content = with_shops(["a", "b"])
    assert read_text(gzip.compress(content.encode()), "log.csv").num_events == 2
    assert read_text(content, "log.csv.gz").num_events == 2
    with pytest.raises(InputError, match=r"events\.encoding"):
        read_text(content.encode("utf-16"), "log.xls")
    with pytest.raises(InputError, match="holds HTML"):
        read_text("<html><table><tr><td>user</td></tr></table></html>", "log.xls")


def test_extension_types_are_read_or_left_out(schema, tmp_path, propose):
    months = pd.period_range("2024-01", periods=4, freq="M")
    frame = pd.DataFrame({"user": [1, 1, 2, 2], "time": months.to_timestamp(), "month": months})
    table = pa.Table.from_pandas(frame.assign(band=pd.interval_range(0, 4)))
    table = table.append_column("online", pa.ExtensionArray.from_storage(pa.bool8(), pa.array([1, 0, 0, 1], pa.int8())))
    pq.write_table(table, tmp_path / "log.parquet")
    proposal = propose(tmp_path / "log.parquet")
    assert list(proposal.fields) == ["online"]
    assert "pandas.period" in proposal.left_out["month"] and "pandas.interval" in proposal.left_out["band"]
    with pytest.raises(InputError, match=r"'month'.*pandas\.period.*to_timestamp"):
        read_events(tmp_path / "log.parquet", schema.replace(time="month", fields={"online": "category"}))
