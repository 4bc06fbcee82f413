"""Labels made from the log itself."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY, microseconds, months
from jaxdomain.config.labels import LabelRule, LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import listing
from jaxdomain.ingest.times import show
from jaxdomain.labels.conditions import check_values, in_words, matching
from jaxdomain.labels.cutoffs import limits_of, parse_cutoff, parse_cutoffs
from jaxdomain.labels.gaps import find_gaps, tolerated_silence
from jaxdomain.labels.table import ExampleTable
from jaxdomain.schema import TABLE
from jaxdomain.tables.dates import are_midnights, known_before, local_times
from jaxdomain.tables.events import only_table, without_strays
from jaxdomain.tables.log import EventLog, Shard

MAX_CUTOFFS = 10_000


def apply_rule(log: EventLog, config: LabelsConfig, since: int | None = None) -> ExampleTable:
    """An example for each active user at each cutoff whose horizon the log covers, sorted by user and cutoff.

    With `since`, it is a finished model's rule: it goes on past its own last cutoff, and those from this time on count.
    """
    assert config.rule is not None
    rule = _in_terms_of(log, config.rule)
    outcomes = without_strays(log if rule.table is None else only_table(log, rule.table))
    if since is None:
        check_values(outcomes, rule.where)  # a later log may well lack one of them
        cutoffs, notes = _covered_cutoffs(outcomes, rule, config)
    else:
        cutoffs = _later_cutoffs(outcomes, rule, config, since)
        notes = [f"The model's rule made the labels, for the cutoffs from {show(cutoffs[0])} on."]
    cutoffs, gap_notes = _clear_of_gaps(cutoffs, outcomes, rule, config)
    limits = limits_of(cutoffs, log, config.delay)
    _check_count(log, rule, cutoffs, limits)

    starts = known_before(cutoffs, log.parsing)
    ends = known_before(cutoffs + microseconds(config.horizon), log.parsing)
    pieces = []
    num_counted = 0
    for shard in log.shards():
        counted = matching(shard.of_table(rule.table), rule.where)
        num_counted += len(counted.times)
        activity = _activity(shard, rule)
        everyone = shard.first_user + np.arange(shard.num_users)
        for cutoff, limit, start, end in zip(cutoffs, limits, starts, ends, strict=True):
            users = everyone[_has_been_active(activity, rule, everyone, np.asarray(cutoff), np.asarray(limit))]
            labels = _labels(counted, rule, users, start, end)
            pieces.append(pl.DataFrame({"user": users, "cutoff": np.full(len(users), cutoff), "label": labels}))
    if not num_counted:
        raise InputError(f"{outcomes.name} has no event where {in_words(rule.where)}. Loosen labels.rule.where.")
    rows = pl.concat(pieces).sort("user", "cutoff")
    if rows.is_empty():
        raise InputError("No user is active at any cutoff. Check the cutoffs and active_within in labels.rule.")
    ids = log.ids.alias("")[rows["user"]]
    return ExampleTable("labels.rule", ids, rows["cutoff"].to_numpy(), labels=rows["label"], notes=notes + gap_notes)


def active_at(shard: Shard, rule: LabelRule, users: np.ndarray, cutoffs: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Whether the rule would ask about each of these users of the shard, given an example's cutoff and limit."""
    return _has_been_active(_activity(shard, rule), rule, users, cutoffs, limits)


def _in_terms_of(log: EventLog, rule: LabelRule) -> LabelRule:
    """The rule with its columns under the names that the whole log gives them, once all are known to exist."""
    for table in rule.active_in:
        log.table_number(table, "labels.rule.active_in")
    if rule.table is not None:
        log.table_number(rule.table, "labels.rule.table")
        where = {f"{rule.table}.{name}": value for name, value in rule.where.items()}
        rule = rule.replace(where=where, field=rule.field and f"{rule.table}.{rule.field}")
    fields = log.schema.fields
    numeric = [name for name, field in fields.items() if field.is_numeric]
    _require_fields("field", [rule.field] if rule.field else [], "numeric fields", numeric)
    _require_fields("where", list(rule.where), "fields", list(fields))
    return rule


