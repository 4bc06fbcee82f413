"""User ids: their order, their hashes, and matching those of two tables."""

import hashlib
import logging
from collections.abc import Iterable

import numpy as np
import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.ingest.names import quote
from jaxdomain.ingest.values import index_in, loosely

logger = logging.getLogger(__name__)


def as_given(ids: pl.Series) -> pl.Series:
    """Ids to write beside scores, so that they join to the table they came from."""
    return ids if ids.dtype.is_numeric() else ids.cast(pl.String).str.strip_chars()


def id_order(ids: pl.Series) -> np.ndarray:
    """The permutation that sorts text ids: whole numbers first, by size, then the rest by their bytes."""
    length = pl.when(pl.col("id").str.contains(r"^[0-9]+$")).then(pl.col("id").str.len_bytes())
    return ids.to_frame("id").select(pl.arg_sort_by(length, pl.col("id"), nulls_last=True))[:, 0].to_numpy()


def without_zeros(ids: pl.Series) -> pl.Series:
    """Ids as they would be if they had been stored as integers."""
    return ids.str.replace(r"^0+([0-9]+)$", "${1}")


def twins(ids: pl.Series) -> pl.DataFrame:
    """Of distinct text ids, each `id` that is another's but for its spelling, with their `loose` one."""
    return pl.DataFrame({"id": ids, "loose": loosely(ids)}).filter(pl.col("loose").is_duplicated()).sort("loose", "id")


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    """A uint64 for each text, the same on any machine and in any release: splits and saved models depend on it."""
    return np.frombuffer(b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts), "<u8")


def hash_ids(ids: Iterable[str]) -> np.ndarray:
    """A uint64 to store in place of each id. Leading zeros do not count, since other programs drop them."""
    return hash_texts(user.lstrip("0") for user in ids)


def shuffled_order(ids: Iterable[str]) -> np.ndarray:
    """A permutation that depends on the ids alone. It goes by a hash's low bytes, as splits go by the high ones."""
    return np.argsort(hash_ids(ids).byteswap(), kind="stable")


def match_ids(ids: pl.Series, known: pl.Series, name: str, known_name: str, is_exact: bool = False) -> np.ndarray:
    """As `index_in`, but an id that is not known matches the only one that differs from it just in spelling.

    If `is_exact`, that is another id, unless one side is of integers, which have lost their leading zeros.
    """
    places = _match_numbers(ids, known, name, known_name)
    if not is_exact and (lost := places < 0).any():
        loose = loosely(known)
        alone = loose.is_unique()
        places[lost] = np.append(np.flatnonzero(alone), -1)[index_in(loosely(ids.filter(lost)), loose.filter(alone))]
        if len(found := np.flatnonzero(lost & (places >= 0))):
            pair = quote(ids[int(found[0])]), quote(known[int(places[found[0]])])
            logger.warning("Ids in %s are spelled otherwise in %s: %s is taken for %s.", name, known_name, *pair)
    return places


def _match_numbers(ids: pl.Series, known: pl.Series, name: str, known_name: str) -> np.ndarray:
    """7 matches "007" where one side has no leading zeros at all, as integers have none."""
    bare = without_zeros(ids)
    known_bare = without_zeros(known)
    if bare.equals(ids) == known_bare.equals(known):
        return index_in(ids, known)
    for padded, plain, other, source in ((known, known_bare, bare, known_name), (ids, bare, known_bare, name)):
        pairs = pl.DataFrame({"id": padded, "plain": plain}).unique(maintain_order=True)
        clashes = pairs.filter(pl.col("plain").is_duplicated() & pl.col("plain").is_in(other.implode()))
        if clashes.height:
            if (index_in(ids, known) >= 0).all():
                return index_in(ids, known)
            pair = clashes.filter(pl.col("plain") == clashes["plain"][0])["id"]
            raise InputError(
                f"{source} has both the users '{pair[0]}' and '{pair[1]}', and the other table's ids have no leading "
                f"zeros to tell them apart. Store the ids as text in both {name} and {known_name}."
            )
    first = known_bare.is_first_distinct()
    return np.append(np.flatnonzero(first), -1)[index_in(bare, known_bare.filter(first))]
