"""Which history summaries a log gets: windows that suit its time span, and the categories worth naming."""

import functools
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from itertools import chain, islice, zip_longest
from typing import Self

import numpy as np
import polars as pl
import pydantic

from jaxdomain.config.durations import DAY, DURATIONS, HOUR, MINUTE, SECOND, YEAR
from jaxdomain.features.popularity import Popularity
from jaxdomain.features.scaling import common_categories
from jaxdomain.labels import Holdout
from jaxdomain.record import Record
from jaxdomain.schema import TABLE, Field, Schema
from jaxdomain.tables import EventLog, Shard
from jaxdomain.tables.coded import Coded

logger = logging.getLogger(__name__)

UNITS = {DAY: "day", HOUR: "hour", MINUTE: "minute", SECOND: "second"}

MAX_WINDOWS = 8
MAX_SHARES = 16
MAX_PER_CATEGORIES = 48
MAX_FOLLOWED = 8
MAX_SMALL_VALUES = 32
SAMPLE_EVENTS = 1_000_000
SAMPLE_EVENTS_PER_USER = 500

_WORD = re.compile(r"[^\W\d_]{2,}")


class SummaryPlan(Record):
    """All that the summaries take from the fitted events. Durations are in microseconds."""

    fields: dict[str, Field]
    span: int
    """How long a long history is: nine in ten are no longer."""
    shares: dict[str, tuple[str, ...]]
    """For a category field: the values whose share of a history is taken."""
    per: dict[str, tuple[str, ...]]
    """For a `per` number: the categories for which it is summarised."""
    newest: bool = False
    """Whether the newest events are described too. The keys below serve only those summaries."""
    popularity: dict[str, Popularity] = pydantic.Field(default_factory=dict)
    """For each category or text field whose newest value is looked up in the user's past."""
    small: dict[str, tuple[str, ...]] = pydantic.Field(default_factory=dict)
    """For those of them that are categories of few values: the values."""
    candidates: tuple[str, ...] = ()
    """Those of them for which each example gives a value of its own, as a feature of the same name."""
    recurring: dict[str, Popularity] = pydantic.Field(default_factory=dict)
    """For the followed text fields and the first amount, of `what_recurs` in them, which is looked up too."""
    tables: dict[str, "SummaryPlan"] = pydantic.Field(default_factory=dict)
    """In a log of several tables, each one's own plan. This one then covers the times and the tables of all events."""

    @classmethod
    def of_log(
        cls, log: EventLog, holdout: Holdout, min_users: int, newest: bool, given: Collection[str]
    ) -> "SummaryPlan":
        def fit(names: Iterable[str], table: str | None = None) -> SummaryPlan:
            schema = log.schema.model_copy(update={"fields": {name: log.schema.fields[name] for name in names}})
            shards = (shard.of_table(table) for shard in map(holdout.apply, log.shards()))
            return cls.fit(schema, shards, min_users, newest, given)

        if not log.parsing.tables:
            return fit(log.schema.fields)
        tables = {
            name: fit((f"{name}.{each}" for each in own.fields), name) for name, own in log.parsing.tables.items()
        }
        return fit([TABLE]).replace(
            tables=tables, candidates=[name for plan in tables.values() for name in plan.candidates]
        )

    def with_popularity(self, newer: "SummaryPlan") -> Self:
        """The same summaries, with how common each value is now."""
        keys = {
            key: {name: getattr(newer, key).get(name, old) for name, old in getattr(self, key).items()}
            for key in ("popularity", "recurring")
        }
        return self.replace(
            **keys, tables={name: own.with_popularity(newer.tables[name]) for name, own in self.tables.items()}
        )

    @property
    def parts(self) -> list[tuple[str | None, str, "SummaryPlan"]]:
        """Itself and each table's: the table, what the summaries' names start with, and the plan."""
        return [(None, "", self), *((name, f"{name}: ", plan) for name, plan in self.tables.items())]

    @classmethod
    def fit(
        cls, schema: Schema, shards: Iterable[Shard], min_users: int, newest: bool = False, given: Collection[str] = ()
    ) -> Self:
        """One pass over the events that may be fitted on, in bounded memory. Shard boundaries do not matter."""
        categories = [name for name, field in schema.fields.items() if field.type == "category"]
        named = [name for name, field in schema.fields.items() if newest and field.type in ("category", "text")]
        followed = sorted(named, key=lambda name: name not in given)[:MAX_FOLLOWED]
        if others := [name for name in named if name not in followed]:
            logger.info(
                "Only %d fields have their newest value looked up in the user's past, and not: %s. "
                "List the fields that matter most first.",
                MAX_FOLLOWED,
                ", ".join(others),
            )
        recurring = [name for name in followed if schema.fields[name].type == "text"]
        recurring += [schema.main_amount] if newest and schema.main_amount else []
        sample = _Sample(list(dict.fromkeys(categories + followed + recurring)))
        spans = [np.zeros(0, np.int64)]
        for shard in shards:
            present = np.diff(shard.offsets) > 0
            starts, ends = shard.offsets[:-1][present], shard.offsets[1:][present]
            spans.append(shard.times[ends - 1] - shard.times[starts])
            sample.add(shard.fields, starts, ends)
        common = {name: common_categories(sample.events[name], sample.users, min_users) for name in categories}
        per = {name: common[field.per] for name, field in schema.fields.items() if field.per is not None}
        counted_per = {field.per for field in schema.fields.values()}  # these are counted beside their numbers
        shares = {name: values for name, values in common.items() if name not in counted_per}
        return cls(
            fields=schema.fields,
            span=_long_span(np.concatenate(spans)),
            shares=_in_turns(shares, MAX_SHARES),
            per=_in_turns(per, MAX_PER_CATEGORIES),
            newest=newest,
            popularity={name: Popularity.fit(sample.events[name], sample.users, min_users) for name in followed},
            small={name: common[name] for name in followed if 1 < len(common.get(name, ())) <= MAX_SMALL_VALUES},
            candidates=tuple(name for name in followed if name in given),
            recurring={
                name: Popularity.fit(what_recurs(sample.events[name]).to_series(), sample.users, min_users)
                for name in recurring
            },
        )

    @functools.cached_property
    def unit(self) -> int:
        """The day, hour, minute or second: events within one count as one visit, and durations are given in it."""
        return next((unit for unit in UNITS if self.span >= 20 * unit), SECOND)

    @functools.cached_property
    def windows(self) -> list[int]:
        """Round durations from a two-hundredth of the span to over half of it, shortest first."""
        suitable = [each for each in DURATIONS if max(self.unit, self.span / 200) <= each <= 0.6 * self.span]
        suitable = suitable or [DURATIONS[0] if self.span < DAY else DURATIONS[-1]]
        places = np.linspace(0, len(suitable) - 1, min(len(suitable), MAX_WINDOWS)).round().astype(int)
        return [suitable[place] for place in places]

    @property
    def recent(self) -> int:
        """The middle window, for counts and sums that get only one."""
        return self.windows[len(self.windows) // 2]

    @property
    def late(self) -> int:
        """The second longest window, about a quarter of the span: a mean needs more events than a count."""
        return self.windows[-2:][0]

    @property
    def periods(self) -> list[int]:
        """The windows that fit into a history often enough to tell how regular it is."""
        return self.windows[1:4]


@functools.lru_cache(maxsize=256)
def duration(microseconds: int) -> str:
    """In words, such as `28 days`."""
    unit = next((unit for unit in UNITS if microseconds % unit == 0), SECOND)
    return f"{microseconds / unit:.12g} {UNITS[unit]}{'s' if microseconds > unit else ''}"


def what_recurs(column: pl.Series) -> Coded:
    """As text: an amount's exact value, or a text's first word, which names a chain whatever branch or code follows."""
    if column.dtype != pl.String:
        return Coded.of(column.alias("").round(4).cast(pl.String))
    texts = Coded.of(column)
    words = Coded.of_list("", [match[0].lower() if (match := _WORD.search(text)) else None for text in texts.distinct])
    return Coded("", np.append(words.codes, -1)[texts.codes], words.distinct)


def quoted(text: str) -> str:
    """In quotes as in SQL, so that no two summaries can share a name."""
    return "'" + text.replace("'", "''") + "'"


class _Sample:
    """The newest events of every 2^k-th user who has any, with the smallest k that keeps the sample small."""

    def __init__(self, names: list[str]) -> None:
        self.events = pl.DataFrame(schema=dict.fromkeys(names, pl.Null))
        self.users = np.zeros(0, np.int64)
        self._stride, self._seen = 1, 0

    def add(self, fields: pl.DataFrame, starts: np.ndarray, ends: np.ndarray) -> None:
        if not self.events.width:
            return
        users = self._seen + np.arange(len(starts))
        self._seen += len(starts)
        counts = np.minimum(ends - starts, SAMPLE_EVENTS_PER_USER) * (users % self._stride == 0)
        rows = np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())
        self.events = pl.concat(
            [self.events, pl.DataFrame({name: fields[name][rows] for name in self.events.columns})],
            how="vertical_relaxed",
        )
        self.users = np.concatenate([self.users, np.repeat(users, counts)])
        while len(self.users) > SAMPLE_EVENTS:
            self._stride *= 2
            kept = self.users % self._stride == 0
            self.events, self.users = self.events.filter(kept), self.users[kept]


def _long_span(spans: np.ndarray) -> int:
    spans = spans[spans > 0]
    return int(np.quantile(spans, 0.9, method="higher")) if len(spans) else YEAR


def _in_turns(ranked: Mapping[str, tuple[str, ...]], room: int) -> dict[str, tuple[str, ...]]:
    """Lets the fields take their next category in turn until there is no more room."""
    turns = zip_longest(*([name] * min(len(values), room) for name, values in ranked.items()))
    taken = list(islice((name for name in chain.from_iterable(turns) if name is not None), room))
    return {name: values[: taken.count(name)] for name, values in ranked.items()}
