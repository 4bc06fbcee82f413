"""Fields whose values were lost, recoded, or given another unit or sign."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.batch import FIRST_VALUE, MISSING, UNSEEN
from jaxdomain.drift.faults.fault import LARGE_MOVE, LITTLE_LEFT, NEARLY_ALL, RISK, Fault
from jaxdomain.drift.faults.numbers import UNIT_FACTOR, Binned
from jaxdomain.drift.profile import Profile
from jaxdomain.drift.shares import Judge, against, effective_users, normalize
from jaxdomain.ingest.names import listing, quote
from jaxdomain.schema import TABLE
from jaxdomain.tables import Shard
from jaxdomain.tables.columns import rounded
from jaxdomain.tokenizer import DomainTokenizer
from jaxdomain.tokenizer.encoders import Bins, BinsPer, Category, Text, column_of

_COMMON = 0.15
"""A share that does not fall to nothing by itself."""
_RARE_PIECES = 0.05
"""The rarest pieces of a text field together made up this share of training's."""
_LATEST_UNIT_FACTOR = 20
"""One day's amounts may be unlike the month's, as on a pay day."""


def field_faults(profile: Profile, tokenizer: DomainTokenizer, recent: Shard, latest: Shard) -> Iterator[Fault]:
    """At most one fault for each field.

    Args:
        recent: The examples' last events, which the profile describes too.
        latest: The log's last events, whoever's they are. A fault that began a few days ago shows only in these.
    """
    for name in profile.fields:
        if text := _FieldSample.of(name, profile, tokenizer, recent).fault():
            yield Fault(name, f"Field {name!r}: {text}")
        elif text := _FieldSample.of(name, profile, tokenizer, latest).sudden_fault():
            yield Fault(name, f"Field {name!r}, in the log's latest events: {text}")


def usual_presence(profile: Profile, tokenizer: DomainTokenizer, name: str) -> float:
    """The share of its own table's events that had this field, in the period of training in which the fewest did."""
    field, table = profile.fields[name], _table_of(name, tokenizer)
    if table is None:
        return 1 - field.missing_range[1]
    token = FIRST_VALUE + tokenizer.field_encoders[TABLE].values.index(table)
    return min((1 - field.missing) / max(profile.fields[TABLE].shares[token], 1e-7), 1.0)


def _table_of(name: str, tokenizer: DomainTokenizer) -> str | None:
    """In a log of several tables, a field is called TABLE.COLUMN."""
    table, dot, _ = name.partition(".")
    tables = tokenizer.field_encoders.get(TABLE)
    return table if dot and isinstance(tables, Category) and table in tables.values else None


