"""Labels made from the log itself."""

import contextlib
import logging
import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from jaxdomain.config.durations import DAY, microseconds, months
from jaxdomain.config.labels import LabelRule, LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import listing
from jaxdomain.ingest.times import parse_times, show
from jaxdomain.ingest.values import as_text
from jaxdomain.labels.keyed import Keyed, check_clock
from jaxdomain.schema import TABLE
from jaxdomain.tables.events import only_table, without_strays
from jaxdomain.tables.log import EventLog, Shard

logger = logging.getLogger(__name__)

MAX_CUTOFFS = 10_000

_PLAIN = re.compile(r"[12][0-9]{3}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]{1,6})?)?)?")


def parse_cutoffs(texts: Sequence[str], log: EventLog, name: str) -> np.ndarray:
    """ISO dates or times, on the log's clock."""
    if log.clock == "naive" and all(map(_PLAIN.fullmatch, texts)):  # a service cannot wait for the general reader
        with contextlib.suppress(ValueError):
            return np.array(texts, "datetime64[us]").astype(np.int64)
    times, clocks = parse_times(pl.Series(texts), None, log.parsing.time_zone)
    for text, time, clock in zip(texts, times, clocks, strict=True):
        if time is None or not text.strip()[:4].isdigit() or len(text.strip()) < 8:
            raise InputError(f"'{text}' is not a date. Write {name} like 2024-01-31 or 2024-01-31T18:00.")
        check_clock(clock, log, name, f"Add an offset, as in {show(time)[:10]}T00:00Z, or set events.time_zone.")
    return times.to_numpy()


def apply_rule(log: EventLog, config: LabelsConfig) -> Keyed:
    """An example for each active user at each cutoff whose horizon the log covers, sorted by user and cutoff."""
    rule, horizon = config.rule, microseconds(config.horizon)
    assert rule is not None
    if rule.table is not None:
        log.table_number(rule.table, "labels.rule.table")
        where = {f"{rule.table}.{name}": value for name, value in rule.where.items()} | {TABLE: rule.table}
        rule = rule.replace(where=where, field=rule.field and f"{rule.table}.{rule.field}")
    _check_fields(rule, log)
    whole, log = log, without_strays(log if rule.table is None else only_table(log, rule.table))
    asked = np.unique(parse_cutoffs(rule.cutoffs, log, "labels.rule.cutoffs")) if rule.cutoffs else _periodic(rule, log)
    covered = log.end + (DAY if has_only_dates(log) else 1)  # a date stands for its whole day
    cutoffs, notes = asked[asked + horizon <= covered], []
    if not len(cutoffs):
        raise InputError(
            f"{log.name} runs from {show(log.start)} to {show(log.end)}, which covers the {config.horizon} after no "
            "cutoff. Choose earlier cutoffs in labels.rule, or a shorter labels.horizon."
        )
    if len(cutoffs) < len(asked) and (rule.cutoffs or rule.end):  # otherwise they were to run as far as the log allows
        notes.append(
            f"Left out the cutoffs from {show(asked[len(cutoffs)])} on ({len(asked) - len(cutoffs)} of {len(asked)}): "
            f"the log ends at {show(log.end)}, before their {config.horizon} horizon does."
        )
    _check_count(whole, cutoffs, rule, microseconds(config.delay))
    pieces, matched, heard = [], 0, np.zeros(len(cutoffs), bool)
    for shard in whole.shards():
        counted, own = _counted(shard, rule), shard.of_table(rule.table)
        matched += len(counted.times)
        heard |= np.diff(np.searchsorted(np.sort(own.times), [cutoffs, cutoffs + horizon]), axis=0)[0] > 0
        pieces += [_label(shard, counted, cutoff, rule, horizon, microseconds(config.delay)) for cutoff in cutoffs]
    if not matched:
        raise InputError(f"No event of {log.name} has {rule.where}. Check the spelling in labels.rule.where.")
    rows = pl.concat(pieces).sort("user", "cutoff")
    if rows.is_empty():
        raise InputError("No user is active at any cutoff. Check the cutoffs and active_within in labels.rule.")
    if len(silent := cutoffs[~heard & np.isin(cutoffs, rows["cutoff"].unique())]):
        logger.warning(
            f"No user has any event in the {config.horizon} after {len(silent):,} of the {len(cutoffs):,} cutoffs: "
            f"{listing(map(show, silent), 5)}. If {log.name} has a gap there, their labels are wrong: fill it, or list "
            "the other cutoffs in labels.rule.cutoffs."
        )
    ids = log.ids.alias("")[rows["user"]]
    return Keyed("labels.rule", ids, rows["cutoff"].to_numpy(), labels=rows["label"], notes=notes)


