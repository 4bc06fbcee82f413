"""Keeps a command from writing over its inputs, or where it would later read its output as one."""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jaxdomain.config.run import RunConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.finding import SKIPPED
from jaxdomain.storage import PathLike, as_path, is_remote
from jaxdomain.storage.runs import (
    HOLDOUT,
    INDEX,
    METRICS,
    MODEL,
    PREDICTIONS,
    PREPARED,
    PRETRAINED,
    QUESTION_LIST,
    QUESTIONS,
    REPORT,
    SETTINGS,
    TOKENS,
)

_OF_A_RUN = [PREPARED, TOKENS, PRETRAINED, f"{PRETRAINED}-export", MODEL, PREDICTIONS, REPORT, METRICS, "checkpoints"]
_OF_A_RUN += ["log.jsonl", "resolved.pretrain.yaml", "resolved.finetune.yaml", SETTINGS, "uploaded.txt"]


def check_run_overwrites(config: RunConfig, file: PathLike | None = None) -> None:
    """`file` is where the config came from. Inputs may lie in a run's folder, beside what the run writes there."""
    others = [as_path(path) for path in (file, config.finetune.pretrained, config.init_from) if path]
    tables = [path for labels in config.asked.values() for path in (labels.path, labels.features)]
    names = list(_OF_A_RUN)
    if config.questions:
        names += [HOLDOUT, QUESTION_LIST, INDEX, *(f"{QUESTIONS}/{name}" for name in config.questions)]
    check_overwrites([as_path(config.output) / name for name in names], [*config.events.paths, *tables, *others])


def check_overwrites(outputs: Sequence[PathLike], inputs: Iterable[PathLike | None]) -> None:
    """Refuses an output (a file or a whole folder) that an input (a file, folder or glob) reaches, or will reach."""
    for source in filter(None, inputs):
        # A bucket has no links, so among themselves its paths can be treated as local ones that do not exist yet.
        written = {Path(os.path.realpath(as_path(out))): out for out in outputs if is_remote(out) == is_remote(source)}
        path, files = Path(os.path.expanduser(source)), set(filter(os.path.isfile, written))
        is_glob = re.search(r"[*?[]", str(path)) and not os.path.exists(path)
        start, pattern = (Path(), path.parts) if is_glob else (path, ("**",))
        for read in _reached(start, pattern, list(written)):
            for target, output in written.items():
                holds = read.parts[: len(target.parts)] == target.parts
                holds = holds and (read == target or os.path.exists(read) or is_remote(source))
                if holds or (target in files and os.path.isfile(read) and read.samefile(target)):
                    raise InputError(f"{output} would be one of the inputs ({source}). Choose an output outside them.")


def _reached(path: Path, pattern: Sequence[str], planned: list[Path]) -> Iterator[Path]:
    """The real paths that a glob would match, were the planned ones there. A wildcard passes over `SKIPPED` names."""
    real = Path(os.path.realpath(path))
    if not pattern:
        yield real
    elif not re.search(r"[*?[]", pattern[0]):
        yield from _reached(path / pattern[0], pattern[1:], planned)
    else:
        if pattern[0] == "**":
            yield from _reached(path, pattern[1:], planned)
        depth = len(real.parts)
        names = {each.parts[depth] for each in planned if each.parts[depth:] and each.parts[:depth] == real.parts}
        names.update(os.listdir(path) if os.path.isdir(path) and os.access(path, os.R_OK) else ())
        for name in fnmatch.filter(names, pattern[0]):
            if pattern[0].startswith(SKIPPED) or not name.startswith(SKIPPED):
                yield from _reached(path / name, pattern if pattern[0] == "**" else pattern[1:], planned)