@dataclasses.dataclass(frozen=True)
class _FieldSample:
    """One field in some events of its table. Each check gives the words for a fault, or None."""

    name: str
    profile: Profile
    tokenizer: DomainTokenizer
    events: Shard

    @classmethod
    def of(cls, name: str, profile: Profile, tokenizer: DomainTokenizer, events: Shard) -> "_FieldSample":
        return cls(name, profile, tokenizer, events.of_table(_table_of(name, tokenizer)))

    def fault(self) -> str | None:
        """For events like those of the profile."""
        if not len(self.events.times):
            return None
        found = [self._lost(), self._unknown(NEARLY_ALL), self._renamed(), self._other_words(), self._signs()]
        for unit, numbers in self._numbers():
            if text := numbers.other_unit(UNIT_FACTOR) or numbers.out_of_range() or numbers.placeholder():
                found.append(unit + text)
        return next(filter(None, found), None)

    def sudden_fault(self) -> str | None:
        """For the events of a short time, which are less alike: only a change in all of them counts."""
        if not len(self.events.times):
            return None
        found = []
        if self._values.count() == 0 and usual_presence(self.profile, self.tokenizer, self.name) > NEARLY_ALL:
            found.append(self._lost())
        if self._values.drop_nulls().n_unique() > 1:  # a single new value may be today's campaign
            found.append(self._unknown(0.99))
        for unit, numbers in self._numbers():
            if text := numbers.other_unit(_LATEST_UNIT_FACTOR):
                found.append(unit + text)
        return next(filter(None, found), None)

    def _lost(self) -> str | None:
        before = usual_presence(self.profile, self.tokenizer, self.name)
        after = self._values.count() / len(self._values)
        if before < _COMMON or after > LITTLE_LEFT * before or not self._judge().moved(before, after, LARGE_MOVE):
            return None
        return (
            f"the share of missing values is {against(1 - before, 1 - after)}. Its source may have stopped filling "
            "it, or a join finds no match. Export it as for training."
        )

    def _unknown(self, least_share: float) -> str | None:
        if not isinstance(self._encoder, Category) or not self._values.count():
            return None
        field = self.profile.fields[self.name]
        before = min(field.most_unseen / max(1 - field.missing, 1e-7), 1.0)
        after = float((self._tokens == UNSEEN).sum() / self._values.count())
        if (
            before > 0.5
            or after < least_share
            or not self._judge(self._tokens != MISSING).moved(before, after, LARGE_MOVE)
        ):
            return None
        return f"the share of values unknown to the model is {against(before, after)}. {self._spellings()}"

    def _renamed(self) -> str | None:
        """A common value is gone from all histories, and a single unknown one has about its share."""
        if not isinstance(self._encoder, Category) or not (self._tokens == UNSEEN).any():
            return None
        before = normalize(np.array(self.profile.fields[self.name].shares[FIRST_VALUE:]))
        counts = np.bincount(self._tokens, minlength=FIRST_VALUE + len(before))[FIRST_VALUE:]
        if not len(before):
            return None
        gone = int((before * (counts == 0)).argmax())
        new, count = self._unknown_values().row(0)
        share = count / self._values.count()
        if counts[gone] or before[gone] < _COMMON or not 2 / 3 < share / before[gone] < 3 / 2:
            return None
        judge = self._judge(self._tokens != MISSING)
        if not (judge.moved(before[gone], 0, LARGE_MOVE) or judge.moved(0, share, LARGE_MOVE)):
            return None
        return (
            f"{quote(self._encoder.values[gone])}, which was {before[gone]:.0%} of the values in training, is gone, "
            f"and the unknown {quote(new)} is {share:.0%}. It may have been renamed. Give it its name of training."
        )

    def _other_words(self) -> str | None:
        """A text has no unknown token, but may be spelled in pieces that training hardly had."""
        if not isinstance(self._encoder, Text) or not self._values.count():
            return None
        shares = normalize(np.array(self.profile.fields[self.name].shares[FIRST_VALUE:]))
        order = shares.argsort(kind="stable")
        rare = FIRST_VALUE + order[shares[order].cumsum() <= _RARE_PIECES]
        pieces = self._encoder.encode(self.events)
        rare_before = np.append(0, np.isin(pieces.ids, rare).cumsum())
        is_strange = 2 * np.diff(rare_before[pieces.offsets]) > np.diff(pieces.offsets)  # of each distinct text
        is_present = self._values.is_not_null().to_numpy()
        share = float(is_strange[pieces.codes[is_present]].mean())
        if share < 2 / 3 or not shares.any() or not self._judge(is_present).moved(_RARE_PIECES, share, LARGE_MOVE):
            return None
        example = self._values.filter(is_strange[pieces.codes])[0]
        return (
            f"{share:.0%} of its texts, such as {quote(example)}, are spelled in ways that training hardly had. Their "
            "case, language or encoding may have changed. Spell them as in training."
        )

    def _signs(self) -> str | None:
        """The sign that most amounts had is rare now, or a common sign is gone."""
        field = self.profile.fields[self.name]
        if field.negative is None or not self._values.count():
            return None
        before = min(field.negative / max(1 - field.missing, 1e-7), 1.0)
        after = float((self._values < 0).sum() / self._values.count())
        move = abs(after - before)
        is_flipped = move > 0.5 or (move > 2 * _COMMON and abs(after - (1 - before)) < move / 4)
        is_dropped = after in (0, 1) and move > _COMMON
        if not (is_flipped or is_dropped) or not self._judge().moved(before, after, LARGE_MOVE):
            return None
        return (
            f"the share of negative values is {against(before, after)}. Its sign may have been flipped or dropped. "
            "Give it the sign of training."
        )

    def _numbers(self) -> Iterator[tuple[str, Binned]]:
        """The numbers of each unit, which is a category if the field is `per` one, with words that name it."""
        encoder, shares = self._encoder, np.array(self.profile.fields[self.name].shares[FIRST_VALUE:])
        if isinstance(encoder, Bins):
            values = rounded(self._values.to_numpy(), encoder.magnitude)
            units = [("", encoder.edges, ~np.isnan(values))]
        elif isinstance(encoder, BinsPer):
            values, per = rounded(self._values.to_numpy()), column_of(self.events, encoder.per)
            units = [
                (f"for {quote(unit)}, ", edges, per.eq_missing(unit).to_numpy() & ~np.isnan(values))
                for unit, edges in encoder.edges.items()
            ]
        else:
            return
        for words, edges, is_own in units:
            own, shares = np.split(shares, [len(edges) + 1])
            if own.any() and is_own.any():
                yield words, Binned(values[is_own], np.array(edges), own / own.sum(), self._judge(is_own))

    def _spellings(self) -> str:
        unknown = listing(map(quote, self._unknown_values()["value"][:3]))
        known = listing(map(quote, self._encoder.values[:3]))
        return f"It has {unknown}, and training had {known}. They may have been recoded. Spell them as in training."

    def _unknown_values(self) -> pl.DataFrame:
        """Each `value` and its `count`, the commonest first."""
        counts = self._values.filter(self._tokens == UNSEEN).alias("value").value_counts()
        return counts.sort("count", "value", descending=[True, False])

    def _judge(self, events: np.ndarray | slice = slice(None)) -> Judge:
        return Judge(self.profile.event_users, effective_users(self.events.owners[events]), RISK)

    @functools.cached_property
    def _encoder(self) -> Any:
        return self.tokenizer.field_encoders[self.name]

    @functools.cached_property
    def _values(self) -> pl.Series:
        return column_of(self.events, self.name)

    @functools.cached_property
    def _tokens(self) -> np.ndarray:
        return self._encoder.encode(self.events)