def _require_fields(key: str, names: Sequence[str], kind: str, allowed: Sequence[str]) -> None:
    if wrong := [name for name in names if name not in allowed]:
        raise InputError(
            f"labels.rule.{key} names '{wrong[0]}', which is not among the {kind}: {listing(allowed)}. "
            "Choose one of those, or add it to events.fields."
        )


def _covered_cutoffs(log: EventLog, rule: LabelRule, config: LabelsConfig) -> tuple[np.ndarray, list[str]]:
    """The rule's cutoffs whose horizon ends within the log, and a note on any others that it asks for."""
    asked = np.unique(parse_cutoffs(rule.cutoffs, log, "labels.rule.cutoffs")) if rule.cutoffs else _periodic(rule, log)
    cutoffs = asked[asked + microseconds(config.horizon) <= _covered_until(log)]
    if not len(cutoffs):
        raise InputError(
            f"{log.name} runs from {show(log.start)} to {show(log.end)}, which covers the {config.horizon} after no "
            "cutoff. Choose earlier cutoffs in labels.rule, or a shorter labels.horizon."
        )
    runs_to_the_end = not rule.cutoffs and not rule.end
    if len(cutoffs) == len(asked) or runs_to_the_end:
        return cutoffs, []
    return cutoffs, [
        f"Left out the cutoffs from {show(asked[len(cutoffs)])} on ({len(asked) - len(cutoffs)} of {len(asked)}): "
        f"the log ends at {show(log.end)}, before their {config.horizon} horizon does."
    ]


def _later_cutoffs(log: EventLog, rule: LabelRule, config: LabelsConfig, since: int) -> np.ndarray:
    """The cutoffs from `since` on whose horizon has closed. A list of cutoffs goes on, a horizon apart."""
    horizon = microseconds(config.horizon)
    listed = np.zeros(0, np.int64)
    if rule.cutoffs:
        listed = parse_cutoffs(rule.cutoffs, log, "labels.rule.cutoffs")
        rule = rule.replace(cutoffs=(), every=config.horizon, start=rule.cutoffs[listed.argmax()])
    planned = np.union1d(listed, _periodic(rule.replace(end=None), log))
    begun = planned[planned >= since]
    cutoffs = begun[begun + horizon <= _covered_until(log)]
    if not len(cutoffs):
        waiting = f" The cutoff {show(begun[0])} needs a log up to {show(begun[0] + horizon)}." if len(begun) else ""
        raise InputError(
            f"The model's rule has no new cutoff whose {config.horizon} horizon has closed: only those from "
            f"{show(since)} on count, and {log.name} ends at {show(log.end)}.{waiting} Give a later "
            "log, or --labels."
        )
    return cutoffs


def _covered_until(log: EventLog) -> int:
    """The first time that the log says nothing of. In a log of dates, the last day is whole."""
    has_dates_alone = all(are_midnights(shard.times, log.parsing.time_zone).all() for shard in log.shards())
    return log.end + (DAY if has_dates_alone else 1)


def _clear_of_gaps(
    cutoffs: np.ndarray, log: EventLog, rule: LabelRule, config: LabelsConfig
) -> tuple[np.ndarray, list[str]]:
    """The cutoffs whose horizon overlaps no gap in the log, and a note for each gap that costs some."""
    horizon = microseconds(config.horizon)
    tolerated = tolerated_silence(horizon) if rule.max_silence is None else microseconds(rule.max_silence)
    notes = []
    for gap in find_gaps(log, tolerated):
        overlaps = (cutoffs < gap.end) & (cutoffs + horizon > gap.start)
        problem = f"{log.name} has next to no events {gap}, which would look as if everyone had stopped"
        remedy = f"If that is no gap in the data, give the rule max_silence: {-((gap.start - gap.end) // DAY)}d."
        if overlaps.all():
            raise InputError(f"{problem}, and every cutoff's horizon overlaps that. Choose other cutoffs. {remedy}")
        if overlaps.any():
            notes.append(f"Left out the examples of {listing(map(show, cutoffs[overlaps]), 5)}: {problem}. {remedy}")
        cutoffs = cutoffs[~overlaps]
    return cutoffs, notes


