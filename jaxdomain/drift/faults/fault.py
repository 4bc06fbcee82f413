"""A fault of the input, and the limits that the checks share."""

from typing import NamedTuple

STALE_LOG = "stale-log"
NO_HISTORY = "no-history"
SHORT_HISTORIES = "short-histories"
REPEATED_ROWS = "repeated-rows"
SKIPPED_ROWS = "skipped-rows"
DATES_ONLY = "dates-only"
TIME_ZONE = "time-zone"
"""The names of the faults that are not of one field or feature."""

RISK = 1e-5
"""The chance that the luck of which users were drawn passes one check."""
LARGE_MOVE = 0.45
"""In Cohen's h: from 0% to 5%, or from 30% to 52%."""
NEARLY_ALL = 0.9
LITTLE_LEFT = 0.25
"""Something counts as lost when less than this much of its usual share is left."""
MANY_USERS = 20
"""Fewer users may all be new, idle or abroad, with nothing wrong in the export."""


class Fault(NamedTuple):
    """Something that is wrong with the input of a scoring job."""

    name: str
    """What the user accepts if the change is real: a field, a feature, or a word such as `stale-log`."""
    text: str
    """What was found, its likely cause, and how to mend it."""
