"""`jaxdomain predict`, `embed`, `surprise` and `forecast`: a scoring job, from files to files."""

import contextlib
import json
import logging
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxdomain import storage, workers
from jaxdomain.config.tables import Parsing
from jaxdomain.config.training import DistributedConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.finding import version_of
from jaxdomain.ingest.overwrites import check_overwrites
from jaxdomain.scoring.jobs import Job
from jaxdomain.scoring.loading import load
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.scoring.watching import check_drift
from jaxdomain.tables import check_output, write_table

logger = logging.getLogger(__name__)


def score_files(
    model: str,
    events: Sequence[str],
    output: str,
    *,
    examples: str | None = None,
    features: str | None = None,
    cutoff: str | None = None,
    since: str | None = None,
    embed: bool = False,
    reasons: int = 0,
    strict: bool = False,
    parsing: Parsing | None = None,
    cluster: str | None = None,
    distributed: DistributedConfig = DistributedConfig(),  # noqa: B008 (frozen)
) -> None:
    """Writes the scores or embeddings to `output`, and beside it, as NAME.drift.json, how the input has changed.

    An `output` that ends in a slash gets a file for each partition. With `strict`, a drift warning is an error, and
    only the drift report is written.
    """
    path, is_folder = storage.as_path(output), output.endswith("/")
    if not is_folder:
        check_output(output)
    elif path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Name a folder to write, or leave the slash out.")
    if distributed.wanted and (cluster or not is_folder):
        raise InputError("Several hosts each write their own files. Give an --output that ends in /, and no --cluster.")
    report = path.with_name(f"{path.name if is_folder else path.stem}.drift.json")
    with _Hosts.joined(distributed) as hosts, workers.cluster(cluster, path.parent):
        scorer, tables, inputs = open_job(model, events, [output, report], examples, features)
        log, asked, watched = scorer.question(tables, examples, features, cutoff, since, embed, parsing)
        is_divided, sample = is_folder or cluster is not None, asked.take(watched)
        if is_divided:
            answer = scorer.answer(log, sample, embed, watched := np.arange(len(sample)))
        else:
            answer = scorer.answer(log, asked, embed, watched, reasons)
        scores = None if answer.scores is None else answer.scores[watched]
        drift = check_drift(scorer.saved, log, sample, answer.features, scores)
        refused = strict and drift["warnings"]
        with contextlib.ExitStack() as stack:
            if hosts.number == 0:  # it replaces the last report only once the scores are written
                stack.enter_context(storage.write_file(report)).write_text(
                    json.dumps(drift, indent=1), encoding="utf-8"
                )
            if is_divided and not refused:
                versions = list(map(version_of, inputs))
                key = storage.digest(
                    [versions, cutoff, since, embed, reasons, log.parsing.stored(), scorer.saved.digest()]
                )
                job = Job(os.fspath(storage.as_path(model)), log, {"embed": embed, "reasons": reasons}, key[:8])
                if is_folder:
                    job.fill(path, asked, hosts.on_first(lambda: job.claim(path)), hosts.number, hosts.total)
                else:
                    write_table(job.table(asked), path)
            elif not refused:
                write_table(answer.table, path)
    if refused:
        raise InputError(
            f"The input differs from that of training, so --strict left {output} as it was. {report} has the details."
        )
    logger.info("Wrote %s rows to %s, and the drift report to %s.", f"{len(asked):,}", output, report.name)


class _Hosts(NamedTuple):
    """An export scores without JAX, which is needed only to join others."""

    number: int = 0
    total: int = 1
    on_first: Callable[[Callable[[], Any]], Any] = operator.call

    @classmethod
    @contextlib.contextmanager
    def joined(cls, config: DistributedConfig) -> Iterator["_Hosts"]:
        if not config.wanted:
            yield cls()
            return
        import jax

        from jaxdomain.training import hosts

        hosts.initialize(config)
        with hosts.together():
            yield cls(jax.process_index(), jax.process_count(), hosts.on_first_host)


def open_job(
    model: str, events: Sequence[str], outputs: Sequence[storage.PathLike], *others: str | None
) -> tuple[Scorer, Any, list[str]]:
    """The model, its events as `read_events` takes them, and the paths of all tables, none of which is an output."""
    named = (each.partition("=")[2] for each in events)  # only the model can tell NAME=PATH from a path
    check_overwrites(outputs, [storage.as_path(model), *events, *named, *others])
    scorer, tables = load(model), dict[str, str]()
    names = [*(parsing := scorer.saved.config.parsing).tables, *(join.title for join in parsing.joins)]
    for each in events:
        name, _, path = each.partition("=")
        is_named = name in names or (len(events) > 1 and name.isidentifier() and path)
        name, path = (name, path) if is_named else ("events", each)
        if tables.setdefault(name, path) != path:
            raise InputError(f"--events has both {tables[name]} and {path} for one table. Give a folder or a glob.")
    if not tables:
        raise InputError("Give the log as --events.")
    inputs = [path for path in (*tables.values(), *others) if path]
    return scorer, tables["events"] if list(tables) == ["events"] else tables, inputs


def answer_files(
    ask: Callable[[Scorer, Any], pl.DataFrame], model: str, output: str, events: Sequence[str], *others: str | None
) -> None:
    """Writes the model's answer on the events to `output`."""
    check_output(output)
    write_table(table := ask(*open_job(model, events, [output], *others)[:2]), output)
    logger.info("Wrote %s rows to %s.", f"{len(table):,}", output)
