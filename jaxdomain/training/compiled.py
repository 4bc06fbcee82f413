"""The step as the loop runs it: on a mesh, compiled once, with the state's buffers donated."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from jaxdomain.batch import LossFn
from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import InputError
from jaxdomain.training.batches import Rows, Split
from jaxdomain.training.devices import (
    AXIS,
    gather_small,
    local_batches,
    make_mesh,
    place,
    place_batch,
    shape_of,
    weight_shardings,
)
from jaxdomain.training.learner import Learner
from jaxdomain.training.options import Adaptation
from jaxdomain.training.step import Metrics, Totals, apply_gradients, compute_gradients, compute_totals


class StepResult(NamedTuple):
    """What a step reports. The totals are left undivided, so that the log can add up several steps."""

    totals: Totals
    metrics: Metrics


StepFn = Callable[[TrainState, PyTree], tuple[TrainState, StepResult]]


class ShardedStep:
    """A learner's programs on a mesh. Frozen weights are an argument of each, so that they are not compiled into it."""

    def __init__(self, learner: Learner, mesh: Mesh, batch_size: int, num_steps: int) -> None:
        self.learner = learner
        self.mesh = mesh
        self.split = Split(batch_size, mesh.size, learner.config.per_device_batch_size)
        self._parallelism = learner.config.parallelism
        self._whole = NamedSharding(mesh, P())
        self._make_state = learner.state_maker(num_steps)
        self.state_shapes = self._abstract(jax.eval_shape(self._fresh_state, learner.start))
        """The shapes of the state, with the shardings that it gets."""
        self._create = jax.jit(self._fresh_state, out_shardings=self._shardings(self.state_shapes))
        self._evaluate = jax.jit(self._totals, out_shardings=self._whole)

    def first_state(self) -> TrainState:
        """Builds the state on the mesh, in buffers of its own: the step donates them, and `start` is the caller's."""
        return self._create(self._place(self.learner.start))

    def trace(self, row: PyTree) -> jax.stages.Traced:
        """Traces the training step. Only the shapes of the row and of the weights are used."""
        batch = self._batch_shapes(row, self.split.padded_size)
        frozen = self._abstract(self.learner.adaptation.frozen)
        key = shape_of(jax.eval_shape(jax.random.key, 0), self._whole)
        step = jax.jit(self._train, donate_argnums=0, out_shardings=(self._shardings(self.state_shapes), self._whole))
        with jax.set_mesh(self.mesh):
            return step.trace(self.state_shapes, frozen, batch, key)

    def trace_evaluation(self, row: PyTree) -> jax.stages.Traced:
        """Traces the largest batch of `evaluate`. The optimizer's state stays an argument, as it stays in memory."""
        batch = self._batch_shapes(row, self.mesh.size * self.split.max_per_device)
        frozen = self._abstract(self.learner.adaptation.frozen)
        totals = jax.jit(self._totals, out_shardings=self._whole, keep_unused=True)
        with jax.set_mesh(self.mesh):
            return totals.trace(self.state_shapes, frozen, batch)

    def compile(self, row: PyTree) -> StepFn:
        """Returns a function that starts one step on this host's rows, and returns without waiting for it."""
        # A typed key cannot be spread over several hosts, but its integers can.
        key_data = np.asarray(jax.random.key_data(jax.random.key(self.learner.config.seed)))
        key = jax.random.wrap_key_data(self._place(key_data))
        if self._parallelism == "pmap":
            return self._pmapped(key)
        compiled = self.trace(row).lower().compile()
        return lambda state, batch: compiled(state, self._frozen, place_batch(batch, self.mesh), key)

    def evaluate(self, state: TrainState, rows: Rows) -> list[Totals]:
        """Returns the loss's totals for each batch of `rows`, without dropout."""
        split = Split.for_inference(len(rows), self.mesh.size, self.split.max_per_device)
        totals = []
        for batch in local_batches(rows, split, self.mesh).one_epoch():
            placed = place_batch(batch, self.mesh)
            with jax.set_mesh(self.mesh):
                totals.append(self._evaluate(state, self._frozen, placed))
        return jax.device_get(totals)

    def _pmapped(self, key: Array) -> StepFn:
        if jax.process_count() > 1:
            raise InputError("parallelism: pmap runs on one host only. Use data or fsdp.")
        step = jax.pmap(
            functools.partial(self._train, axis_name=AXIS),
            AXIS,
            in_axes=(None, None, 0, None),
            out_axes=None,
            devices=list(self.mesh.devices),
            donate_argnums=0,
        )

        def by_device(x: np.ndarray) -> np.ndarray:
            return x.reshape(self.mesh.size, len(x) // self.mesh.size, *x.shape[1:])

        return lambda state, batch: step(state, self._frozen, jax.tree.map(by_device, batch), key)

    def _fresh_state(self, start: PyTree) -> TrainState:
        # With a dtype, Python's numbers lose their weak type, which would change after the first step.
        return jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype), self._make_state(start))

    def _train(
        self, state: TrainState, frozen: PyTree, batch: PyTree, key: Array, axis_name: str | None = None
    ) -> tuple[TrainState, StepResult]:
        """Runs the two halves of `train_step`."""
        grads, totals = compute_gradients(
            state.replace(apply_fn=self._apply_fn(frozen)),
            batch,
            key,
            loss_fn=self._loss,
            num_microbatches=self.split.num_microbatches,
            axis_name=axis_name,
        )
        state, metrics = apply_gradients(state, grads, totals.weight, penalty_fn=self.learner.adaptation.penalty_fn)
        return state, StepResult(totals, metrics)

    def _totals(self, state: TrainState, frozen: PyTree, batch: PyTree) -> Totals:
        return compute_totals(state.params, self._apply_fn(frozen), batch, None, loss_fn=self._loss)

    def _loss(self, params: PyTree, *arguments: Any) -> Any:
        return self.learner.loss_fn(self._gather(params), *arguments)

    def _apply_fn(self, frozen: PyTree) -> Callable[..., Any]:
        apply_fn = self.learner.apply_fn
        return apply_fn if frozen is None else functools.partial(apply_fn, self._gather(frozen))

    def _gather(self, params: PyTree) -> PyTree:
        return gather_small(params) if self._parallelism == "fsdp" else params

    @functools.cached_property
    def _frozen(self) -> PyTree:
        return self._place(self.learner.adaptation.frozen)

    def _shardings(self, tree: PyTree) -> PyTree:
        return weight_shardings(tree, self.mesh, self._parallelism)

    def _abstract(self, tree: PyTree) -> PyTree:
        return jax.tree.map(shape_of, tree, self._shardings(tree))

    def _batch_shapes(self, row: PyTree, size: int) -> PyTree:
        by_row = NamedSharding(self.mesh, P(AXIS))
        return jax.tree.map(lambda x: shape_of(x, by_row, leading=(size,)), row)

    def _place(self, tree: PyTree) -> PyTree:
        return place(tree, self._shardings(tree))


def trace_step(
    apply_fn: Callable[..., Any],
    params: PyTree,
    row: PyTree,
    config: TrainConfig,
    *,
    loss_fn: LossFn,
    devices: Sequence[Any],
    adaptation: Adaptation = Adaptation(),
    evaluation: bool = False,
) -> jax.stages.Traced:
    """Traces the step that `train` would compile for these devices, which need not be here, or else its `evaluation`.

    Of the weights and the row, which has no batch axis, only shapes and dtypes are used. `pmap` is traced as `data`.
    """
    learner = Learner(apply_fn, params, loss_fn, config, None, adaptation)
    mesh = make_mesh(devices)
    num_steps = config.max_steps or 10_000  # the length changes only constants
    step = ShardedStep(learner, mesh, config.rows_per_device * mesh.size, num_steps)
    return step.trace_evaluation(row) if evaluation else step.trace(row)
