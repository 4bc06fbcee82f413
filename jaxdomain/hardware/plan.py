"""`jaxdomain plan`: compiles a run's real steps for accelerators that are not here, and reports their costs."""

from typing import TYPE_CHECKING

from jaxdomain import storage
from jaxdomain.config.run import RunConfig
from jaxdomain.config.settings import Settings
from jaxdomain.errors import InputError
from jaxdomain.hardware.topology import describe
from jaxdomain.workflows.inputs import RunTables

if TYPE_CHECKING:
    from jaxdomain.hardware.sizing import ScoringPlan, StagePlan


def plan(config: RunConfig, topology: str, search: bool = True) -> list["StagePlan | ScoringPlan"]:
    """Reads the run's inputs for the sizes of its vocabulary and rows, and compiles each stage's step, and scoring.

    With `search` it compiles a few more, to find the largest micro-batch that fits.
    Call it in a fresh process: the compilers read their settings once.
    """
    with describe(topology) as chips:
        from jaxdomain.hardware.lowering import accelerator_stages  # these import JAX, which had to wait
        from jaxdomain.hardware.sizing import plan_scoring, plan_stage
        from jaxdomain.workflows.joint import JointStage

        folder = storage.as_path(config.output)  # a bucket may be out of this machine's reach
        inputs = RunTables.read(config, None if storage.is_remote(folder) else Settings.read(folder, config.sections))
        plans: list[StagePlan | ScoringPlan] = []
        try:
            for stage in accelerator_stages(inputs):
                plans.append(plan_stage(stage, chips, search))
                if isinstance(stage, JointStage):
                    plans.append(plan_scoring(stage.tuning, chips))
        except RuntimeError as error:
            if "cuDNN not found" not in str(error):
                raise
            raise InputError(
                "These cards would run cuDNN's attention, and cuDNN is not installed. "
                "Install jaxdomain with its `cuda` extra, or set model.attention: xla."
            ) from None
        return plans
