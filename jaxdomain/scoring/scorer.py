"""From raw events to scores and embeddings. The same code serves a JAX model and its PyTorch export."""

import dataclasses
import datetime
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxdomain import storage, workers
from jaxdomain.batch import Features
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.tables import Parsing, Spelling
from jaxdomain.errors import InputError
from jaxdomain.labels import Examples, read_unlabelled, subject_of
from jaxdomain.labels.events import EventList
from jaxdomain.saved import SavedConfig, SavedModel
from jaxdomain.scoring.blocks import Backend, by_partition, rows_of
from jaxdomain.scoring.reasons import explain, reason_columns
from jaxdomain.scoring.single import Single
from jaxdomain.scoring.watching import check_drift, watch
from jaxdomain.tables import EventLog, read_events
from jaxdomain.tables.sources import respelled
from jaxdomain.tokenizer import DomainTokenizer

Cutoff = str | datetime.date | None

MAX_REASONS = 100


class Scored(NamedTuple):
    """A row for each example, and how the input differed from that of training: see `drift["warnings"]`."""

    table: pl.DataFrame
    drift: dict[str, Any]


class Answer(NamedTuple):
    """A row for each example, the raw features of those that are watched for drift, and all scores."""

    table: pl.DataFrame
    features: pl.DataFrame | None
    scores: np.ndarray | None


