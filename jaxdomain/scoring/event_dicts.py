"""The event dicts of one user's request: sorted into their tables, checked, and turned into columns."""

import dataclasses
import difflib
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import polars as pl

from jaxdomain.config.tables import Join, Parsing
from jaxdomain.errors import InputError
from jaxdomain.ingest.joins import Dimension
from jaxdomain.ingest.names import fold, listing, quote
from jaxdomain.ingest.reader import time_sources
from jaxdomain.ingest.values import as_text, loosely
from jaxdomain.schema import TABLE, Schema

Event = Mapping[str, Any]

_ALIKE = 0.8  # difflib's ratio, as of "ammount" and "amount"


@dataclasses.dataclass(frozen=True)
class EventTable:
    """What a model knows of one of its tables of events."""

    name: str | None
    """None for a model of one table."""
    schema: Schema
    parsing: Parsing
    joins: Sequence[tuple[Join, Dimension]]
    usual: Collection[str]
    """The fields that nearly every event had in training."""

    def columns(self, events: Sequence[Event], user: Any) -> dict[str, list[Any]]:
        """The columns that a file of these events would have. `user` is the id that any event of the request gave."""
        names = dict.fromkeys(itertools.chain.from_iterable(events))
        columns = {name: [event.get(name) for event in events] for name in names}
        given = {fold(name): name for name in columns}
        "".join(columns).encode()  # a message may name any key, so none may hold half of a character
        for name in self._joined:
            if 0 < sum(name in event for event in events) < len(events):
                raise InputError(f"Only some events have the joined column '{name}'. Give it for all, or for none.")

        needed = {name: name in self.usual for name in self.schema.fields if name not in self._joined}
        for join, dimension in self.joins:
            key = join.column or join.key
            looked_up = [name for name in dimension.frame.columns[1:] if fold(name) not in given]
            ids = columns.get(given.get(fold(key), key), ())
            if any(isinstance(each, Collection) and not isinstance(each, str) for each in ids):
                raise InputError(f"An event's {quote(key)} holds several values. Give one.")
            if key != self.schema.user:
                needed[key] = needed.get(key, False) or any(name in self.usual for name in looked_up)
            elif user is None and looked_up:
                raise InputError(f"This model looks the user up in a joined table. Give the events the key '{key}'.")
            else:
                columns = {name: values for name, values in columns.items() if fold(name) != fold(key)}
                columns[key] = [user] * len(events)
        self._check_keys(events, needed)
        return columns | {name: [None] * len(events) for name in needed if fold(name) not in given}

    def _check_keys(self, events: Sequence[Event], needed: Mapping[str, bool]) -> None:
        """Refuses a key that seems misspelt or forgotten. `needed` says of each key whether it is nearly always there.

        Events may have keys that the model does not use, so an unknown key is suspect only in place of a known one.
        """
        shapes = set(map(frozenset, events))
        keys: set[str] = set().union(*shapes)
        spellings = {fold(key): key for key in sorted(keys)}
        has_no_field = not any(fold(name) in spellings for name in (*self.schema.fields, *needed))
        for name, is_usual in needed.items():
            key = name if name in keys else spellings.get(fold(name), name)
            having = [shape for shape in shapes if key in shape]
            if len(having) == len(shapes):
                continue
            never_beside = keys - set().union(*having)
            strangers = sorted(other for other in never_beside if fold(other) not in self._known - {fold(name)})
            alike = [other for other in strangers if _are_alike(other, name)]
            is_replaced = bool(strangers) and (is_usual or has_no_field)
            is_forgotten = is_usual and not having
            if alike or is_replaced or is_forgotten:
                raise InputError(self._lacks(name, bool(having), alike or strangers))

    def _lacks(self, name: str, some_have_it: bool, others: Sequence[str]) -> str:
        which = "Some events" if some_have_it else "The events"
        table = f" of {self.name}" if self.name else ""
        instead = f", and have {listing(map(quote, others), 5)}, which the model does not know" if others else ""
        return f"{which}{table} lack the key {quote(name)}{instead}. Give that key, with None for a missing value."

    @functools.cached_property
    def _joined(self) -> list[str]:
        return [name for _, dimension in self.joins for name in dimension.frame.columns[1:]]

    @functools.cached_property
    def _known(self) -> set[str]:
        """The folded names of all keys that have a role."""
        keys = [join.column or join.key for join, _ in self.joins]
        times = [self.schema.time, *time_sources(self.schema.time), self.parsing.time_of_day]
        return {fold(name) for name in (TABLE, self.schema.user, *times, *self.schema.fields, *keys) if name}


def sort_into_tables(events: Any, names: Collection[str | None]) -> dict[str | None, list[Event]]:
    """Each table's events, from a list in which each names its table, or from a list for each table's name."""
    has_tables = None not in names
    if has_tables and isinstance(events, Mapping) and all(map(_is_list_of_dicts, events.values())):
        events = [{**event, TABLE: name} for name, own in events.items() for event in own]
    if not _is_list_of_dicts(events):
        raise InputError("Give the events as a list of dicts, one for each event.")
    tables: dict[str | None, list[Event]] = {name: [] for name in names}
    for event in events:
        name = event.get(TABLE) if has_tables else None
        if not isinstance(name, str | None) or name not in tables:
            raise InputError(f"An event's '{TABLE}' is {quote(name)}. Set it to one of: {listing(names)}.")
        tables[name].append(event)
    return {name: _flattened(own) for name, own in tables.items()}


def only_user(tables: Sequence[EventTable], events: Mapping[str | None, Sequence[Event]]) -> Any:
    """The id that the events of all tables agree on, or None if they give none."""
    users: dict[str, Any] = {}
    for table in tables:
        own = events[table.name]
        for key in {key for key in set().union(*own) if fold(str(key)) == fold(table.schema.user)}:
            users |= {str(user): user for event in own if (user := event.get(key)) is not None}
    if len(users) > 1:
        ids = as_text(pl.Series(list(users))).drop_nulls()
        if any(table.parsing.id_spelling == "loose" for table in tables):
            ids = loosely(ids)
        if ids.n_unique() > 1:
            several = listing(map(quote, ids.unique().sort()), 3)
            raise InputError(f"These events are of several users: {several}. Give one user's.")
    return next(iter(users.values()), None)


def _are_alike(one: str, other: str) -> bool:
    return difflib.SequenceMatcher(None, fold(one), fold(other)).ratio() >= _ALIKE


def _is_list_of_dicts(events: Any) -> bool:
    is_list = isinstance(events, Sequence) and not isinstance(events, str | bytes)
    return is_list and all(issubclass(kind, Mapping) for kind in set(map(type, events)))


def _flattened(events: list[Event]) -> list[Event]:
    """The events with text for keys, and with an object's keys as their own, such as `cart.total`."""
    keys = set(map(type, set().union(*events)))
    values = set(map(type, itertools.chain.from_iterable(event.values() for event in events)))
    return events if keys <= {str} and dict not in values else [_flatten(event) for event in events]


def _flatten(event: Event, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in event.items():
        name = f"{prefix}{key}"
        flat |= _flatten(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat
