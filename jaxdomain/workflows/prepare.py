"""The first stage: parses the log and the labels, derives the features and fits the tokenizer."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

from etils import epath

from jaxdomain import storage, workers
from jaxdomain.data import Corpus, FinetuneDataset, Partitions
from jaxdomain.data.prepared import (
    Folder,
    PreparedExamples,
    PreparedTokens,
    open_corpora,
    shards_to_tokenize,
    write_examples,
    write_tokens,
)
from jaxdomain.data.tokenized import Shards, write_histories
from jaxdomain.errors import ChangedError, DamagedError, InputError
from jaxdomain.ingest.finding import version_of
from jaxdomain.ingest.times import show
from jaxdomain.labels import Holdout
from jaxdomain.provenance import Fingerprint, as_stored
from jaxdomain.storage.runs import PREPARED, TOKENS
from jaxdomain.tables import EventLog
from jaxdomain.tables.events import scatter_events
from jaxdomain.tables.sources import open_sources
from jaxdomain.tables.stored import open_log, write_log
from jaxdomain.tokenizer import TOKENIZER_FILE, DomainTokenizer
from jaxdomain.tokenizer.unseen import describe_unseen, unseen_shares, unseen_warnings
from jaxdomain.workflows import fingerprints
from jaxdomain.workflows.results import StageResults, changed_parts
from jaxdomain.workflows.spec import RunSpec

logger = logging.getLogger(__name__)

STORE_KIND = "token store"
EVENTS, EXAMPLES, HISTORIES = "events", "examples", "histories"


def prepare(spec: RunSpec, results: StageResults, needs_valid: bool) -> list[str]:
    """Writes what is not current, and returns the names of the folders that `Prepared` opens.

    What the run was prepared with before is deleted only once the new is known to suit its checkpoints.
    """
    root = results.folder / PREPARED
    before, names = _folders(root), list[str]()
    try:
        with workers.cluster(spec.config.cluster.address, root):
            names.append(_prepare_events(spec, root))
            if spec.config.labels is not None:
                names.append(_prepare_examples(spec, root, Prepared(spec, results, names)))
            prepared = Prepared(spec, results, names)
            if needs_valid and prepared.examples and not sum(prepared.examples.counts("valid")):
                raise InputError(
                    "There are no valid examples to evaluate on. Add some, set labels.split_by: time if there are few "
                    "users, or stop before evaluating with `jaxdomain finetune`."
                )
            _prepare_tokens(spec, results, prepared)
            if shards := shards_to_tokenize(prepared.log, prepared.examples):
                names.append(_prepare_histories(root, prepared, shards))
    except InputError:
        _delete(root, _folders(root) - before if before else ())
        raise
    _delete(root, before - set(names))
    return names


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A run's prepared data, as any host reads it."""

    spec: RunSpec
    results: StageResults
    names: list[str]

    @functools.cached_property
    def log(self) -> EventLog:
        folder = self._folder(EVENTS)
        return open_log(folder.facts["log"], self.spec.config.events.to_schema(), folder.read)

    @functools.cached_property
    def examples(self) -> PreparedExamples | None:
        if self.spec.config.labels is None:
            return None
        return PreparedExamples(self._folder(EXAMPLES), self.log.schema, self.log.dimensions)

    @functools.cached_property
    def holdout(self) -> Holdout:
        return Holdout.of(self.log) if self.examples is None else self.examples.holdout()

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        """The token store's, as it was sealed. It stands for the prepared log in the later stages' fingerprints."""
        return storage.read_manifest(self.results.folder / TOKENS, STORE_KIND)["facts"]

    @functools.cached_property
    def tokenizer(self) -> DomainTokenizer:
        return DomainTokenizer.from_json((self.results.folder / TOKENS / TOKENIZER_FILE).read_bytes())

    @functools.cached_property
    def corpora(self) -> Partitions[Corpus]:
        return open_corpora(self.log, self.holdout, self._tokens)

    def datasets(self) -> Partitions[FinetuneDataset]:
        assert self.examples is not None
        return self.examples.datasets(self._tokens, self.spec.example_config(), lambda: self.corpora.first)

    @functools.cached_property
    def _tokens(self) -> PreparedTokens:
        has_histories = any(name.startswith(HISTORIES) for name in self.names)
        histories = self._folder(HISTORIES) if has_histories else None
        return PreparedTokens(self.tokenizer, self.results.folder / TOKENS, histories, storage.digest(self.fingerprint))

    def _folder(self, kind: str) -> Folder:
        (name,) = (name for name in self.names if name.startswith(kind))
        if not (path := self.results.folder / PREPARED / name).exists():
            raise InputError(f"This host cannot see {path}. All hosts need the same output, on a shared disk or gs://.")
        return Folder.open(path, f"folder of {kind}")


