import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxdomain import evaluate, fine_tune, losses
from jaxdomain.errors import InputError
from tests.training import toy

X = np.random.default_rng(0).normal(size=(21, 3)).astype(np.float32)
Y = X.argmax(1)
DENSE = nn.Dense(3)
PARAMS = {"kernel": np.full((3, 3), 0.1, np.float32) - 0.2 * np.eye(3, dtype=np.float32), "bias": np.zeros(3, "f")}


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.Dense(3, name="dense")(nn.Dropout(0.3, deterministic=not train)(x))


@pytest.mark.slow
def test_it_learns_and_reports_each_epoch():
    seen = []
    run = fine_tune(
        DENSE,
        {"params": PARAMS},
        (X.tolist(), Y.tolist()),
        batch_size=7,
        learning_rate=0.2,
        callback=lambda *report: seen.append(report) or 1,
        validation_data=(X[:10], Y[:10]),
        metrics="accuracy",
    )
    assert seen == [(record["epoch"], record["loss"]) for record in run.history]
    assert [epoch for epoch, _ in seen] == [1, 2, 3, 4, 5]
    assert evaluate(DENSE, PARAMS, (X, Y)) == {"accuracy": 0} and evaluate(DENSE, run.params, (X, Y))["accuracy"] > 0.8
    scores = evaluate(DENSE, run.params, (X[:10], Y[:10]), metrics=["accuracy", "categorical_crossentropy"])
    assert [run.history[-1]["eval_accuracy"], run.history[-1]["eval_loss"]] == pytest.approx(list(scores.values()))


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "mse", "optimizer": "sgd", "learning_rate": 0.1},
        # Returns the batch's mean, and would be NaN on a padding of zeros.
        {"loss": lambda out, y: jnp.mean((out - y) ** 2 * (y / y)), "optimizer": optax.sgd(0.1)},
    ],
)
def test_it_is_plain_gradient_descent_with_the_short_batch_at_its_true_weight(options):
    kernel, bias, total = PARAMS["kernel"], PARAMS["bias"], 0
    for x in (X[:8], X[8:16], X[16:]):
        errors = x @ kernel + bias - 2 * x
        total += np.mean(errors**2) * len(x)
        kernel, bias = kernel - 0.2 * x.T @ errors / errors.size, bias - 0.2 * errors.sum(0) / errors.size
    run = fine_tune(DENSE, PARAMS, (X, 2 * X), epochs=1, batch_size=8, shuffle=False, **options)
    toy.assert_close((run.params, run.history[0]["loss"]), ({"kernel": kernel, "bias": bias}, total / 21))


@pytest.mark.slow
def test_a_stopped_run_resumes_exactly_with_dropout(tmp_path):
    def tune(data=(X, Y), model=None, params=None, **options):
        return fine_tune(model or Dropping(), params or {"dense": PARAMS}, data, batch_size=9, **options)

    whole, seen = tune(epochs=3), []
    assert len(tune(epochs=2, checkpoint_dir=tmp_path, callback=lambda epoch, loss: epoch == 1).history) == 1
    resumed = tune(epochs=3, checkpoint_dir=tmp_path, callback=lambda epoch, loss: seen.append(epoch))
    toy.assert_equal(resumed.params, whole.params)
    assert seen == [2, 3] and toy.without_speeds(resumed.history) == toy.without_speeds(whole.history)
    with pytest.raises(InputError, match=r"changed: data"):
        tune((X + 1, Y), epochs=3, checkpoint_dir=tmp_path)

    pairs = grain.MapDataset.source(list(zip(X, Y.tolist(), strict=True)))
    toy.assert_equal(tune(pairs, epochs=3).params, whole.params)
    assert tune(epochs=3, seed=1).history[0]["loss"] != whole.history[0]["loss"]
    assert tune(model=DENSE, params=PARAMS, epochs=1).history[0]["loss"] != whole.history[0]["loss"]


def scaled_loss(factors):
    return lambda outputs, labels: losses.categorical_crossentropy(outputs, labels) * jnp.asarray(factors)[labels]


