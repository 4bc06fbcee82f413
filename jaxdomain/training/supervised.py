"""One call to train or judge any Flax model on inputs and labels. It is `train` with a loss and rows made to fit."""

import dataclasses
import hashlib
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from jaxdomain import storage
from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import InputError
from jaxdomain.training import losses
from jaxdomain.training.batches import PADDING, Arrays, BatchedRows, Rows, take
from jaxdomain.training.devices import map_rows
from jaxdomain.training.log import LogRecord
from jaxdomain.training.loop import Run, train
from jaxdomain.training.losses import Measure
from jaxdomain.training.state import unwrap

Data = tuple[Any, Any] | Rows
Metrics = str | Measure | Sequence[str | Measure] | Mapping[str, str | Measure]
Optimizer: TypeAlias = str | optax.GradientTransformation | Callable[[float], optax.GradientTransformation]

LEARNING_RATE = 1e-3


def fine_tune(
    model: nn.Module,
    params: PyTree,
    data: Data,
    *,
    epochs: int = 5,
    batch_size: int = 32,
    learning_rate: float = LEARNING_RATE,
    optimizer: Optimizer = "adam",
    loss: str | Measure = "categorical_crossentropy",
    callback: Callable[[int, float], Any] | None = None,
    validation_data: Data | None = None,
    metrics: Metrics = (),
    shuffle: bool = True,
    seed: int = 42,
    checkpoint_dir: storage.PathLike | None = None,
) -> Run:
    """Trains a model, and returns a `Run`: the new weights in `params`, and a record for each epoch in `history`.

    Args:
        model: Called with a batch of inputs. If it takes `train`, `training` or `deterministic`, that is set too.
        params: The initial weights, or all that `model.init` returned.
        data: `(inputs, labels)`, each an array or a dict of arrays; or a Grain `MapDataset` of such pairs.
        epochs: In all, counting those of a run that is resumed.
        batch_size: Over all devices. The last batch of an epoch may be shorter, and counts with its true weight.
        learning_rate: For an optimizer that is given by name or as a function.
        optimizer: One of Optax's: its name, its function (`optax.sgd`), or one that is built already.
        loss: A name from `losses.LOSSES`, or `loss(outputs, labels)`, which gives each example's loss or their mean.
        callback: Gets `(epoch, loss)` after each epoch, counting from 1. Return True to stop.
        validation_data: Adds `eval_loss` to each record.
        metrics: As for `evaluate`. Adds `eval_NAME` for each, on `validation_data`.
        shuffle: Anew in each epoch.
        seed: Decides the shuffle and dropout.
        checkpoint_dir: Each epoch is saved there, and the same call resumes from it.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(64, 2))
        >>> model, data = nn.Dense(2), (x, x.argmax(1))
        >>> run = fine_tune(model, model.init(jax.random.key(0), x), data, epochs=30, learning_rate=0.1)
        >>> evaluate(model, run.params, data)["accuracy"] > 0.9
        True
    """
    for name, value in {"epochs": epochs, "batch_size": batch_size}.items():
        if not isinstance(value, int | np.integer) or value < 1:
            raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")
    params, rows, forward = unwrap(params), _as_rows(data), _Forward(model)
    valid, measures = None if validation_data is None else _as_rows(validation_data), _named(metrics)
    if measures and valid is None:
        raise InputError("metrics are computed on validation_data. Give it, or leave metrics out.")
    tx, measure = _make_optimizer(optimizer, learning_rate), _checked(loss, forward, params, rows)

    def loss_fn(params: PyTree, apply_fn: Any, batch: PyTree, key: Array | None) -> tuple[Array, Array, dict]:
        (inputs, labels), weights = batch
        return jnp.sum(measure(forward(params, inputs, key), labels) * weights), weights.sum(), {}

    def eval_fn(params: PyTree) -> dict[str, float]:
        assert valid is not None
        return {f"eval_{name}": x for name, x in _measure(forward, params, valid, measures, batch_size).items()}

    def on_record(record: LogRecord) -> bool:
        # Only True stops: a callback that ends in file.write(...) returns a number.
        answer = callback(int(record["epoch"]), record["loss"]) if callback and _ends_epoch(record) else None
        return answer is True or answer is np.True_

    devices = jax.local_devices()[: math.gcd(batch_size, jax.local_device_count())]
    steps = math.ceil(len(rows) / batch_size)
    config = TrainConfig.model_validate(
        {"logging_steps": steps, "eval_steps": steps, "save_steps": steps, "num_epochs": epochs, "seed": seed}
        | {"per_device_batch_size": batch_size // len(devices), "gradient_accumulation_steps": 1}
        | {"lr_scheduler_type": "constant", "warmup_steps": 0, "output_dir": checkpoint_dir}
    )
    choices = {"model": model, "loss": loss, "optimizer": optimizer, "learning_rate": learning_rate}
    fingerprint = {name: _describe(choice) for name, choice in (choices | {"batch_size": batch_size}).items()}
    run = train(
        model.apply,
        params,
        _Weighted(rows),
        config,
        loss_fn=loss_fn,
        stage="fine_tune",
        eval_rows=None if valid is None else _Weighted(valid),
        eval_fn=eval_fn if measures else None,
        tx=tx,
        fingerprint=None if checkpoint_dir is None else fingerprint | {"data": _digest(rows)},
        callback=on_record,
        shuffle=shuffle,
        devices=devices,
    )
    history = [record | {"epoch": int(record["epoch"])} for record in run.history if _ends_epoch(record)]
    return dataclasses.replace(run, history=history)


def evaluate(
    model: nn.Module, params: PyTree, data: Data, *, metrics: Metrics = "accuracy", batch_size: int = 32
) -> dict[str, float]:
    """The metrics of a model on `data`, without dropout.

    A metric is a name from `losses.METRICS` or a function `metric(outputs, labels)`. It is called once, with NumPy
    arrays of all examples, and the mean of what it returns is reported. Give one, several, or a dict that names them.
    """
    measures = _named(metrics)
    return _measure(_Forward(model), unwrap(params), _as_rows(data), measures, batch_size)


class _Forward:
    """The model as `forward(params, inputs, key)`, in training mode exactly when there is a key."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._arguments = model, inspect.signature(type(model).__call__).parameters

    def __call__(self, params: PyTree, inputs: PyTree, key: Array | None = None) -> PyTree:
        modes: dict[str, Any] = {"train": key is not None, "training": key is not None, "deterministic": key is None}
        modes = {name: value for name, value in modes.items() if name in self._arguments}
        return self._model.apply({"params": params}, inputs, rngs=None if key is None else {"dropout": key}, **modes)

    def with_labels(self, params: PyTree, batch: PyTree) -> tuple[PyTree, PyTree]:
        return self(params, batch[0]), batch[1]


class _Weighted(BatchedRows):
    """Rows with a weight of 1. Padding is a real row with a weight of 0, since zeros might make a loss NaN."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, indices: np.ndarray) -> PyTree:
        return take(self._rows, np.maximum(indices, 0)), (indices != PADDING).astype(np.float32)


def _as_rows(data: Data) -> Rows:
    rows: Any = data
    if isinstance(data, tuple | list) and len(data) == 2:
        rows = Arrays(jax.tree.map(np.asarray, tuple(data), is_leaf=lambda x: isinstance(x, list)))
    sized = hasattr(rows, "__len__") and hasattr(rows, "__getitem__") and not isinstance(rows, Mapping)
    if sized and not len(rows):
        raise InputError("The data has no examples.")
    if not sized or not isinstance(rows[0], tuple | list) or len(rows[0]) != 2:
        raise InputError("The data must be (inputs, labels), or a Grain MapDataset of such pairs, not batched.")
    if len(rows) >= 2**62:
        raise InputError("The data set has no end. Leave out .repeat(), and set epochs.")
    for leaf in jax.tree.leaves(rows[0]):
        if np.asarray(leaf).dtype.kind in "OUS":
            raise InputError(f"Inputs and labels must be numbers, but the first example has {leaf!r}. Encode it.")
    return rows


def _checked(loss: str | Measure, forward: _Forward, params: PyTree, rows: Rows) -> Measure:
    """The loss as a function that gives one number for each example, tried on a few before anything is trained."""
    measure = losses.look_up(loss, losses.LOSSES)
    sample = take(rows, np.arange(7) % len(rows))
    outputs, labels = jax.eval_shape(forward.with_labels, params, sample)
    shape = jax.eval_shape(measure, outputs, labels).shape
    if measure is losses.categorical_crossentropy and isinstance(rows, Arrays) and labels.shape != outputs.shape:
        wrong = np.setdiff1d(rows.arrays[1], np.arange(outputs.shape[-1]))
        if len(wrong):
            raise InputError(
                f"The label {wrong[0]} is no class of the model, which has 0 to {outputs.shape[-1] - 1}. "
                "Renumber the labels, or choose another loss."
            )
    if shape[:1] == (7,):
        return lambda outputs, labels: losses.per_example(measure(outputs, labels))

    # A mean over the batch would count the padding, so such a loss is given the examples one by one.
    one_by_one = jax.vmap(lambda *pair: measure(*jax.tree.map(lambda x: x[None], pair)))

    def is_a_mean(params: PyTree, batch: PyTree) -> Array:
        pair = forward.with_labels(params, batch)
        return jnp.isclose(measure(*pair), one_by_one(*pair).mean(), rtol=1e-2, atol=1e-5, equal_nan=True)

    if shape or not jax.jit(is_a_mean)(params, sample):
        raise InputError(
            "loss must return a value for each example, or the mean of such values, not their sum. "
            "For a loss that couples examples, use train or train_step."
        )
    return one_by_one


def _make_optimizer(optimizer: Optimizer, learning_rate: float) -> optax.GradientTransformation:
    if isinstance(optimizer, optax.GradientTransformation):
        if learning_rate != LEARNING_RATE:
            raise InputError(
                "The optimizer is built already, so learning_rate would have no effect. "
                "Leave it out, or give the optimizer as a name or a function, such as optax.sgd."
            )
        return optimizer
    make: Any = getattr(optax, optimizer.lower(), None) if isinstance(optimizer, str) else optimizer
    if isinstance(optimizer, str) and not (callable(make) and "learning_rate" in inspect.signature(make).parameters):
        raise InputError(f"Optax has no optimizer {optimizer!r}. Try adam, adamw, sgd or rmsprop.")
    return make(learning_rate)


def _named(metrics: Metrics) -> dict[str, Measure]:
    if not isinstance(metrics, Mapping):
        listed = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
        metrics = {x if isinstance(x, str) else getattr(x, "__name__", "metric"): x for x in listed}
        if len(metrics) < len(listed):
            raise InputError("Two metrics have the same name. Give a dict that names each.")
    return {name: losses.look_up(metric, losses.METRICS) for name, metric in metrics.items()}


def _measure(
    forward: _Forward, params: PyTree, rows: Rows, measures: Mapping[str, Measure], batch_size: int
) -> dict[str, float]:
    outputs, labels = map_rows(forward.with_labels, params, rows, batch_size)
    return {name: float(np.asarray(measure(outputs, labels), float).mean()) for name, measure in measures.items()}


def _ends_epoch(record: LogRecord) -> bool:
    return record["epoch"].is_integer()


def _describe(choice: Any) -> str:
    """What can be told of a model, loss or optimizer from one process to the next."""
    if isinstance(choice, optax.GradientTransformation):
        return "built by the caller"
    return " ".join(re.sub(r" (object )?at 0x\w+", "", str(choice)).split())


def _digest(rows: Rows) -> str:
    """Of all arrays in memory, or of a data set's rows at 64 even distances."""
    arrays = rows.arrays if isinstance(rows, Arrays) else take(rows, np.linspace(0, len(rows) - 1, 64).astype(int))
    checksum = hashlib.sha256()
    for array in jax.tree.leaves(arrays):
        checksum.update(np.ascontiguousarray(array).view(np.uint8).data)
    return checksum.hexdigest()[:16]
