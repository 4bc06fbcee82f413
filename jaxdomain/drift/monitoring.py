"""Gathers what a model is given, so that its input in scoring can be compared with its input in training."""

import dataclasses
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY, HOUR, MINUTE, SECOND
from jaxdomain.drift.profile import FieldCounts, Inputs, Profile, seconds, typical_silence
from jaxdomain.drift.shares import effective_users
from jaxdomain.labels import NO_CUTOFF, Examples, Holdout, examples_at
from jaxdomain.saved import SavedModel
from jaxdomain.tables import EventLog, Shard
from jaxdomain.tables.events import without_strays
from jaxdomain.tokenizer import MISSING, UNSEEN, DomainTokenizer, Pieces

_NOT_A_TIME = np.iinfo(np.int64).min
_RECENT_EVENTS = 16
_MANY_MOMENTS = 50


def observe(
    log: EventLog,
    examples: Examples,
    tokenizer: DomainTokenizer,
    features: pl.DataFrame | None = None,
    scores: np.ndarray | None = None,
) -> Inputs:
    """The examples' history lengths, and the tokens of each one's most recent events."""
    lengths, last_events = histories_of(log, examples)
    return Inputs(
        users=examples.groups,
        cutoffs=as_times(examples.cutoffs),
        last_events=last_events,
        history_lengths=lengths,
        num_recent=np.minimum(lengths, _RECENT_EVENTS),
        fields=_count_fields(log, examples, tokenizer),
        **_export_shares(log, examples),
        features=pl.DataFrame() if features is None else features,
        scores=scores,
    )


def profile_log(log: EventLog, holdout: Holdout, tokenizer: DomainTokenizer) -> Profile:
    """The profile of a pre-trained model: every user's history, as far as it may be fitted on."""
    examples = examples_at(log)
    examples = dataclasses.replace(examples, limits=holdout.limits[examples.users])
    return _with_log_facts(Profile.of(observe(log, examples, tokenizer)), log, holdout)


def profile_examples(
    log: EventLog, holdout: Holdout, examples: Examples, saved: SavedModel, features: pl.DataFrame, scores: np.ndarray
) -> Profile:
    """The profile of a fine-tuned model. Derived features never warn, and those of the time column are left out."""
    assert saved.featurizer is not None
    sources = saved.featurizer.sources
    recent = log.with_shards(recent_events(shard, examples) for shard in log.shards())
    profile = Profile.of(
        observe(log, examples, saved.tokenizer, features, scores),
        derived=sources,
        skip=[name for name, source in sources.items() if source == log.schema.time],
        count_fields=lambda rows: _count_fields(recent, examples.take(rows), saved.tokenizer),
    )
    lag = max(float(np.median(examples.limits)) - log.end, 0) / SECOND if profile.recency else 0.0
    return _with_log_facts(profile.replace(lag=lag), log, holdout)


def active_users(log: EventLog, examples: Examples, profile: Profile) -> np.ndarray:
    """The examples whose last event is as recent as was usual in training.

    Labels are mostly made for active users, while a log keeps all who ever came. That difference is no drift.
    """
    lengths, last_events = histories_of(log, examples)
    if not profile.recency:
        return np.flatnonzero(lengths)
    return np.flatnonzero(seconds(as_times(examples.cutoffs) - last_events) <= profile.recency[-1])


def as_times(microseconds: np.ndarray) -> np.ndarray:
    """datetime64, with NaT for `NO_CUTOFF`."""
    return np.where(microseconds == NO_CUTOFF, _NOT_A_TIME, microseconds).astype("datetime64[us]")


def _count_fields(log: EventLog, examples: Examples, tokenizer: DomainTokenizer) -> dict[str, FieldCounts]:
    """Each field's tokens in the examples' most recent events."""
    fields = tokenizer.schema.fields
    encoders = tokenizer.field_encoders
    tokens = {name: encoder.spellings for name, encoder in encoders.items()}
    counts = {name: np.zeros(len(tokens[name]), np.int64) for name in encoders}
    negative = {name: 0 for name in encoders if fields[name].type == "amount"}
    num_events = 0
    for shard in log.shards():
        recent = recent_events(shard, examples)
        num_events += len(recent.times)
        for name, encoder in encoders.items():
            counts[name] += _histogram(encoder.encode(recent), len(counts[name]))
        for name in negative:
            negative[name] += int((recent.fields.get_column(name).to_numpy() < 0).sum())
    return {
        name: FieldCounts(
            counts[name],
            missing=counts[name][MISSING],
            unseen=counts[name][UNSEEN],
            events=num_events,
            numeric=fields[name].is_numeric,
            names=tokens[name],
            negative=negative.get(name),
        )
        for name in encoders
    }


