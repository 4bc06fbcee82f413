from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from jaxdomain.errors import InputError

TIMES = [datetime(2023, 12, 1, 5, 7) + timedelta(hours=31 * row) for row in range(60)]
LOG = pl.DataFrame({"user": np.arange(60) % 6, "time": TIMES, "amount": np.arange(60) * 1.5, "shop": "a"})
TIME = pl.col("time")


def test_the_time_is_the_one_that_changes_or_is_asked_for(propose):
    began = TIME.min().over("user", pl.col("amount") > 40)
    assert propose(LOG.select("user", "amount", began=began, read=TIME)).time == "read"
    with pytest.raises(InputError, match="several times: asked, answered"):
        propose(LOG.select("user", "amount", asked=TIME, answered=TIME + timedelta(days=3)))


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
def test_a_doubtful_time_is_asked_about(columns, message, propose):
    with pytest.raises(InputError, match=message):
        propose(LOG.select("user", "amount", **columns))


@pytest.mark.parametrize("month", [TIME.dt.month(), TIME.dt.strftime("%b")])
def test_a_time_in_several_columns(month, propose, read_proposed, rows_of):
    parts = dict(day=TIME.dt.day(), month=month, year=TIME.dt.year(), hour=TIME.dt.hour(), minute=TIME.dt.minute())
    events = propose(LOG.select("user", "amount", **parts))
    log = read_proposed(events)
    assert events.time == "year+month+day+hour+minute" and sorted(row[1] for row in rows_of(log)) == TIMES


def test_rows_without_a_time_keep_their_order_or_come_first(propose, read_proposed, rows_of):
    rows = rows_of(read_proposed(propose(LOG.drop("time").reverse(), time="row-order")))
    assert [(time.second, amount) for _, time, amount in rows[:2]] == [(0, 81), (1, 72)]
    log = read_proposed(propose(LOG.with_columns(pl.when(pl.col("amount") >= 9).then(TIME))))
    assert log.parsing.static_rows and rows_of(log)[:2] == [("0", TIMES[6], 0), ("0", TIMES[6], 9)]
