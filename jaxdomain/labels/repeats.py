"""Examples that are the same to a model: they should agree on their label, and lie in one split."""

import dataclasses
import logging

import numpy as np
import polars as pl

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.ingest.names import listing, quote
from jaxdomain.ingest.times import show
from jaxdomain.labels.examples import NO_CUTOFF, Examples
from jaxdomain.tables.log import EventLog

logger = logging.getLogger(__name__)

_BY_CHANCE = 0.02  # of events: two equal purchases on one day may well be two purchases


def check_repeats(examples: Examples, log: EventLog, config: LabelsConfig, name: str) -> Examples:
    """Warns of repeats with other labels, and leaves out held-out examples that repeat those of an earlier split."""
    ranks = (examples.splits != "train").astype(np.int8) + (examples.splits == "test")
    rows = pl.DataFrame({"key": _keys(examples, log), "label": examples.labels, "split": ranks}).with_row_index()
    rows = rows.filter(pl.col("key").is_duplicated())
    level = logging.WARNING
    if len(clashes := rows.filter(pl.col("label").n_unique().over("key") > 1)):
        if examples.are_events and len(clashes) < _BY_CHANCE * len(examples):
            level = logging.INFO
        problem = f"{len(clashes):,} examples of {name} repeat one another with different labels"
        logger.log(level, "%s: %s. Keep the right one of each.", problem, _named(examples, clashes))
    if (copies := rows.filter(pl.col("split") > pl.col("split").min().over("key"))).is_empty():
        return examples
    problem = (
        f"{len(copies):,} valid or test examples of {name} copy one of an earlier split: {_named(examples, copies)}."
    )
    if not config.purge:
        logger.warning("%s They flatter the results; remove them.", problem)
        return examples
    note, kept = f"{problem} They would flatter the results, and are left out.", np.ones(len(examples), bool)
    kept[copies["index"].to_numpy()] = False
    logger.warning(note)
    return dataclasses.replace(examples, notes=(*examples.notes, note)).take(kept)


def _keys(examples: Examples, log: EventLog) -> pl.Series:
    """A hash of each example's user, time and features, and of an event's own fields."""
    own = np.zeros(len(examples), np.uint64)
    for shard in log.shards() if examples.are_events else ():
        mine = np.flatnonzero(shard.owns(examples.users))
        own[mine] = _hash(list(shard.fields))[examples.locate(shard, mine)[1] - 1]
    return pl.Series(_hash([*map(pl.Series, (examples.groups, examples.cutoffs, own)), *examples.features]))


def _hash(columns: list[pl.Series]) -> np.ndarray:
    return pl.DataFrame({str(number): column for number, column in enumerate(columns)}).hash_rows().to_numpy()


def _named(examples: Examples, rows: pl.DataFrame) -> str:
    firsts = rows.unique("key", keep="first", maintain_order=True)["index"]
    times = ["" if time == NO_CUTOFF else f" at {show(time)}" for time in examples.cutoffs[firsts[:3].to_numpy()]]
    users = (f"user {quote(user)}{time}" for user, time in zip(examples.ids[firsts[:3]], times, strict=True))
    return listing(users) + (f" and {len(firsts) - 3:,} more" if len(firsts) > 3 else "")
