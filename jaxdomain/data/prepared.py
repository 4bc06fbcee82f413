"""What `prepare` leaves for the later stages, which read it a partition at a time and never the raw files.

A folder of events has the parsed log. A folder of examples has, for each of its partitions, the examples, their raw
features and their users' events. If there is just one, its events are the whole log, and are not stored again. A folder
of histories has the tokens of every partition that the token store does not hold.
"""

import dataclasses
import functools
import json
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from etils import epath

from jaxdomain import storage, workers
from jaxdomain.config.partitions import PartitionsConfig
from jaxdomain.data.corpus import Corpus
from jaxdomain.data.finetuning import ExampleConfig, FinetuneDataset
from jaxdomain.data.partitions import Partitions
from jaxdomain.data.store import open_store, write_store
from jaxdomain.data.tokenized import Shards, read_histories
from jaxdomain.features import Featurizer
from jaxdomain.histories import Histories
from jaxdomain.ingest.joins import Dimension
from jaxdomain.labels import Examples, Holdout, partitioning
from jaxdomain.labels.run_split import RunSplit
from jaxdomain.schema import Schema
from jaxdomain.seen import Seen
from jaxdomain.tables import EventLog, Shard
from jaxdomain.tables.stored import open_log, write_frame, write_log
from jaxdomain.tasks import Task
from jaxdomain.tokenizer import TOKENIZER_FILE, DomainTokenizer

_MAX_CUTOFFS = 200_000


class Folder(NamedTuple):
    """A sealed folder, each of whose files is checked when it is read."""

    path: epath.Path
    facts: dict[str, Any]
    checksums: dict[str, str]

    @classmethod
    def open(cls, path: epath.Path, kind: str) -> "Folder":
        manifest = storage.read_manifest(path, kind)
        return cls(path, manifest["facts"], manifest["checksums"])

    @property
    def read(self) -> Callable[[str], bytes]:
        return functools.partial(storage.read_sealed, self.path, self.checksums)

    def frame(self, name: str) -> pl.DataFrame:
        return pl.read_parquet(self.read(name))


class Labelled(NamedTuple):
    """A run's examples, with what follows from them."""

    examples: Examples
    target: Task
    holdout: Holdout


def write_tokens(folder: pathlib.Path, log: EventLog, tokenizer: DomainTokenizer) -> None:
    """Writes the tokenizer and the log's tokens. Those of a large log go into a folder of histories."""
    (folder / TOKENIZER_FILE).write_text(tokenizer.to_json(), encoding="utf-8")
    if not log.shuffled:
        write_store(folder, log, tokenizer)


def shards_to_tokenize(log: EventLog) -> Shards:
    """The partitions of the log that belong in a folder of histories. A small log has none."""
    partitions = log.partitions if log.shuffled else ()
    return {f"events-{number:05}": partition.load for number, partition in enumerate(partitions)}


class PreparedTokens(NamedTuple):
    """A run's tokenizer, and where to find what it has made of the events."""

    tokenizer: DomainTokenizer
    store: epath.Path
    histories: Folder | None
    fingerprint: str

    def of_partition(self, name: str) -> Histories:
        """The tokens of a partition that `shards_to_tokenize` or `own_shards` names."""
        assert self.histories is not None
        return read_histories(self.histories.read, name)


def open_corpora(log: EventLog, holdout: Holdout, tokens: PreparedTokens) -> Partitions[Corpus]:
    """The log as tokens."""
    if not log.shuffled:
        return Partitions.whole(Corpus(log, holdout, tokens.tokenizer, open_store(tokens.store)), log.num_events)

    def load(number: int) -> Corpus:
        users = log.partitions[number].users
        own_holdout = Holdout(holdout.limits[users], None if number else holdout.examples)
        return Corpus(log.only(users), own_holdout, tokens.tokenizer, tokens.of_partition(f"events-{number:05}"))

    sizes = [int(partition.offsets[-1]) for partition in log.partitions]
    return Partitions(load(0), sizes, load, tokens.fingerprint)


