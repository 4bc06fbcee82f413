"""Which column of a log is the user. Where the evidence is weak or divided, `init` asks."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from jaxdomain.drafting import words
from jaxdomain.drafting.measures import count_pairs, determines
from jaxdomain.drafting.sample import Column, other_causes
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import find_column, listing
from jaxdomain.ingest.reader import Table

_NAMED = f"{words.PERSON} {words.CONTACT} {words.ACCOUNT} {words.DEVICE}"
_PREFERENCE = (words.PERSON, words.ACCOUNT, words.CONTACT, words.DEVICE)


def choose_user(columns: Sequence[Column], label_columns: Sequence[str], table: Table) -> tuple[Column, str]:
    """The user column, and why."""
    ids = [column for column in columns if not column.holds_times and _may_hold_ids(column)]
    usable = [column for column in ids if column.filled_share >= 0.5]
    if shared := [each for each in usable if find_column(each.name, label_columns) and len(each.distinct) > 2]:
        return max(shared, key=lambda each: (_is_named(each), len(each.distinct))), "the labels have it too"
    if named := _best_named(usable):
        user, *others = named
        rivals = [other for other in others if not _name_the_same(user, other)]
        if user.is_called(words.DEVICE):
            rivals += _owners(user, usable)
            rivals += [each for each in ids if each.is_called(words.PERSON) and _is_named(each)]  # mostly empty
        if rivals:
            raise _several_error([user, *rivals], table)
        return user, "named like a user"
    return _choose_unnamed(usable, columns, table)


def telling_columns(columns: Sequence[Column], elsewhere: Sequence[str]) -> list[str]:
    """Those of the columns that other dated tables have too, where that speaks for the user.

    It does not beside a column that is named like one, since a table of returns shares only the order's number.
    """
    named = list(filter(_is_named, columns))
    return [column.name for column in named or columns if find_column(column.name, elsewhere)]


def _may_hold_ids(column: Column) -> bool:
    is_text_id = column.raw.dtype == pl.String and column.is_called("id")
    return column.text.count() > 0 and (column.numbers is None or column.is_whole or is_text_id)


def _is_plainly_named(column: Column) -> bool:
    """Whether the name says `id` or the like, or says nothing but whose it is."""
    known = f"{_NAMED} {words.ID}".split()
    return column.is_called(words.ID) or all(word in known or word[:-1] in known for word in column.words)


def _is_named(column: Column) -> bool:
    """Whether the name says that these are users' ids, and the values allow it."""
    if not column.is_called(_NAMED) or column.is_called(f"{words.TRAIT} {words.NOT_A_USER}"):
        return False
    if column.is_called(words.PERSON):
        return _is_plainly_named(column) or _has_many_ids(column)
    if column.uniqueness == 1 and len(column.distinct) > 20:
        return False
    if column.is_called(words.ACCOUNT):
        return _is_plainly_named(column) or _has_many_ids(column)
    # A plain `device` is as often a kind of device, and a plain `email` a flag.
    return column.is_called(words.ID) or column.share("@") > 0.9


def _has_many_ids(column: Column) -> bool:
    return len(column.distinct) > 10 and (column.is_code or column.is_called("name email"))


def _best_named(columns: Sequence[Column]) -> list[Column]:
    """Those whose names speak most for them: a person before an account, and that before a device."""

    def merit(column: Column) -> tuple[bool, ...]:
        is_device = column.is_called(words.DEVICE)
        kinds = (column.is_called(kind) for kind in _PREFERENCE)
        return len(column.distinct) > 1, not is_device, _is_plainly_named(column), *kinds

    named = list(filter(_is_named, columns))
    return [column for column in named if merit(column) == max(map(merit, named))]


def _name_the_same(one: Column, other: Column) -> bool:
    return count_pairs(one, other) == len(one.distinct) == len(other.distinct)


def _owners(owned: Column, columns: Sequence[Column]) -> list[Column]:
    """The columns of ids that each have a few of these, as a person has devices or sessions."""
    return [
        column
        for column in columns
        if max(len(owned.distinct) / 20, 4) < len(column.distinct) < len(owned.distinct)
        if column.is_code and not column.is_called(f"{words.NOT_A_USER} {words.TRAIT}")
        if determines(owned.codes, column.codes) > 0.9
    ]


def _choose_unnamed(usable: Sequence[Column], columns: Sequence[Column], table: Table) -> tuple[Column, str]:
    """The one column that is ordered like a user's, or else the one id that repeats."""
    time = max((each for each in columns if each.holds_times), key=lambda each: len(each.distinct), default=None)
    repeated = [
        column
        for column in usable
        if column.is_code and len(column.distinct) > 2 and column.uniqueness <= 0.5
        if not column.is_called(f"{words.NOT_A_USER} {words.TRAIT} {words.DEVICE}")
        if time is None or count_pairs(time, column) > 1.2 * len(column.distinct)  # an order's lines share one time
    ]
    grouped = list(filter(_is_grouped, repeated))
    if grouped:
        user = max(grouped, key=lambda column: len(column.distinct))
        if owners := _owners(user, usable):
            raise _several_error([user, *owners], table)
        return user, "the rows are grouped by it; check this"
    ids = [column for column in repeated if column.is_called("id uuid guid")]
    if len(ids) == 1 and not _owners(ids[0], usable):
        return ids[0], "the only id that repeats; check this"
    raise InputError(
        f"{table.name} seems to have no user column. It has: {listing(table.columns)}. Name it with "
        "--user. If a file holds one account, set events.constant_user to an id, or events.user_from_file_name: true."
        + other_causes(table)
    )


def _is_grouped(column: Column) -> bool:
    return int(np.count_nonzero(np.diff(column.codes))) < 1.2 * len(column.distinct)


def _several_error(candidates: Sequence[Column], table: Table) -> InputError:
    described = (f"{each.name} ({len(each.distinct):,} values)" for each in dict.fromkeys(candidates))
    return InputError(
        f"Several columns of {table.name} may be the user: {', '.join(described)}. Name with --user the one whose "
        "events form a history."
    )
