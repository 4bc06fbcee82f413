"""The relations between values, and the blend that weighs them, against planted answers."""

import dataclasses

import numpy as np
import pytest

from jaxdomain.catalogue.blend import POOL, Blend, Cases, fit_weights
from jaxdomain.catalogue.clues import Clues
from jaxdomain.catalogue.habits import SCALES, Column
from jaxdomain.catalogue.ranker import Ranker
from jaxdomain.catalogue.relations import Relations
from jaxdomain.catalogue.search import Found, OutputLayer, search_on_host
from jaxdomain.catalogue.stock import Catalogue, Stock

VALUES = POOL + 40


def relations_of(histories, min_users=3, num_values=VALUES):
    users = np.repeat(np.arange(len(histories)), [len(each) for each in histories])
    return Relations.fit(users, np.concatenate(histories), num_values, min_users)


def past_of(histories):
    values, ends = np.concatenate(histories), np.cumsum([len(each) for each in histories])
    return Column.of(values, np.arange(len(values))).past(np.append(0, ends[:-1]), ends)


def stock_of(histories):
    """Values have an attribute in common if they are in one ten."""
    events = np.stack([100 + np.arange(VALUES), 10 + np.arange(VALUES) // 10], axis=1)
    return Stock(np.ones(VALUES), events, np.full(2 * len(SCALES), 0.01), relations_of(histories))


@pytest.fixture(scope="module")
def ranker():
    """Its model knows nothing, and in its log each value is followed by the next. Users return to their oldest."""
    rng = np.random.default_rng(0)
    stock = stock_of([(start + np.arange(5)) % VALUES for start in range(VALUES)])
    layer = OutputLayer(0.1 * rng.normal(size=(VALUES, 4)), np.zeros(VALUES))
    plain = Ranker(stock, layer, search_on_host(layer))
    lasts = np.tile(np.arange(100), 4)
    past = past_of(np.column_stack([lasts + 130, lasts + 70, lasts + 70, lasts]))
    future = past_of(np.column_stack([lasts + 130, lasts + 1]))
    blend = Blend(*map(fit_weights, plain.cases(rng.normal(size=(400, 4)), past, future, np.ones(400))))
    stored = Catalogue({0: dataclasses.replace(stock, blend=blend)}).to_bytes()
    return dataclasses.replace(plain, stock=Catalogue.from_bytes(stored)[0])


def test_a_pair_is_kept_only_if_enough_users_share_it():
    histories = [[1, 2], [1, -1, 2], [1, 2], [3, 4] * 9, [3, 4], [5], [6], [5], [6], [5], [6]]
    assert np.argwhere(relations_of(histories).followers.toarray()).tolist() == [[1, 2]]
    assert np.argwhere(relations_of(histories, min_users=2).followers.toarray()).tolist() == [[1, 2], [3, 4]]


def test_what_too_few_users_had_together_leaves_no_trace():
    shared = [[1, 2, 3]] * 3
    one, other = (relations_of([*shared, *private]) for private in ([[1, 7], [3, 8]] * 2, [[1, 8], [3, 7]] * 2))
    for name, array in one.to_arrays().items():
        np.testing.assert_array_equal(array, other.to_arrays()[name])
    assert np.flatnonzero(one.tastes.any(axis=1)).tolist() == [1, 2, 3]
    assert not relations_of([[1], [2, 3]]).tastes.any()


def test_values_of_the_same_users_have_like_tastes():
    rng = np.random.default_rng(0)
    histories = [10 * group + rng.permutation(10)[:5] for group in range(200) for _ in range(30)]
    tastes = relations_of(histories, num_values=2000).tastes.astype(float)
    likeness, groups = tastes @ tastes.T, np.arange(2000) // 10
    is_same = groups[:, None] == groups[None]
    assert likeness[is_same].mean() > 0.8 and abs(likeness[~is_same].mean()) < 0.05


def test_clues_tell_what_follows_what_leads_and_what_shares_an_attribute():
    found = Found(np.array([[50, 30, 13, 99]]), np.zeros((1, 4)), np.zeros(1))
    (clues,) = Clues(stock_of([[30, 12, 50]] * 3)).of_new(past_of([[50, 12]]), found)
    follows, leads, _, attributes = clues[:, 3:7].T  # those of the newest value alone
    assert (follows > 0).tolist() == [True, False, False, False]
    assert (leads > 0).tolist() == [False, True, False, False]
    assert attributes == pytest.approx([0, 0, 1, 0])


def test_the_fit_finds_planted_weights():
    rng = np.random.default_rng(0)
    clues, weights = rng.normal(size=(4000, 10, 3)), np.array([0.5, -1, 0])
    is_real = np.tile(np.arange(10) < 8, (4000, 1))
    truths = np.argmax((clues @ weights + rng.gumbel(size=(4000, 10)))[:, :8], axis=1)
    cases = Cases(clues, is_real, truths=np.arange(10) == truths[:, None])
    np.testing.assert_allclose(fit_weights(cases), weights, atol=0.06)
    assert fit_weights(Cases(*(each[:20] for each in cases))).tolist() == [1, 0, 0]


def test_the_blend_finds_the_next_value_wherever_the_model_lets_it_into_the_pool(ranker):
    lasts = np.arange(120, 220)
    queries, past = np.random.default_rng(1).normal(size=(100, 4)), past_of(lasts[:, None])
    in_pool, _ = ranker.cases(queries, past, future=past_of(lasts[:, None] + 1), weights=np.ones(100))
    assert np.sum(ranker.rank(queries, past, 1, only_new=True).values == lasts + 1) == len(in_pool.clues) > 70


def test_the_blend_finds_which_value_comes_again(ranker):
    queries, past = np.zeros((1, 4)), past_of([[5, 200, 200, 90]])
    unblended = dataclasses.replace(ranker, stock=dataclasses.replace(ranker.stock, blend=None))
    for each, expected in ((unblended, 200), (ranker, 5)):
        values = each.rank(queries, past, 999, only_new=False).values
        assert values[np.isin(values, past.values)][0] == expected


def test_blended_chances_add_up_to_one_and_the_best_are_the_first_of_all(ranker):
    past = past_of([[7], [VALUES + 1], np.arange(100), np.arange(VALUES)])
    queries = np.random.default_rng(1).normal(size=(4, 4))
    whole, best = (ranker.rank(queries, past, top, only_new=False) for top in (999, 15))
    np.testing.assert_allclose(np.bincount(whole.examples, whole.chances)[:3], 1)
    np.testing.assert_array_equal(best.values, whole.values[whole.ranks <= 15])
    assert 3 not in ranker.rank(queries, past, 5, only_new=True).examples