def write_examples(
    folder: epath.Path,
    log: EventLog,
    labelled: Labelled,
    config: ExampleConfig,
    sizes: PartitionsConfig,
    alike: Folder | None = None,
) -> dict[str, Any]:
    """Fits the features on the first partition and derives them for all. Returns the facts to seal the folder with.

    `alike` holds the same examples with other labels. Its features are taken as they are.
    """
    examples, target, holdout = labelled
    facts = _facts_of(examples)
    parts: Sequence[Any]
    logs: Sequence[dict[str, Any] | None]
    if not log.shuffled and not sizes.divides(len(examples)):
        featurizer, raw = _features_in(alike) if alike else config.fit_features(log, examples, holdout)
        _write_partition(folder, 0, examples, np.arange(len(examples)), raw)
        parts, logs, cutoffs = [slice(None)], [None], examples
    else:
        parts = partitioning.divide(log, examples, sizes.examples or len(examples), sizes.events or log.num_events)
        own_log, own, users = partitioning.alone(log, examples.take(parts[0]))
        own_holdout = Holdout(holdout.limits[users])
        featurizer, _ = _features_in(alike) if alike else config.fit_features(own_log, own, own_holdout)
        items = ((number, part, examples.take(part)) for number, part in enumerate(parts))
        shared = log, holdout.limits, featurizer, folder, alike
        logs = list(workers.each("Deriving features", _derive, items, *shared, total=len(parts)))
        facts["fingerprint"] = storage.digest([facts["fingerprint"], sizes.model_dump()])
        cutoffs = _some_cutoffs(log, examples)
    write_frame(partitioning.to_frame(cutoffs), folder / "cutoffs.parquet")
    write_frame(pl.DataFrame({"limit": holdout.limits}), folder / "holdout.parquet")
    with storage.write_file(folder / "fitted.json") as file:
        file.write_text(json.dumps({"target": target.to_json(), "features": featurizer.to_json()}), encoding="utf-8")
    counts = [
        {name: int(np.sum(examples.splits[part] == name)) for name in ("train", "valid", "test")} for part in parts
    ]
    return facts | {"counts": counts, "logs": logs}


@dataclasses.dataclass(frozen=True)
class PreparedExamples:
    """What `write_examples` wrote."""

    folder: Folder
    schema: Schema
    dimensions: Sequence[Dimension]

    @property
    def fingerprint(self) -> str:
        return self.folder.facts["fingerprint"]

    def counts(self, split: str) -> list[int]:
        """In each partition."""
        return [counts[split] for counts in self.folder.facts["counts"]]

    @functools.cached_property
    def fitted(self) -> tuple[Task, Featurizer]:
        texts = json.loads(self.folder.read("fitted.json"))
        return Task.from_json(texts["target"]), Featurizer.from_json(texts["features"])

    def holdout(self) -> Holdout:
        """With the examples that choose the visits: all of them, or some of those of the log's first partition."""
        cutoffs = self.folder.frame("cutoffs.parquet")
        return Holdout(self.folder.frame("holdout.parquet")["limit"].to_numpy(), self._examples(cutoffs, []))

    def datasets(
        self, tokens: PreparedTokens, config: ExampleConfig, whole_log: Callable[[], Corpus]
    ) -> Partitions[FinetuneDataset]:
        """All the examples. `whole_log` gives the corpus of a partition that has no events of its own."""
        target, featurizer = self.fitted

        def load(number: int, config: ExampleConfig) -> FinetuneDataset:
            raw = self.folder.frame(f"{number:05}-features.parquet")
            given = [raw[name] for name in featurizer.given]
            examples = self._examples(self.folder.frame(f"{number:05}-examples.parquet"), given)
            corpus = self._own_corpus(number, examples, tokens) if self._logs[number] else whole_log()
            return FinetuneDataset(corpus, examples, target, config, (featurizer, raw))

        first, sizes = load(0, config), self.counts("train")
        later = (
            self._examples(self.folder.frame(f"{number:05}-examples.parquet"), []) for number in range(1, len(sizes))
        )
        first.seen = first.seen.merge(*(Seen.of_labels(first.corpus.log, each, config.labels) for each in later))
        like_the_first = dataclasses.replace(config, stride=first.windowing.stride)
        fingerprint = self.fingerprint if len(sizes) > 1 else None
        return Partitions(first, sizes, functools.partial(load, config=like_the_first), fingerprint)

    def places(self, number: int) -> np.ndarray:
        """Of a partition's examples among all."""
        return self.folder.frame(f"{number:05}-examples.parquet")["place"].to_numpy()

    def own_shards(self) -> dict[str, Callable[[], Shard]]:
        """The events of each partition that has its own."""
        numbers = [number for number, facts in enumerate(self._logs) if facts]
        return {f"examples-{number:05}": functools.partial(self._own_shard, number) for number in numbers}

    @property
    def _logs(self) -> list[dict[str, Any] | None]:
        return self.folder.facts["logs"]

    def _own_log(self, number: int) -> EventLog:
        log = open_log(self.folder.facts["logs"][number], self.schema, self.folder.read, f"{number:05}-")
        return dataclasses.replace(log, dimensions=self.dimensions)

    def _own_shard(self, number: int) -> Shard:
        (shard,) = self._own_log(number).shards()
        return shard

    def _own_corpus(self, number: int, examples: Examples, tokens: PreparedTokens) -> Corpus:
        holdout = Holdout(self.folder.frame(f"{number:05}-holdout.parquet")["limit"].to_numpy(), examples)
        return Corpus(self._own_log(number), holdout, tokens.tokenizer, tokens.of_partition(f"examples-{number:05}"))

    def _examples(self, frame: pl.DataFrame, given: list[pl.Series]) -> Examples:
        facts, features = self.folder.facts, pl.DataFrame(given or None, height=len(frame))
        known = {"split_time": facts["split_time"], "notes": tuple(facts["notes"]), "time_format": facts["time_format"]}
        return partitioning.from_frame(frame, features, **known)


