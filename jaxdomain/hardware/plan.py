"""`jaxdomain plan`: compiles a run's real steps for accelerators that are not here, and reports their costs."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxdomain import storage
from jaxdomain.config.run import RunConfig
from jaxdomain.config.settings import Settings
from jaxdomain.errors import InputError
from jaxdomain.hardware.topology import Topology, describe
from jaxdomain.workflows.inputs import RunTables

if TYPE_CHECKING:
    from jaxdomain.hardware.passes import PassPlan
    from jaxdomain.hardware.sizing import StagePlan

logger = logging.getLogger(__name__)


def plan(config: RunConfig, topology: str, search: bool = True) -> list["StagePlan | PassPlan"]:
    """Reads the run's inputs for the sizes of its vocabulary and rows, and compiles each of its programs.

    With `search` it compiles a few more, to find the largest micro-batch that fits.
    Call it in a fresh process: the compilers read their settings once.
    """
    with describe(topology) as chips:
        folder = storage.as_path(config.output)  # a bucket may be out of this machine's reach
        inputs = RunTables.read(config, None if storage.is_remote(folder) else Settings.read(folder, config.sections))
        logger.info("Compiling the run's programs for %s, which takes minutes.", topology)
        try:
            return list(plans_for(inputs, chips, search))
        except RuntimeError as error:
            if "cuDNN not found" not in str(error):
                raise
            raise InputError(
                "These cards would run cuDNN's attention, and cuDNN is not installed. "
                "Install jaxdomain with its `cuda` extra, or set model.attention: xla."
            ) from None


def plans_for(inputs: RunTables, chips: Topology, search: bool = True) -> Iterator["StagePlan | PassPlan"]:
    """Yields the plan of each program, in the order in which a run would start them."""
    from jaxdomain.hardware import passes  # these import JAX, which had to wait for the topology
    from jaxdomain.hardware.lowering import accelerator_stages
    from jaxdomain.hardware.sizing import plan_stage

    stages = accelerator_stages(inputs)
    if stages.pretraining is not None:
        yield plan_stage(stages.pretraining, chips, search)
        yield passes.plan_evaluation(stages.pretraining, chips)
    if stages.tuning is None:
        return
    embedding = passes.plan_embedding(stages.tuning, chips)
    yield embedding
    if head := passes.plan_head(stages.tuning, chips):
        yield head
    if joint := stages.joint:
        steps = plan_stage(joint, chips, search)
        yield steps
        yield embedding.beside(steps.given.held, f"{joint.name}, evaluation")
    yield passes.plan_scoring(stages.tuning, chips)
