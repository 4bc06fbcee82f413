import datetime

import numpy as np
import polars as pl
import pytest

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.tasks import Task, fit_task, infer_task


def fit(labels, task=None, train=None):
    is_train = np.arange(len(labels)) < (len(labels) if train is None else train)
    return fit_task(pl.Series(labels), is_train, LabelsConfig(task=task))


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([True, False], "binary"),
        ([-1, 1], "binary"),
        (["no", "yes"], "binary"),
        (["a", "b", "c"], "multiclass"),
        ([0, 1, 2, 1], "multiclass"),
        ([0.0, 1.0, 2.0, 1.0], "multiclass"),
        ([0, 1, 2], "regression"),
        ([0.0, 1.5, 2.0], "regression"),
        ([*range(21), 0], "regression"),
    ],
)
def test_the_task_is_inferred(labels, task):
    assert infer_task(pl.Series(labels)) == task


def lumps(rng, values, size=600):
    shares = 1 / np.arange(1, len(values) + 1)
    return rng.choice(rng.permutation(values), size, p=shares / shares.sum())


IDS = {
    "in a row": lambda rng: rng.integers(1, 40, 600),
    "from an offset": lambda rng: 70_000 + rng.geometric(0.1, 600),
    "of a large catalogue": lambda rng: rng.integers(1, 90_000, 600),
    "with gaps": lambda rng: rng.choice(rng.integers(100, 9999, 30), 600),
    "of uneven popularity": lambda rng: lumps(rng, np.arange(1, 300)),
}
QUANTITIES = {
    "counts": lambda rng: rng.poisson(25, 600),
    "counts with many zeros": lambda rng: rng.integers(1, 30, 600) * (rng.random(600) < 0.5),
    "days up to a limit": lambda rng: np.minimum(rng.geometric(0.07, 600), 56),
    "prices in cents": lambda rng: rng.choice(rng.lognormal(7, 1, 80).astype(int), 600) * rng.geometric(0.5, 600),
    "round salaries": lambda rng: 1000 * rng.normal(60, 12, 600).astype(int),
    "changes": lambda rng: rng.integers(-40, 40, 600),
    "marks near the top": lambda rng: (100 * rng.beta(5, 1.5, 600)).astype(int),
}


@pytest.mark.parametrize("kind", IDS)
def test_whole_numbers_that_may_be_ids_need_the_task_named(kind):
    labels = IDS[kind](np.random.default_rng(0))
    with pytest.raises(InputError, match=r"may be ids.*labels\.task"):
        fit(labels)
    assert fit(labels, "multiclass").classes == tuple(np.unique(labels))
    assert fit(labels, "regression").mean == pytest.approx(labels.mean())


@pytest.mark.parametrize("kind", QUANTITIES)
def test_counts_and_amounts_are_quantities(kind):
    expected = "total" if kind in ("counts with many zeros", "prices in cents") else "regression"
    assert fit(QUANTITIES[kind](np.random.default_rng(0))).task == expected


def test_a_column_that_is_named_like_ids_needs_the_task_named():
    labels = pl.Series(np.random.default_rng(0).geometric(0.1, 600))
    for name in ("next_product_id", "ProductId", "SKU", "Zip code"):
        with pytest.raises(InputError, match="named like"):
            infer_task(labels, name)
    assert [infer_task(labels, name) for name in ("paid", "PAID", "bid")] == ["regression"] * 3


@pytest.mark.parametrize("labels", [[True, False], [10, 9], ["b", "a"], ["2", "1"], [1.5, 0.5]])
def test_binary_scores_the_greater_label_and_keeps_its_type_through_json(labels):
    target = Task.from_json(fit(labels).to_json())
    assert [(type(each), each) for each in target.classes] == [(type(each), each) for each in labels[::-1]]
    encoded = target.encode(pl.Series(labels))
    assert (encoded.dtype, encoded.tolist(), target.num_outputs) == (np.int32, [1, 0], 1)
    assert target.decode(np.array([[0.25]])).to_dicts() == [{"score": 0.25}]


def test_multiclass_names_its_scores():
    target = fit([10, 2, 7, 2])
    assert target.encode(pl.Series([10.0, 2.0])).tolist() == [2, 0]
    assert target.decode(np.array([[0.25, 0.125, 0.625]])).to_dicts() == [
        {"prediction": 10, "score": 0.625, "score_2": 0.25, "score_7": 0.125, "score_10": 0.625}
    ]
    assert target.decode(np.zeros((0, 3))).shape == (0, 5)
    with pytest.raises(InputError, match="3 is not one of the model's classes: 2, 7, 10"):
        target.encode(pl.Series([3]))


def test_regression_is_standardised_on_train_and_decodes_back():
    labels = [1.0, 3.0, 100.5]
    target = fit(labels, train=2)
    encoded = target.encode(pl.Series(labels))
    assert (encoded.dtype, encoded.tolist()) == (np.float32, [-1, 1, 98.5])
    assert target.decode(encoded[:, None])["score"].to_list() == target.rescale(encoded).tolist() == labels


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([1, 1, 0], {"train": 2}, "has the label 1, and one class only"),
        ([2.5, 2.5], {"task": "regression"}, "has the label 2.5"),
        ([0, 1], {"train": 0}, "no train examples"),
        ([0, 1, 2], {"task": "binary"}, "there are 3: 0, 1, 2.*multiclass"),
        (["1", "high"], {"task": "regression"}, "such as 'high'"),
        (["a", "b", "c"], {"train": 2}, "No train example has the label 'c'"),
        ([0, None, 1], {}, "missing.*example 2"),
        ([0.5, 1.5, np.inf], {}, "not finite.*example 3"),
        ([datetime.date(2024, 1, 1)], {}, "of type Date"),
    ],
)
def test_unusable_labels_are_refused(labels, options, message):
    with pytest.raises(InputError, match=message):
        fit(labels, **options)
