"""Which history summaries a log gets: windows that suit its time span, and the categories worth naming."""

import functools
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from itertools import chain, islice, zip_longest
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import pydantic

from jaxdomain.config.durations import DAY, DURATIONS, HOUR, MINUTE, SECOND, YEAR
from jaxdomain.features.popularity import Popularity
from jaxdomain.features.sample import EventSample
from jaxdomain.features.scaling import common_categories
from jaxdomain.features.timelines import changes
from jaxdomain.labels import Holdout
from jaxdomain.record import Record
from jaxdomain.schema import TABLE, Field, main_amount
from jaxdomain.tables import EventLog, Shard
from jaxdomain.tables.coded import Coded
from jaxdomain.tables.columns import Columns

logger = logging.getLogger(__name__)

UNITS = {DAY: "day", HOUR: "hour", MINUTE: "minute", SECOND: "second"}

MAX_WINDOWS = 8
MAX_SHARES = 16
MAX_PER_CATEGORIES = 48
MAX_FOLLOWED = 8
MAX_SMALL_VALUES = 32

_WORD = re.compile(r"[^\W\d_]{2,}")


class PlanPart(NamedTuple):
    """The plan for one table's events or, with None for the table, for all events."""

    table: str | None
    plan: "SummaryPlan"

    @property
    def prefix(self) -> str:
        """What the names of its summaries start with."""
        return "" if self.table is None else f"{self.table}: "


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
        """Plans the summaries on the events that `holdout` allows. `given` names the user's own features."""

        def fit(names: Iterable[str], table: str | None = None) -> SummaryPlan:
            fields = {name: log.schema.fields[name] for name in names}
            shards = (holdout.apply(shard).of_table(table) for shard in log.shards())
            return cls.fit(fields, shards, min_users, newest, given)

        if not log.parsing.tables:
            return fit(log.schema.fields)
        tables = {
            name: fit([f"{name}.{field}" for field in table.fields], name) for name, table in log.parsing.tables.items()
        }
        candidates = [name for plan in tables.values() for name in plan.candidates]
        return fit([TABLE]).replace(tables=tables, candidates=candidates)

    @classmethod
    def fit(
        cls, fields: dict[str, Field], shards: Iterable[Shard], min_users: int, newest: bool, given: Collection[str]
    ) -> Self:
        """Plans one table's summaries in one pass, in bounded memory. Shard boundaries do not matter."""
        categories = [name for name, field in fields.items() if field.type == "category"]
        followed = _followed_fields(fields, given) if newest else []
        recurring = [name for name in followed if fields[name].type == "text"]
        if newest and (amount := main_amount(fields)):
            recurring.append(amount)

        sample = EventSample([*categories, *followed, *recurring])
        spans = [np.zeros(0, np.int64)]
        for shard in shards:
            sample.add(shard)
            spans.append(_spans(shard))

        def popularity_of(values: pl.Series) -> Popularity:
            return Popularity.fit(values, sample.users, min_users)

        common = {name: common_categories(sample.events[name], sample.users, min_users) for name in categories}
        per = {name: common[field.per] for name, field in fields.items() if field.per is not None}
        counted_beside_numbers = {field.per for field in fields.values()}
        shares = {name: values for name, values in common.items() if name not in counted_beside_numbers}
        return cls(
            fields=fields,
            span=_long_span(np.concatenate(spans)),
            shares=_in_turns(shares, MAX_SHARES),
            per=_in_turns(per, MAX_PER_CATEGORIES),
            newest=newest,
            popularity={name: popularity_of(sample.events[name]) for name in followed},
            small={name: common[name] for name in followed if 1 < len(common.get(name, ())) <= MAX_SMALL_VALUES},
            candidates=tuple(name for name in followed if name in given),
            recurring={
                name: popularity_of(what_recurs(Columns(sample.events), name, fields[name]).to_series())
                for name in recurring
            },
        )

    def with_popularity(self, newer: "SummaryPlan") -> Self:
        """The same summaries, with how common each value is now."""
        return self.replace(
            popularity={name: newer.popularity.get(name, old) for name, old in self.popularity.items()},
            recurring={name: newer.recurring.get(name, old) for name, old in self.recurring.items()},
            tables={name: plan.with_popularity(newer.tables[name]) for name, plan in self.tables.items()},
        )

    @property
    def parts(self) -> list[PlanPart]:
        """This plan, and then each table's."""
        return [PlanPart(None, self), *(PlanPart(name, plan) for name, plan in self.tables.items())]

    @functools.cached_property
    def unit(self) -> int:
        """The day, hour, minute or second: events within one count as one visit, and durations are given in it."""
        return next((unit for unit in UNITS if self.span >= 20 * unit), SECOND)

    @functools.cached_property
    def units(self) -> str:
        """The unit in words, such as `days`."""
        return f"{UNITS[self.unit]}s"

    @functools.cached_property
    def windows(self) -> list[int]:
        """Round durations from a two-hundredth of the span to over half of it, shortest first."""
        suitable = [each for each in DURATIONS if max(self.unit, self.span / 200) <= each <= 0.6 * self.span]
        suitable = suitable or [DURATIONS[0] if self.span < DAY else DURATIONS[-1]]
        places = np.linspace(0, len(suitable) - 1, min(len(suitable), MAX_WINDOWS)).round().astype(int)
        return [suitable[place] for place in places]

    @functools.cached_property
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
    """Spells a duration in words, such as `28 days`."""
    unit = next((unit for unit in UNITS if microseconds % unit == 0), SECOND)
    return f"{microseconds / unit:.12g} {UNITS[unit]}{'s' if microseconds > unit else ''}"


