"""What a model's input looked like in training, as shares that can be stored with it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from jaxdomain.drift.shares import effective_users, moves, normalize, with_running_totals
from jaxdomain.record import Record

MAX_CATEGORIES = 30
MIN_USERS = 5  # a rarer category could identify someone
MAX_PERIODS = 48
MIN_PERIOD_EXAMPLES = 30


class FieldCounts(NamedTuple):
    """One field's tokens in the recent events of some examples."""

    counts: np.ndarray
    """How often each of the field's ids occurs, those for missing and unseen values included."""
    missing: int
    unseen: int
    events: int | None = None
    """The number of events counted. By default that of the tokens, of which a text has several."""
    numeric: bool = False
    """Whether the ids are bins of an amount or number."""
    names: Sequence[str] = ()
    """What each id stands for, to name it in a warning. Never stored."""
    negative: int | None = None
    """For an amount, whose bins are those of its magnitude: how many values are below zero."""

    def share(self, count: int) -> float:
        """A count as a share of the events."""
        events = int(self.counts.sum()) if self.events is None else self.events
        return min(float(count / max(events, 1)), 1.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    """What a model is given, in training or in scoring. Arrays have a row per example."""

    users: np.ndarray
    """A number for each example's user."""
    cutoffs: np.ndarray
    """datetime64; NaT if there is none."""
    last_events: np.ndarray
    """datetime64: the time of the last event before the cutoff; NaT if there is none."""
    history_lengths: np.ndarray
    """The number of events before the cutoff."""
    num_recent: np.ndarray
    """How many of those are counted in `fields`."""
    fields: Mapping[str, FieldCounts]
    """Without the calendar parts of the events' times, which differ in any later month."""
    repeated: float | None = None
    """The share of those events that equal another of their user's in time and in every field."""
    dates_only: float | None = None
    """The share of them at the commonest time of day, as where a time is only a date."""
    hours: np.ndarray | None = None
    """The share of them in each hour of the day."""
    log_start: int | None = None
    """The time of the log's first event, in microseconds."""
    features: pl.DataFrame = dataclasses.field(default_factory=pl.DataFrame)
    """Raw features, as float or String columns."""
    scores: np.ndarray | None = None
    """[N] or [N, K]; NaN for examples that the model was trained on."""

    def score_columns(self) -> list[pl.Series]:
        if self.scores is None or not len(self.users):
            return []
        return [pl.Series(column, dtype=pl.Float64) for column in self.scores.reshape(len(self.users), -1).T]


class FieldProfile(Record):
    """The shares of a field's tokens."""

    shares: list[float]
    missing: float
    unseen: float
    missing_range: tuple[float, float]
    """The least and the greatest share of missing values in a period of training."""
    most_unseen: float
    swing: float
    """The largest move of a share in a period of training."""
    negative: float | None = None
    """For an amount, the share of values below zero."""
    negative_range: tuple[float, float] | None = None

    @classmethod
    def of(cls, field: FieldCounts, periods: Sequence[tuple[FieldCounts, float]]) -> Self:
        """`periods` holds each period's counts and effective number of users."""
        shares = normalize(field.counts)
        filled = [(part, users) for part, users in periods if users and part.counts.any()]
        swing = max((_swing(shares, normalize(part.counts), users) for part, users in filled), default=0.0)
        parts = [field, *(part for part, _ in filled)]
        missing = [part.share(part.missing) for part in parts]
        unseen = [part.share(part.unseen) for part in parts]
        negative = [part.share(part.negative) for part in parts if part.negative is not None]
        return cls(
            shares=shares.round(7).tolist(),
            missing=field.share(field.missing),
            unseen=field.share(field.unseen),
            missing_range=(min(missing), max(missing)),
            most_unseen=max(unseen),
            swing=swing,
            negative=None if field.negative is None else field.share(field.negative),
            negative_range=(min(negative), max(negative)) if negative else None,
        )


class ColumnProfile(Record):
    """The shares of a column's values: between `edges` for numbers, or in `categories` and then in all others."""

    edges: list[float] | None = None
    categories: list[str] | None = None
    shares: list[float] = []  # noqa: RUF012 (pydantic copies it)
    missing: float = 0.0
    users: float = 0.0
    """The effective number of users behind `shares`."""
    typical: float | None = None
    """The median size of the numbers that are not zero."""
    typical_range: tuple[float, float] | None = None
    """Its least and greatest value in a period of training."""
    swing: float | None = None
    """The largest move of a share in a period of training; None if there was just one period."""
    missing_swing: float = 0.0
    """The same for the share of missing values."""

    @classmethod
    def of(cls, column: pl.Series, users: np.ndarray, periods: np.ndarray) -> Self:
        cells = cls._cells_for(column, users)
        cell, present = cells.assign(column)
        shares = cells.shares_of(cell[present])
        missing = 1 - present.mean()
        typical = typical_size(column)
        swings, missing_swings, typicals = [], [0.0], [typical]
        for period in np.unique(periods):
            rows = periods == period
            missing_swings.append(_swing(np.array([missing]), np.array([1 - present[rows].mean()]), rows.sum()))
            filled = rows & present
            if filled.any():
                swings.append(_swing(shares, cells.shares_of(cell[filled]), filled.sum()))
                typicals.append(typical_size(column.alias("value").filter(filled)))
        sizes = [size for size in typicals if size is not None]
        return cells.replace(
            shares=shares.round(6).tolist(),
            missing=missing,
            users=effective_users(users[present]),
            typical=typical,
            typical_range=(min(sizes), max(sizes)) if sizes else None,
            swing=max(swings) if len(swings) > 1 else None,
            missing_swing=max(missing_swings),
        )

    def assign(self, column: pl.Series) -> tuple[np.ndarray, np.ndarray]:
        """Each value's place in `shares`, and whether it is present."""
        if self.categories is None:
            values = column.to_numpy().astype(float)
            return np.searchsorted(self.edges or [], values), np.isfinite(values)
        column = column.alias("value")  # polars takes a name such as ^a.*$ for a pattern
        cell = column.cast(pl.String).cast(pl.Enum(self.categories), strict=False).to_physical().cast(pl.Int64)
        return cell.fill_null(len(self.categories)).to_numpy(), column.is_not_null().to_numpy()

    def shares_of(self, cell: np.ndarray) -> np.ndarray:
        return normalize(np.bincount(cell, minlength=len(self.categories or self.edges or []) + 1))

    @classmethod
    def _cells_for(cls, column: pl.Series, users: np.ndarray) -> Self:
        if column.dtype == pl.String:
            table = pl.DataFrame({"value": column, "user": users}).drop_nulls()
            table = table.group_by("value").agg(pl.col("user").n_unique()).filter(pl.col("user") >= MIN_USERS)
            frequent = table.sort("user", "value", descending=[True, False])["value"].head(MAX_CATEGORIES)
            return cls(categories=frequent.to_list())
        values = column.to_numpy().astype(float)
        values = values[np.isfinite(values)]
        if not len(values):
            return cls(edges=[])
        # Each decile gets a narrow cell of its own, where a frequent value stays however it was rounded.
        deciles = np.quantile(values, np.arange(1, 10) / 10, method="nearest")
        margin = 1e-4 * np.minimum(np.abs(deciles), np.ptp(deciles) or np.inf) + 1e-12
        return cls(edges=np.unique([deciles - margin, deciles + margin]).tolist())


class Profile(Record):
    """Aggregates of a model's input in training, against which `compare` holds its input in scoring."""

    num_examples: int
    num_users: int
    event_users: float
    """The effective number of users behind the fields' shares."""
    fields: dict[str, FieldProfile]
    features: dict[str, ColumnProfile]
    derived: list[str]
    """The features that are computed from the log."""
    scores: list[ColumnProfile]
    history: ColumnProfile
    """The length of histories, with an empty one as missing."""
    recency: list[float]
    """Seconds from an example's last event to its cutoff: the percentiles 5, 10, ..., 95."""
    typical_silence: float
    """Seconds for which the whole log may be quiet in the normal course of things."""
    repeated: float | None = None
    dates_only: float | None = None
    hours: tuple[float, ...] = ()
    log_start: int | None = None
    """These four are as in `Inputs`."""
    longest_idle: float | None = None
    """The most seconds from any example's last event to its cutoff."""
    table_silences: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it)
    """The `typical_silence` of each of several tables, but for those that had ceased before the log's end."""
    lag: float | None = None
    """Seconds by which the log ended before the median example's cutoff, or 0 if it reached that."""
    skipped_share: float | None = None
    """The share of the log's rows that were left out as unreadable."""

    @property
    def usual_lag(self) -> float:
        """The `lag` or, where that was not kept, the most that it can have been."""
        return min(self.recency, default=0.0) if self.lag is None else self.lag

    @property
    def idle_limit(self) -> float:
        """Seconds without an event, beyond which a user is unlike any example of training."""
        if self.longest_idle is not None:
            return self.longest_idle
        return 2 * self.recency[-1] if self.recency else np.inf

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        *,
        derived: Collection[str] = (),
        skip: Collection[str] = (),
        typical_silence: float = 0.0,
        count_fields: Callable[[np.ndarray], Mapping[str, FieldCounts]] | None = None,
    ) -> Self:
        """Profiles examples from training, best from all its cutoffs: what moves between them may move later too.

        Args:
            inputs: The examples.
            derived: The features that are computed from the log. They are reported but never warn.
            skip: Features to leave out, such as the cutoff's calendar parts.
            typical_silence: In seconds; see the function of that name.
            count_fields: Gives `inputs.fields` for just the examples with these indices. It is called for each period,
                to learn how far the fields move between them.
        """
        users = inputs.users
        periods = _periods(inputs.cutoffs)
        recency = seconds(inputs.cutoffs - inputs.last_events)
        recency = recency[np.isfinite(recency)]
        features = {
            column.name: ColumnProfile.of(column, users, periods)
            for column in inputs.features
            if column.name not in skip
        }
        parts = []
        if count_fields:
            for rows in (np.flatnonzero(periods == period) for period in np.unique(periods)):
                parts.append((count_fields(rows), effective_users(users[rows], inputs.num_recent[rows])))
        fields = {
            name: FieldProfile.of(field, [(counts[name], size) for counts, size in parts])
            for name, field in inputs.fields.items()
        }
        return cls(
            num_examples=len(users),
            num_users=len(np.unique(users)),
            event_users=effective_users(users, inputs.num_recent),
            fields=fields,
            features=features,
            derived=[name for name in features if name in derived],
            scores=[ColumnProfile.of(column, users, periods) for column in inputs.score_columns()],
            history=ColumnProfile.of(history_column(inputs), users, periods),
            recency=np.quantile(recency, np.arange(1, 20) / 20).tolist() if len(recency) else [],
            typical_silence=typical_silence,
            repeated=inputs.repeated,
            dates_only=inputs.dates_only,
            hours=() if inputs.hours is None else inputs.hours.round(5).tolist(),
            longest_idle=recency.max() if len(recency) else None,
        )


