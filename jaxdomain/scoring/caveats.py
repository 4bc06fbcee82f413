"""The mark on a row whose result says little: its user had no history, or is less active than any in training."""

import numpy as np
import polars as pl

from jaxdomain.config.labels import LabelRule
from jaxdomain.drift.inspection import profile_of
from jaxdomain.drift.monitoring import as_times, histories_of
from jaxdomain.drift.profile import seconds
from jaxdomain.labels import Examples
from jaxdomain.labels.rule import active_at
from jaxdomain.saved import SavedModel
from jaxdomain.scoring.products import Product, beside
from jaxdomain.tables import EventLog

CAVEAT = "caveat"
NO_HISTORY = "no history"
INACTIVE = "inactive"


def find_caveats(
    saved: SavedModel, product: Product, log: EventLog, examples: Examples, everyone: bool = False
) -> pl.Series | None:
    """Each example's caveat or null, or None if no example has one.

    A model whose labels came from a rule knows which users it is for. Any other trusts whoever chose the examples,
    and so marks idle users only among `everyone`.
    """
    lengths, last_events = histories_of(log, examples)
    rule = saved.config.labels.rule
    is_inactive = np.zeros(len(examples), bool)
    if product.is_for_a_task and rule is not None:
        is_inactive = ~_asked_about(rule, log, examples)
    elif product.is_for_a_task and everyone and (profile := profile_of(saved)) is not None:
        is_inactive = seconds(as_times(examples.cutoffs) - last_events) > profile.idle_limit
    if lengths.all() and not is_inactive.any():
        return None
    caveats = pl.repeat(None, len(examples), dtype=pl.String, eager=True).alias(CAVEAT)
    caveats = caveats.scatter(np.flatnonzero(is_inactive), INACTIVE)
    return caveats.scatter(np.flatnonzero(lengths == 0), NO_HISTORY)


def with_caveats(table: pl.DataFrame, caveats: pl.Series | None, owners: np.ndarray) -> pl.DataFrame:
    """The table with a last column of caveats. `owners` holds the example of each row."""
    if caveats is None:
        return table
    return beside(table, caveats[owners].to_frame())


def _asked_about(rule: LabelRule, log: EventLog, examples: Examples) -> np.ndarray:
    """Which examples the rule would have made."""
    is_asked = np.zeros(len(examples), bool)
    for shard in log.shards():
        own = shard.owns(examples.users)
        is_asked[own] = active_at(shard, rule, examples.users[own], examples.cutoffs[own], examples.limits[own])
    return is_asked