def _periodic(rule: LabelRule, log: EventLog) -> np.ndarray:
    """The cutoffs that `every` gives, on the log's own calendar."""
    assert rule.every is not None
    num_months = months(rule.every)
    step = num_months * 28 * DAY if num_months else microseconds(rule.every)
    if rule.start is not None:
        start = local_times([parse_cutoff(rule.start, log, "labels.rule.start")], log.parsing.time_zone)
    else:
        unit = "1mo" if num_months else "1d" if step >= DAY else f"{step}us"
        earliest = log.start + (microseconds(rule.active_within) or step)
        start = local_times([earliest - 1], log.parsing.time_zone).dt.truncate(unit).dt.offset_by(unit)
    end = log.end if rule.end is None else parse_cutoff(rule.end, log, "labels.rule.end")

    count = max((end - start.dt.epoch("us")[0]) // step + 2, 1)
    if count > MAX_CUTOFFS:
        raise InputError(f"labels.rule.every gives {count:,} cutoffs, over the limit of {MAX_CUTOFFS:,}. Lengthen it.")
    if num_months:
        offsets = [f"{number * num_months}mo" for number in range(count)]
    elif step % DAY == 0:  # calendar days, which keep their time when the clocks change
        offsets = [f"{number * step // DAY}d" for number in range(count)]
    else:
        offsets = [f"{number * step}us" for number in range(count)]
    cutoffs = start.new_from_index(0, count).dt.offset_by(pl.Series(offsets)).dt.epoch("us").to_numpy()
    return cutoffs[cutoffs <= end]


def _check_count(log: EventLog, rule: LabelRule, cutoffs: np.ndarray, limits: np.ndarray) -> None:
    """Each event makes its user active at a run of cutoffs, so the examples are counted in one pass over the events."""
    if rule.max_examples is None or len(cutoffs) * len(log.users) <= rule.max_examples:
        return
    count = 0
    for shard in log.shards():
        events = _activity(shard, rule)
        starts = limits.searchsorted(events.times, "right")
        if rule.active_within is None:
            ends = np.full(len(starts), len(cutoffs))
        else:
            ends = cutoffs.searchsorted(events.times + microseconds(rule.active_within), "right")
        follows_own = np.diff(events.owners, prepend=-1) == 0
        counted_until = np.where(follows_own, np.roll(ends, 1), 0)
        count += int(np.maximum(ends - np.maximum(starts, counted_until), 0).sum())
    if count > rule.max_examples:
        raise InputError(
            f"labels.rule would make {count:,} examples at {len(cutoffs):,} cutoffs, over the limit of "
            f"{rule.max_examples:,}. Choose fewer cutoffs, shorten active_within or raise labels.rule.max_examples."
        )


def _activity(shard: Shard, rule: LabelRule) -> Shard:
    """The events that make a user count as active."""
    if rule.active_in:
        return shard.filter(shard.fields[TABLE].is_in(rule.active_in).to_numpy())
    return shard if rule.active_within is None else shard.of_table(rule.table)


def _has_been_active(
    activity: Shard, rule: LabelRule, users: np.ndarray, cutoffs: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    first, end = activity.locate(users, limits)
    if rule.active_within is not None:
        _, first = activity.locate(users, cutoffs - microseconds(rule.active_within))
    return end > first


def _labels(counted: Shard, rule: LabelRule, users: np.ndarray, start: int, end: int) -> np.ndarray:
    """Each user's target, over their counted events from `start` up to `end`."""
    _, firsts = counted.locate(users, np.asarray(start))
    _, stops = counted.locate(users, np.asarray(end))
    counts = stops - firsts
    if rule.field is None:
        return {"any_event": counts > 0, "no_event": counts == 0, "count": counts}[rule.target].astype(np.int64)
    values = counted.fields[rule.field].alias("").fill_null(0).to_numpy()
    bounds = np.stack([firsts, stops], axis=1).ravel()
    sums = np.add.reduceat(np.append(values, 0), bounds)[::2]  # every other sum is of the events between two users'
    return np.where(counts > 0, sums, 0.0)
