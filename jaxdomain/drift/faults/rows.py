"""Faults that leave each field as it was: rows that are lost or doubled, and times that are cut or moved."""

from collections.abc import Iterator

import numpy as np

from jaxdomain.config.durations import SECOND
from jaxdomain.drift.faults.fault import (
    DATES_ONLY,
    LARGE_MOVE,
    LITTLE_LEFT,
    MANY_USERS,
    NO_HISTORY,
    REPEATED_ROWS,
    RISK,
    SHORT_HISTORIES,
    SKIPPED_ROWS,
    TIME_ZONE,
    Fault,
)
from jaxdomain.drift.profile import Inputs, Profile, seconds
from jaxdomain.drift.shares import Judge, against, effective_users, span
from jaxdomain.ingest.times import show
from jaxdomain.tables import EventLog

_DOUBLED_MOVE = 1.0
"""In Cohen's h: from 0% to 23%, or from 10% to 53%."""
_LEAST_SHIFT_HOURS = 3


def row_faults(profile: Profile, inputs: Inputs) -> Iterator[Fault]:
    judge = Judge(profile.event_users, effective_users(inputs.users, inputs.num_recent), RISK)
    texts = {
        NO_HISTORY: _no_history(profile, inputs),
        SHORT_HISTORIES: _short_histories(profile, inputs),
        REPEATED_ROWS: _repeated_rows(profile, inputs, judge),
        DATES_ONLY: _dates_only(profile, inputs, judge),
        TIME_ZONE: _shifted_hours(profile, inputs, judge),
    }
    return (Fault(name, text) for name, text in texts.items() if text is not None)


def skipping_faults(profile: Profile, log: EventLog) -> Iterator[Fault]:
    """For a model that skips unreadable rows: far more are unreadable than in training, where that is known."""
    before, after = profile.skipped_share, log.skipped_share
    if before is None or after is None or after < before or len(log.users) < MANY_USERS:
        return
    if Judge(profile.num_users, len(log.users), RISK).moved(before, after, LARGE_MOVE):
        yield Fault(
            SKIPPED_ROWS,
            f"The share of rows that are skipped as unreadable is {against(before, after)}. Their times or numbers "
            "may be spelled in a new way. Export them as for training.",
        )


def _no_history(profile: Profile, inputs: Inputs) -> str | None:
    before, after = 1 - profile.history.missing, float((inputs.history_lengths > 0).mean())
    users = effective_users(inputs.users)
    if users < MANY_USERS or after > LITTLE_LEFT * before:
        return None
    if not Judge(profile.num_users, users, RISK).moved(before, after, LARGE_MOVE + 2 * profile.history.missing_swing):
        return None
    return (
        f"The share of examples with no event before their cutoff is {against(1 - before, 1 - after)}. The user ids "
        "may be written differently in the log, or a part of it is missing. Give the whole log, with the same ids."
    )


def _short_histories(profile: Profile, inputs: Inputs) -> str | None:
    """New users have short histories too, so the log itself must have lost most of its past."""
    has_history = inputs.history_lengths > 0
    if profile.log_start is None or inputs.log_start is None or profile.history.typical is None:
        return None
    if effective_users(inputs.users[has_history]) < MANY_USERS:
        return None
    length = np.median(inputs.history_lengths[has_history])
    covered = seconds(inputs.last_events[has_history].max() - np.datetime64(inputs.log_start, "us"))
    lost = (inputs.log_start - profile.log_start) / SECOND
    if length > profile.history.typical / 2 or lost < covered:
        return None
    return (
        f"The log starts at {show(inputs.log_start)}, {span(lost)} later than that of training, and the median history "
        f"has {length:,.0f} events, against {profile.history.typical:,.0f}. The model expects whole histories. Give "
        "the older events too."
    )


def _repeated_rows(profile: Profile, inputs: Inputs, judge: Judge) -> str | None:
    before, after = profile.repeated, inputs.repeated
    if before is None or after is None or after < before or not judge.moved(before, after, _DOUBLED_MOVE):
        return None
    return (
        f"The share of events that repeat another is {against(before, after)}. The log may hold the same rows twice, "
        "as from exports that overlap or from a join. Remove the copies."
    )


def _dates_only(profile: Profile, inputs: Inputs, judge: Judge) -> str | None:
    before, after = profile.dates_only, inputs.dates_only
    if before is None or after is None or before > 0.5 or after < 0.99 or not judge.moved(before, after, LARGE_MOVE):
        return None
    return (
        f"The share of events at one time of day is {against(before, after)}. Times may have been cut to dates. "
        "Export them with their times of day."
    )


def _shifted_hours(profile: Profile, inputs: Inputs, judge: Judge) -> str | None:
    """The hours of the day are unlike those of training, and become like them when the clock is turned."""
    if not profile.hours or inputs.hours is None or judge.users_after < MANY_USERS:
        return None
    shifts = np.arange(-12, 12)
    turned = np.stack([np.roll(inputs.hours, -shift) for shift in shifts])
    distances = np.abs(turned - np.array([profile.hours])).sum(axis=1) / 2
    shift, as_given = int(shifts[distances.argmin()]), distances[shifts == 0].item()
    if abs(shift) < _LEAST_SHIFT_HOURS or as_given < 0.2 or distances.min() > as_given / 3:
        return None
    if judge.largest_move(np.array(profile.hours), inputs.hours, LARGE_MOVE) is None:
        return None
    return (
        f"Events come about {abs(shift)} hours {'later' if shift > 0 else 'earlier'} in the day than in training. "
        "Their times may be in another time zone. Export them in that of training."
    )
