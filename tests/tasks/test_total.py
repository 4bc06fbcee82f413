import numpy as np
import polars as pl
import pytest
from sklearn.metrics import mean_poisson_deviance

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.settings import Settings
from jaxdomain.errors import InputError
from jaxdomain.storage.runs import TOKENS
from jaxdomain.tasks import Task, fit_task

TOTAL = Task.named("total")
LOGITS = np.array([-1e4, -20, -1, 0, 2, 8, 100, 1e4], np.float32)[:, None]


def fit(labels, task=None, train=None, **options):
    is_train = np.arange(len(labels)) < (train or len(labels))
    return fit_task(pl.Series(labels), is_train, LabelsConfig(task=task), **options)


def customers(size=4000):
    """What is known of each, and a spend whose expected value follows from the first column of that."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, 5)).astype(np.float32)
    rates = 0.5 * np.exp(x[:, 0])
    return x, rng.gamma(rng.poisson(rates), 30.0), 30 * rates


SPEND = customers()[1]


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (SPEND, "total"),
        (np.repeat([0, 1, 2, 3, 4, 5, 9], [300, 90, 40, 15, 6, 2, 1]), "total"),
        (np.repeat([0, 1, 2, 3, 4], [300, 90, 40, 25, 20]), "multiclass"),
        (np.repeat([0, 1, 2, 3, 4, 5], [300, 10, 90, 15, 40, 1]), "multiclass"),
        (np.repeat([0, 1], [300, 2]), "binary"),
        (SPEND + 1, "total"),
        (np.append(SPEND, -5), "regression"),
        (np.r_[np.zeros(30), np.linspace(0.8, 1, 70)], "regression"),
    ],
    ids=["spend", "small counts", "grades", "codes", "flags", "no zeros", "a refund", "no tail"],
)
def test_which_labels_are_totals(labels, task):
    assert fit(labels).task == task


@pytest.mark.parametrize(("least", "task"), [(20, "total"), (-1, "regression")])
def test_what_a_rule_adds_up_is_a_total_without_a_long_tail_too(least, task):
    config = LabelsConfig(horizon="28d", rule={"target": "sum", "field": "amount", "every": "28d"})
    assert fit_task(pl.Series(np.linspace(least, 30, 50)), np.ones(50, bool), config).task == task


def test_the_train_labels_choose_but_none_may_be_negative():
    assert fit(np.r_[SPEND, np.linspace(20, 30, 40_000)], train=len(SPEND)).task == "total"
    assert fit(np.append(SPEND, -5), train=len(SPEND)).task == "regression"
    with pytest.raises(InputError, match=r"1 of the labels are, down to -5.*regression"):
        fit(np.append(SPEND, -5), "total")
    with pytest.raises(InputError, match="never negative"):
        fit(SPEND).encode(pl.Series([3.0, -5.0]))


def test_a_task_that_is_set_and_a_run_of_an_earlier_release_keep_the_squared_error(tmp_path):
    assert fit(SPEND, "regression").task == "regression"
    (tmp_path / TOKENS).mkdir()
    recipe = Settings.read(tmp_path, {"labels": LabelsConfig()}).recipe
    assert fit(SPEND, infers_totals=recipe.infers_totals).task == "regression"


def test_labels_are_scaled_to_a_mean_of_one_and_decode_back():
    task = Task.from_json(fit(SPEND).to_json())
    encoded = task.encode(pl.Series(SPEND))
    assert (encoded.min(), encoded.mean()) == (0, pytest.approx(1))
    np.testing.assert_allclose(task.decode(encoded[:, None])["score"], SPEND, rtol=1e-6)


def test_the_link_is_positive_and_grows_no_faster_than_a_line():
    outputs = TOTAL.link(LOGITS)
    assert outputs.min() > 0 and (np.diff(outputs[:, 0]) > 0).all()
    assert outputs[-1] == pytest.approx(100 * outputs[-2], rel=0.05)


def test_the_loss_is_half_the_deviance_of_the_link_in_jax_and_in_torch():
    import jax

    labels = np.array([2, 0, 0.5, 1, 0, 300, 4, 0], np.float32)
    outputs = TOTAL.link(LOGITS.astype(float))
    halves = [mean_poisson_deviance([label], output) / 2 for label, output in zip(labels, outputs, strict=True)]
    losses, gradients = jax.jit(jax.vmap(jax.value_and_grad(TOTAL.loss)))(LOGITS, labels)
    np.testing.assert_allclose(losses, halves, rtol=1e-3, atol=1e-5)
    assert np.isfinite(gradients).all()

    torch = pytest.importorskip("torch")
    np.testing.assert_allclose(TOTAL.torch_link(torch.tensor(LOGITS)), outputs, rtol=1e-5)
    np.testing.assert_allclose(TOTAL.torch_loss(torch.tensor(LOGITS), torch.tensor(labels)), losses, atol=1e-3)


def test_the_metrics_of_a_total():
    labels, scores, weights = np.array([0, 2, 6]), np.array([[1], [1], [4]]), np.array([1, 2, 1])
    assert TOTAL.measure(labels, scores, weights)["total_error"] == pytest.approx(3 / 10)
    expected = mean_poisson_deviance(labels, scores[:, 0], sample_weight=weights)
    assert TOTAL.valid_metrics["loss"](labels, scores, weights) == pytest.approx(expected)


def test_the_linear_start_finds_the_expected_spend_and_its_total():
    x, spend, expected = customers()
    task = fit(spend)
    kernel, bias = task.fit_linear(x, task.encode(pl.Series(spend)), np.ones(len(x)), penalty=3)
    scores = task.rescale(task.link(x @ kernel + bias))[:, 0]
    assert np.median(np.abs(scores / expected - 1)) < 0.1
    assert scores.sum() == pytest.approx(spend.sum(), rel=0.02)


def test_the_trees_learn_the_same_in_any_unit():
    x, spend, _ = customers(500)

    def scores(unit):
        task = fit(spend * unit)
        trees = task.trees(l2_regularization=10.0, max_iter=5, max_leaf_nodes=4).fit(x, spend * unit)
        return trees.predict(x) / unit

    np.testing.assert_allclose(scores(0.01), scores(100), rtol=1e-4)
