"""The commands that train: `demo`, `run` and its stages."""

from collections.abc import Callable
from typing import Any

from jaxdomain.cli import process
from jaxdomain.cli.arguments import Config, RunFlags
from jaxdomain.cli.commands.judging import print_verdict
from jaxdomain.config.run import RunConfig


def demo(output: str = "runs/demo") -> None:
    """Runs the demo.

    Args:
        output: The folder for the data and the run.
    """
    from jaxdomain.workflows.demo import set_up

    print("This log is synthetic. Its label depends on the order of two events and on a tabular feature.", flush=True)
    _run(set_up(output), synthetic=True)


def run(config: Config, /, keys: RunFlags, quick: bool = False) -> None:
    """Runs all stages.

    Args:
        quick: Gives a first answer in about a minute, with little or no pre-training, in the folder OUTPUT/quick.
    """
    _run(_read(config, keys), quick=quick)


def stages_until(last: str) -> Callable[..., None]:
    """The command that runs a config's stages up to `last`."""

    def command(config: Config, /, keys: RunFlags) -> None:
        _run(_read(config, keys), last)

    return command


def _read(path: str, keys: RunFlags) -> RunConfig:
    from jaxdomain.ingest.overwrites import check_run_overwrites

    config = RunConfig.read(path, keys)
    check_run_overwrites(config, path)
    return config


def _run(config: RunConfig, until: Any = None, quick: bool = False, synthetic: bool = False) -> None:
    from jaxdomain.training import enable_compilation_cache
    from jaxdomain.workflows import pipeline
    from jaxdomain.workflows.quick import quick_output

    if until != "prepare":
        enable_compilation_cache(process.cache_folder())
    metrics = pipeline.run(config, until, quick=quick, synthetic=synthetic)
    output = quick_output(config) if quick else config.output
    if metrics is None:
        print(f"The results are in {output}.")
        return
    if config.questions:
        for name, own in metrics.items():
            print(f"{name}: ", end="")
            print_verdict(own)
        print(f"The models are in {output}/questions, and the list of reports is {output}/index.html.")
        return
    print_verdict(metrics)
    model = "pretrained" if config.labels is None else "model"
    print(f"The model is {output}/{model}, and the report is {output}/report.html.")
