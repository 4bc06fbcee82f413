import csv
import gzip
import io
import random
from datetime import datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdomain.errors import InputError
from jaxdomain.ingest.numbers import parse_numbers
from jaxdomain.ingest.values import FEW_ROWS, as_text, from_objects
from jaxdomain.tables import read_events

HEADER = "user,time,amount,shop\n"
SKIP = {"skip_unreadable": True}
EPOCH = datetime(1970, 1, 1)

TIMES = [
    datetime.isoformat,
    lambda time: f"{time + timedelta(minutes=330):%Y-%m-%dT%H:%M:%S.000}+05:30",
    lambda time: f"{time - timedelta(hours=8):%a, %d %b %Y %H:%M:%S} -0800",
    lambda time: str(int((time - EPOCH).total_seconds())),
    lambda time: str(int((time - EPOCH).total_seconds()) * 1000),
    lambda time: f"{time.month}/{time.day}/{time.year} {time:%I:%M %p}",
    *(
        lambda time, pattern=pattern: time.strftime(pattern)
        for pattern in (
            "%Y/%m/%d %H:%M",
            "%d/%m/%Y %H:%M:%S",
            "%d.%m.%y %H:%M",
            "%m/%d/%y %H:%M",
            "%d-%b-%y %H:%M",
            "%B %d, %Y %H:%M",
            "%Y%m%d%H%M%S",
            "%Y%m%dT%H%M%SZ",
            "%y%m%d %H:%M",
            "%d%b%Y:%H:%M:%S",
        )
    ),
]
SWAP = str.maketrans(".,", ",.")
AMOUNTS = [
    "{:.2f}".format,
    "{:+,.2f}".format,
    "{:e}".format,
    "£{:,.2f}".format,
    lambda value: f"{value:,.2f} €".translate(SWAP),
    lambda value: f"{value:,.2f}".replace(",", "\u00a0").replace(".", ",").replace("-", "\u2212"),
    lambda value: f"CHF {value:,.2f}".replace(",", "'"),
    lambda value: f"(${-value:,.2f})" if value < 0 else f"${value:,.2f}",
    lambda value: f"{abs(value):.2f}{'-' * (value < 0)}".translate(SWAP),
]
SHOPS = ["café", 'the "best" one', "a, b; c|d", "two\nlines", "NA", "=1+1", '12" pizza', None]


@pytest.mark.parametrize("seed", range(32))
def test_a_random_log_reads_back_equal_in_any_spelling(seed, read_text, rows_of):
    rng = random.Random(seed)
    shops = rng.choice([SHOPS, SHOPS[:3], SHOPS[:1]])
    rows = [
        (f"00{rng.randrange(4)}", datetime(2023, 11, 1) + timedelta(minutes=rng.randrange(200_000)), amount, shop)
        for amount, shop in ((rng.randrange(-300_000, 300_000) / 100, rng.choice(shops)) for _ in range(30))
    ]
    spell_time, spell_amount = TIMES[seed % len(TIMES)], AMOUNTS[seed % len(AMOUNTS)]
    lines = [[user, spell_time(time), spell_amount(amount), shop] for user, time, amount, shop in rows]
    lines.insert(rng.randrange(30), rng.choice([[], [""] * 4]))
    title = rng.choice([[], [["Report"], []], [["Account", "12"], ["user", "", "", ""]]])
    header = rng.choice([["user", "time", "amount", "shop"], [" User", "TIME ", "Amount", "shop"]])
    file = io.StringIO(rng.choice(["", "\ufeff"]))
    file.seek(0, io.SEEK_END)
    dialect = {"delimiter": rng.choice(",;\t|"), "lineterminator": rng.choice(["\n", "\r\n"])}
    csv.writer(file, quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), **dialect).writerows(
        [*title, header, *lines]
    )
    content = file.getvalue().encode()
    content, name = (gzip.compress(content), "log.csv.gz") if seed % 5 == 0 else (content, "log.csv")
    log = read_text(content, name, shard_events=rng.choice([20, 1000]))
    assert rows_of(log) == sorted(rows, key=lambda row: row[:2])


