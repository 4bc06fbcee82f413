"""Scoring one user from event dicts, by the readers, features and windows of `predict` but without its partitions."""

import dataclasses
import datetime
import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.config.durations import SECOND
from jaxdomain.config.tables import ROW_ORDER, Join, Parsing
from jaxdomain.errors import InputError
from jaxdomain.ingest.frames import in_memory
from jaxdomain.ingest.joins import Dimension
from jaxdomain.ingest.names import fold, listing
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.values import from_objects
from jaxdomain.labels import Examples, subject_of
from jaxdomain.saved import SavedModel
from jaxdomain.schema import TABLE, Schema
from jaxdomain.scoring.blocks import Backend
from jaxdomain.scoring.watching import needs_cutoffs
from jaxdomain.tables import EventLog, Shard
from jaxdomain.tables.dates import place_dated_events
from jaxdomain.tables.events import one_clock, place_static_rows
from jaxdomain.tables.log import Partition
from jaxdomain.tables.sources import UNTIMED, Source, dtype_of, tables_of

logger = logging.getLogger(__name__)

Event = Mapping[str, Any]

_NAME = "the list of events"


@dataclasses.dataclass(frozen=True)
class Single:
    """It keeps nothing from one call to the next."""

    saved: SavedModel
    backend: Backend

    def read(self, events: Any, cutoff: str | datetime.date | None, features: Event) -> tuple[EventLog, Examples]:
        if self.saved.featurizer is None:
            raise InputError("This model is only pre-trained, so it has no scores. Load the run's `model`.")
        log = self._log(self._by_table(events))
        example = subject_of(self.saved.config.labels, cutoff=cutoff).example_of_one(log)
        if cutoff is None and needs_cutoffs(self.saved):
            logger.warning("The model was trained with cutoffs. Without one, a user is scored as of their last event.")
        return log, dataclasses.replace(example, features=self._features(features))

    def outputs(self, log: EventLog, examples: Examples) -> np.ndarray:
        """float [1, M, O]."""
        config, featurizer = self.saved.config, self.saved.featurizer
        assert featurizer is not None
        histories, anchoring = self.saved.tokenizer.encode_shard(next(log.shards())), config.transformer.anchoring
        rows = config.windowing.rows(histories, anchoring, examples.users, examples.limits, False, 1, examples.counts)
        return self.backend.head(self.backend.embed(rows), featurizer.features(log, examples))

    @functools.cached_property
    def _tables(self) -> list[tuple[str | None, Schema, Parsing]]:
        tables = tables_of(self.saved.tokenizer.schema, self.saved.config.parsing)
        return [(name, schema, parsing.replace(id=None, skip_unreadable=False)) for name, schema, parsing in tables]

    def _by_table(self, events: Any) -> dict[str | None, list[Event]]:
        tables: dict[str | None, list[Event]] = {name: [] for name, *_ in self._tables}
        if isinstance(events, Mapping) and None not in tables:
            events = [{**event, TABLE: name} for name, own in events.items() for event in own]
        if not isinstance(events, Sequence) or not all(issubclass(kind, Mapping) for kind in set(map(type, events))):
            raise InputError("Give the events as a list of dicts, one for each event.")
        for event in events:
            if (name := None if None in tables else event.get(TABLE)) not in tables:
                raise InputError(f"An event's '{TABLE}' is {name!r}. Set it to one of: {listing(tables)}.")
            tables[name].append(event)
        return tables

    def _log(self, events: dict[str | None, list[Event]]) -> EventLog:
        whole, config, frames, tables = self.saved.tokenizer.schema, self.saved.config, [], []
        dimensions = iter(self.saved.dimensions)
        for name, schema, parsing in self._tables:
            own, joins = events[name], [(join, next(dimensions)) for join in parsing.join]
            if not own:
                continue
            columns = _columns(own, schema, joins)
            if schema.time in columns:  # it is read twice
                columns[schema.time] = from_objects(columns[schema.time])
            part = in_memory(_NAME, list(columns), list(columns.values()))
            table = Table(_NAME, [part], parsing, "events")
            for join, dimension in joins:
                table = dimension.attach(table, join.column or join.key)
            source = Source(table, schema, name)
            (chunk,) = table.chunks(source.settle(with_user=False), len(own))
            frames.append(pl.DataFrame({"time": table.times(chunk, schema.time), **source.fields(chunk, whole)}))
            tables.append(table)
        types = {str(number): dtype_of(each) for number, each in enumerate(whole.fields.values())}
        frame = pl.concat(frames) if frames else pl.DataFrame(schema={"time": pl.Int64, **types})
        times = (frame["time"].fill_null(UNTIMED) if frame["time"].has_nulls() else frame["time"]).to_numpy()
        if whole.time == ROW_ORDER and not any(ROW_ORDER in event for event in events[None]):
            times = np.arange(len(times)) * SECOND
        order = np.argsort(times, kind="stable")
        shard = Shard.of(
            0, np.array([0, len(times)]), frame[order] if (np.diff(times) < 0).any() else frame, list(whole.fields)
        )
        shard = place_dated_events(dataclasses.replace(shard, times=times[order]), config.parsing)
        if len(times) and shard.times[0] == UNTIMED:
            shard = dataclasses.replace(shard, times=place_static_rows(shard, 0))
        clock = one_clock(tables) if tables else "epoch"
        if clock != "epoch" and (clock == "zoned") != config.zoned:
            raise InputError(f"The times of training had {'a' if config.zoned else 'no'} time zone. Give these alike.")
        user = pl.Series(["0"])
        return EventLog(whole, config.parsing, _NAME, user, user, 0, 0, clock, [Partition.of(shard)])

    def _features(self, values: Event) -> pl.DataFrame:
        assert self.saved.featurizer is not None
        if not (kinds := self.saved.featurizer.given):
            return pl.DataFrame(height=1)
        if not isinstance(values, Mapping):
            raise InputError(f"Give the features as a dict, with the keys {listing(kinds)}.")
        part = in_memory("the features", list(map(str, values)), [[value] for value in values.values()])
        table = Table(part.name, [part], self._label_parsing, "labels")
        if missing := [name for name in kinds if not table.has(name)]:
            raise InputError(f"The model needs the features {listing(missing)}. Give None for one that is missing.")
        (chunk,) = table.chunks(list(kinds))
        return pl.DataFrame(
            {name: (table.numbers if kind == "numeric" else table.texts)(chunk, name) for name, kind in kinds.items()}
        )

    @functools.cached_property
    def _label_parsing(self) -> Parsing:
        return self.saved.config.labels.to_parsing()