def write_holdout(folder: pathlib.Path, log: EventLog, holdout: Holdout) -> None:
    """Writes the holdout of a run with questions."""
    columns = {"limit": holdout.limits}
    periods = None
    if holdout.split is not None:
        columns["split"] = holdout.split.users
        periods = holdout.split.periods
    write_frame(pl.DataFrame(columns), storage.as_path(folder) / "users.parquet")
    (folder / "periods.json").write_text(json.dumps(periods), encoding="utf-8")
    if holdout.examples is not None:
        cutoffs = partitioning.to_frame(_some_cutoffs(log, holdout.examples))
        write_frame(cutoffs, storage.as_path(folder) / "cutoffs.parquet")


def read_holdout(folder: Folder) -> Holdout:
    """Reads what `write_holdout` wrote."""
    users = folder.frame("users.parquet")
    examples = None
    if "cutoffs.parquet" in folder.checksums:
        cutoffs = folder.frame("cutoffs.parquet")
        examples = partitioning.from_frame(cutoffs, pl.DataFrame(height=len(cutoffs)))
    periods = json.loads(folder.read("periods.json"))
    split = None if periods is None else RunSplit(users["split"].to_numpy(), periods)
    return Holdout(users["limit"].to_numpy(), examples, split)


def _some_cutoffs(log: EventLog, examples: Examples) -> Examples:
    """Enough examples to choose the visits by, of the users in the log's first partition."""
    end = log.partitions[0].users[-1] if log.shuffled else len(log.users)
    return examples.take(examples.sample(np.flatnonzero(examples.users <= end), _MAX_CUTOFFS))


def _features_in(folder: Folder) -> tuple[Featurizer, pl.DataFrame]:
    """The featurizer of a folder of examples, and the raw features of its first partition."""
    fitted = json.loads(folder.read("fitted.json"))
    return Featurizer.from_json(fitted["features"]), folder.frame("00000-features.parquet")


def _facts_of(examples: Examples) -> dict[str, Any]:
    facts = {key: getattr(examples, key) for key in ("split_time", "notes", "time_format")}
    return facts | {"fingerprint": examples.fingerprint()}


def _derive(
    item: tuple[int, np.ndarray, Examples],
    log: EventLog,
    limits: np.ndarray,
    featurizer: Featurizer,
    folder: epath.Path,
    alike: Folder | None,
) -> dict[str, Any]:
    number, places, examples = item
    log, examples, users = partitioning.alone(log, examples)
    if not (folder / f"{number:05}-features.parquet").exists():
        write_frame(pl.DataFrame({"limit": limits[users]}), folder / f"{number:05}-holdout.parquet")
        raw = alike.frame(f"{number:05}-features.parquet") if alike else featurizer.compute(log, examples)
        _write_partition(folder, number, examples, places, raw)
    return write_log(log, folder, f"{number:05}-")


def _write_partition(
    folder: epath.Path, number: int, examples: Examples, places: np.ndarray, raw: pl.DataFrame
) -> None:
    write_frame(partitioning.to_frame(examples).with_columns(place=places), folder / f"{number:05}-examples.parquet")
    write_frame(raw, folder / f"{number:05}-features.parquet")
