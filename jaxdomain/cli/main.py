"""Chooses the command, and turns errors into messages. Nothing heavy is imported before the flags are parsed."""

import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from jaxdomain.errors import InputError, Interrupted, RunError

COMMANDS = {
    "demo": "Generate a synthetic log and run on it.",
    "init": "Look at a log and print a config for it.",
    "tokenize": "Print the first users' events, as parsed and as tokens.",
    "run": "Prepare, pre-train, fine-tune and evaluate. Run again, it resumes.",
    "prepare": "Parse the log and the labels, derive the features and fit the tokenizer.",
    "pretrain": "Run up to the pre-trained model.",
    "finetune": "Run up to the fine-tuned model.",
    "evaluate": "Run up to the metrics and the report.",
    "predict": "Score examples with a saved or exported model.",
    "embed": "Write users' embeddings.",
    "surprise": "Say how odd each event is for its user, with a pre-trained model.",
    "forecast": "Say what each user will do next, with a pre-trained model.",
    "recommend": "List the likeliest next values of a field for each user, with a pre-trained model.",
    "backtest": "Judge a saved or exported model on new labels, with a report.",
    "compare": "Print one table of several runs, on the same test examples.",
    "export": "Convert a saved model or a checkpoint to PyTorch and ONNX.",
    "import": "Convert an export, perhaps trained further, back to a saved model.",
    "plan": "Compile for TPUs or GPUs, without any, and say whether the run fits.",
    "selftest": "Check this machine's kernels, a save and a resume, and print its MFU.",
}

_USAGE = "\n".join(
    [
        "usage: jaxdomain COMMAND [--help] ...\n\nFoundation models of event logs.\n\ncommands:",
        *(f"  {name:10}{summary}" for name, summary in COMMANDS.items()),
    ]
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with status 2 for a user's mistake, 1 for a run that failed, and 128 plus the signal if one stopped it."""
    name, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        print(_USAGE)
        return
    if name == "--version":
        from importlib import metadata

        print(metadata.version("jaxdomain"))
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # a config that `init` prints is read back as UTF-8
        sys.stdout.reconfigure(encoding="utf-8")
    logger, handler = logging.getLogger("jaxdomain"), _Handler()
    logger.addHandler(handler)
    level = logger.level
    logger.setLevel(logging.INFO)
    propagated, logger.propagate = logger.propagate, False  # absl gives the root logger a handler too
    previous = signal.signal(signal.SIGTERM, _stop)  # so that scratch files are removed
    try:
        if name not in COMMANDS:
            raise InputError(f"There is no command '{name}'.\n\n{_USAGE}")
        from jaxdomain.cli.commands import dispatch

        dispatch(name, flags, COMMANDS[name])
    except (InputError, RunError, PermissionError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1 if isinstance(error, RunError) else 2) from None
    except KeyboardInterrupt:
        raise Interrupted(128 + signal.SIGINT) from None
    except BrokenPipeError:  # as in `jaxdomain tokenize ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    finally:
        signal.signal(signal.SIGTERM, previous)
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagated


def _stop(number: int, _: object) -> None:
    raise Interrupted(128 + number)


class _Handler(logging.Handler):
    """Gives each warning once, though a command may open the same table several times.

    It looks standard error up for each line, since a progress bar redirects it while it is shown.
    """

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        if record.levelno >= logging.WARNING:
            if (line := f"warning: {line}") in self._warned:
                return
            self._warned.add(line)
        print(line, file=sys.stderr, flush=True)
