"""Making examples of users and cutoffs, by finding the users in the log."""

import datetime
import logging
from collections.abc import Sequence

import numpy as np
import polars as pl

from jaxdomain.config.durations import microseconds
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import listing
from jaxdomain.ingest.times import show
from jaxdomain.ingest.values import as_text, index_in
from jaxdomain.labels.examples import NO_CUTOFF, Examples
from jaxdomain.labels.keyed import Keyed
from jaxdomain.labels.rule import parse_cutoffs
from jaxdomain.tables.ids import match_ids
from jaxdomain.tables.log import EventLog

logger = logging.getLogger(__name__)

_OF_RESULTS = {"cutoff", "label", "split", "score", "prediction", "embedding"}


def examples_at(
    log: EventLog, cutoff: str | datetime.date | None = None, delay: str | datetime.timedelta | None = None
) -> Examples:
    """An example for every user of the log, at an ISO date or time, or with None for the whole history."""
    time = NO_CUTOFF if cutoff is None else parse_cutoffs([str(cutoff)], log, "the cutoff")[0]
    return match_log(Keyed(log.name, log.ids.alias(""), np.full(len(log.users), time)), log, delay, labelled=False)


def match_log(keyed: Keyed, log: EventLog, delay: str | datetime.timedelta | None, *, labelled: bool) -> Examples:
    """If no example sees any event, that is an error for `labelled` ones, and a warning for those to score."""
    check_keys(log, user := log.schema.user)
    ids, notes = as_text(keyed.ids), list(keyed.notes)
    users = match_ids(ids, log.users, keyed.name, log.name)
    limits = keyed.cutoffs - microseconds(delay) if keyed.has_cutoffs else keyed.cutoffs
    if problem := _why_nothing_is_seen(keyed, log, users, limits):
        if labelled:
            raise InputError(problem)
        logger.warning(problem)
    elif (users < 0).any():
        notes.append(f"{(users < 0).sum():,} of {len(users):,} examples are of users with no event in {log.name}.")
    if labelled and not keyed.has_cutoffs:
        if microseconds(delay):
            raise InputError(f"labels.delay counts back from a cutoff, and {keyed.name} has none. Set labels.cutoff.")
        if log.listed is None:
            notes.append(f"There is no cutoff column in {keyed.name}, so each example sees its user's whole history.")
    whose = log.users.alias("")[users].zip_with(pl.Series(users >= 0), ids)
    cutoffs = keyed.cutoffs if keyed.has_cutoffs else [None] * len(ids)
    return Examples(
        keys=pl.DataFrame({user: keyed.ids, "cutoff": times_as_given(cutoffs, keyed.cutoff_type, log)}),
        users=users,
        groups=index_in(whose, whose.unique(maintain_order=True)),
        cutoffs=keyed.cutoffs,
        limits=limits,
        labels=keyed.labels if labelled else None,
        splits=np.full(len(ids), "test"),
        weights=np.ones(len(ids), np.float32) if keyed.weights is None else keyed.weights.astype(np.float32),
        features=pl.DataFrame(keyed.features or None, height=len(ids)),
        notes=tuple(notes),
    )


def _why_nothing_is_seen(keyed: Keyed, log: EventLog, users: np.ndarray, limits: np.ndarray) -> str | None:
    if (users < 0).all():
        ids = as_text(keyed.ids).unique().sort()
        return (
            f"No user id in {keyed.name} matches any event in {log.name}: it has {listing(ids[:3])}, "
            f"and the log has {listing(log.users[:3])}. Check that both mean the same by '{log.schema.user}'."
        )
    if limits.max() <= log.start:
        return (
            f"No example of {keyed.name} sees any event: the last cutoff is {show(keyed.cutoffs.max())} and {log.name} "
            f"starts at {show(log.start)}. Check the cutoffs, the delay and each table's time_format."
        )
    return None


def check_keys(log: EventLog, *columns: str | None) -> None:
    """Refuses to copy a column of the log into results that have another of its name."""
    if taken := [name for name in columns if name in _OF_RESULTS]:
        raise InputError(f"A column of {log.name} is called '{taken[0]}', as a column of the results is. Rename it.")


def times_as_given(values: np.ndarray | Sequence[None], given: pl.DataType | None, log: EventLog) -> pl.Series:
    """In their table's own type and zone where it had one, so that scores join to it."""
    times = pl.Series(values, dtype=pl.Int64).cast(pl.Datetime("us"))
    if isinstance(given, pl.Datetime) and given.time_zone:
        times = times.dt.replace_time_zone("UTC").dt.convert_time_zone(given.time_zone)
    elif log.zoned:
        times = times.dt.replace_time_zone("UTC")
    return times.cast(given) if isinstance(given, pl.Date | pl.Datetime) else times
