"""Scoring from Python. The same code serves a JAX model and its exports."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import polars as pl

from jaxdomain import storage
from jaxdomain.config.tables import Parsing
from jaxdomain.scoring.caveats import CAVEAT, find_caveats
from jaxdomain.scoring.one_user import OneUserReader
from jaxdomain.scoring.predictor import Predictor
from jaxdomain.scoring.pretrained import Forecasts, Surprises
from jaxdomain.scoring.products import Embeddings, Product, Scores
from jaxdomain.scoring.recommending import Recommendations
from jaxdomain.scoring.request import Cutoff, Request
from jaxdomain.scoring.workload import Workload, log_warnings


class Scored(NamedTuple):
    """A row for each example, and how the input differed from that of training: see `drift["warnings"]`."""

    table: pl.DataFrame
    drift: dict[str, Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Scorer(Predictor):
    """A model with its tokenizer and feature transforms. `load` makes one.

    Events and tables are paths or data frames. Broken input raises an `InputError`, and input that has merely shifted
    from that of training logs a warning. If any row had no history, or its user is inactive, a last column `caveat`
    says which.
    """

    def predict(
        self,
        events: Any,
        examples: Any = None,
        features: Any = None,
        *,
        cutoff: Cutoff = None,
        since: Cutoff = None,
        reasons: int = 0,
        parsing: Parsing | None = None,
        accept: Collection[str] = (),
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
            parsing: The keys that are set override those with which the model's files were read.
            accept: Changes that look like broken input but are real, by the names that the refusal gives.
        """
        return self._make(Scores(reasons), Request(events, examples, features, cutoff, since, parsing, accept)).table

    def score_one(
        self, events: Any, cutoff: Cutoff = None, features: Mapping[str, Any] | None = None, *, reasons: int = 0
    ) -> dict[str, Any]:
        """One user's `score`, as `predict` gives it, for a service. Only the first call compiles. Threads may share it.

        Any bad request raises an `InputError`. One user says nothing of drift, so that is not checked.

        Args:
            events: The user's event dicts, with None for a missing value. With several tables, each dict names its
                `table`. There may be none, except for a model of events, which scores the newest.
            cutoff: Score the user as of this date or time.
            features: The values of the model's given features, with None for a missing one.
            reasons: As in `predict`. They take much longer than the score.
        """
        product = Scores(reasons)
        product.check_model(self.saved)
        log, example = self._reader.read(events, cutoff, features)
        if reasons:
            answer = product.make(self, log, example).table.drop(example.keys.columns).row(0, named=True)
        else:
            assert self.saved.config.target is not None
            outputs = self._one_at_a_time.predict_partition(log, example)
            answer = {name: column.item() for name, column in self.saved.config.target.columns(outputs).items()}
        caveats = find_caveats(self.saved, product, log, example)
        return answer if caveats is None else answer | {CAVEAT: caveats.item()}

    def embed(
        self,
        events: Any,
        examples: Any = None,
        *,
        cutoff: Cutoff = None,
        since: Cutoff = None,
        parsing: Parsing | None = None,
        accept: Collection[str] = (),
    ) -> pl.DataFrame:
        """Like `predict`, with the user's `embedding` in place of a score. A pre-trained model can do this too."""
        request = Request(events, examples, cutoff=cutoff, since=since, parsing=parsing, accept=accept)
        return self._make(Embeddings(), request).table

    def surprise(
        self, events: Any, *, since: Cutoff = None, parsing: Parsing | None = None, accept: Collection[str] = ()
    ) -> pl.DataFrame:
        """How odd each event is for its user, from a pre-trained model.

        A row for each event, or each one `since` a date or time: any id, the user, the time, `surprise`, and
        `surprise_FIELD` for each field of the event's table. Above 0, it is less likely for this user than for users
        at large.
        """
        return self._make(Surprises(), Request(events, since=since, parsing=parsing, accept=accept)).table

    def forecast(
        self,
        events: Any,
        examples: Any = None,
        *,
        cutoff: Cutoff = None,
        parsing: Parsing | None = None,
        accept: Collection[str] = (),
    ) -> pl.DataFrame:
        """What each user will do from a cutoff on, from a pre-trained model. The arguments are `predict`'s.

        A row for each example and horizon: the user column, `cutoff`, `horizon`, the chance of any event `p_any`, the
        expected `count` of events and, if there is an amount field, the expected sum of the first as `amount`.
        """
        return self._make(Forecasts(), Request(events, examples, cutoff=cutoff, parsing=parsing, accept=accept)).table

    def recommend(
        self,
        events: Any,
        examples: Any = None,
        *,
        field: str,
        cutoff: Cutoff = None,
        top: int = 10,
        new: bool = False,
        parsing: Parsing | None = None,
        accept: Collection[str] = (),
    ) -> pl.DataFrame:
        """The likeliest values of a category field in each user's next event, from a pre-trained model.

        Up to `top` rows for each example: the user column, `cutoff`, `rank` from 1, the field, and as `score` the
        chance of that value. With `new`, the values that the user has had are left out. A user without a history gets
        the most popular ones. The other arguments are `predict`'s.
        """
        request = Request(events, examples, cutoff=cutoff, parsing=parsing, accept=accept)
        return self._make(Recommendations(field, top, new), request).table

    def score(
        self,
        events: Any,
        examples: Any = None,
        features: Any = None,
        *,
        embed: bool = False,
        reasons: int = 0,
        **options: Any,
    ) -> Scored:
        """What `predict` or, with `embed`, that method returns, and the drift report. It takes the same `options`."""
        return self._make(Embeddings() if embed else Scores(reasons), Request(events, examples, features, **options))

    def save(self, path: storage.PathLike) -> None:
        """Writes a folder that `load` reads."""
        self.saved.save(path)

    def _make(self, product: Product, request: Request) -> Scored:
        outcome = Workload.read(self, product, request).run()
        log_warnings(outcome.drift)
        return Scored(outcome.table, outcome.drift)

    @functools.cached_property
    def _reader(self) -> OneUserReader:
        return OneUserReader(self.saved)

    @functools.cached_property
    def _one_at_a_time(self) -> Predictor:
        return Predictor(self.saved, self.backend.singly(), shares_rows=False)
