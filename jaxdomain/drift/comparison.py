"""The drift report: how a model's input in scoring has shifted from its profile of training."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdomain.drift.faults.fault import DATES_ONLY, NO_HISTORY, REPEATED_ROWS, SHORT_HISTORIES, STALE_LOG
from jaxdomain.drift.profile import Inputs, Profile, history_column
from jaxdomain.drift.shares import Judge, effective_users
from jaxdomain.drift.shifts.columns import ColumnChange, feature_warning, history_entry, score_warning
from jaxdomain.drift.shifts.entries import RISK, Entry, pair
from jaxdomain.drift.shifts.fields import field_entry
from jaxdomain.drift.shifts.rows import dates_entry, repeated_entry, silence_entry

MAX_FEATURE_WARNINGS = 5


def compare(
    profile: Profile,
    inputs: Inputs,
    *,
    log_end: np.datetime64 | None = None,
    classes: Sequence[str] = (),
    accepted: Collection[str] = (),
) -> dict[str, Any]:
    """How the input of a scoring job differs from that of training, as plain data that JSON can hold.

    Args:
        profile: From training.
        inputs: What is being scored. Features and scores that it lacks are not compared.
        log_end: The time of the log's last event, whoever's it is.
        classes: The names of the score columns, if there are several.
        accepted: The names of changes that the user knows of, which are left out of `warnings`.

    Returns:
        `warnings`, a list of sentences, and the figures behind them under `log`, `rows`, `history`, `fields`,
        `features` and `scores`. Each entry there has its own `warning`, or None.
    """
    event_users = effective_users(inputs.users, inputs.num_recent)
    judge = Judge(profile.event_users, event_users, RISK / max(len(profile.fields), 1))
    fields = {name: field_entry(name, old, inputs.fields[name], judge) for name, old in profile.fields.items()}
    features = _feature_entries(profile, inputs)
    scores = _score_entries(profile, inputs, classes)
    silence = silence_entry(profile, inputs, log_end)
    repeated = repeated_entry(profile, inputs, judge)
    dates = dates_entry(profile, inputs, judge)
    lengths = ColumnChange(profile.history, history_column(inputs), inputs.users, profile.num_users, RISK)
    history = history_entry(lengths)

    history_name = NO_HISTORY if lengths.has_more_missing else SHORT_HISTORIES
    of_log = {STALE_LOG: silence, REPEATED_ROWS: repeated, DATES_ONLY: dates, history_name: history}
    warnings = [
        *_warnings(of_log, accepted),
        *_warnings(fields, accepted),
        *_shorten(_warnings(features, accepted)),
        *_warnings(scores, accepted)[:1],  # the classes' scores move together
    ]
    return {
        "warnings": warnings,
        "examples": pair(profile.num_examples, len(inputs.users)),
        "users": pair(profile.num_users, len(np.unique(inputs.users))),
        "log": silence,
        "rows": {"repeated": repeated, "dates_only": dates},
        "history": history,
        "fields": fields,
        "features": features,
        "scores": scores,
    }


def _feature_entries(profile: Profile, inputs: Inputs) -> dict[str, Entry]:
    """Derived features never warn: many grow with time or follow the seasons, and the log is checked directly."""
    risk = RISK / max(len(profile.features) - len(profile.derived), 1)
    entries = {}
    for column in inputs.features:
        if column.name in profile.features:
            change = ColumnChange(profile.features[column.name], column, inputs.users, profile.num_users, risk)
            is_derived = column.name in profile.derived
            warning = None if is_derived else feature_warning(change)
            entries[column.name] = change.entry(warning) | {"derived": is_derived}
    return entries


def _score_entries(profile: Profile, inputs: Inputs, classes: Sequence[str]) -> dict[str, Entry]:
    entries = {}
    for number, (old, column) in enumerate(zip(profile.scores, inputs.score_columns(), strict=False)):
        name = "score" if len(profile.scores) == 1 else f"score_{classes[number] if classes else number}"
        change = ColumnChange(old, column, inputs.users, profile.num_users, RISK / len(profile.scores))
        entries[name] = change.entry(score_warning(name, change))
        del entries[name]["missing"]
    return entries


def _warnings(entries: Mapping[str, Entry], accepted: Collection[str]) -> list[str]:
    return [entry["warning"] for name, entry in entries.items() if entry["warning"] and name not in accepted]


def _shorten(warnings: list[str]) -> list[str]:
    if (rest := len(warnings) - MAX_FEATURE_WARNINGS) <= 1:
        return warnings
    summary = f"{rest} more features have changed; each has a warning under 'features'."
    return [*warnings[:MAX_FEATURE_WARNINGS], summary]
