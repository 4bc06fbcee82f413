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


def stages_until(last: str | None) -> Callable[..., None]:
    """The command that runs a config's stages up to `last`, or all of them."""

    def command(config: Config, /, keys: RunFlags) -> None:
        from jaxdomain.ingest.overwrites import check_run_overwrites

        settings = RunConfig.read(config, keys)
        check_run_overwrites(settings, config)
        _run(settings, last)

    return command


def _run(config: RunConfig, until: Any = None, synthetic: bool = False) -> None:
    from jaxdomain.training import enable_compilation_cache
    from jaxdomain.workflows.pipeline import run

    if until != "prepare":
        process.keep_freed_memory()
        enable_compilation_cache(process.cache_folder())
    metrics = run(config, until, synthetic=synthetic)
    if metrics is None:
        print(f"The results are in {config.output}.")
        return
    if config.questions:
        for name, own in metrics.items():
            print(f"{name}: ", end="")
            print_verdict(own)
        print(f"The models are in {config.output}/questions, and the list of reports is {config.output}/index.html.")
        return
    print_verdict(metrics)
    model = "pretrained" if config.labels is None else "model"
    print(f"The model is {config.output}/{model}, and the report is {config.output}/report.html.")
