"""`jaxdomain predict`, `embed`, `surprise`, `forecast` and `recommend`: a scoring job, from files to files."""

import contextlib
import dataclasses
import json
import logging
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl
from etils import epath

from jaxdomain import storage, workers
from jaxdomain.config.questions import UNNAMED
from jaxdomain.config.training import DistributedConfig
from jaxdomain.drift.inspection import RefusedInputError, Report
from jaxdomain.errors import InputError
from jaxdomain.ingest.finding import version_of
from jaxdomain.ingest.overwrites import check_overwrites
from jaxdomain.scoring.jobs import DividedJob
from jaxdomain.scoring.loading import load_model, models_in
from jaxdomain.scoring.one_table import Workloads
from jaxdomain.scoring.products import Product
from jaxdomain.scoring.questions import choose
from jaxdomain.scoring.request import Request
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.scoring.workload import log_warnings
from jaxdomain.tables import check_output, write_table

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Delivery:
    """Where a job's results go, on what condition, and which machines make them."""

    output: str
    """A file or, if it ends in a slash, a folder that gets a file for each partition."""
    strict: bool = False
    """Whether a population that has merely shifted is refused too."""
    cluster: str | None = None
    distributed: DistributedConfig = dataclasses.field(default_factory=DistributedConfig)

    @property
    def path(self) -> epath.Path:
        return storage.as_path(self.output)

    @property
    def is_folder(self) -> bool:
        return self.output.endswith("/")

    @property
    def report(self) -> epath.Path:
        """The drift report, which lies beside the output."""
        return self.path.with_name(f"{self.path.name if self.is_folder else self.path.stem}.drift.json")

    def check(self) -> None:
        """Refuses an output that could not be written, before any work is done."""
        if not self.is_folder:
            check_output(self.output)
        elif self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Name a folder to write, or leave the slash out.")
        if self.distributed.wanted and (self.cluster or not self.is_folder):
            raise InputError(
                "Several hosts each write their own files. Give an --output that ends in /, and no --cluster."
            )

    def admit(self, drift: Report) -> None:
        """Logs the warnings of a drift report and, if the job is strict, refuses any."""
        log_warnings(drift)
        if self.strict and drift["warnings"]:
            message = f"The input has shifted from that of training, so --strict left {self.output} as it was."
            raise RefusedInputError(message, drift)

    def write(self, table: pl.DataFrame, drift: Report) -> None:
        """Replaces the output and its drift report, both or neither."""
        with storage.write_files(self.path.parent, self.report.name, self.path.name) as draft:
            write_table(table, draft / self.path.name)
            (draft / self.report.name).write_text(json.dumps(drift, indent=1), encoding="utf-8")

    def write_report(self, drift: Report) -> None:
        with storage.write_file(self.report) as draft:
            draft.write_text(json.dumps(drift, indent=1), encoding="utf-8")


def score_files(
    model: str, product: Product, request: Request, delivery: Delivery, questions: Sequence[str] = ()
) -> None:
    """Writes the product, and its drift report beside it. `request.events` holds the values of --events.

    A job that is refused leaves an earlier output and its report as they were. If there is none, it writes its report.
    If `model` is a run with questions, it scores those that are named in `questions`, by default all.
    """
    delivery.check()
    with _Hosts.joined(delivery.distributed) as hosts, workers.cluster(delivery.cluster, delivery.path.parent):
        outputs = [delivery.output, delivery.report]
        # Only scores are made for each question. Any other product needs one model.
        folders = choose(models_in(model), questions) if product.is_for_a_task else {UNNAMED: storage.as_path(model)}
        scorers, events = _open(folders, request.events, outputs, request.examples, request.features)
        request = dataclasses.replace(request, events=events)
        try:
            workloads = Workloads.read(scorers, product, request)
            if delivery.is_folder or delivery.cluster is not None:
                models = tuple((name, os.fspath(folders[name])) for name in workloads.each)
                _deliver_in_parts(DividedJob(workloads, models, _job_key(workloads, request)), delivery, hosts)
            else:
                table, drift = workloads.run()
                delivery.admit(drift)
                delivery.write(table, drift)
        except RefusedInputError as error:
            if hosts.number == 0 and error.drift is not None and not delivery.path.exists():
                delivery.write_report(error.drift)
            raise
    count = f"{len(workloads.first.examples):,}"
    logger.info("Wrote %s examples to %s, and the drift report to %s.", count, delivery.output, delivery.report.name)


def open_inputs(
    model: str, events: Sequence[str], outputs: Sequence[storage.PathLike], *others: str | None
) -> tuple[Scorer, Any]:
    """The model, and the values of --events as `read_events` takes them. No input may be among the outputs."""
    scorers, tables = _open({UNNAMED: storage.as_path(model)}, events, outputs, *others)
    return scorers[UNNAMED], tables


def _open(
    folders: Mapping[str, epath.Path], events: Sequence[str], outputs: Sequence[storage.PathLike], *others: str | None
) -> tuple[dict[str, Scorer], Any]:
    """Does what `open_inputs` does, for the models of one run."""
    named = (each.partition("=")[2] for each in events)  # only the model can tell NAME=PATH from a path
    check_overwrites(outputs, [*folders.values(), *events, *named, *others])
    scorers = {name: load_model(folder) for name, folder in folders.items()}
    parsing = next(iter(scorers.values())).saved.config.parsing
    known = [*parsing.tables, *(join.title for join in parsing.joins)]
    tables: dict[str, str] = {}
    for each in events:
        name, _, path = each.partition("=")
        is_named = name in known or (len(events) > 1 and name.isidentifier() and path)
        if not is_named:
            name, path = "events", each
        if tables.setdefault(name, path) != path:
            raise InputError(f"--events has both {tables[name]} and {path} for one table. Give a folder or a glob.")
    if not tables:
        raise InputError("Give the log as --events.")
    return scorers, tables["events"] if list(tables) == ["events"] else tables


class _Hosts(NamedTuple):
    """This host's place among those of a job. An export scores without JAX, which is needed only to join others."""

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


def _deliver_in_parts(job: DividedJob, delivery: Delivery, hosts: _Hosts) -> None:
    drift = job.workloads.drift_alone()
    delivery.admit(drift)
    if not delivery.is_folder:
        delivery.write(job.table(), drift)
        return

    def begin() -> list[str]:
        """From here on the folder holds only this job's files, so the report is this job's too."""
        done = job.claim(delivery.path)
        delivery.write_report(drift)
        return done

    job.fill(delivery.path, hosts.on_first(begin), hosts.number, hosts.total)


def _job_key(workloads: Workloads, request: Request) -> str:
    tables = request.events.values() if isinstance(request.events, dict) else [request.events]
    versions = [version_of(path) for path in (*tables, request.examples, request.features) if path]
    asked = [request.cutoff, request.since, repr(workloads.first.product)]
    models = [name + workload.predictor.saved.digest() for name, workload in workloads.each.items()]
    return storage.digest([versions, asked, workloads.first.log.parsing.model_dump(), *models])[:8]