def typical_silence(times: np.ndarray) -> float:
    """Seconds that a log with these event times spends quiet as a matter of course, as over a night or a weekend.

    This is the gap between events that is longer than those which fill nine tenths of the log's time, so that one
    missing month does not set it. Nor do stray dates: the first and last hundredth of the events are left out.
    """
    stray = len(times) // 100
    gaps = np.sort(seconds(np.diff(np.unique(np.sort(times)[stray : len(times) - stray]))))
    return float(gaps[np.searchsorted(gaps.cumsum(), 0.9 * gaps.sum())]) if len(gaps) else 0.0


def typical_size(column: pl.Series) -> float | None:
    """The median size of a column's numbers, zeros aside."""
    if column.dtype == pl.String:
        return None
    sizes = np.abs(column.to_numpy().astype(float))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if len(sizes) else None


def history_column(inputs: Inputs) -> pl.Series:
    """The length of each history, with an empty one as missing."""
    return pl.Series(np.where(inputs.history_lengths > 0, inputs.history_lengths, np.nan))


def seconds(spans: np.ndarray) -> np.ndarray:
    return spans / np.timedelta64(1, "s")


def _periods(cutoffs: np.ndarray) -> np.ndarray:
    """Numbers the examples by period: a cutoff each, or several where they have few examples."""
    _, cutoff, counts = np.unique(cutoffs, return_inverse=True, return_counts=True)
    size = max(MIN_PERIOD_EXAMPLES, len(cutoffs) // MAX_PERIODS)
    return ((counts.cumsum() - counts) // size)[cutoff]


def _swing(overall: np.ndarray, period: np.ndarray, size: float) -> float:
    """The largest move of a share in a period, less two standard errors for a sample of this size."""
    move = np.abs(moves(with_running_totals(overall), with_running_totals(period))).max()
    return max(0.0, float(move - 2 / np.sqrt(size)))
