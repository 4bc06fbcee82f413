"""A regression so small that training it costs little more than compiling it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdomain.config.training import TrainConfig
from jaxdomain.training import Arrays, Evaluation, train


def make_params(width=8):
    rng = np.random.default_rng(0)
    return {
        "hidden": {"kernel": rng.normal(size=(4, width)).astype(np.float32)},
        "head": {"kernel": rng.normal(size=(width, 1)).astype(np.float32), "bias": np.zeros(1, np.float32)},
    }


def make_arrays(length=40, seed=0):
    x = np.random.default_rng(seed).normal(size=(length, 4)).astype(np.float32)
    return {"x": x, "y": x.sum(1), "weight": np.ones(length, np.float32)}


def apply(params, x, key=None, dtype=jnp.float32):
    hidden = jnp.tanh(x.astype(dtype) @ params["hidden"]["kernel"].astype(dtype))
    if key is not None:
        hidden = hidden * jax.random.bernoulli(key, 0.5, hidden.shape) * 2
    return (hidden @ params["head"]["kernel"].astype(dtype))[:, 0].astype(jnp.float32) + params["head"]["bias"]


def dropout_loss(params, apply_fn, batch, key):
    errors = apply_fn(params, batch["x"], key) - batch["y"]
    weights = batch["weight"]
    aux = {"events": 3 * weights.sum(), "error/absolute": (jnp.sum(jnp.abs(errors) * weights), weights.sum())}
    return jnp.sum(errors**2 * weights), weights.sum(), aux


def loss(params, apply_fn, batch, key):
    return dropout_loss(params, apply_fn, batch, None)


# On four devices, batches of 16: an epoch has three steps, and the last of them has 8 rows.
CONFIG = TrainConfig(
    max_steps=8,
    per_device_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=0.05,
    logging_steps=2,
    eval_steps=4,
    save_steps=3,
)
VALID = Arrays(make_arrays(11, seed=1))


def fit(config=CONFIG, *, apply_fn=apply, params=None, rows=None, loss_fn=loss, **options):
    params, rows = make_params() if params is None else params, Arrays(make_arrays()) if rows is None else rows
    return train(apply_fn, params, rows, config, loss_fn=loss_fn, **options)


@functools.cache
def reference():
    """The run that others are compared with: on one device, in one micro-batch, and never stopped."""
    config = CONFIG.replace(per_device_batch_size=16, gradient_accumulation_steps=1)
    return fit(config, evaluation=Evaluation(VALID), devices=jax.devices()[:1])


def stop_at(step):
    return lambda record: record["step"] == step


def without_speeds(history):
    return [{name: value for name, value in record.items() if "per_second" not in name} for record in history]


def assert_similar_records(actual, expected):
    for record, other in zip(without_speeds(actual), without_speeds(expected), strict=True):
        assert record.pop("stage") == other.pop("stage") and record == pytest.approx(other, rel=1e-4)


def assert_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_close(actual, expected, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance), actual, expected)
