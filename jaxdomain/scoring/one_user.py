"""Reading one user's request from dicts, by the readers of `predict` but without its files and partitions."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY, SECOND
from jaxdomain.config.tables import ROW_ORDER, Parsing
from jaxdomain.drift.faults.fault import NEARLY_ALL
from jaxdomain.drift.faults.fields import usual_presence
from jaxdomain.drift.inspection import needs_cutoffs, profile_of
from jaxdomain.errors import InputError
from jaxdomain.ingest.frames import in_memory
from jaxdomain.ingest.names import listing
from jaxdomain.ingest.reader import Table
from jaxdomain.ingest.strays import is_impossibly_early
from jaxdomain.ingest.times import Clock, show
from jaxdomain.ingest.values import from_objects
from jaxdomain.labels import NO_CUTOFF, Examples, FeatureKind, subject_of
from jaxdomain.saved import SavedModel
from jaxdomain.scoring.event_dicts import Event, EventTable, only_user, sort_into_tables
from jaxdomain.scoring.plain_events import plain_numbers, plain_shard, plain_texts, plain_times
from jaxdomain.scoring.request import Cutoff
from jaxdomain.tables import EventLog, Shard
from jaxdomain.tables.dates import place_dated_events
from jaxdomain.tables.events import one_clock, place_static_rows
from jaxdomain.tables.log import Partition
from jaxdomain.tables.sources import UNTIMED, Source, dtype_of, tables_of

_NAME = "the list of events"
_USERS = pl.Series(["0"])


@dataclasses.dataclass(frozen=True)
class OneUserReader:
    """Reads the requests of `score_one`. It keeps nothing from one to the next, so threads may share it."""

    saved: SavedModel

    def read(self, events: Any, cutoff: Cutoff, features: Any) -> tuple[EventLog, Examples]:
        """A log of the one user, and their example."""
        try:
            log = self._log(events)
            example = subject_of(self.saved.config.labels, cutoff=cutoff).example_of_one(log)
            example = dataclasses.replace(example, features=self._features(features))
        except UnicodeEncodeError as error:  # JSON can spell half of a character
            text = error.object[error.start : error.end]
            raise InputError(f"The request holds {text!a}, which is no character. Give valid Unicode.") from None
        except RecursionError:
            raise InputError("The request's values are nested too deeply. Give plain values.") from None
        if example.cutoffs[0] == NO_CUTOFF and needs_cutoffs(self.saved):
            raise InputError(
                "The model was trained with cutoffs. Without one, the user would look active a moment ago. Give the "
                "`cutoff`, such as the time of the request."
            )
        return log, example

    def _log(self, events: Any) -> EventLog:
        schema, parsing = self.saved.tokenizer.schema, self.saved.config.parsing
        clock: Clock = "naive"
        shard: Shard | None = None if self.saved.config.zoned else plain_shard(events, schema, parsing)
        if shard is None:
            shard, clock = self._read_tables(sort_into_tables(events, [table.name for table in self._tables]))
        else:
            only_user(self._tables, {None: events})
        self._refuse_placeholder(shard.times)
        return EventLog(
            schema=schema,
            parsing=parsing,
            name=_NAME,
            users=_USERS,
            ids=_USERS,
            start=0,
            end=0,
            clock=clock,
            partitions=[Partition.of(shard)],
        )

    def _refuse_placeholder(self, times: np.ndarray) -> None:
        """A time of 0 would pass for the start of a very long history. Static rows have it too, if they are alone."""
        if self._log_start is None or not len(times) or times[0] == times[-1]:
            return
        if is_impossibly_early(times.item(0) // DAY, self._log_start // DAY):
            raise InputError(
                f"An event's time is {show(times.item(0))}, which seems to stand for an unknown one: the log of "
                f"training starts at {show(self._log_start)}. Correct that event, or leave it out."
            )

    def _read_tables(self, events: Mapping[str | None, Sequence[Event]]) -> tuple[Shard, Clock]:
        user = only_user(self._tables, events)
        frames, readers = [], []
        for table in self._tables:
            if own := events[table.name]:
                frame, reader = self._parse(table, own, user)
                frames.append(frame)
                readers.append(reader)

        schema = self.saved.tokenizer.schema
        if frames:
            frame = pl.concat(frames)
        else:
            types = {str(number): dtype_of(field) for number, field in enumerate(schema.fields.values())}
            frame = pl.DataFrame(schema={"time": pl.Int64, **types})
        if schema.time == ROW_ORDER and not any(ROW_ORDER in event for event in events[None]):
            frame = frame.with_columns(time=np.arange(len(frame)) * SECOND)
        return self._shard(frame), self._clock(readers)

    def _parse(self, table: EventTable, events: Sequence[Event], user: Any) -> tuple[pl.DataFrame, Table]:
        """The events' times and the whole log's fields, and the reader that parsed them."""
        schema = table.schema
        columns: dict[str, Any] = table.columns(events, user)
        if schema.time in columns:  # it is read twice
            columns[schema.time] = _times(columns[schema.time], table.parsing)
        reader = Table(_NAME, [in_memory(_NAME, list(columns), list(columns.values()))], table.parsing, "events")
        for join, dimension in table.joins:
            reader = dimension.attach(reader, join.column or join.key)
        source = Source(reader, schema, table.name)
        (chunk,) = reader.chunks(source.settle(with_user=False), len(events))
        times = reader.times(chunk, schema.time)
        return pl.DataFrame({"time": times, **source.fields(chunk, self.saved.tokenizer.schema)}), reader

    def _shard(self, frame: pl.DataFrame) -> Shard:
        """The events in the order in which a log would have them."""
        if frame["time"].has_nulls():
            frame = frame.with_columns(frame["time"].fill_null(UNTIMED))
        if not frame["time"].is_sorted():
            frame = frame[np.argsort(frame["time"].to_numpy(), kind="stable")]
        shard = Shard.of(0, np.array([0, len(frame)]), frame, list(self.saved.tokenizer.schema.fields))
        shard = place_dated_events(shard, self.saved.config.parsing)
        if len(frame) and shard.times[0] == UNTIMED:
            shard = dataclasses.replace(shard, times=place_static_rows(shard, 0))
        return shard

    def _clock(self, readers: Sequence[Table]) -> Clock:
        clock = one_clock(readers)
        was_zoned = self.saved.config.zoned
        if clock != "epoch" and (clock == "zoned") != was_zoned:
            raise InputError(f"The times of training had {'a' if was_zoned else 'no'} time zone. Give these alike.")
        return clock

    def _features(self, values: Any) -> pl.DataFrame:
        assert self.saved.featurizer is not None
        if not (kinds := self.saved.featurizer.given):
            return pl.DataFrame(height=1)
        if not isinstance(values, Mapping | None):
            raise InputError(f"Give the features as a dict, with the keys {listing(kinds)}.")
        values = values or {}
        plain = [_plain_feature(name, kind, values[name]) for name, kind in kinds.items() if name in values]
        if len(plain) == len(kinds) and all(column is not None for column in plain):
            return pl.DataFrame(plain)
        part = in_memory("the features", list(map(str, values)), [[value] for value in values.values()])
        table = Table(part.name, [part], self._feature_parsing, "labels")
        if missing := [name for name in kinds if not table.has(name)]:
            raise InputError(f"The model needs the features {listing(missing)}. Give None for one that is missing.")
        for name in kinds:
            table.require(name, "")
        (chunk,) = table.chunks(list(kinds))
        readers = {"numeric": table.numbers, "categorical": table.texts}
        return pl.DataFrame({name: readers[kind](chunk, name) for name, kind in kinds.items()})

    @functools.cached_property
    def _log_start(self) -> int | None:
        profile = profile_of(self.saved)
        return None if profile is None else profile.log_start

    @functools.cached_property
    def _feature_parsing(self) -> Parsing:
        return self.saved.config.labels.to_parsing()

    @functools.cached_property
    def _tables(self) -> list[EventTable]:
        tokenizer, profile = self.saved.tokenizer, profile_of(self.saved)

        def is_usual(table: str | None, column: str) -> bool:
            field = f"{table}.{column}" if table else column
            return profile is None or usual_presence(profile, tokenizer, field) >= NEARLY_ALL

        dimensions = iter(self.saved.dimensions)
        return [
            EventTable(
                name=name,
                schema=schema,
                parsing=parsing.replace(id=None, skip_unreadable=False),
                joins=[(join, next(dimensions)) for join in parsing.join],
                usual={column for column in schema.fields if is_usual(name, column)},
            )
            for name, schema, parsing in tables_of(tokenizer.schema, self.saved.config.parsing)
        ]


def _times(values: list[Any], parsing: Parsing) -> pl.Series:
    plain = plain_times(values, parsing)
    return from_objects(values) if plain is None else pl.Series(plain.astype("datetime64[us]"))


def _plain_feature(name: str, kind: FeatureKind, value: Any) -> pl.Series | None:
    """A feature's column, if the reader of tables would leave its value as it is."""
    if kind == "numeric":
        numbers = plain_numbers([value])
        return None if numbers is None else pl.Series(name, numbers, nan_to_null=True)
    texts = plain_texts(name, [value])
    return None if texts is None else pl.Series(name, texts.distinct or [None], pl.String)