def what_recurs(columns: Columns, name: str, field: Field) -> Coded:
    """An amount's exact value, or a text's first word, which names a chain whatever branch or code follows."""
    if field.is_numeric:
        amounts = columns.numbers(name).round(4)
        bits = amounts.view(np.int64)  # stored counts tell -0.0 from 0.0
        ordered = np.sort(bits)
        distinct = ordered[changes(ordered)]
        return Coded("", np.where(np.isnan(amounts), -1, distinct.searchsorted(bits)), distinct.view(float).tolist())
    column = columns.coded(name)
    words = Coded.of_list("", [*map(_first_word, column.distinct), None])
    return Coded("", words.codes[column.codes], words.distinct)


@functools.lru_cache(maxsize=2**14)  # a service meets the same shops again and again
def _first_word(text: str) -> str | None:
    match = _WORD.search(text)
    return match[0].lower() if match else None


def quoted(text: str) -> str:
    """Puts a text in quotes as SQL does, so that no two summaries can share a name."""
    return "'" + text.replace("'", "''") + "'"


def _followed_fields(fields: Mapping[str, Field], given: Collection[str]) -> list[str]:
    """The fields whose newest value is looked up in the user's past: first those that have a candidate."""
    names = [name for name, field in fields.items() if field.type in ("category", "text")]
    names.sort(key=lambda name: name not in given)
    if len(names) > MAX_FOLLOWED:
        logger.info(
            "Only %d fields have their newest value looked up in the user's past, and not: %s. "
            "List the fields that matter most first.",
            MAX_FOLLOWED,
            ", ".join(names[MAX_FOLLOWED:]),
        )
    return names[:MAX_FOLLOWED]


def _spans(shard: Shard) -> np.ndarray:
    """The time from the first to the last event of each user who has any."""
    has_events = np.diff(shard.offsets) > 0
    firsts = shard.offsets[:-1][has_events]
    lasts = shard.offsets[1:][has_events] - 1
    return shard.times[lasts] - shard.times[firsts]


def _long_span(spans: np.ndarray) -> int:
    spans = spans[spans > 0]
    return int(np.quantile(spans, 0.9, method="higher")) if len(spans) else YEAR


def _in_turns(ranked: Mapping[str, tuple[str, ...]], room: int) -> dict[str, tuple[str, ...]]:
    """Lets the fields take their next category in turn until there is no more room."""
    turns = zip_longest(*([name] * min(len(values), room) for name, values in ranked.items()))
    taken = list(islice((name for name in chain.from_iterable(turns) if name is not None), room))
    return {name: values[: taken.count(name)] for name, values in ranked.items()}