def _prepare_events(spec: RunSpec, root: epath.Path) -> str:
    events, sizes = spec.config.events, spec.config.partitions

    def write(folder: epath.Path) -> dict[str, Any]:
        schema, scratch = events.to_schema(), storage.Scratch(workers.shared_folder())
        sources = open_sources(events.source, schema, parsing := events.to_parsing())
        log = scatter_events(sources, schema, parsing, scratch, sizes.shard_events, sizes.shuffle_from)
        logger.info("The log runs from %s to %s.", show(log.start), show(log.end))
        facts = write_log(log, folder)
        if facts["digest"] is None:
            facts["digest"] = open_log(facts, schema, lambda name: (folder / name).read_bytes()).fingerprint()
        return {"log": facts}

    return _kept(root, EVENTS, fingerprints.of_events(spec.config), events.paths, write)


def _prepare_examples(spec: RunSpec, root: epath.Path, prepared: Prepared) -> str:
    config, labels = spec.config, spec.config.labels
    assert labels is not None

    def write(folder: epath.Path) -> dict[str, Any]:
        log = prepared.log
        if labels.is_in_log:
            log = dataclasses.replace(
                log, sources=open_sources(config.events.source, log.schema, log.parsing, log.dimensions)
            )
        return write_examples(folder, log, spec.read_examples(log), spec.example_config(), config.partitions)

    fingerprint = fingerprints.of_examples(spec, prepared.names[0])
    return _kept(root, EXAMPLES, fingerprint, filter(None, [labels.path, labels.features]), write)


def _prepare_histories(root: epath.Path, prepared: Prepared, shards: Shards) -> str:
    def write(folder: epath.Path) -> dict[str, Any]:
        write_histories(folder, shards, prepared.tokenizer)
        return {}

    fingerprint = {"prepared": list(prepared.names), "tokenizer": storage.digest(prepared.tokenizer.to_json())}
    return _kept(root, HISTORIES, fingerprint, [], write)


def _kept(
    root: epath.Path,
    kind: str,
    fingerprint: Fingerprint,
    paths: Iterable[str],
    write: Callable[[epath.Path], dict[str, Any]],
) -> str:
    """The name of the folder that `write` fills from these files. They are read only if their listing has changed."""
    listings = {path: version_of(path) for path in paths}
    for name in sorted(each for each in _folders(root) if each.startswith(kind)):
        if _is_current(root / name, kind, fingerprint, listings):
            for path in (path for path, listing in listings.items() if listing is None):
                logger.info("There is no file at %s any longer. The run goes on with what it prepared from it.", path)
            return name
    settings = as_stored(fingerprint)
    name = f"{kind}-{storage.digest([settings, listings])}"
    for folder in (root, root / name):
        storage.remove_drafts(folder)
    facts = write(root / name)
    storage.remove_drafts(root / name)  # as of a task whose node was lost
    storage.seal(root / name, f"folder of {kind}", settings=settings, files=listings, **facts)
    return name


def _is_current(folder: epath.Path, kind: str, fingerprint: Fingerprint, listings: dict[str, str | None]) -> bool:
    try:
        facts = Folder.open(folder, f"folder of {kind}").facts
    except DamagedError:  # as one is that is not finished
        return False
    if changed_parts(kind, facts["settings"], fingerprint):
        return False
    return all(listing in (None, facts["files"][path]) for path, listing in listings.items())


def _folders(root: epath.Path) -> set[str]:
    return {path.name for path in storage.starting_with(root, f"{EVENTS}-", f"{EXAMPLES}-", f"{HISTORIES}-")}


def _delete(root: epath.Path, names: Iterable[str]) -> None:
    for name in names:
        with storage.writing(root / name):
            (root / name / storage.MANIFEST).unlink(missing_ok=True)
            (root / name).rmtree(missing_ok=True)


def _prepare_tokens(spec: RunSpec, results: StageResults, prepared: Prepared) -> None:
    """Refuses to replace a token store that pre-training has started on."""
    stored, log, holdout = results.facts(TOKENS, STORE_KIND), prepared.log, prepared.holdout
    fingerprint = fingerprints.of_tokens(spec, log, holdout)
    changed = "; ".join(changed_parts(TOKENS, stored, fingerprint))
    if not changed:
        logger.info("prepare: finished already.")
        return
    checkpoints = results.folder / "checkpoints"
    if stored and (checkpoints / "pretrain").exists() and storage.list_files(checkpoints / "pretrain"):
        raise ChangedError(
            f"Cannot resume the run in {results.folder}, because this has changed: {changed}. "
            f"Undo the change to resume, or choose another output or move {checkpoints} away to start anew. "
            f"To go on from its models with new data, set init_from: {results.folder} beside another output.",
            changes=changed,
        )
    tokenizer = spec.fit_tokenizer(log, holdout)
    if stored:
        results.retire(TOKENS)
    with storage.write_folder(results.folder / TOKENS, STORE_KIND, **as_stored(fingerprint)) as folder:
        write_tokens(folder, log, tokenizer)
    sizes = (f"{count:,}" for count in (log.num_events, len(log.users), tokenizer.vocab_size))
    logger.info("prepare: %s events of %s users, %s tokens in the vocabulary.", *sizes)
    if unseen := unseen_shares(log, tokenizer):
        logger.info("prepare: unseen values: %s.", describe_unseen(unseen))
    for warning in unseen_warnings(unseen):
        logger.warning(warning)
