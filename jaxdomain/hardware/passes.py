"""The memory that a run's lesser programs take on a chip: evaluations, the head's steps, embedding and scoring."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxdomain.hardware.sizing import compile_for, verdict
from jaxdomain.hardware.topology import Topology
from jaxdomain.models import JointFusionModel
from jaxdomain.rows.windows import WindowRows
from jaxdomain.scoring.jax_backend import matmul_precision, rows_per_device
from jaxdomain.training.devices import make_mesh, shape_of
from jaxdomain.workflows.finetuning import Finetuning
from jaxdomain.workflows.head import HeadStage
from jaxdomain.workflows.stage import Stage, Weights


class PassPlan(NamedTuple):
    """A program on one chip. `needed` and `usable` are in GiB."""

    name: str
    batch: str
    needed: float | None
    usable: float

    @property
    def fits(self) -> bool:
        return self.needed is not None and self.needed <= self.usable

    def beside(self, held: float, name: str) -> "PassPlan":
        """The same program under another name, while the chip holds so many GiB more."""
        return self._replace(name=name, needed=None if self.needed is None else self.needed + held)

    def __str__(self) -> str:
        return f"{self.name}: {self.batch} {verdict(self.needed, self.usable, self.fits)}"


def plan_evaluation(stage: Stage, topology: Topology) -> PassPlan:
    """Compiles the stage's loss on held-out rows, beside the whole state of its training."""
    _, needed = compile_for(stage.trace(topology.devices, evaluation=True), topology)
    batch = f"{stage.config.per_device_batch_size} rows"
    return PassPlan(f"{stage.name}, evaluation", batch, needed, topology.chip.usable_memory)


def plan_head(tuning: Finetuning, topology: Topology) -> PassPlan | None:
    """Compiles the step of the head alone, if it takes any."""
    if tuning.head_config is None:
        return None
    _, needed = compile_for(_ShapesOfHead(tuning, tuning.head_config).trace(topology.devices), topology)
    batch = f"{tuning.head_config.per_device_batch_size} examples"
    return PassPlan("head", batch, needed, topology.chip.usable_memory)


def plan_embedding(tuning: Finetuning, topology: Topology) -> PassPlan:
    """Compiles the pass that embeds examples in fine-tuning: for the head, and to evaluate the joint steps."""
    return _plan_embed("embedding", tuning.model, tuning, topology)


def plan_scoring(tuning: Finetuning, topology: Topology) -> PassPlan:
    """Compiles the same pass as a saved model runs it."""
    model = tuning.model.clone(config=tuning.model.config.replace(attention="auto"), dtype=np.float32)
    return _plan_embed("scoring", model, tuning, topology)


def _plan_embed(name: str, model: JointFusionModel, tuning: Finetuning, topology: Topology) -> PassPlan:
    device = topology.devices[0]
    mesh = make_mesh([device])
    on_chip = NamedSharding(mesh, PartitionSpec())
    rows = tuning.first_rows.windows
    num_rows = rows_per_device(device.platform, rows.layout.length, rows.layout.capacity)

    def embed(transformer: PyTree, batch: PyTree) -> PyTree:
        return model.apply({"params": {"transformer": transformer}}, *batch, method="embed")

    weights = jax.tree.map(lambda x: shape_of(x, on_chip), jax.eval_shape(tuning.make_transformer))
    batch = jax.tree.map(lambda x: shape_of(x, on_chip, leading=(num_rows,)), rows[0])
    with jax.set_mesh(mesh), jax.default_matmul_precision(matmul_precision(device.platform, model.dtype)):
        _, needed = compile_for(jax.jit(embed).trace(weights, batch), topology)
    return PassPlan(name, f"{num_rows} rows in {np.dtype(model.dtype).name}", needed, topology.chip.usable_memory)


class _ShapesOfHead(HeadStage):
    """The head's stage with weights and rows of the right shapes, for which nothing is embedded or fitted."""

    def make_weights(self) -> Weights:
        return Weights({"head": self.tuning.make_head()})

    def embed(self, windows: WindowRows, devices: Any = None) -> np.ndarray:
        shape = int(np.sum(windows.examples >= 0)), self.tuning.model.config.embedding_size
        return np.broadcast_to(np.float32(0), shape)
