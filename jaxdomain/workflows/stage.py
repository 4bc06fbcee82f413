"""A stage of training, described once for `run`, for `plan` and for a loop of your own."""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from jaxtyping import PyTree

from jaxdomain import storage, training
from jaxdomain.batch import LossFn
from jaxdomain.config.training import TrainConfig
from jaxdomain.data import Partitions
from jaxdomain.errors import InputError
from jaxdomain.saved import Params, SavedModel, flatten
from jaxdomain.training.chained import Chained
from jaxdomain.training.datasets import RowDataset
from jaxdomain.training.devices import make_mesh, to_host, training_batches
from jaxdomain.training.feeding import Workers, read_ahead
from jaxdomain.training.step import PenaltyFn


class Weights(NamedTuple):
    """The weights that a stage trains, and any that it reads but leaves as they are."""

    trained: Params
    frozen: Params | None = None


class Stage(abc.ABC):
    """A model with its first weights, its rows and its loss: all that `train_step` needs, as `run` would give it.

    `jd.pretraining` and `jd.finetuning` make one.

    Attributes:
        name: Of its checkpoints' folder, and of its records in the log.
        config: Its settings, with those filled in that follow from the preset and the data.
        module: Has the `apply` that the loss calls. If some weights are frozen, that takes them first.
        rows: A Grain `MapDataset`. Each item is a row of a batch, and a row of zeros weighs nothing.
        loss_fn: For `train_step`.
        penalty_fn: For `train_step`, if the config asks for a penalty on the weights.
        learning_rates: Peak rates of their own, for top-level keys of the weights.
        portable_rows: Whether worker processes can make the rows, which they cannot if that takes a device.
        flops_per_row: Of a forward and a backward pass, as far as they count towards the MFU.
    """

    name: str
    config: TrainConfig
    module: Any
    rows: RowDataset
    loss_fn: LossFn
    penalty_fn: PenaltyFn | None = None
    learning_rates: Mapping[str, float] | None = None
    portable_rows: bool = True
    flops_per_row: float = 0

    @abc.abstractmethod
    def make_weights(self) -> Weights:
        """The weights to start from. They depend on the config and the data alone."""

    @abc.abstractmethod
    def to_saved(self, params: Params) -> SavedModel:
        """The whole model with these trained weights, ready to score."""

    @functools.cached_property
    def weights(self) -> Weights:
        return jax.device_get(self.make_weights())

    @property
    def params(self) -> Params:
        """The weights to train, as they are before the first step."""
        return self.weights.trained

    @functools.cached_property
    def model(self) -> Any:
        """For `create_state`: the Flax module or, under LoRA, a stand-in that holds the frozen weights too."""
        frozen = self.weights.frozen
        return self.module if frozen is None else _WithFrozenWeights(self.module, frozen)

    @property
    def batch_size(self) -> int:
        """The rows in one of `run`'s steps, over all devices."""
        return min(len(self.rows), self.config.rows_per_device * jax.device_count())

    @property
    def num_steps(self) -> int:
        """How many steps `run` takes, unless it stops early."""
        return self.config.steps_for(len(self.rows), self.batch_size)

    def optimizer(self) -> optax.GradientTransformation:
        """The one that `run` uses: clipping, then AdamW or Muon under a schedule of `num_steps`."""
        return training.make_optimizer(self.config, self.num_steps, self.learning_rates)

    def batches(self) -> Iterator[PyTree]:
        """This host's share of the batches that `run` trains on, in their order."""
        mesh = make_mesh()
        batches = training_batches(self.rows.source, self.config, mesh, self.batch_size)
        workers = Workers.choose(self.config, mesh.local_devices, self.portable_rows)
        return read_ahead(batches, range(self.num_steps), workers)

    def save(self, params: Params, path: storage.PathLike) -> None:
        """Writes a saved model with these weights, which `jd.load` and the commands open. Every host must call it."""
        saved = self.to_saved(self._checked(params))
        training.hosts.on_first_host(lambda: saved.save(path))

    def trace(
        self, devices: Sequence[Any], config: TrainConfig | None = None, *, evaluation: bool = False
    ) -> jax.stages.Traced:
        """The step that `run` would compile for these devices, perhaps under other settings. No weights are made.

        With `evaluation`, it is the program that gives the loss on held-out rows.
        """
        shapes = jax.eval_shape(self.make_weights)
        return training.trace_step(
            self.module.apply,
            shapes.trained,
            self.rows[0],
            config or self.config,
            loss_fn=self.loss_fn,
            devices=devices,
            adaptation=training.Adaptation(shapes.frozen, self.learning_rates, self.penalty_fn),
            evaluation=evaluation,
        )

    def _train(
        self,
        job: training.Job,
        evaluation: training.Evaluation,
        state: TrainState | None = None,
        callback: training.Callback | None = None,
    ) -> training.Run:
        """Runs our loop on this stage. The job's fingerprint must cover the first weights, the rows and the loss."""
        job = dataclasses.replace(
            job, name=self.name, flops_per_row=self.flops_per_row, vouched=True, portable_rows=self.portable_rows
        )
        return training.train(
            self.module.apply,
            self.params if state is None else state,
            self.rows.source,
            self.config,
            loss_fn=self.loss_fn,
            adaptation=training.Adaptation(self.weights.frozen, self.learning_rates, self.penalty_fn),
            evaluation=evaluation,
            job=job,
            callback=callback,
        )

    def _checked(self, params: Params) -> Params:
        """The user's weights in NumPy and fp32, if they suit this stage's model."""
        if not isinstance(params, Mapping):
            raise InputError(f"`save` takes the weights, not a {type(params).__name__}. Give `state.params`.")
        params = to_host(params)
        given = {name: weight.shape for name, weight in flatten(params).items()}
        needed = {name: weight.shape for name, weight in flatten(self.params).items()}
        for name in needed | given:
            if given.get(name) != needed.get(name):
                raise InputError(
                    f"The weight {name} has the shape {given.get(name)}, where this stage's has {needed.get(name)}. "
                    "Give weights like `stage.params`, with no axis for devices."
                )
        params = jax.tree.map(lambda weight: weight.astype(np.float32), params)
        for name, weight in flatten(params).items():
            if not np.isfinite(weight).all():
                raise InputError(f"The weight {name} is not finite, so nothing was saved. Lower the learning rate.")
        return params


def join_rows(partitions: Partitions[training.Rows]) -> RowDataset:
    """The rows of all partitions. Those of a single one are all at hand, and can be shuffled as a whole."""
    if len(partitions) == 1:
        return RowDataset(partitions.first)
    return RowDataset(Chained(partitions.first, partitions.sizes, partitions.load))


@dataclasses.dataclass(frozen=True, eq=False)
class _WithFrozenWeights:
    module: Any
    frozen: Params = dataclasses.field(repr=False)

    def apply(self, variables: Params, *inputs: Any, **mode: Any) -> Any:
        return self.module.apply(self.frozen, variables, *inputs, **mode)