@pytest.mark.parametrize(
    ("times", "first"),
    [
        (["03/01/17", "24/01/17"], "2017-01-03"),
        (["01/03/2017", "01/24/2017"], "2017-01-03"),
        (["930101", "981231"], "1993-01-01"),
        (["50102", "50131"], "2005-01-02"),
        (["20170103"], "2017-01-03"),
        (["03012017", "24012017"], "2017-01-03"),
        (["98-01-03", "99-01-04"], "1998-01-03"),
        (["3rd Jan 2017"], "2017-01-03"),
        (["01/01/2017"], "2017-01-01"),
    ],
)
def test_dates_that_can_be_told(times, first, read_text, rows_of):
    log = read_text(HEADER + "".join(f"a,{time},1,x\n" for time in times))
    assert rows_of(log)[0][1] == datetime.fromisoformat(first)


def test_what_was_settled_is_kept_only_if_it_was_proved(read_text):
    parsing = read_text(HEADER + 'a,13/01/2024,"1,5",x\n').parsing
    assert (parsing.time_format, parsing.decimal) == ("day-first", ",")
    parsing = read_text(HEADER + "a,01/01/2024,15,x\n").parsing
    assert (parsing.time_format, parsing.decimal) == (None, None)


@pytest.mark.parametrize(
    ("body", "message", "keys", "row"),
    [
        (
            "a,03/02/2024,1,x",
            r"row 2, column 'time': '03/02/2024' is ambiguous.*time_format",
            {"time_format": "%m/%d/%Y"},
            ("2024-03-02", 1, "x"),
        ),
        (
            "a,24-01-02,1,x\na,24-01-28,1,x",
            "ambiguous.*year-first",
            {"time_format": "year-first"},
            ("2024-01-02", 1, "x"),
        ),
        ("a,45322,1,x", "unknown unit", {"time_format": "excel"}, ("2024-01-31", 1, "x")),
        ('a,2024-01-02,"1,234",x', r"'1,234' may have.*events\.decimal", {"decimal": "."}, ("2024-01-02", 1234, "x")),
        (
            "a,Pending,1,x\na,2024-01-02,2,x",
            "row 2, column 'time': 'Pending' is not a time",
            SKIP,
            ("2024-01-02", 2, "x"),
        ),
        ("a,13/01/24,1,x\na,14/01/24,1,x\na,31/02/24,1,x", "row 4.*not a time", SKIP, ("2024-01-13", 1, "x")),
        ("a,2024-01-02,1,x\n\nTotal,1", "row 4 has 2 cells, not 4", SKIP, ("2024-01-02", 1, "x")),
        ("a,2024-01-02,1,x\na,2024-01-03,1,5,", "row 3 has 5 cells", SKIP, ("2024-01-02", 1, "x")),
        ('a,2024-01-01,1,"x\na,2024-01-02,2,x', "row 2 has a quote", SKIP, ("2024-01-02", 2, "x")),
        ("a,2024-01-01,1.2.3,x\na,2024-01-02,n/a,x", "'1.2.3' is not a finite number", SKIP, ("2024-01-02", None, "x")),
        ("a,2024-01-02,1,x\n,,,y", "gives no time", {"join_continued_rows": True}, ("2024-01-02", 1, "x y")),
        ("a,2024-01-02,1,x\n,,", None, {}, ("2024-01-02", 1, "x")),
        ("a,2024-01-02,1,x,\na,2024-01-03,1,x,", None, {}, ("2024-01-02", 1, "x")),
        ('a, 2024-01-02 , 1 , "x, y" ', None, {}, ("2024-01-02", 1, "x, y")),
    ],
)
def test_doubtful_rows_stop_until_a_key_settles_them(body, message, keys, row, read_text, rows_of, caplog):
    if message:
        with pytest.raises(InputError, match=rf"log\.csv.*{message}"):
            read_text(HEADER + body)
    assert rows_of(read_text(HEADER + body, **keys))[0] == ("a", datetime.fromisoformat(row[0]), *row[1:])
    assert ("Skipped 1 unreadable row" in caplog.text) == ("skip_unreadable" in keys)