def _export_shares(log: EventLog, examples: Examples) -> dict[str, Any]:
    """The `repeated`, `dates_only` and `hours` of the examples' most recent events."""
    repeated, moments = 0, 0
    by_second = np.zeros(DAY // SECOND, np.int64)
    hours = []  # since 1970
    for shard in log.shards():
        recent = _is_recent(shard, examples)
        fields = {str(number): column for number, column in enumerate(shard.fields)}
        rows = pl.DataFrame({"user": shard.owners, "time": shard.times, **fields})
        repeated += int(rows.hash_rows().is_duplicated().to_numpy()[recent].sum())
        moments += rows.select("user", "time").filter(pl.Series(recent)).n_unique()

        times = pl.Series(shard.times[recent]).cast(pl.Datetime("us", "UTC"))
        local = times.dt.convert_time_zone(log.parsing.time_zone or "UTC").dt.replace_time_zone(None).dt.epoch("s")
        by_second += np.bincount(local.to_numpy() % len(by_second), minlength=len(by_second))
        hours.append(shard.times[recent] // HOUR)
    if not (total := int(by_second.sum())):
        return {}
    # Dates stand at midnight, unless they were given an hour or moved to another zone. A few at one hour prove nothing.
    at_one_time = by_second.max() if moments >= _MANY_MOMENTS else by_second[0]
    return {
        "repeated": repeated / total,
        "dates_only": int(at_one_time) / total,
        "hours": _by_hour(np.concatenate(hours)),
    }


def _by_hour(hours: np.ndarray) -> np.ndarray | None:
    """Each hour of the day's share, unless the events fall on a few occasions, such as the matches of a season."""
    if effective_users(hours) < _MANY_MOMENTS:
        return None
    return np.bincount(hours % 24, minlength=24) / len(hours)


def histories_of(log: EventLog, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """The number of events that each example sees, and the time of the last."""
    lengths = np.zeros(len(examples), np.int64)
    last_events = np.full(len(examples), NO_CUTOFF)
    for shard in log.shards():
        (mine,) = shard.owns(examples.users).nonzero()
        starts, ends = examples.locate(shard, mine)
        lengths[mine] = ends - starts
        last_events[mine[ends > starts]] = shard.times[ends[ends > starts] - 1]
    return lengths, as_times(last_events)


def recent_events(shard: Shard, examples: Examples) -> Shard:
    """The events that are among the last few of any example."""
    return shard.filter(_is_recent(shard, examples))


def _is_recent(shard: Shard, examples: Examples) -> np.ndarray:
    mine = shard.owns(examples.users)
    starts, ends = examples.locate(shard, mine)
    edges = np.zeros(len(shard.times) + 1, np.int64)
    np.add.at(edges, np.maximum(starts, ends - _RECENT_EVENTS), 1)
    np.add.at(edges, ends, -1)
    return np.cumsum(edges)[:-1] > 0


def _with_log_facts(profile: Profile, log: EventLog, holdout: Holdout) -> Profile:
    """The profile, with when the log starts, how long it and its tables are usually quiet, and what was skipped."""
    found: dict[str | None, list[np.ndarray]] = {table: [] for table in (None, *log.parsing.tables)}
    for shard in map(holdout.apply, log.shards()):
        for table, minutes in found.items():  # minutes are few enough that those of any log fit in memory
            minutes.append(np.unique(shard.of_table(table).times // MINUTE))
    times = {table: as_times(np.concatenate(minutes) * MINUTE) for table, minutes in found.items()}
    live = {}
    for table in log.parsing.tables:
        usual = typical_silence(times[table])
        if usual and seconds(times[None].max() - times[table].max()) <= max(2 * usual, DAY / SECOND):
            live[table] = usual
    return profile.replace(
        typical_silence=typical_silence(times[None]),
        table_silences=live,
        log_start=without_strays(log).start,
        skipped_share=log.skipped_share,
    )


def _histogram(ids: np.ndarray | Pieces, size: int) -> np.ndarray:
    if not isinstance(ids, Pieces):
        return np.bincount(ids, minlength=size)
    lengths = np.diff(ids.offsets)
    uses = np.bincount(ids.codes, minlength=len(lengths))  # of each distinct text
    return np.bincount(ids.ids, weights=np.repeat(uses, lengths), minlength=size).astype(int)
