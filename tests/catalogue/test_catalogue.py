"""Habits, attributes and the search, each against a plain loop or a planted answer."""

import numpy as np
import polars as pl
import pytest

import jaxdomain as jd
from jaxdomain.catalogue.habits import SCALES, Column, fit_habits, in_blocks
from jaxdomain.catalogue.ranker import Ranker, TokenWeights, output_layer
from jaxdomain.catalogue.search import OutputLayer, search_on_host
from jaxdomain.catalogue.stock import Catalogue, Sample, Stock


def test_the_past_matches_a_plain_loop():
    rng = np.random.default_rng(0)
    values, times = rng.integers(-1, 4, 60), np.sort(rng.integers(30, size=60))
    starts, ends = np.array([0, 5, 20, 7]), np.array([40, 5, 60, 9])
    past = Column.of(values, times).past(starts, ends)

    expected = []
    for history, (start, end) in enumerate(zip(starts, ends, strict=True)):
        for value in range(4):
            if ages := [len(set(times[event:end])) - 1 for event in range(start, end) if values[event] == value]:
                faded = np.exp(-np.array(ages)[:, None] / np.array(SCALES))
                age = values[start:end].tolist()[::-1].index(value)
                expected.append([history, value, len(ages), age, *faded[0], *faded[1:].sum(axis=0)])
    np.testing.assert_allclose(np.column_stack(past), expected)


def test_blocks_cover_all_histories_and_a_long_one_stands_alone():
    blocks = list(in_blocks(np.array([1, 0, 1, 1, 10**7, 1]), most=3))
    assert [(block.start, block.stop) for block in blocks] == [(0, 3), (3, 4), (4, 5), (5, 6)]


@pytest.mark.parametrize("share", [0, 0.7])
def test_habits_find_how_often_the_last_value_comes_again(share):
    is_new = np.random.default_rng(0).random(2000) >= share
    column, offsets = Column.of(np.cumsum(is_new), np.arange(2000)), np.arange(0, 2001, 40)
    habits = fit_habits(column, offsets, np.arange(2000))
    past = column.past(offsets[:-1], offsets[1:])
    pulls = np.bincount(past.histories, past.traces @ habits)
    assert np.mean(pulls / (1 + pulls)) == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize("habits", [None, np.full(2 * len(SCALES), 0.1)])
def test_chances_add_up_to_one_and_the_best_are_the_first_of_all(habits):
    rng = np.random.default_rng(0)
    layer = OutputLayer(rng.normal(size=(30, 4)), rng.normal(size=30))
    ranker = Ranker(Stock(np.ones(30), habits=habits), layer, search_on_host(layer))
    queries = rng.normal(size=(3, 4))
    past = Column.of(rng.integers(32, size=45), np.arange(45)).past(np.array([0, 1, 5]), np.array([1, 5, 45]))

    whole, best = (ranker.rank(queries, past, top, only_new=False) for top in (99, 5))
    np.testing.assert_allclose(np.bincount(whole.examples, whole.chances), 1)
    np.testing.assert_array_equal(best.values, whole.values[whole.ranks <= 5])
    if habits is None:
        odds = np.exp(queries @ layer.vectors.T + layer.biases)
        np.testing.assert_allclose(whole.chances, (odds / odds.sum(1, keepdims=True))[whole.examples, whole.values])


def fit(events, fields, tokenizer=None, min_users=3):
    schema = jd.Schema(user="user", time="time", fields=fields)
    tokenizer = tokenizer or jd.DomainTokenizer.fit(events, schema)
    halves = events.with_columns(half=pl.col("user") % 2).partition_by("half")
    histories = [tokenizer.encode_shard(next(jd.read_events(half, schema).shards())) for half in halves]
    samples = [Sample(each, np.diff(each.offsets), np.diff(each.offsets)) for each in histories]
    anchoring = tokenizer.describe(jd.Anchoring(visit=0))
    catalogue = Catalogue.from_bytes(Catalogue.fit(samples, tokenizer, anchoring, min_users).to_bytes())
    return tokenizer, anchoring, catalogue


def test_an_attribute_is_what_enough_users_agree_on():
    """Each item has four users, who lie in two partitions. All give it one aisle, but each their own note."""
    items, users = np.divmod(np.arange(4400), 4)
    notes = np.array(["for Ann", "for Bob", "for Cy", "for Di"])[users]
    events = pl.DataFrame({"user": users, "time": np.datetime64("2024-01-01"), "item": items, "note": notes})
    events = events.with_columns(aisle=pl.col("item") % 7)
    fields = {"item": "category", "aisle": "category", "note": "text"}

    def attributes(min_users):
        tokenizer, anchoring, catalogue = fit(events, fields, min_users=min_users)
        stock = catalogue[anchoring.categories[0]]
        assert stock.counts.tolist() == [4] * 1100
        return tokenizer.decode(stock.events[tokenizer.field_encoders["item"].values.index("12")])

    assert attributes(3) == ["[item=12]", "[aisle=5]"]
    assert attributes(5) == ["[item=12]"]


def test_values_that_a_refresh_added_divide_the_chance_of_the_unseen_one():
    def log(shops):
        return pl.DataFrame([{"user": user, "time": "2024-01-01", "shop": shop} for user in range(4) for shop in shops])

    fields = {"shop": "category"}
    first, anchoring, _ = fit(log("ab"), fields)
    tokenizer, _, catalogue = fit(log("abccdd"), fields, first.extended(log("abccdd")))
    (part,) = anchoring.categories
    weights = TokenWeights(np.zeros((tokenizer.vocab_size, 2)), np.zeros(sum(anchoring.small_sizes)))
    layer = output_layer(weights, anchoring, part, tokenizer.value_ids("shop"), catalogue[part])
    np.testing.assert_allclose(np.exp(layer.biases), [1, 1, 0.5, 0.5])