def _columns(events: list[Event], schema: Schema, joins: list[tuple[Join, Dimension]]) -> dict[str, Any]:
    """As a table of these events would have them. An object's keys become columns such as `cart.total`."""
    columns = {
        str(key): [event.get(key) for event in events] for key in dict.fromkeys(itertools.chain.from_iterable(events))
    }
    while nested := [key for key, values in columns.items() if dict in set(map(type, values))]:
        objects = [each if isinstance(each, dict) else {} for each in columns.pop(nested[0])]
        columns |= {f"{nested[0]}.{key}": [each.get(key) for each in objects] for key in set().union(*objects)}
    if len(users := {str(user): user for user in columns.get(schema.user, ()) if user is not None}) > 1:
        raise InputError(f"These events are of several users: {listing(sorted(users), 3)}. Give one user's.")
    if schema.user in (keys := [join.column or join.key for join, _ in joins]):
        if not users:
            raise InputError(
                f"This model looks the user up in a joined table. Give the events the key '{schema.user}'."
            )
        columns[schema.user] = [*users.values()] * len(events)
    joined = [name for _, dimension in joins for name in dimension.frame.columns[1:]]
    if partial := [name for name in joined if 0 < sum(name in event for event in events) < len(events)]:
        raise InputError(f"Only some events have the joined column '{partial[0]}'. Give it for all, or for none.")
    known = set(map(fold, (*columns, *joined)))
    absent = [name for name in (*schema.fields, *keys) if fold(name) not in known]
    if schema.fields and set(schema.fields) <= set(absent):
        logger.warning("No event has any of the model's fields (%s), so all are missing.", listing(schema.fields))
    return columns | {name: [None] * len(events) for name in absent}
