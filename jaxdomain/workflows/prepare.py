"""The first stage: parses the log and the labels, derives the features and fits the tokenizer."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

from etils import epath

from jaxdomain import storage, workers
from jaxdomain.data import Corpus, FinetuneDataset, Partitions
from jaxdomain.data.prepared import Folder, PreparedExamples, open_corpora, write_examples, write_tokens
from jaxdomain.errors import ChangedError, DamagedError, InputError
from jaxdomain.ingest.finding import version_of
from jaxdomain.ingest.times import show
from jaxdomain.labels import Holdout
from jaxdomain.storage.runs import PREPARED, TOKENS
from jaxdomain.tables import EventLog
from jaxdomain.tables.events import scatter_events
from jaxdomain.tables.sources import open_sources
from jaxdomain.tables.stored import open_log, write_log
from jaxdomain.tokenizer import TOKENIZER_FILE, DomainTokenizer
from jaxdomain.tokenizer.unseen import describe_unseen, unseen_shares, unseen_warnings
from jaxdomain.workflows.inputs import Setup
from jaxdomain.workflows.results import Results

logger = logging.getLogger(__name__)

STORE_KIND, EVENTS, EXAMPLES = "token store", "events", "examples"


def prepare(setup: Setup, results: Results, needs_valid: bool) -> list[str]:
    """Writes what is not current, and returns the names of the folders that `Prepared` opens.

    What the run was prepared with before is deleted only once the new is known to suit its checkpoints.
    """
    root = results.folder / PREPARED
    before, names = _folders(root), list[str]()
    try:
        with workers.cluster(setup.config.cluster.address, root):
            names.append(_prepare_events(setup, root))
            if setup.config.labels is not None:
                names.append(_prepare_examples(setup, root, Prepared(setup, results, names)))
            prepared = Prepared(setup, results, names)
            if needs_valid and prepared.examples and not sum(prepared.examples.counts("valid")):
                raise InputError(
                    "There are no valid examples to evaluate on. Add some, set labels.split_by: time if there are few "
                    "users, or stop before evaluating with `jaxdomain finetune`."
                )
            _prepare_tokens(setup, results, prepared)
    except InputError:
        _delete(root, _folders(root) - before if before else ())
        raise
    _delete(root, before - set(names))
    return names


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A run's prepared data, as any host reads it."""

    setup: Setup
    results: Results
    names: list[str]

    @functools.cached_property
    def log(self) -> EventLog:
        folder = self._folder(0, EVENTS)
        return open_log(folder.facts["log"], self.setup.config.events.to_schema(), folder.read)

    @functools.cached_property
    def examples(self) -> PreparedExamples | None:
        log = self.log
        return PreparedExamples(self._folder(1, EXAMPLES), log.schema, log.dimensions) if self.names[1:] else None

    @functools.cached_property
    def holdout(self) -> Holdout:
        return Holdout.of(self.log) if self.examples is None else self.examples.holdout()

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        return self.setup.fingerprint_of(self.log, self.holdout)

    @functools.cached_property
    def tokenizer(self) -> DomainTokenizer:
        return DomainTokenizer.from_json((self.results.folder / TOKENS / TOKENIZER_FILE).read_bytes())

    @functools.cached_property
    def corpora(self) -> Partitions[Corpus]:
        folder = self.results.folder / TOKENS
        return open_corpora(folder, self.log, self.holdout, self.tokenizer, storage.digest(self.fingerprint))

    def datasets(self) -> Partitions[FinetuneDataset]:
        assert self.examples is not None
        return self.examples.datasets(self.tokenizer, self.setup.example_config(), lambda: self.corpora.first)

    def _folder(self, number: int, kind: str) -> Folder:
        if not (path := self.results.folder / PREPARED / self.names[number]).exists():
            raise InputError(f"This host cannot see {path}. All hosts need the same output, on a shared disk or gs://.")
        return Folder.open(path, f"folder of {kind}")


def _prepare_events(setup: Setup, root: epath.Path) -> str:
    events, sizes = setup.config.events, setup.config.partitions

    def write(folder: epath.Path) -> dict[str, Any]:
        schema, scratch = events.to_schema(), storage.Scratch(workers.shared_folder())
        sources = open_sources(events.source, schema, parsing := events.to_parsing())
        log = scatter_events(sources, schema, parsing, scratch, sizes.shard_events, sizes.shuffle_from)
        logger.info("The log runs from %s to %s.", show(log.start), show(log.end))
        facts = write_log(log, folder)
        if facts["digest"] is None:
            facts["digest"] = open_log(facts, schema, lambda name: (folder / name).read_bytes()).fingerprint()
        return {"log": facts}

    return _kept(root, EVENTS, [events.stored(mode="json"), list(events.fields), sizes.events], events.paths, write)