@dataclasses.dataclass(frozen=True, repr=False)
class Scorer:
    """A model with its tokenizer and feature transforms. `load` makes one.

    Events and tables are paths or data frames. A warning is logged where they differ much from those of training.
    """

    saved: SavedModel
    backend: Backend

    @property
    def tokenizer(self) -> DomainTokenizer:
        return self.saved.tokenizer

    def predict(
        self,
        events: Any,
        examples: Any = None,
        features: Any = None,
        *,
        cutoff: Cutoff = None,
        since: Cutoff = None,
        reasons: int = 0,
    ) -> pl.DataFrame:
        """A row for each example, in order: the user column, `cutoff` and `score`.

        A model of events gives a row for each event, in the order of the files: any id, the user, the time and `score`.

        Args:
            events: The log, with the columns of training.
            examples: A table with the user column and `cutoff`, or with event ids, and any features. By default, every
                user or event of the log.
            features: More features, keyed in the same way.
            cutoff: In place of `examples`: score every user as of this date or time.
            since: In place of `examples`, for a model of events: score those from this date or time on.
            reasons: Add so many pairs of columns, from `reason_1` and `effect_1`: what moved the score, and how far.
        """
        return self.score(events, examples, features, cutoff=cutoff, since=since, reasons=reasons).table

    def score_one(
        self, events: Any, cutoff: Cutoff = None, features: Mapping[str, Any] | None = None, *, reasons: int = 0
    ) -> dict[str, Any]:
        """One user's `score`, as `predict` gives it, for a service. Only the first call compiles. Threads may share it.

        Nothing is checked for drift.

        Args:
            events: The user's event dicts, in which an absent key is a missing value. With several tables, each dict
                names its `table`. There may be none, except for a model of events, which scores the newest.
            cutoff: Score the user as of this date or time.
            features: The values of the model's given features, with None for a missing one.
            reasons: As in `predict`. They take much longer than the score.
        """
        log, examples = (single := self._single).read(events, cutoff, features or {})
        if reasons:
            return self.answer(log, examples, False, None, reasons).table.drop(examples.keys.columns).row(0, named=True)
        assert single.saved.config.target is not None
        outputs = average_members(single.outputs(log, examples), single.saved.config)
        return single.saved.config.target.decode(outputs).row(0, named=True)

    def embed(self, events: Any, examples: Any = None, *, cutoff: Cutoff = None, since: Cutoff = None) -> pl.DataFrame:
        """Like `predict`, with the user's `embedding` in place of a score. A pre-trained model can do this too."""
        return self.score(events, examples, cutoff=cutoff, since=since, embed=True).table

    def surprise(self, events: Any, *, since: Cutoff = None, parsing: Parsing | None = None) -> pl.DataFrame:
        """How odd each event is for its user, from a pre-trained model.

        A row for each event, or each one `since` a date or time: any id, the user, the time, `surprise`, and
        `surprise_FIELD` for each field. Above 0, it is less likely for this user than for users at large.
        """
        from jaxdomain.scoring import answers

        answers.check(self.saved, "surprise")
        log = self.read_log(events, parsing, with_ids=True)
        return answers.surprise(self.saved, log, EventList.of(log, since).examples())

    def forecast(
        self, events: Any, examples: Any = None, *, cutoff: Cutoff = None, parsing: Parsing | None = None
    ) -> pl.DataFrame:
        """What each user will do from a cutoff on, from a pre-trained model. `examples` and `cutoff` are `predict`'s.

        A row for each example and horizon: the user column, `cutoff`, `horizon`, the chance of any event `p_any`, the
        expected `count` of events and, if there is an amount field, the expected sum of the first as `amount`.
        """
        from jaxdomain.scoring import answers

        answers.check(self.saved, "forecast")
        return answers.forecast(self.saved, *self._read(events, examples, None, cutoff, {}, parsing))

    def score(
        self,
        events: Any,
        examples: Any = None,
        features: Any = None,
        *,
        cutoff: Cutoff = None,
        since: Cutoff = None,
        embed: bool = False,
        parsing: Parsing | None = None,
        reasons: int = 0,
    ) -> Scored:
        """What `predict` or `embed` returns, with the drift report. The keys set in `parsing` override the model's."""
        log, examples, watched = self.question(events, examples, features, cutoff, since, embed, parsing)
        answer = self.answer(log, examples, embed, watched, reasons)
        scores = None if answer.scores is None else answer.scores[watched]
        return Scored(answer.table, check_drift(self.saved, log, examples.take(watched), answer.features, scores))

    def question(
        self,
        events: Any,
        examples: Any,
        features: Any,
        cutoff: Cutoff,
        since: Cutoff,
        embed: bool,
        parsing: Parsing | None,
    ) -> tuple[EventLog, Examples, np.ndarray]:
        """The first step of `score`: the log, the examples, and those of them that are checked for drift."""
        featurizer = None if embed else self.saved.featurizer
        if not embed and featurizer is None:
            raise InputError("This model is only pre-trained, so it has no scores. Use `embed`, or the run's `model`.")
        everyone = examples is None and subject_of(self.saved.config.labels).lists_idle_users
        needed = featurizer.given if featurizer else {}
        log, examples = self._read(events, examples, features, cutoff, needed, parsing, since)
        return log, examples, watch(self.saved, log, examples, everyone)

    def answer(
        self, log: EventLog, examples: Examples, embed: bool, watched: np.ndarray | None = None, reasons: int = 0
    ) -> Answer:
        """The second. One partition's features are in memory at a time."""
        if embed:
            return Answer(examples.keys.with_columns(embedding=self.embed_examples(log, examples)), None, None)
        featurizer, target = self.saved.featurizer, self.saved.config.target
        assert featurizer is not None and target is not None
        if not 0 <= reasons <= MAX_REASONS:
            raise InputError(f"reasons is {reasons}. Ask for 0 to {MAX_REASONS}.")
        outputs, places, frames = np.zeros((len(examples), target.num_outputs)), [], []
        kept, explained = np.zeros(0, int) if watched is None else watched, []
        for partition, indices in workers.progress("Scoring partitions", by_partition(log, examples)):
            part, own = log.with_shards([partition.load()]), examples.take(indices)
            raw = featurizer.compute(part, own)
            for block, rows in rows_of(self.saved, part, own):
                outputs[indices[block]] = self.outputs(self.backend.embed(rows), featurizer.encode(raw[block]))
            places.append(indices[is_kept := np.isin(indices, kept)])
            frames.append(raw.filter(is_kept))
            if reasons:
                explained.append((indices, reason_columns(explain(self, part, own, reasons), reasons)))
        raw = pl.concat(frames)[np.argsort(np.concatenate(places))]
        table = examples.keys.hstack(target.decode(outputs))
        if reasons:
            order = np.argsort(np.concatenate([indices for indices, _ in explained]))
            table = table.hstack(pl.concat(columns for _, columns in explained)[order])
        return Answer(table, raw, target.rescale(outputs))

    def embed_examples(self, log: EventLog, examples: Examples) -> np.ndarray:
        """float [N, D]."""
        embeddings = np.zeros((len(examples), self.saved.config.transformer.embedding_size), np.float32)
        for indices, rows in rows_of(self.saved, log, examples):
            embeddings[indices] = self.backend.embed(rows)
        return embeddings

    def outputs(self, embeddings: np.ndarray, features: Features) -> np.ndarray:
        """float [N, O]: the ensemble's probabilities, or its standardised value."""
        return average_members(self.backend.head(embeddings, features), self.saved.config)

    def save(self, path: storage.PathLike) -> None:
        """Writes a folder that `load` reads."""
        self.saved.save(path)

    def labels_config(self, parsing: Parsing | None) -> LabelsConfig:
        """How it reads a table of examples, with the keys that are set in `parsing`."""
        keys = parsing.model_dump(include=set(Spelling.model_fields), exclude_unset=True) if parsing else {}
        return self.saved.config.labels.replace(**keys)

    def read_log(self, events: Any, parsing: Parsing | None, with_ids: bool) -> EventLog:
        """As in training, but for the keys that are set in `parsing`. Event ids are read only `with_ids`."""
        changes = (parsing.model_dump(exclude_unset=True) if parsing else {}) | ({} if with_ids else {"id": None})
        reading = respelled(self.saved.config.parsing, changes)
        return read_events(events, self.tokenizer.schema, reading, dimensions=self.saved.dimensions)

    @functools.cached_property
    def _single(self) -> Single:
        return Single(self.saved, self.backend.singly())

    def _read(
        self,
        events: Any,
        examples: Any,
        features: Any,
        cutoff: Cutoff,
        needed: Any,
        parsing: Parsing | None,
        since: Cutoff = None,
    ) -> tuple[EventLog, Examples]:
        subject = subject_of(self.labels_config(parsing), cutoff=cutoff, since=since)
        log = self.read_log(events, parsing, subject.needs_event_ids)
        return log, read_unlabelled(examples, log, subject, features=features, feature_kinds=needed)


def average_members(outputs: np.ndarray, config: SavedConfig) -> np.ndarray:
    """From each member's outputs, [N, M, O], to the ensemble's probabilities or value, [N, O]."""
    assert config.target is not None
    outputs = config.target.link(outputs.astype(np.float64))
    return (outputs * config.member_shares[:, None]).sum(axis=1)
