"""What a run with questions holds out. That is fixed before it pre-trains, and kept whatever it is asked later."""

import contextlib
import logging
from collections.abc import Iterator, Mapping

import numpy as np

from jaxdomain import storage
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.data.prepared import Folder, read_holdout, write_holdout
from jaxdomain.errors import InputError
from jaxdomain.ingest.times import show
from jaxdomain.labels import NO_CUTOFF, Examples, Holdout
from jaxdomain.labels.run_split import RunSplit
from jaxdomain.storage.runs import CHECKPOINTS, HOLDOUT, MODEL, PREPARED, PRETRAINED, TOKENS
from jaxdomain.tables import EventLog
from jaxdomain.workflows import fingerprints
from jaxdomain.workflows.results import StageResults, changed_parts
from jaxdomain.workflows.run_data import EXAMPLES, HOLDOUT_KIND, STORE_KIND, Prepared
from jaxdomain.workflows.spec import RunSpec

logger = logging.getLogger(__name__)


def fix_holdout(spec: RunSpec, log: EventLog) -> tuple[Holdout | None, dict[str, Examples]]:
    """The holdout for all of the config's questions that can be read, and their examples. None if none can.

    The first question fixes the split. Those that may bring a split of their own go ahead of those that cannot.
    """
    questions = spec.config.questions
    split, examples = None, dict[str, Examples]()
    for name in sorted(questions, key=lambda name: not _may_have_split(questions[name])):
        logger.info("prepare: reading the question '%s'.", name)
        with contextlib.suppress(InputError):  # it is raised again, and reported, when that question is prepared
            examples[name] = spec.asking(name).read_examples(log, split)
            split = split or RunSplit.of(log, examples[name], questions[name])
    return (None if split is None else Holdout.of_questions(log, list(examples.values()), split)), examples


def earlier_holdout(prepared: Prepared) -> Holdout | None:
    """The holdout that the run's tokens were made with, if they are current. The run may have had `labels`, or none."""
    tokens = prepared.results.facts(TOKENS, STORE_KIND)
    for holdout in _candidates(prepared) if tokens else ():
        if not changed_parts(TOKENS, tokens, fingerprints.of_tokens(prepared.spec, prepared.log, holdout)):
            return holdout if holdout.split else _with_split(prepared.log, holdout)
    return None


def has_learned(results: StageResults) -> bool:
    """Whether anything has been trained in a run's folder."""
    folders = [results.folder, *results.question_folders()]
    return any((folder / name).exists() for folder in folders for name in (CHECKPOINTS, PRETRAINED, MODEL))


def keep_holdout(results: StageResults, log: EventLog, holdout: Holdout) -> None:
    """Stores the holdout in the run's folder, unless it is there."""
    facts: Mapping[str, str] = {"content": fingerprints.of_holdout(holdout)}
    if results.facts(HOLDOUT, HOLDOUT_KIND) == facts:
        return
    with storage.write_folder(results.folder / HOLDOUT, HOLDOUT_KIND, **facts) as folder:
        write_holdout(folder, log, holdout)
    logger.info("prepare: for all questions, %s.", _describe(holdout))


def _may_have_split(labels: LabelsConfig) -> bool:
    return labels.rule is None or labels.asks_for_split


def _candidates(prepared: Prepared) -> Iterator[Holdout]:
    """All that a run may have held out, the cheapest to find first."""
    results, log = prepared.results, prepared.log
    if results.facts(HOLDOUT, HOLDOUT_KIND):
        yield read_holdout(Folder.open(results.folder / HOLDOUT, HOLDOUT_KIND))
    for folder in storage.starting_with(results.folder / PREPARED, f"{EXAMPLES}-"):
        with contextlib.suppress(InputError):
            yield prepared.examples_in(folder.name).holdout()
    yield Holdout.of(log)
    if not (results.folder / HOLDOUT).exists():
        for name in prepared.spec.config.questions:  # one of them may have been the run's `labels`
            with contextlib.suppress(InputError):
                yield Holdout.of(log, prepared.spec.asking(name).read_examples(log))


def _with_split(log: EventLog, holdout: Holdout) -> Holdout:
    """Adds the split of the labels that it was made for, in which no user is held out who was not hidden."""
    if holdout.examples is None:
        return holdout
    split = RunSplit.of(log, holdout.examples, LabelsConfig())
    users = np.where(holdout.limits < NO_CUTOFF, split.users, 0)
    return Holdout(holdout.limits, holdout.examples, RunSplit(users, split.periods))


def _describe(holdout: Holdout) -> str:
    if holdout.split is None:
        return "nothing is held out"
    users = holdout.split.users
    parts = [f"{np.count_nonzero(users):,} of {len(users):,} users"] if users.any() else []
    if periods := holdout.split.periods:
        parts.append(f"the cutoffs from {show(min(periods.values()))} on")
    return f"{' and '.join(parts) or 'no users'} are held out"