def _prepare_examples(setup: Setup, root: epath.Path, prepared: Prepared) -> str:
    config, labels = setup.config, setup.config.labels
    assert labels is not None

    def write(folder: epath.Path) -> dict[str, Any]:
        log = prepared.log
        if labels.column is not None and labels.path is None:
            log = dataclasses.replace(
                log, sources=open_sources(config.events.source, log.schema, log.parsing, log.dimensions)
            )
        return write_examples(folder, log, setup.read_examples(log), setup.example_config(), config.partitions)

    settings = [prepared.names[0], setup.example_config().stored(), config.partitions.stored()]
    if setup.seen is not None:
        settings.append(setup.seen.fingerprint())
    return _kept(root, EXAMPLES, settings, filter(None, [labels.path, labels.features]), write)


def _kept(
    root: epath.Path, kind: str, settings: object, paths: Iterable[str], write: Callable[[epath.Path], dict[str, Any]]
) -> str:
    """The name of the folder that `write` fills from these files. They are read only if their listing has changed."""
    settings, versions = storage.digest(settings), {path: version_of(path) for path in paths}
    for name in sorted(each for each in _folders(root) if each.startswith(kind)):
        with contextlib.suppress(DamagedError):  # as one is that is not finished
            facts = Folder.open(root / name, f"folder of {kind}").facts
            if facts["settings"] == settings and all(
                now in (None, facts["files"][path]) for path, now in versions.items()
            ):
                for path in (path for path, now in versions.items() if now is None):
                    logger.info(
                        "There is no file at %s any longer. The run goes on with what it prepared from it.", path
                    )
                return name
    name = f"{kind}-{storage.digest([settings, versions])}"
    for folder in (root, root / name):
        storage.remove_drafts(folder)
    facts = write(root / name)
    storage.remove_drafts(root / name)  # as of a task whose node was lost
    storage.seal(root / name, f"folder of {kind}", settings=settings, files=versions, **facts)
    return name


def _folders(root: epath.Path) -> set[str]:
    return {path.name for path in storage.starting_with(root, f"{EVENTS}-", f"{EXAMPLES}-")}


def _delete(root: epath.Path, names: Iterable[str]) -> None:
    for name in names:
        with storage.writing(root / name):
            (root / name / storage.MANIFEST).unlink(missing_ok=True)
            (root / name).rmtree(missing_ok=True)


def _prepare_tokens(setup: Setup, results: Results, prepared: Prepared) -> None:
    """Refuses to replace a token store that pre-training has started on."""
    stored, log, holdout = results.facts(TOKENS, STORE_KIND), prepared.log, prepared.holdout
    if stored == prepared.fingerprint:
        logger.info("prepare: finished already.")
        return
    checkpoints = results.folder / "checkpoints"
    if stored and (checkpoints / "pretrain").exists() and storage.list_files(checkpoints / "pretrain"):
        changed = "; ".join(name for name, value in prepared.fingerprint.items() if stored.get(name) != value)
        raise ChangedError(
            f"Cannot resume the run in {results.folder}, because this has changed: {changed}. "
            f"Undo the change to resume, or choose another output or move {checkpoints} away to start anew. "
            f"To go on from its models with new data, set init_from: {results.folder} beside another output.",
            changes=changed,
        )
    tokenizer = setup.fit_tokenizer(log, holdout)
    if stored:
        results.retire(TOKENS)
    with storage.write_folder(results.folder / TOKENS, STORE_KIND, **prepared.fingerprint) as folder:
        write_tokens(folder, log, tokenizer)
    sizes = (f"{count:,}" for count in (log.num_events, len(log.users), tokenizer.vocab_size))
    logger.info("prepare: %s events of %s users, %s tokens in the vocabulary.", *sizes)
    if unseen := unseen_shares(log, tokenizer):
        logger.info("prepare: unseen values: %s.", describe_unseen(unseen))
    for warning in unseen_warnings(unseen):
        logger.warning(warning)
