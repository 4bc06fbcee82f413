"""Shifts of the log as a whole: its repeated rows, its times of day, and the silence before the cutoffs."""

import numpy as np

from jaxdomain.drift.profile import Inputs, Profile, seconds
from jaxdomain.drift.shares import Judge, against, effective_users, span
from jaxdomain.drift.shifts.entries import COLUMN_MOVE, RISK, TOKEN_MOVE, Entry, pair

SILENCE_MOVE = 0.6


def repeated_entry(profile: Profile, inputs: Inputs, judge: Judge) -> Entry:
    before, after = profile.repeated, inputs.repeated
    warning = None
    if before is not None and after is not None and after > before and judge.moved(before, after, TOKEN_MOVE):
        warning = (
            f"The share of events that repeat another is {against(before, after)}. The log may hold the same rows "
            "twice, as from exports that overlap or a join."
        )
    return pair(before, after) | {"warning": warning}


def dates_entry(profile: Profile, inputs: Inputs, judge: Judge) -> Entry:
    before, after = profile.dates_only, inputs.dates_only
    warning = None
    if before is not None and after is not None and judge.moved(before, after, COLUMN_MOVE):
        cause = "Times may have been cut to dates." if after > before else "Training had dates; cut the times to them."
        warning = f"The share of events at one time of day is {against(before, after)}. {cause}"
    return pair(before, after) | {"warning": warning}


def silence_entry(profile: Profile, inputs: Inputs, log_end: np.datetime64 | None) -> Entry:
    """A log of few users may well be quiet for long, so this also asks how many of them would have had an event."""
    silences = np.array([]) if log_end is None else seconds(inputs.cutoffs - log_end)
    longest = max(0.0, float(np.nanmax(silences))) if np.isfinite(silences).any() else None
    entry = {"silence_seconds": pair(profile.typical_silence, longest), "warning": None}
    if longest is None:
        return entry
    usual = profile.typical_silence
    if not profile.recency:  # training had no cutoffs, so all we know is that fewer users leave longer gaps
        usual *= max(1, profile.num_users / len(np.unique(inputs.users)))
    late = (silences > 2 * usual) & (inputs.history_lengths > 0)
    if not late.any():
        return entry
    active = 0.5
    if profile.recency:
        active = float(np.searchsorted(profile.recency, np.median(silences[late]))) / (len(profile.recency) + 1)
    if not Judge(profile.num_users, effective_users(inputs.users[late]), RISK).moved(active, 0.0, SILENCE_MOVE):
        return entry
    warning = (
        f"The log ends {span(longest)} before the latest cutoff; in training it was seldom quiet for more than "
        f"{span(profile.typical_silence)}. The export may be stale or the cutoff too late: users will look idle."
    )
    return entry | {"warning": warning}