def inputs(**changes):
    """Built anew each time, as a second process would. The optimizer's rate changes only after the run's end."""
    x = np.tile(X, (7, 1))
    return {
        "params": jax.tree.map(np.copy, PARAMS),
        "data": grain.MapDataset.source(list(zip(x, changes.pop("labels", x.argmax(1)), strict=True))),
        "optimizer": optax.sgd(optax.piecewise_constant_schedule(0.1, {50: changes.pop("decay", 0.5)})),
        "loss": scaled_loss(changes.pop("factors", [1.0, 1.0, 2.0])),
        "validation_data": (X, Y),
        "metrics": {"mean": lambda outputs, labels: outputs.mean()},
        "epochs": 1,
        "batch_size": 49,
    } | changes


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, fine_tune(DENSE, checkpoint_dir=folder, **inputs())


def test_equal_inputs_get_the_finished_run_back(finished):
    folder, run = finished
    assert fine_tune(DENSE, checkpoint_dir=folder, **inputs()).history == run.history


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"params": PARAMS | {"bias": np.float32([0, 0, 1e-6])}}, "the initial weights"),
        ({"labels": (np.tile(Y, 7) + (np.arange(147) == 1)) % 3}, "the rows"),
        ({"decay": 0.4}, "the optimizer"),
        ({"factors": [1.0, 1.0, 3.0]}, "the model or the loss"),
        ({"validation_data": (X + 1, Y)}, "the held-out rows"),
        ({"metrics": {"mean": lambda outputs, labels: labels.mean()}}, "the metrics"),
    ],
)
def test_other_inputs_never_get_an_earlier_calls_result(finished, changes, name):
    with pytest.raises(InputError, match=rf"changed: {name}\. Undo the change .* another checkpoint_dir"):
        fine_tune(DENSE, checkpoint_dir=finished[0], **inputs(**changes))


def test_a_metric_sees_all_examples_at_once():
    scores = evaluate(DENSE, PARAMS, (X, Y), metrics={"count": lambda outputs, labels: len(outputs)}, batch_size=2)
    assert scores == {"count": 21}


def test_evaluating_a_model_again_does_not_trace_it_again():
    traced = []

    class Counting(nn.Module):
        def __call__(self, x, deterministic):
            traced.append(deterministic)
            return x

    model = Counting()
    assert [evaluate(model, {}, (x, Y))["accuracy"] for x in (X, -X)] == [1, 0]
    assert traced == [True]


def test_losses_match_their_formulas():
    logits, classes = np.log(np.array([[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]])), np.array([1, 2])
    outputs, labels = np.array([[0.0], [3.0]]), np.array([1, 0])
    for name, arguments, expected in [
        ("categorical_crossentropy", (logits, classes), -np.log([0.25, 0.8])),
        ("categorical_crossentropy", (logits, np.eye(3)[classes]), -np.log([0.25, 0.8])),
        ("categorical_crossentropy", (logits, np.array([-1, 3])), [np.nan, np.nan]),
        ("accuracy", (logits, np.eye(3)[classes]), [0, 1]),
        ("accuracy", (outputs - 1, 1 - labels), [1, 1]),
        ("binary_crossentropy", (outputs, labels), np.log([2, 1 + np.exp(3)])),
        ("mse", (outputs, labels), [1, 9]),
        ("mae", (outputs, labels), [1, 3]),
        ("huber", (outputs, labels), [0.5, 2.5]),
    ]:
        np.testing.assert_allclose(jax.jit(losses.METRICS[name])(*arguments), expected, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y[:5]), {}, "equally many rows"),
        ((X[:0], Y[:0]), {}, "no examples"),
        (X, {}, r"must be \(inputs, labels\)"),
        ((X, Y + 1), {}, "label 3 is no class"),
        ((X, Y.astype(str)), {}, "must be numbers"),
        ((X, Y), {"loss": "mse"}, r"labels have shape \(7,\)"),
        ((X, Y), {"loss": "msee"}, "'msee' is not one of"),
        ((X, X), {"loss": lambda out, y: jnp.sum((out - y) ** 2)}, "not their sum"),
        ((X, X), {"loss": lambda out, y: jax.nn.logsumexp(out @ y.T, 1), "batch_size": 8}, "divides the 21 examples"),
        ((X, Y), {"optimizer": "adma"}, "no optimizer 'adma'"),
        ((X, Y), {"optimizer": optax.sgd(0.1), "learning_rate": 0.5}, "no effect"),
        ((X, Y), {"metrics": "accuracy"}, "validation_data"),
        ((X, Y), {"epochs": 0}, "epochs is 0"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(InputError, match=message):
        fine_tune(DENSE, PARAMS, data, **options)
