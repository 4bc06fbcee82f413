"""Making examples of users and cutoffs, by finding the users in the log."""

import datetime
from collections.abc import Sequence

import numpy as np
import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.ingest.names import listing, quote
from jaxdomain.ingest.times import show
from jaxdomain.ingest.values import as_text, index_in
from jaxdomain.labels.cutoffs import Moment, limits_of, parse_cutoff
from jaxdomain.labels.examples import NO_CUTOFF, Examples
from jaxdomain.labels.table import ExampleTable
from jaxdomain.tables.ids import match_ids
from jaxdomain.tables.log import EventLog

Delay = str | datetime.timedelta | None

_RESULT_COLUMNS = {"cutoff", "label", "split", "score", "prediction", "embedding"}
_NEGATIVE = r"^-[0-9]+$"  # its sign is no punctuation
_SHORT_PREFIX = 2  # a longer one, as in guest12, says that it is another kind of user


def examples_at(log: EventLog, cutoff: Moment | None = None, delay: Delay = None) -> Examples:
    """An example for every user of the log, at an ISO date or time, or with None for the whole history."""
    return match_users(everyone_at(log, cutoff), log, delay)


def everyone_at(log: EventLog, cutoff: Moment | None) -> ExampleTable:
    """A table that lists every user of the log at one cutoff."""
    time = NO_CUTOFF if cutoff is None else parse_cutoff(cutoff, log, "the cutoff")
    return ExampleTable(log.name, log.ids.alias(""), np.full(len(log.users), time))


def match_users(table: ExampleTable, log: EventLog, delay: Delay = None, needs_history: bool = True) -> Examples:
    """Finds a table's users in the log. Some may have no events, but not because their ids are spelled otherwise.

    With `needs_history`, a table is refused if none of its examples can see an event.
    """
    check_keys(log, log.schema.user)
    ids = as_text(table.ids)
    users = match_ids(ids, log.users, table.name, log.name, is_exact=log.parsing.id_spelling == "exact")
    limits = limits_of(table.cutoffs, log, delay) if table.has_cutoffs else table.cutoffs
    if needs_history:
        _check_something_is_seen(table, log, users, limits)

    notes = list(table.notes)
    is_unknown = users < 0
    if is_unknown.any():
        _check_unknown_ids(ids.filter(is_unknown).unique(maintain_order=True), table.name, log)
        notes.append(f"{is_unknown.sum():,} of {len(users):,} examples are of users with no event in {log.name}.")

    names = log.users.alias("")[users].zip_with(pl.Series(~is_unknown), ids)
    cutoffs = times_as_given(table.cutoffs if table.has_cutoffs else [None] * len(table), table.cutoff_type, log)
    return Examples(
        keys=pl.DataFrame({log.schema.user: table.ids, "cutoff": cutoffs}),
        users=users,
        groups=index_in(names, names.unique(maintain_order=True)),
        cutoffs=table.cutoffs,
        limits=limits,
        labels=table.labels,
        splits=np.full(len(table), "test"),
        weights=table.weights_or_ones,
        features=pl.DataFrame(height=len(table)),
        notes=tuple(notes),
    )


def check_keys(log: EventLog, *columns: str | None) -> None:
    """Refuses to copy a column of the log into results that have another of its name."""
    if taken := [name for name in columns if name in _RESULT_COLUMNS]:
        raise InputError(f"A column of {log.name} is called '{taken[0]}', as a column of the results is. Rename it.")


def times_as_given(values: np.ndarray | Sequence[None], given: pl.DataType | None, log: EventLog) -> pl.Series:
    """Times in their table's own type and zone where it had one, so that scores join to it."""
    times = pl.Series(values, dtype=pl.Int64).cast(pl.Datetime("us"))
    if isinstance(given, pl.Datetime) and given.time_zone:
        times = times.dt.replace_time_zone("UTC").dt.convert_time_zone(given.time_zone)
    elif log.zoned:
        times = times.dt.replace_time_zone("UTC")
    return times.cast(given) if isinstance(given, pl.Date | pl.Datetime) else times


def _check_something_is_seen(table: ExampleTable, log: EventLog, users: np.ndarray, limits: np.ndarray) -> None:
    if (users < 0).all():
        ids = as_text(table.ids).unique().sort()
        raise InputError(
            f"No user id in {table.name} matches any event in {log.name}: it has {listing(ids[:3])}, "
            f"and the log has {listing(log.users[:3])}. Check that both mean the same by '{log.schema.user}'."
        )
    if limits.max() <= log.start:
        raise InputError(
            f"No example of {table.name} sees any event: the last cutoff is {show(table.cutoffs.max())} and {log.name} "
            f"starts at {show(log.start)}. Check the cutoffs, the delay and each table's time_format."
        )


def _check_unknown_ids(unknown: pl.Series, name: str, log: EventLog) -> None:
    """Refuses an id of a form that no user has, if it is a user's but for punctuation or a prefix.

    So `1000` and `U-1000` are refused beside a log of `U1000`, while `U1001` and `V1000` are new users.
    """
    if log.parsing.id_spelling == "exact":
        return
    strangers = _anatomy(unknown.filter(~unknown.str.contains(_NEGATIVE)))
    known = _anatomy(log.users)
    strangers = strangers.join(known.select("form").unique(), on="form", how="anti", maintain_order="left")
    pairs = strangers.join(known.unique("core", keep="none"), on="core", suffix="_known", maintain_order="left")
    lost_prefix = pl.col("prefix_known").str.ends_with(pl.col("prefix"))
    gained_prefix = (pl.col("prefix_known") == "") & (pl.col("prefix").str.len_chars() <= _SHORT_PREFIX)
    pairs = pairs.filter(lost_prefix | gained_prefix)
    if pairs.height:
        raise InputError(
            f"{pairs.height:,} ids in {name} match no user of {log.name}, but look like one in another spelling, such "
            f"as {quote(pairs['id'][0])} for {quote(pairs['id_known'][0])}. They would have no history. Spell them as "
            "the log does, or set events.id_spelling: exact if they are other users."
        )


def _anatomy(ids: pl.Series) -> pl.DataFrame:
    """Each `id`, its `form` with a 9 for any digits, and its letters and digits as a `prefix` and a `core`."""
    text = pl.col("id").str.to_lowercase()
    bare = text.str.replace_all(r"[\W_]", "")
    return ids.to_frame("id").with_columns(
        form=text.str.replace_all(r"\d+", "9"),
        prefix=bare.str.extract(r"^(\D*)\d").fill_null(""),
        core=pl.coalesce(bare.str.extract(r"^\D*0*(\d.*)$"), bare),
    )
