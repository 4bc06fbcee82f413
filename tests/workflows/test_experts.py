import numpy as np
import pytest
import scipy.special

from jaxdomain.tasks import Task
from jaxdomain.workflows.experts import Supervision, fit_level, fit_start, fit_votes


def supervision(task, labels, users=None):
    classes = {"binary": range(2), "multiclass": range(4), "regression": (), "total": ()}[task]
    users = np.arange(len(labels)) if users is None else users
    return Supervision(Task.named(task).replace(classes=tuple(classes)), labels, np.ones(len(labels)), users)


@pytest.mark.parametrize(("task", "num_outputs"), [("binary", 1), ("multiclass", 4), ("regression", 1)])
def test_200_labels_find_one_direction_among_hundreds(task, num_outputs):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=2200)
    x = rng.normal(size=(2200, 300)).astype(np.float32)
    x[:, :10] += signal[:, None]
    # Class 2 is not among the examples.
    labels = {
        "binary": signal > 0,
        "multiclass": np.array([0, 1, 3])[np.digitize(signal, [-0.5, 0.5])],
        "regression": signal,
    }
    embeddings, numeric = 5 + 20 * x[:, 5:], x[:, :5]
    start = fit_start(embeddings[:200], numeric[:200], np.zeros((295, 0)), supervision(task, labels[task][:200]))
    inputs = np.hstack([(embeddings - start["center"]) / start["spread"], numeric, np.ones((2200, 1))])
    outputs = (inputs @ start["linear"].reshape(-1, num_outputs))[200:]
    assert np.corrcoef(outputs[:, -1], signal[200:])[0, 1] > 0.85


def test_few_labels_pick_a_prediction_that_is_spread_too_thin_for_them_to_find():
    rng = np.random.default_rng(0)
    units = rng.uniform(0.5, 20, 400)
    embeddings = (rng.normal(size=(2100, 400)) * units).astype(np.float32)
    directions = rng.normal(size=(400, 300)) / units[:, None] / 20
    signal = embeddings @ directions[:, 17]

    def correlation(directions):
        start = fit_start(embeddings[:100], np.zeros((100, 2)), directions, supervision("binary", signal[:100] > 0))
        outputs = (embeddings - start["center"]) / start["spread"] @ start["linear"][:400]
        return np.corrcoef(outputs[100:], signal[100:])[0, 1]

    assert correlation(directions[:, :0]) < 0.4
    assert correlation(directions) > 0.6


def test_the_votes_go_to_whoever_is_right_and_with_no_evidence_to_the_linear_member():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (3000, 3, 1))
    labels, outputs = (rng.logistic(size=3000) < logits[:, 1, 0]).astype(int), scipy.special.expit(logits)
    assert fit_votes(outputs, supervision("binary", labels), 200)["joint"] > 0.9
    alike = np.repeat(outputs[:, :1], 3, axis=1)
    assert fit_votes(alike, supervision("binary", labels), 200)["linear"] > 0.8
    assert fit_votes(alike, supervision("binary", labels), 10**6)["linear"] == pytest.approx(1 / 3, abs=0.01)


def test_the_level_mends_forecasts_that_are_too_low_unless_one_user_makes_the_gap():
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.5, 2, (20_000, 1))
    labels = rng.poisson(rates[:, 0]).astype(float)
    assert fit_level(0.8 * rates, supervision("total", labels)) == pytest.approx(1.25, abs=0.02)
    labels[:100] += 400
    users = np.arange(len(labels)).clip(min=100)
    assert fit_level(rates, supervision("total", labels, users)) == pytest.approx(1, abs=0.02)


def test_a_class_that_the_sample_lacks_is_unlikely_and_one_user_is_many_examples():
    x = np.random.default_rng(0).normal(size=(5000, 3)).astype(np.float32)

    def logits(labels, task, num_outputs):
        start = fit_start(x, x[:, :0], np.zeros((3, 0)), supervision(task, labels, users=np.zeros(5000)))
        return np.hstack([x, np.ones((5000, 1))]) @ start["linear"].reshape(-1, num_outputs)

    assert scipy.special.softmax(logits(np.arange(5000) % 3, "multiclass", 4), axis=1)[:, 3].max() < 0.001
    assert logits(np.zeros(5000, int), "binary", 1).max() < -7
    assert logits((x[:, 0] > 0).astype(int), "binary", 1).std() > 2