def test_a_late_row_settles_the_whole_table_and_keeps_its_number(read_text, rows_of, schema, tmp_path):
    early = HEADER + 'a,01/02/2024,"1,234","x\ny"\n' * 10
    (tmp_path / "early.csv").write_text(early)
    (tmp_path / "late.csv").write_text(HEADER.replace(",", ";") + "a;01/13/2024;1,23;x\n")
    assert rows_of(read_events(tmp_path, schema))[0] == ("a", datetime(2024, 1, 2), 1.234, "x\ny")
    with pytest.raises(InputError, match="row 23, column 'amount'"):
        read_text(early + 'a,01/13/2024,"1,23",x\na,01/13/2024,x,x\n', shard_events=4)


@pytest.mark.parametrize("encoding", ["cp1250", "utf-16"])
def test_an_encoding_is_never_guessed(encoding, read_text, rows_of):
    content = (HEADER + "a,2024-01-02,1,částka\n").encode(encoding)
    with pytest.raises(InputError, match=r"not utf-8.*events\.encoding"):
        read_text(content)
    assert rows_of(read_text(content, encoding=encoding))[0][3] == "částka"


@pytest.mark.parametrize("encoding", ["utf-8", "UTF-8", "utf8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_is_no_part_of_the_first_id(encoding, read_text):
    content, columns = "\ufeffa,2024-01-02,1,x\n".encode(encoding), HEADER.strip().split(",")
    assert read_text(content, columns=columns, encoding=encoding).users.to_list() == ["a"]


def test_garbled_names_point_to_the_encoding(read_text):
    with pytest.raises(InputError, match=r"garbled, check events\.encoding"):
        read_text((HEADER + "a,2024-01-02,1,x\n").encode("utf-16-le"))


def test_a_file_without_a_header_or_a_user(read_text, rows_of):
    content, columns = "07 Nov 2013;+5,00;x\n", ["time", "amount", "shop"]
    with pytest.raises(InputError, match=r"no header.*3 columns in events\.columns"):
        read_text(content)
    with pytest.raises(InputError, match=r"'user' is not in.*constant_user"):
        read_text(content, columns=columns)
    assert rows_of(read_text(content, columns=columns, constant_user="me")) == [("me", datetime(2013, 11, 7), 5, "x")]
    assert read_text(content, "007.csv", columns=columns, user_from_file_name=True).users.to_list() == ["007"]


def test_a_clean_file_reads_under_the_parsing_of_another(read_text):
    content = HEADER + "a,2024-01-02,1,x\n"
    stored = {"separator": ";", "time_format": "%d/%m/%y", "constant_user": "me"}
    assert read_text(content, **stored).fingerprint() == read_text(content).fingerprint()


def test_json_lines_may_omit_keys_and_hold_nan(read_text, rows_of):
    content = (
        '{"user": 1, "time": "2024-01-02", "amount": NaN}\n\n'
        '{"user": "b", "time": "2024-01-02", "shop": 7, "amount": 2, "tags": [1]}\n'
    )
    expected = [("1", datetime(2024, 1, 2), None, None), ("b", datetime(2024, 1, 2), 2, "7")]
    assert rows_of(read_text(content, "log.jsonl")) == expected
    with pytest.raises(InputError, match="row 4 is not a JSON object"):
        read_text(content + '{"user": ', "log.jsonl")


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet", "a.xlsx", "a.jsonl", "a.pdf"])
@pytest.mark.parametrize("content", [b"", b"PAR1\x00\x01 nonsense", b"[1, 2]\n"])
def test_empty_and_damaged_files_are_named(name, content, read_text):
    with pytest.raises(InputError, match=name):
        read_text(content, name)


@given(st.lists(st.text('0 7.,="e\u0301\xa0\n') | st.sampled_from(["True", "FALSE", "7.0", "é", None]), max_size=2))
@settings(derandomize=True, deadline=None)
def test_few_texts_are_tidied_as_many_are(texts):
    few = pl.Series(texts, dtype=pl.String)
    assert as_text(few).to_list() == as_text(few.extend_constant(None, FEW_ROWS))[: len(texts)].to_list()


def test_decimals_from_a_database_are_numbers_under_any_mark():
    assert parse_numbers(from_objects([Decimal("12.500"), None, Decimal("3")]), ",").to_list() == [12.5, None, 3]
