"""`jaxdomain plan`: compiles a run's real steps with libtpu, on a machine that has no TPU, and reports their costs."""

import importlib.util
import math
import os
import re
import tempfile
from typing import TYPE_CHECKING

from jaxdomain import storage
from jaxdomain.config.defaults import read_defaults
from jaxdomain.config.run import RunConfig
from jaxdomain.errors import InputError
from jaxdomain.hardware.chips import TPUS
from jaxdomain.workflows.inputs import Inputs

if TYPE_CHECKING:
    from jaxdomain.hardware.sizing import StagePlan


def plan(config: RunConfig, topology: str, search: bool = True) -> list["StagePlan"]:
    """Reads the run's inputs for the sizes of its vocabulary and features, and compiles each stage's step.

    With `search` it compiles a few more, to find the largest micro-batch that fits.
    Call it in a fresh process: libtpu reads its settings once.
    """
    if not (match := re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*){1,2})", topology)) or match[1] not in TPUS:
        raise InputError(f"'{topology}' is not a topology. Write it like v5e:2x4, for one of: {', '.join(TPUS)}.")
    if importlib.util.find_spec("libtpu") is None:
        raise InputError("`plan` needs libtpu. Install jaxdomain with its `tpu` extra, in an environment of its own.")
    chip = TPUS[match[1]]
    folder = storage.as_path(config.output)  # a bucket may be out of this machine's reach
    inputs = Inputs.read(config, None if storage.is_remote(folder) else read_defaults(folder))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as logs:
        os.environ.update(  # told all this, libtpu does not ask the cloud's metadata server
            JAX_PLATFORMS="cpu",
            TPU_SKIP_MDS_QUERY="1",
            TPU_ACCELERATOR_TYPE=f"{chip.name}-{chip.cores * math.prod(map(int, match[2].split('x')))}",
            TPU_WORKER_ID="0",
            TPU_WORKER_HOSTNAMES="localhost",
            ALLOW_MULTIPLE_LIBTPU_LOAD="1",
            TPU_LOG_DIR=logs,
        )
        import jax
        from jax.experimental import topologies

        from jaxdomain.hardware.lowering import accelerator_stages
        from jaxdomain.hardware.sizing import plan_stage

        try:
            devices = topologies.get_topology_desc(topology, "tpu").devices
        except jax.errors.JaxRuntimeError as error:
            raise InputError(f"libtpu does not know the topology {topology}: {error}") from None
        return [plan_stage(stage, devices, chip, search) for stage in accelerator_stages(inputs)]
