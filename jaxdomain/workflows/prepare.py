"""The first stage: parses the log and the labels, derives the features and fits the tokenizer."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from etils import epath

from jaxdomain import storage, workers
from jaxdomain.config.questions import UNNAMED
from jaxdomain.data.prepared import Folder, shards_to_tokenize, write_examples, write_tokens
from jaxdomain.data.tokenized import Shards, write_histories
from jaxdomain.errors import ChangedError, DamagedError, InputError
from jaxdomain.ingest.finding import version_of
from jaxdomain.ingest.times import show
from jaxdomain.labels import Examples, Holdout
from jaxdomain.provenance import Fingerprint, as_stored
from jaxdomain.storage.runs import EMBEDDINGS, PREPARED, TOKENS
from jaxdomain.tables.events import scatter_events
from jaxdomain.tables.sources import open_sources
from jaxdomain.tables.stored import open_log, write_log
from jaxdomain.tokenizer.unseen import describe_unseen, unseen_shares, unseen_warnings
from jaxdomain.workflows import fingerprints
from jaxdomain.workflows.failures import Failures
from jaxdomain.workflows.holding_out import earlier_holdout, fix_holdout, has_learned, keep_holdout
from jaxdomain.workflows.results import StageResults, changed_parts
from jaxdomain.workflows.run_data import EVENTS, EXAMPLES, HISTORIES, STORE_KIND, Contents, Prepared, embeddings_name
from jaxdomain.workflows.spec import RunSpec

logger = logging.getLogger(__name__)

_NO_VALID = (
    "There are no valid examples to evaluate on. Add some, set labels.split_by: time if there are few users, or stop "
    "before evaluating with `jaxdomain finetune`."
)


def prepare(spec: RunSpec, results: StageResults, needs_valid: bool) -> Contents:
    """Writes what is not current, and returns the names of the folders that `Prepared` opens.

    What the run was prepared with before is deleted only once the new is known to suit its checkpoints.
    """
    root = results.folder / PREPARED
    before = _folders(root)
    try:
        with workers.cluster(spec.config.cluster.address, root):
            contents = Contents(events=_prepare_events(spec, root), examples={}, histories={}, failures={})
            prepared = Prepared(spec, results, contents)
            holdout = _prepare_questions(root, prepared, needs_valid)
            _prepare_tokens(prepared, holdout or prepared.holdout)
            if holdout is not None:
                keep_holdout(results, prepared.log, holdout)
            _prepare_histories(root, prepared)
    except InputError:
        _delete(root, _folders(root) - before if before else ())
        raise
    _delete(root, _folders(root) - _in_use(prepared))
    return contents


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


def _prepare_questions(root: epath.Path, prepared: Prepared, needs_valid: bool) -> Holdout | None:
    """Adds the examples of each question, or of `labels`, to the contents. Returns the holdout of the questions."""
    spec, contents = prepared.spec, prepared.contents
    holdout, read = _holdout_of_questions(root, prepared) if spec.config.questions else (None, {})
    failures = Failures(contents["failures"])
    for name in spec.config.asked:
        with failures.catching(name):
            folder = _prepare_examples(root, prepared, name, holdout, read.pop(name, None))
            if needs_valid and not sum(prepared.examples_in(folder).counts("valid")):
                raise InputError(_NO_VALID)
            contents["examples"][name] = folder
    if not contents["examples"]:
        failures.check(len(spec.config.asked))
    return holdout


def _holdout_of_questions(root: epath.Path, prepared: Prepared) -> tuple[Holdout | None, dict[str, Examples]]:
    """The holdout, and any examples that were read to fix it. Until something is trained, it follows the questions."""
    spec, log_name = prepared.spec, prepared.contents["events"]
    earlier = earlier_holdout(prepared)

    def is_prepared(question: RunSpec) -> bool:
        fingerprint = fingerprints.of_examples(question, log_name, earlier)
        return _find(root, EXAMPLES, fingerprint, _listings(_tables_of(question))) is not None

    if earlier and (has_learned(prepared.results) or all(map(is_prepared, map(spec.asking, spec.config.questions)))):
        return earlier, {}
    return fix_holdout(spec, prepared.log)


def _prepare_examples(
    root: epath.Path, prepared: Prepared, name: str, holdout: Holdout | None, read: Examples | None
) -> str:
    """`holdout` is that of a run with questions, and `read` the question's examples, if they are at hand."""
    question, log_name = prepared.spec.asking(name), prepared.contents["events"]

    def write(folder: epath.Path) -> dict[str, Any]:
        if name != UNNAMED:
            logger.info("prepare: the examples and features of the question '%s'.", name)
        log = prepared.log
        examples = question.read_examples(log, holdout.split if holdout else None) if read is None else read
        labelled = question.label(log, examples, holdout)
        features = fingerprints.of_features(question, log_name, labelled)
        alike = next((each for each in _finished(root, EXAMPLES) if each.facts.get("features") == features), None)
        if alike is not None:
            logger.info("prepare: the same examples have been prepared with other labels, and share their features.")
        facts = write_examples(folder, log, labelled, question.example_config(), question.config.partitions, alike)
        return facts | {"features": features}

    return _kept(root, EXAMPLES, fingerprints.of_examples(question, log_name, holdout), _tables_of(question), write)


