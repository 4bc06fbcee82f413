import numpy as np
import polars as pl
import pytest

from jaxdomain.features.scaling import RowScaler, Scaler, Vocabulary


def test_a_heavy_tail_becomes_normal_in_the_same_order():
    values = np.sort(np.exp(3 * np.random.default_rng(0).normal(size=5000)))
    scores = Scaler.fit(values).encode(values)
    assert (np.diff(scores) >= 0).all()
    np.testing.assert_allclose(np.quantile(scores, [0.0228, 0.5, 0.9772]), [-2, 0, 2], atol=0.05)


def test_scores_are_bounded_and_missing_stays_missing():
    scaler = Scaler.fit(np.append(np.arange(10_000.0), [np.nan, np.inf]))
    np.testing.assert_allclose(scaler.encode(np.array([-1e300, np.inf, np.nan])), [-3, 3, np.nan], atol=0.02)


@pytest.mark.parametrize("ones", [1, 100])
def test_a_rare_flag_survives_with_its_zeros_at_the_centre(ones):
    zero, one = Scaler.fit((np.arange(10_000) < ones).astype(float)).encode(np.array([0.0, 1.0]))
    assert abs(zero) < 0.02
    assert one > 2.5


@pytest.mark.parametrize(("train", "expected"), [([7.0, 7.0], [0, np.nan]), ([np.nan], [np.nan, np.nan])])
def test_a_feature_that_never_varied_stays_as_it_was(train, expected):
    np.testing.assert_array_equal(Scaler.fit(np.array(train)).encode(np.array([9.0, np.nan])), expected)


def test_a_row_is_scaled_as_its_columns_are():
    trains = [], [5.0], [0, 0, 0, 1.0], np.random.default_rng(0).lognormal(size=1000)
    scalers = [Scaler.fit(np.array(train)) for train in trains]
    for value in (np.nan, -1e30, 0, 0.3, 1, 5, 1e30, *scalers[-1].knots):
        expected = [scaler.encode(np.array([value])).item() for scaler in scalers]
        np.testing.assert_array_equal(RowScaler(scalers).encode(np.full(len(scalers), value)), expected)


def test_a_category_needs_distinct_users_not_rows():
    values = pl.Series(["common"] * 3 + ["private"] * 9 + [None] * 3)
    vocabulary = Vocabulary.fit(values, np.array([0, 1, 2] + [3] * 9 + [4, 5, 6]), min_users=3)
    assert (vocabulary.categories, vocabulary.size) == (("common",), 3)
    assert vocabulary.encode(pl.Series([None, "private", "new", "common"])).tolist() == [0, 1, 1, 2]