def _check_count(log: EventLog, cutoffs: np.ndarray, rule: LabelRule, delay: int) -> None:
    """Each event makes its user active at a run of cutoffs, so the examples are counted in one pass over the events."""
    if rule.max_examples is None or len(cutoffs) * len(log.users) <= rule.max_examples:
        return
    count, within = 0, microseconds(rule.active_within)
    for shard in log.shards():
        starts = np.searchsorted(cutoffs, shard.times + delay, "right")
        ends = np.searchsorted(cutoffs, shard.times + within, "right") if within else np.full(len(starts), len(cutoffs))
        counted = np.where(np.diff(shard.owners, prepend=-1) == 0, np.roll(ends, 1), 0)
        count += int(np.maximum(ends - np.maximum(starts, counted), 0).sum())
    if count > rule.max_examples:
        raise InputError(
            f"labels.rule would make {count:,} examples at {len(cutoffs):,} cutoffs, over the limit of "
            f"{rule.max_examples:,}. Choose fewer cutoffs, shorten active_within or raise labels.rule.max_examples."
        )


def _check_fields(rule: LabelRule, log: EventLog) -> None:
    for key, names, numeric in (
        ("field", [rule.field] if rule.field else [], True),
        ("where", list(rule.where), False),
    ):
        allowed = [name for name, field in log.schema.fields.items() if field.is_numeric == numeric]
        if wrong := [name for name in names if name not in allowed]:
            raise InputError(
                f"labels.rule.{key} names '{wrong[0]}', which is not among the {'numeric' if numeric else 'category'} "
                f"fields: {listing(allowed)}. Choose one of those, or add it to events.fields."
            )


def _local(times: Sequence[int] | np.ndarray, log: EventLog) -> pl.Series:
    """Times as the log's own calendar has them."""
    utc = pl.Series(times, dtype=pl.Int64).cast(pl.Datetime("us", "UTC"))
    return utc.dt.convert_time_zone(log.parsing.time_zone or "UTC")


def has_only_dates(log: EventLog) -> bool:
    times = (_local(shard.times, log) for shard in log.shards())
    return all(each.dt.truncate("1d").equals(each) for each in times)


def check_dated_tables(log: EventLog, cutoffs: np.ndarray) -> None:
    """An event that has only a date stands at midnight, so a cutoff within its day sees it, perhaps too early."""
    if len(log.parsing.tables) > 1 and not (times := _local(np.unique(cutoffs), log)).dt.truncate("1d").equals(times):
        present = {name for shard in log.shards() for name in shard.fields[TABLE].unique()}
        if dated := [name for name in sorted(present) if has_only_dates(only_table(log, name))]:
            logger.warning(
                "The events of %s have dates alone, so examples within a day see all of that day's, which may leak the "
                "future. Give them times of day, or move them to the next day.",
                listing(dated),
            )


def _periodic(rule: LabelRule, log: EventLog) -> np.ndarray:
    assert rule.every is not None
    num_months = months(rule.every)
    step = num_months * 28 * DAY if num_months else microseconds(rule.every)
    if rule.start is not None:
        start = _local(parse_cutoffs([rule.start], log, "labels.rule.start"), log)
    else:
        unit = "1mo" if num_months else "1d" if step >= DAY else f"{step}us"
        start = _local([log.start + (microseconds(rule.active_within) or step) - 1], log)
        start = start.dt.truncate(unit).dt.offset_by(unit)
    end = log.end if rule.end is None else parse_cutoffs([rule.end], log, "labels.rule.end")[0]
    count = max((end - start.dt.epoch("us")[0]) // step + 2, 1)
    if count > MAX_CUTOFFS:
        raise InputError(f"labels.rule.every gives {count:,} cutoffs, over the limit of {MAX_CUTOFFS:,}. Lengthen it.")
    size, unit = (num_months, "mo") if num_months else (step // DAY, "d") if step % DAY == 0 else (step, "us")
    offsets = pl.Series([f"{number * size}{unit}" for number in range(count)])
    cutoffs = start.new_from_index(0, count).dt.offset_by(offsets).dt.epoch("us").to_numpy()
    return cutoffs[cutoffs <= end]


def _counted(shard: Shard, rule: LabelRule) -> Shard:
    """The events that the target counts."""
    for name, value in rule.where.items():
        matches = shard.fields[name].alias("") == as_text(pl.Series([value]))
        shard = shard.filter(matches.fill_null(False).to_numpy())
    return shard


def _label(shard: Shard, counted: Shard, cutoff: int, rule: LabelRule, horizon: int, delay: int) -> pl.DataFrame:
    users = shard.first_user + np.arange(shard.num_users)
    since, seen = shard.locate(users, np.asarray(cutoff - delay))
    if rule.active_within is not None:
        since = shard.locate(users, np.asarray(cutoff - microseconds(rule.active_within)))[1]
    users = users[seen > since]
    starts, ends = (counted.locate(users, np.asarray(time))[1] for time in (cutoff, cutoff + horizon))
    counts = ends - starts
    if rule.field is not None:
        values = counted.fields[rule.field].alias("").fill_null(0).to_numpy()
        sums = np.add.reduceat(np.append(values, 0), np.stack([starts, ends], axis=1).ravel())[::2]
        labels = np.where(counts > 0, sums, 0.0)
    else:
        labels = {"any_event": counts > 0, "no_event": counts == 0, "count": counts}[rule.target].astype(np.int64)
    return pl.DataFrame({"user": users, "cutoff": np.full(len(users), cutoff), "label": labels})
