"""The commands that ask about accelerators: `plan` and `selftest`."""

from typing import Literal

from jaxdomain.cli import process
from jaxdomain.cli.arguments import Config, RunFlags
from jaxdomain.config.run import RunConfig
from jaxdomain.config.training import Precision


def plan(config: Config, /, topology: str, keys: RunFlags, search: bool = True) -> None:
    """Prints the memory and the traffic of each stage, and the most MFU that the chips and their host allow.

    Args:
        topology: A TPU slice such as v5e:2x4, or a number of GPUs such as h100:8 or a100:8.
        search: Also find the largest micro-batch that fits, which takes a few more compilations.
    """
    from jaxdomain.hardware.plan import plan

    programs = plan(RunConfig.read(config, keys), topology, search)
    print(*programs, sep="\n")
    print("The whole run fits." if all(each.fits for each in programs) else "The run does not fit as it is.")


def selftest(
    preset: Literal["tiny", "small", "24m-wide", "330m-wide"] | None = None, precision: Precision = "auto"
) -> None:
    """Prints each check, and the speed.

    Args:
        preset: The model to train. By default `tiny` on a CPU, and `24m-wide` on accelerators.
        precision: Of activations. A GPU without bf16 needs fp16.
    """
    from jaxdomain.hardware.selftest import selftest
    from jaxdomain.training import enable_compilation_cache

    enable_compilation_cache(process.cache_folder())
    for line in selftest(preset, precision):
        print(line, flush=True)
    print("All checks passed.")
