import numpy as np
import pytest
from sklearn import metrics as reference

from jaxdomain.tasks import Task
from jaxdomain.tasks.metrics import ALERT_RATE, auc, r2


def draw(task, size=300):
    rng = np.random.default_rng(0)
    weights = rng.integers(0, 4, size).astype(float)
    if task == "binary":
        outputs = rng.integers(1, 10, (size, 1)) / 10  # many ties
        return (rng.random(size) < outputs[:, 0]).astype(int), outputs, weights
    if task == "multiclass":
        return rng.integers(0, 4, size), rng.dirichlet(np.ones(4), size), weights
    labels = 1e6 + rng.normal(size=size)
    return labels, (labels + rng.normal(size=size))[:, None], weights


def recall_among_the_highest(labels, scores, sample_weight):
    false, true, _ = reference.roc_curve(labels, scores, sample_weight=sample_weight, drop_intermediate=False)
    rate = np.average(labels, weights=sample_weight)
    return np.interp(ALERT_RATE, rate * true + (1 - rate) * false, true)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_metrics_agree_with_scikit_learn(task):
    labels, outputs, weights = draw(task)
    first, best = outputs[:, 0], outputs.argmax(1)
    expected = {
        "auc": (reference.roc_auc_score, first, {}),
        "pr_auc": (reference.average_precision_score, first, {}),
        "alert_recall": (recall_among_the_highest, first, {}),
        "log_loss": (reference.log_loss, outputs.squeeze(), {}),
        "brier": (reference.brier_score_loss, first, {}),
        "accuracy": (reference.accuracy_score, best, {}),
        "f1": (reference.f1_score, best, {"average": "macro"}),
        "rmse": (reference.root_mean_squared_error, first, {}),
        "mae": (reference.mean_absolute_error, first, {}),
        "r2": (reference.r2_score, first, {}),
    }
    for name, value in Task.named(task).measure(labels, outputs, weights).items():
        function, predictions, options = expected[name]
        assert value == pytest.approx(function(labels, predictions, sample_weight=weights, **options)), name
        two_draws = Task.named(task).metrics[name](labels, outputs, np.stack([1 + weights, weights]))
        assert two_draws[1] == pytest.approx(value)


def test_r2_of_classes_is_that_of_their_indicators():
    labels, outputs, weights = draw("multiclass")
    expected = reference.r2_score(np.eye(4)[labels], outputs, sample_weight=weights, multioutput="variance_weighted")
    assert r2(labels, outputs, weights) == pytest.approx(expected)


def test_auc_is_undefined_with_one_class_or_a_diverged_model():
    assert np.isnan(auc(np.ones(3), np.array([[0.1], [0.5], [0.9]]), np.ones(3)))
    assert np.isnan(auc(np.array([0, 1]), np.full((2, 1), np.nan), np.ones(2)))
