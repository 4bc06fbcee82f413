"""Fields in NumPy give what polars gives."""

import numpy as np
import polars as pl
import pytest

from jaxdomain.config.durations import DAY
from jaxdomain.tables.calendar import calendar_part
from jaxdomain.tables.coded import Coded
from jaxdomain.tables.columns import rounded


def test_rounding_keeps_every_bit_that_stored_bin_edges_have():
    rng = np.random.default_rng(0)
    any_size = rng.normal(size=20_000) * 10.0 ** rng.integers(-320, 300, 20_000)
    ties = (rng.integers(10**5, 10**6, 20_000) + 0.5) * 10.0 ** rng.integers(-12, 12, 20_000)
    powers = np.array([float(f"1e{exponent}") for exponent in range(-30, 30)])
    values = np.concatenate([any_size, ties, -ties, powers, powers.astype(np.float32), [0, -0.0, np.nan, 1.797e308]])
    expected = pl.Series(values).round_sig_figs(6).to_numpy()
    np.testing.assert_array_equal(rounded(values), expected)
    np.testing.assert_array_equal(np.signbit(rounded(values)), np.signbit(expected))
    np.testing.assert_array_equal(rounded(values, magnitude=True), np.abs(expected))


@pytest.mark.parametrize(
    ("part", "method"), [("month", "month"), ("day of month", "day"), ("day of year", "ordinal_day")]
)
def test_the_calendar_holds_in_any_century(part, method):
    times = np.random.default_rng(0).integers(-700_000 * DAY, 2_000_000 * DAY, 5000)
    expected = getattr(pl.Series(times).cast(pl.Datetime("us")).dt, method)()
    np.testing.assert_array_equal(calendar_part(times, part), expected)


@pytest.mark.parametrize("repeats", [1, 1000])
def test_codes_count_up_as_values_appear(repeats):
    column = Coded.of(pl.Series(["z", None, "a", "z", "m"] * repeats))
    assert column.codes[:5].tolist() == [0, -1, 1, 0, 2]
    assert column.distinct == ["z", "a", "m"]
