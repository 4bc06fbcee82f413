"""A run's prepared data, as any host reads it."""

import dataclasses
import functools
from typing import Any, TypedDict

from jaxdomain import storage
from jaxdomain.config.questions import UNNAMED, question_folder
from jaxdomain.data import Corpus, FinetuneDataset, Partitions
from jaxdomain.data.prepared import Folder, PreparedExamples, PreparedTokens, open_corpora, read_holdout
from jaxdomain.errors import InputError
from jaxdomain.labels import Holdout
from jaxdomain.storage.runs import EMBEDDINGS, HOLDOUT, PREPARED, TOKENS
from jaxdomain.tables import EventLog
from jaxdomain.tables.stored import open_log
from jaxdomain.tokenizer import TOKENIZER_FILE, DomainTokenizer
from jaxdomain.workflows.results import StageResults
from jaxdomain.workflows.spec import RunSpec

STORE_KIND, HOLDOUT_KIND = "token store", "holdout"
EVENTS, EXAMPLES, HISTORIES = "events", "examples", "histories"


class Contents(TypedDict):
    """The names of the folders that `prepare` has written or kept. The first host sends this to the others."""

    events: str
    examples: dict[str, str]
    """By their question."""
    histories: dict[str, str]
    """By the name of the folder whose events they are the tokens of."""
    failures: dict[str, str]
    """For each question that has no examples, why."""


@dataclasses.dataclass(frozen=True)
class Prepared:
    """What all of a run's questions share."""

    spec: RunSpec
    results: StageResults
    contents: Contents

    @functools.cached_property
    def log(self) -> EventLog:
        folder = self.open(self.contents["events"])
        return open_log(folder.facts["log"], self.spec.config.events.to_schema(), folder.read)

    @functools.cached_property
    def holdout(self) -> Holdout:
        """A run with questions keeps its own. Any other has that of its `labels`, or hides nothing."""
        config = self.spec.config
        if config.questions:
            return read_holdout(Folder.open(self.results.folder / HOLDOUT, HOLDOUT_KIND))
        return Holdout.of(self.log) if config.labels is None else self.question(UNNAMED).examples.holdout()

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        """The token store's, as it was sealed. It stands for the prepared log in the later stages' fingerprints."""
        return storage.read_manifest(self.results.folder / TOKENS, STORE_KIND)["facts"]

    @functools.cached_property
    def tokenizer(self) -> DomainTokenizer:
        return DomainTokenizer.from_json((self.results.folder / TOKENS / TOKENIZER_FILE).read_bytes())

    @functools.cached_property
    def corpora(self) -> Partitions[Corpus]:
        return open_corpora(self.log, self.holdout, self.tokens_of(self.contents["events"]))

    def question(self, name: str) -> "PreparedQuestion":
        results = StageResults(question_folder(self.results.folder, name))
        examples = self.examples_in(self.contents["examples"][name])
        return PreparedQuestion(self, name, self.spec.asking(name), results, examples)

    def examples_in(self, name: str) -> PreparedExamples:
        """Opens the folder of examples of this name."""
        return PreparedExamples(self.open(name), self.log.schema, self.log.dimensions)

    def tokens_of(self, name: str) -> PreparedTokens:
        """Where to find the tokens of the events in the prepared folder of this name."""
        histories = self.contents["histories"].get(name)
        folder = None if histories is None else self.open(histories)
        return PreparedTokens(self.tokenizer, self.results.folder / TOKENS, folder, storage.digest(self.fingerprint))

    def open(self, name: str) -> Folder:
        """Opens a prepared folder, whose name starts with its kind."""
        if not (path := self.results.folder / PREPARED / name).exists():
            raise InputError(f"This host cannot see {path}. All hosts need the same output, on a shared disk or gs://.")
        kind, _, _ = name.partition("-")
        return Folder.open(path, f"folder of {kind}")


@dataclasses.dataclass(frozen=True)
class PreparedQuestion:
    """One question of a run, or its `labels`.

    Attributes:
        prepared: What it shares with the others.
        spec: Its config has this question as `labels`, and this question's folder as `output`.
        results: Those in its own folder.
    """

    prepared: Prepared
    name: str
    spec: RunSpec
    results: StageResults
    examples: PreparedExamples

    def datasets(self) -> Partitions[FinetuneDataset]:
        prepared = self.prepared
        tokens = prepared.tokens_of(self.examples.folder.path.name)
        return self.examples.datasets(tokens, self.spec.example_config(), lambda: prepared.corpora.first)


def embeddings_name(examples: PreparedExamples) -> str:
    """The name of the prepared folder in which all questions that have these examples keep their embeddings."""
    return f"{EMBEDDINGS}-{examples.folder.facts['features']}"
