"""Digests of all that `train` is given, so that it never takes another call's checkpoint for its own.

Arrays are digested by their values. A function is digested by the program that JAX traces from it, which holds its body
and all that it closes over. Such a program changes with the libraries too, so digests are grouped by the conditions
under which they were taken, and compared only under the same ones.
"""

import functools
import logging
import platform
import types
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array, PyTree

from jaxdomain import storage
from jaxdomain.errors import InputError
from jaxdomain.training import hosts
from jaxdomain.training.batches import Arrays, Rows, is_endless, take
from jaxdomain.training.devices import AXIS, make_mesh, shape_of, to_host
from jaxdomain.training.learner import Learner
from jaxdomain.training.options import Evaluation
from jaxdomain.training.progress import Digests
from jaxdomain.training.step import Totals, compute_totals
from jaxdomain.training.trees import by_name, checksum, unwrap_keys

logger = logging.getLogger(__name__)

_ALWAYS = "always"
_CHUNK_BYTES = 2**24
_MANY_ROWS = 100_000


def of_inputs(learner: Learner, rows: Rows, evaluation: Evaluation, microbatch_size: int) -> Digests:
    """Digests weights, rows, loss, optimizer and evaluation. All hosts must call it together."""
    libraries = _libraries()
    microbatch = jax.tree.map(lambda x: shape_of(x, leading=(microbatch_size,)), rows[0])
    mapping = "pmap" if learner.config.parallelism == "pmap" else "jit"
    return {
        _ALWAYS: {
            "the initial weights": _of_arrays(learner.start),
            "the frozen weights": _of_arrays(learner.adaptation.frozen),
            "the rows": hosts.on_first_host(lambda: _of_rows(rows)),
            "the held-out rows": hosts.on_first_host(lambda: _of_rows(evaluation.rows)),
            "how the best step is chosen": storage.digest([evaluation.greater_is_better, evaluation.at_start]),
        },
        libraries: {
            "the optimizer": _of_optimizer(learner.own_optimizer, learner.params),
            "the penalty": _of_penalty(learner.adaptation.penalty_fn, learner.params),
            "the metrics": storage.digest(_code_of(evaluation.fn)),
        },
        f"{libraries}, {mapping}, micro-batches of {microbatch_size}": {
            "the model or the loss": _of_loss(learner, microbatch),
        },
    }


def of_start(learner: Learner) -> Digests:
    """Digests a state to go on from, which is all that the fingerprint of a `Job` cannot vouch for."""
    return {_ALWAYS: {"the initial weights": _of_arrays(learner.start)} if learner.goes_on else {}}


def _of_arrays(tree: PyTree) -> str:
    leaves = by_name(unwrap_keys(tree))
    return storage.digest([checksum({name: to_host(leaf)}) for name, leaf in leaves.items()])


def _of_rows(rows: Rows | None) -> str | None:
    if rows is None or not len(rows):
        return None
    if is_endless(rows):
        raise InputError(
            "The rows have no end, so a checkpoint could not be told from one of other rows. "
            "Leave out .repeat(): the loop takes as many epochs as it needs."
        )
    if len(rows) > _MANY_ROWS and not isinstance(rows, Arrays):
        logger.info("Reading all %s rows once, to tell this run's checkpoints from any others.", f"{len(rows):,}")
    row_bytes = sum(np.asarray(x).nbytes for x in jax.tree.leaves(rows[0]))
    size = max(_CHUNK_BYTES // max(row_bytes, 1024), 1)
    chunks = (np.arange(start, min(start + size, len(rows))) for start in range(0, len(rows), size))
    return storage.digest([checksum(by_name(take(rows, chunk))) for chunk in chunks])


def _of_optimizer(tx: optax.GradientTransformation | None, params: PyTree) -> str | None:
    """Digests an optimizer that the caller built. That of a config is told by the config's keys."""
    if tx is None:
        return None

    def start_and_update(params: PyTree, grads: PyTree, opt_state: PyTree) -> PyTree:
        return tx.init(params), tx.update(grads, opt_state, params)

    shapes = jax.tree.map(shape_of, params)
    return _of_program(start_and_update, shapes, shapes, jax.eval_shape(tx.init, shapes))


def _of_penalty(penalty_fn: Callable[[PyTree], Array] | None, params: PyTree) -> str | None:
    return None if penalty_fn is None else _of_program(jax.value_and_grad(penalty_fn), params)


def _of_loss(learner: Learner, microbatch: PyTree) -> str:
    """Digests the loss with its gradient, since a `stop_gradient` leaves no trace in the value."""

    def loss(params: PyTree, frozen: PyTree, batch: PyTree, key: Array) -> tuple[Array, Totals]:
        apply_fn = learner.apply_fn if frozen is None else functools.partial(learner.apply_fn, frozen)
        totals = compute_totals(params, apply_fn, batch, key, loss_fn=learner.loss_fn)
        return totals.loss_sum, totals

    gradient = jax.grad(loss, has_aux=True)
    arguments = (learner.params, learner.adaptation.frozen, microbatch, jax.eval_shape(jax.random.key, 0))
    if learner.config.parallelism == "pmap":  # where a loss may name the axis, in a collective
        return _of_program(jax.vmap(gradient, in_axes=None, out_axes=None, axis_size=1, axis_name=AXIS), *arguments)
    with jax.set_mesh(make_mesh(jax.local_devices()[:1])):
        return _of_program(gradient, *arguments)


def _of_program(fn: Callable[..., Any], *arguments: PyTree) -> str:
    def program(*arguments: PyTree) -> PyTree:  # so that the function's own name is not in the text
        return fn(*arguments)

    return storage.digest(jax.jit(program).lower(*jax.tree.map(shape_of, arguments)).as_text())


def _code_of(x: Any) -> Any:
    """Describes a function that runs on the host, and so cannot be traced, by its bytecode and its constants."""
    match x:
        case functools.partial():
            return _code_of((x.func, x.args, x.keywords))
        case types.FunctionType():
            return _code_of((x.__code__, x.__defaults__))
        case types.CodeType():
            return [x.co_code.hex(), x.co_names, _code_of(x.co_consts)]
        case Mapping():
            return _code_of(tuple(x.items()))
        case tuple():
            return [_code_of(each) for each in x]
        case str() | int() | float():
            return x
    return type(x).__name__


@functools.cache
def _libraries() -> str:
    versions = [f"{name} {metadata.version(name)}" for name in ("jaxdomain", "jax", "flax", "optax")]
    return ", ".join([*versions, f"Python {platform.python_version()}", jax.default_backend()])
