"""The commands. A function's signature is its flags, and its docstring their help."""

from collections.abc import Callable

import tyro

from jaxdomain.cli import process
from jaxdomain.cli.commands import converting, drafting, hardware, judging, running, scoring
from jaxdomain.cli.flags import as_switches, spread_tables

FUNCTIONS: dict[str, Callable[..., None]] = {
    "demo": running.demo,
    "init": drafting.init,
    "tokenize": drafting.tokenize,
    "run": running.run,
    "prepare": running.stages_until("prepare"),
    "pretrain": running.stages_until("pretrain"),
    "finetune": running.stages_until("finetune"),
    "evaluate": running.stages_until("evaluate"),
    "predict": scoring.predict,
    "embed": scoring.embed,
    "surprise": scoring.surprise,
    "forecast": scoring.forecast,
    "recommend": scoring.recommend,
    "backtest": judging.backtest,
    "compare": judging.compare,
    "export": converting.export,
    "import": converting.import_,
    "plan": hardware.plan,
    "selftest": hardware.selftest,
}
_TRAINING = {"demo", "run", "pretrain", "finetune", "evaluate", "selftest"}


def dispatch(name: str, flags: list[str], summary: str) -> None:
    if name in _TRAINING:
        process.keep_freed_memory()  # now, since the command's imports start threads
    command = FUNCTIONS[name]
    arguments = as_switches(command, spread_tables(flags))
    tyro.cli(command, args=arguments, prog=f"jaxdomain {name}", description=summary)
