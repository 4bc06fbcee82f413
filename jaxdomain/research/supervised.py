"""One call to train or judge any Flax model on inputs and labels. It is `train` with a loss and rows made to fit."""

import dataclasses
import functools
import inspect
import math
import os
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
from jaxdomain.errors import ChangedError, InputError, check_count
from jaxdomain.research import losses
from jaxdomain.research.losses import Measure
from jaxdomain.research.modes import Forward
from jaxdomain.research.pairs import Data, WeightedRows, as_rows, quick_digest
from jaxdomain.training.batches import Arrays, Rows, take
from jaxdomain.training.devices import map_rows
from jaxdomain.training.log import LogRecord
from jaxdomain.training.loop import Run, train
from jaxdomain.training.options import Evaluation, Job
from jaxdomain.training.state import unwrap

Measures = str | Measure | Sequence[str | Measure] | Mapping[str, str | Measure]
Optimizer: TypeAlias = str | optax.GradientTransformation | Callable[[float], optax.GradientTransformation]

LEARNING_RATE = 1e-3
_SAMPLE = 7
"""How many examples a loss is tried on: a number that is unlikely to be the size of another axis."""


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
    metrics: Measures = (),
    shuffle: bool = True,
    seed: int = 42,
    checkpoint_dir: storage.PathLike | None = None,
) -> Run:
    """Trains a model, and returns a `Run`: the new weights in `params`, and a record for each epoch in `history`.

    Args:
        model: Called with a batch of inputs. If it takes `train`, `training` or `deterministic`, that is set too.
        params: The initial weights, or all that `model.init` returned.
        data: `(inputs, labels)`, each an array [N, ...] or a dict of them; or a Grain `MapDataset` of such pairs.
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
        checkpoint_dir: Each epoch is saved there, and the same call resumes from it. Another call is refused.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(64, 2))
        >>> model, data = nn.Dense(2), (x, x.argmax(1))
        >>> run = fine_tune(model, model.init(jax.random.key(0), x), data, epochs=30, learning_rate=0.1)
        >>> evaluate(model, run.params, data)["accuracy"] > 0.9
        True
    """
    epochs = check_count("epochs", epochs)
    batch_size = check_count("batch_size", batch_size)
    params = unwrap(params)
    rows = as_rows(data)
    forward = Forward.of(model)
    tx = _make_optimizer(optimizer, learning_rate)
    evaluation = _evaluation(forward, validation_data, metrics, batch_size)
    pads = len(rows) % batch_size > 0 and len(rows) > batch_size
    loss_of_each = _loss_of_each(loss, forward, params, rows, pads)

    def loss_fn(params: PyTree, apply_fn: Any, batch: PyTree, key: Array | None) -> tuple[Array, Array, dict]:
        pairs, weights = batch
        outputs, labels = forward(params, pairs, key)
        return jnp.sum(loss_of_each(outputs, labels) * weights), weights.sum(), {}

    def on_record(record: LogRecord) -> Any:
        return callback(int(record["epoch"]), record["loss"]) if callback and _ends_epoch(record) else None

    devices = jax.local_devices()[: math.gcd(batch_size, jax.local_device_count())]
    steps_per_epoch = math.ceil(len(rows) / batch_size)
    config = TrainConfig(
        output_dir=None if checkpoint_dir is None else os.fspath(checkpoint_dir),
        num_epochs=epochs,
        per_device_batch_size=batch_size // len(devices),
        gradient_accumulation_steps=1,
        lr_scheduler_type="constant",  # `tx` has its own, so more epochs need no warning of a recomputed one
        warmup_steps=0,
        logging_steps=steps_per_epoch,
        eval_steps=steps_per_epoch,
        save_steps=steps_per_epoch,
        seed=seed,
    )
    # `train` tells any change of its inputs. These name the common ones in the caller's own terms.
    choices = dict(model=model, loss=loss, optimizer=optimizer, learning_rate=learning_rate, batch_size=batch_size)
    fingerprint = {name: _describe(choice) for name, choice in choices.items()}
    if checkpoint_dir is not None:
        fingerprint["data"] = quick_digest(rows)
    try:
        run = train(
            model.apply,
            params,
            WeightedRows(rows),
            config,
            loss_fn=loss_fn,
            tx=tx,
            evaluation=evaluation,
            job=Job("fine_tune", fingerprint),
            callback=on_record,
            shuffle=shuffle,
            devices=devices,
        )
    except ChangedError as error:
        raise ChangedError(
            f"Cannot resume from {checkpoint_dir}, because this has changed: {error.changes}. "
            "Undo the change to resume, or choose another checkpoint_dir to start anew.",
            changes=error.changes,
        ) from None
    history = [record | {"epoch": int(record["epoch"])} for record in run.history if _ends_epoch(record)]
    return dataclasses.replace(run, history=history)


