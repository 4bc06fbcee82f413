"""What a question gets of the split of its run."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.labels import read_examples
from jaxdomain.labels.run_split import RunSplit

START = date(2024, 1, 8)


def weekly(weeks):
    rows = [(user, START + timedelta(weeks=week), (user + week) % 2) for user in range(40) for week in weeks]
    return pl.DataFrame(rows, ["user", "cutoff", "label"], orient="row")


def weeks_of(examples, split):
    cutoffs = examples.keys["cutoff"].filter(examples.splits == split).cast(pl.Date)
    return {(cutoff - START).days // 7 for cutoff in cutoffs}


@pytest.fixture
def by_time(log):
    """Weeks 4 and 5 are valid, and those from 6 on are test."""
    config = LabelsConfig(horizon="7d", valid_from="2024-02-05", test_from="2024-02-19")
    return RunSplit.of(log, read_examples(weekly(range(8)), log, config), config)


def test_a_question_takes_the_periods_less_what_its_own_horizon_crosses(log, by_time):
    examples = read_examples(weekly(range(8)), log, LabelsConfig(horizon="14d"), run_split=by_time)
    assert [weeks_of(examples, split) for split in ("train", "valid", "test")] == [{0, 1, 2}, {4}, {6, 7}]


@pytest.mark.parametrize(
    ("weeks", "horizon"),
    [([0, 1, 4, 5], "7d"), ([0, 1, 6, 7], "7d"), ([0, 1, 4, 5, 6], "21d")],
    ids=["none in test", "none in valid", "all of valid reaches into test"],
)
def test_a_question_that_the_periods_do_not_suit_divides_them_by_user(log, by_time, weeks, horizon):
    examples = read_examples(weekly(weeks), log, LabelsConfig(horizon=horizon), run_split=by_time)
    assert weeks_of(examples, "train") == {0, 1}
    assert weeks_of(examples, "valid") == weeks_of(examples, "test") == set(weeks[2:])
    valid, test = (np.unique(examples.groups[examples.splits == split]) for split in ("valid", "test"))
    assert len(valid) == len(test) == 20 and not set(valid) & set(test)
