"""Counts the collectives of the real steps on 8 CPU devices: python benchmarks/traffic.py [CONFIG ...]

The steps are compiled in bf16 and never run. They are counted as XLA's partitioner leaves them, since the CPU's later
passes widen bf16 to fp32. XLA's attention stands in for the fused kernels: each works on a device's own rows, and sends
nothing. The last line is a JSON object of the GB that a device sends in a step.
"""

import argparse
import json
import pathlib
import tempfile

import jax
from common import accelerator_configs

from jaxdomain.hardware import costs
from jaxdomain.hardware.lowering import accelerator_stages
from jaxdomain.workflows.inputs import RunTables

NAMES = (
    "paper_24m",
    "paper_330m",
    "paper_330m_fsdp",
    "default_24m_wide",
    "default_330m_wide",
    "default_330m_wide_fsdp",
)
NUM_DEVICES = 8


def partitioned(traced: jax.stages.Traced) -> str:
    """The program's text after the SPMD pass."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
        traced.lower().compile(options | {"xla_backend_optimization_level": 0})
        (dump,) = pathlib.Path(folder).glob("*.after_spmd-partitioning.*")
        return dump.read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CONFIG", help="by default all")
    names, gigabytes = parser.parse_args().names, {}
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", NUM_DEVICES)
    jax.config.update("jax_enable_compilation_cache", False)  # a program from the cache is not dumped
    with tempfile.TemporaryDirectory() as folder:
        configs = accelerator_configs(pathlib.Path(folder))
        if unknown := set(names) - configs.keys():
            parser.error(f"there is no config {unknown.pop()}; choose from: {', '.join(configs)}")
        for name in names or NAMES:
            config = configs[name]
            config = config.replace(model=config.model.replace(attention="xla"))
            for stage in accelerator_stages(RunTables.read(config)).of_transformer:
                kinds = costs.traffic(partitioned(stage.trace(jax.devices())), NUM_DEVICES)
                sent = sum(kinds.values())
                parts = ", ".join(f"{kind} {size / 1e9:.2f}" for kind, size in kinds.items())
                print(f"{name} {stage.name}: {sent / 1e9:.2f} GB ({parts})", flush=True)
                gigabytes[name if stage.name == "pretrain" else f"{name}_{stage.name}"] = round(sent / 1e9, 2)
    print(json.dumps(gigabytes))


if __name__ == "__main__":
    main()