def evaluate(
    model: nn.Module, params: PyTree, data: Data, *, metrics: Measures = "accuracy", batch_size: int = 32
) -> dict[str, float]:
    """Returns the metrics of a model on `data`, without dropout. `model`, `params` and `data` are as for `fine_tune`.

    A metric is a name from `losses.METRICS` or a function `metric(outputs, labels)`. It is called once, with NumPy
    arrays [N, ...] of all examples, and the mean of what it returns is reported. Give one, several, or a dict that
    names them.
    """
    measures = _named(metrics)
    return _measure(Forward.of(model), as_rows(data), measures, batch_size, unwrap(params))


def _evaluation(forward: Forward, data: Data | None, metrics: Measures, batch_size: int) -> Evaluation:
    measures = {f"eval_{name}": measure for name, measure in _named(metrics).items()}
    if data is None:
        if measures:
            raise InputError("metrics are computed on validation_data. Give it, or leave metrics out.")
        return Evaluation()
    rows = as_rows(data)
    fn = functools.partial(_measure, forward, rows, measures, batch_size) if measures else None
    return Evaluation(WeightedRows(rows), fn)


def _loss_of_each(loss: str | Measure, forward: Forward, params: PyTree, rows: Rows, pads: bool) -> Measure:
    """Returns the loss as a function that gives one number for each example, after trying it on a few."""
    measure = losses.look_up(loss, losses.LOSSES)
    sample = take(rows, np.arange(_SAMPLE) % len(rows))
    outputs, labels = jax.eval_shape(forward, params, sample)
    shape = jax.eval_shape(measure, outputs, labels).shape
    if measure is losses.categorical_crossentropy and isinstance(rows, Arrays) and labels.shape != outputs.shape:
        _, all_labels = rows.arrays
        _check_classes(all_labels, num_classes=outputs.shape[-1])

    @jax.vmap
    def one_by_one(outputs: PyTree, labels: PyTree) -> Array:
        batch_of_one = jax.tree.map(lambda x: x[None], (outputs, labels))
        return jnp.mean(measure(*batch_of_one))

    @jax.jit
    def treats_examples_separately(params: PyTree, batch: PyTree) -> Array:
        outputs, labels = forward(params, batch)
        together = jnp.mean(measure(outputs, labels))
        return jnp.isclose(together, one_by_one(outputs, labels).mean(), rtol=1e-2, atol=1e-5, equal_nan=True)

    if shape[:1] == (_SAMPLE,):
        if pads and callable(loss) and not treats_examples_separately(params, sample):
            raise InputError(
                "loss couples the examples of a batch, so it would count the padding of an epoch's last batch. "
                f"Choose a batch_size that divides the {len(rows):,} examples, or use train or train_step."
            )
        return lambda outputs, labels: losses.per_example(measure(outputs, labels))
    if shape or not treats_examples_separately(params, sample):
        raise InputError(
            "loss must return a value for each example, or the mean of such values, not their sum. "
            "For a loss that couples examples, use train or train_step."
        )
    return one_by_one  # a mean over the batch would count the padding


def _check_classes(labels: np.ndarray, num_classes: int) -> None:
    wrong = np.setdiff1d(labels, np.arange(num_classes))
    if len(wrong):
        raise InputError(
            f"The label {wrong[0]} is no class of the model, which has 0 to {num_classes - 1}. "
            "Renumber the labels, or choose another loss."
        )


def _make_optimizer(optimizer: Optimizer, learning_rate: float) -> optax.GradientTransformation:
    if isinstance(optimizer, optax.GradientTransformation):
        if learning_rate != LEARNING_RATE:
            raise InputError(
                "The optimizer is built already, so learning_rate would have no effect. "
                "Leave it out, or give the optimizer as a name or a function, such as optax.sgd."
            )
        return optimizer
    if not isinstance(optimizer, str):
        return optimizer(learning_rate)
    make = getattr(optax, optimizer.lower(), None)
    if not callable(make) or "learning_rate" not in inspect.signature(make).parameters:
        raise InputError(f"Optax has no optimizer {optimizer!r}. Try adam, adamw, sgd or rmsprop.")
    return make(learning_rate)


def _named(metrics: Measures) -> dict[str, Measure]:
    if not isinstance(metrics, Mapping):
        listed = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
        metrics = {x if isinstance(x, str) else getattr(x, "__name__", "metric"): x for x in listed}
        if len(metrics) < len(listed):
            raise InputError("Two metrics have the same name. Give a dict that names each.")
    return {name: losses.look_up(metric, losses.METRICS) for name, metric in metrics.items()}


def _measure(
    forward: Forward, rows: Rows, measures: Mapping[str, Measure], batch_size: int, params: PyTree
) -> dict[str, float]:
    outputs, labels = map_rows(forward, params, rows, batch_size)
    return {name: float(np.asarray(measure(outputs, labels), float).mean()) for name, measure in measures.items()}


def _ends_epoch(record: LogRecord) -> bool:
    return record["epoch"].is_integer()


def _describe(choice: Any) -> str:
    """Words a model, a loss or an optimizer in the same way in every process."""
    if isinstance(choice, optax.GradientTransformation):
        return "built by the caller"
    without_addresses = re.sub(r" (object )?at 0x\w+", "", str(choice))
    return " ".join(without_addresses.split())
