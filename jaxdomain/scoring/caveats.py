"""The mark on a row whose result says little: its user had no history, or is less active than any in training."""

import numpy as np
import polars as pl

from jaxdomain.drift.monitoring import as_times, histories_of
from jaxdomain.drift.profile import seconds
from jaxdomain.labels import Examples
from jaxdomain.labels.rule import active_at
from jaxdomain.saved import SavedModel
from jaxdomain.scoring.products import beside
from jaxdomain.tables import EventLog

CAVEAT = "caveat"
NO_HISTORY = "no history"
INACTIVE = "inactive"


def find_caveats(log: EventLog, examples: Examples, is_inactive: np.ndarray | None = None) -> pl.Series | None:
    """Each example's caveat or null, or None if no example has one."""
    has_no_history = histories_of(log, examples)[0] == 0
    if not has_no_history.any() and (is_inactive is None or not is_inactive.any()):
        return None
    caveats = pl.repeat(None, len(examples), dtype=pl.String, eager=True).alias(CAVEAT)
    if is_inactive is not None:
        caveats = caveats.scatter(np.flatnonzero(is_inactive), INACTIVE)
    return caveats.scatter(np.flatnonzero(has_no_history), NO_HISTORY)


def outside_rule(saved: SavedModel, log: EventLog, examples: Examples) -> np.ndarray:
    """Which examples the rule that made the model's labels would not ask about. With no rule, none."""
    is_outside = np.zeros(len(examples), bool)
    if (rule := saved.config.labels.rule) is None:
        return is_outside
    for shard in log.shards():
        own = shard.owns(examples.users)
        is_outside[own] = ~active_at(shard, rule, examples.users[own], examples.cutoffs[own], examples.limits[own])
    return is_outside


def idle_longer(limit: float, log: EventLog, examples: Examples) -> np.ndarray:
    """Which examples have had no event for more than so many seconds before their cutoff."""
    _, last_events = histories_of(log, examples)
    return seconds(as_times(examples.cutoffs) - last_events) > limit


def with_caveats(table: pl.DataFrame, caveats: pl.Series | None) -> pl.DataFrame:
    """The table, which has as many rows for each example, with their caveats as its last column."""
    if caveats is None:
        return table
    owners = np.repeat(np.arange(len(caveats)), len(table) // len(caveats))
    return beside(table, caveats[owners].to_frame())