def _tables_of(question: RunSpec) -> list[str]:
    labels = question.config.labels
    assert labels is not None
    return [path for path in (labels.path, labels.features) if path]


def _prepare_histories(root: epath.Path, prepared: Prepared) -> None:
    """Adds to the contents the tokens of all partitions that the token store does not hold."""
    contents = prepared.contents
    shards: dict[str, Shards] = {
        name: prepared.examples_in(name).own_shards() for name in contents["examples"].values()
    }
    shards[contents["events"]] = shards_to_tokenize(prepared.log)
    for name, own in shards.items():
        if own:
            contents["histories"][name] = _tokenized(root, prepared, name, own)


def _tokenized(root: epath.Path, prepared: Prepared, source: str, shards: Shards) -> str:
    def write(folder: epath.Path) -> dict[str, Any]:
        write_histories(folder, shards, prepared.tokenizer)
        return {}

    fingerprint = {"prepared": source, "tokenizer": storage.digest(prepared.tokenizer.to_json())}
    return _kept(root, HISTORIES, fingerprint, [], write)


def _kept(
    root: epath.Path,
    kind: str,
    fingerprint: Fingerprint,
    paths: Iterable[str],
    write: Callable[[epath.Path], dict[str, Any]],
) -> str:
    """The name of the folder that `write` fills from these files. They are read only if their listing has changed."""
    listings = _listings(paths)
    if name := _find(root, kind, fingerprint, listings):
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


def _listings(paths: Iterable[str]) -> dict[str, str | None]:
    return {path: version_of(path) for path in paths}


def _find(root: epath.Path, kind: str, fingerprint: Fingerprint, listings: dict[str, str | None]) -> str | None:
    """The name of a folder that was made from what the fingerprint lists, and from files that have not changed."""
    for folder in _finished(root, kind):
        if changed_parts(kind, folder.facts["settings"], fingerprint):
            continue
        if all(listing in (None, folder.facts["files"][path]) for path, listing in listings.items()):
            return folder.path.name
    return None


def _finished(root: epath.Path, kind: str) -> Iterator[Folder]:
    for path in storage.starting_with(root, f"{kind}-"):
        with contextlib.suppress(DamagedError):  # as one is that is not finished
            yield Folder.open(path, f"folder of {kind}")


def _folders(root: epath.Path) -> set[str]:
    prefixes = (f"{kind}-" for kind in (EVENTS, EXAMPLES, HISTORIES, EMBEDDINGS))
    return {path.name for path in storage.starting_with(root, *prefixes)}


def _in_use(prepared: Prepared) -> set[str]:
    contents = prepared.contents
    names = {contents["events"], *contents["examples"].values(), *contents["histories"].values()}
    if prepared.spec.config.questions:
        names |= {embeddings_name(prepared.examples_in(name)) for name in contents["examples"].values()}
    return names


def _delete(root: epath.Path, names: Iterable[str]) -> None:
    for name in names:
        with storage.writing(root / name):
            (root / name / storage.MANIFEST).unlink(missing_ok=True)
            (root / name).rmtree(missing_ok=True)


def _prepare_tokens(prepared: Prepared, holdout: Holdout) -> None:
    """Refuses to replace a token store that pre-training has started on."""
    spec, results, log = prepared.spec, prepared.results, prepared.log
    stored = results.facts(TOKENS, STORE_KIND)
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
