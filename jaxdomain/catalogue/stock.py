"""What a pre-trained model keeps of each category field: how common each value is, and what goes with it.

All but the blend follows from the data alone. V counts a field's values, and S the slots of an event.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import safetensors.numpy
from jaxtyping import Float, Int

from jaxdomain.batch import PAD
from jaxdomain.catalogue.blend import Blend
from jaxdomain.catalogue.habits import Column, fit_habits
from jaxdomain.catalogue.relations import Relations
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.histories import Histories, concatenated_ranges
from jaxdomain.tokenizer import DomainTokenizer

CATALOGUE_FILE = "catalogue.safetensors"


class Sample(NamedTuple):
    """Some histories, and how many of each user's first events may be used."""

    histories: Histories
    allowed: Int[np.ndarray, " U"]
    trained: Int[np.ndarray, " U"]
    """The same, but 0 for the users whom pre-training holds out."""

    def first_events(self, counts: Int[np.ndarray, " U"]) -> Int[np.ndarray, " N"]:
        return concatenated_ranges(self.histories.offsets[:-1], counts)


@dataclasses.dataclass(frozen=True, eq=False)
class Stock:
    """The values of one field, in the order of `DomainTokenizer.value_ids`. A small field has only the counts."""

    counts: Int[np.ndarray, " V"]
    """The events of pre-training that had each."""
    events: Int[np.ndarray, "V S"] | None = None
    """For each, an event with the value and with its attributes. The other slots are padding."""
    habits: Float[np.ndarray, " 2*scales"] | None = None
    relations: Relations | None = None
    """At most one field of a model has them."""
    blend: Blend | None = None
    """It is fitted to the trained model, for a field that has relations."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        arrays |= self.relations.to_arrays() if self.relations else {}
        return arrays | (self.blend._asdict() if self.blend else {})

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        relations = Relations.from_arrays(arrays) if "users" in arrays else None
        blend = Blend(arrays["new"], arrays["repeats"]) if "new" in arrays else None
        return cls(arrays["counts"], arrays.get("events"), arrays.get("habits"), relations, blend)

    @property
    def popularity(self) -> Float[np.ndarray, " V"]:
        """Each value's share of the events. None has a share of 0."""
        return (self.counts + 0.5) / (self.counts + 0.5).sum()


class Catalogue(dict[int, Stock]):
    """The `Stock` of each category field, by the number of its part."""

    @classmethod
    def fit(
        cls,
        samples: Iterable[Sample],
        tokenizer: DomainTokenizer,
        anchoring: Anchoring,
        min_users: int,
        related: int | None = None,
    ) -> Self:
        """Counts samples of different users. Habits, and the relations of the part `related`, come from the first."""
        tallies = [_Tally(tokenizer, anchoring, part, min_users, part == related) for part in anchoring.categories]
        for sample in samples:
            for tally in tallies:
                tally.add(sample)
        return cls({tally.part: tally.to_stock() for tally in tallies})

    def to_bytes(self) -> bytes:
        arrays = {f"{part}/{name}": x for part, stock in self.items() for name, x in stock.to_arrays().items()}
        return safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        by_part: dict[int, dict[str, np.ndarray]] = {}
        for key, array in safetensors.numpy.load(data).items():
            part, name = key.split("/")
            by_part.setdefault(int(part), {})[name] = array
        return cls({part: Stock.from_arrays(arrays) for part, arrays in by_part.items()})


class _Tally:
    """One field's counts so far."""

    def __init__(
        self, tokenizer: DomainTokenizer, anchoring: Anchoring, part: int, min_users: int, relates: bool
    ) -> None:
        self.anchoring = anchoring
        self.part = part
        self.min_users = min_users
        self.relates = relates
        self.is_large = part not in anchoring.small_parts
        self.ids = tokenizer.value_ids(anchoring.parts[part].field)
        self.value_of_id = np.full(tokenizer.vocab_size, -1)
        self.value_of_id[self.ids] = np.arange(len(self.ids))
        self.counts = np.zeros(len(self.ids), np.int64)
        self.num_users = np.zeros(len(self.ids), np.int64)
        self.companions: dict[int, pl.DataFrame] = {}
        self.habits: np.ndarray | None = None
        self.relations: Relations | None = None

    def add(self, sample: Sample) -> None:
        histories = sample.histories
        values = self.value_of_id[histories.tokens[histories.ends - 1, self.anchoring.slot(self.part)]]
        trained = sample.first_events(sample.trained)
        self.counts += np.bincount(values[trained] + 1, minlength=len(self.ids) + 1)[1:]
        if not self.is_large:
            return
        if self.habits is None:
            self.habits = fit_habits(Column.of(values, histories.times), histories.offsets, trained)
        if self.relates and self.relations is None:
            users = np.repeat(np.arange(len(sample.trained)), sample.trained)
            self.relations = Relations.fit(users, values[trained], len(self.ids), self.min_users)
        self._add_companions(sample, values)

    def _add_companions(self, sample: Sample, values: Int[np.ndarray, " N"]) -> None:
        """Each user of a value votes, with one event, for the ids that go with it in each other part."""
        events = sample.first_events(sample.allowed)
        users = np.repeat(np.arange(len(sample.allowed)), sample.allowed)
        voters = pl.DataFrame({"user": users, "value": values[events], "event": events}).filter(pl.col("value") >= 0)
        voters = voters.unique(["user", "value"], keep="last")
        self.num_users += np.bincount(voters["value"], minlength=len(self.ids))
        tokens = sample.histories.tokens[sample.histories.ends[voters["event"].to_numpy()] - 1]
        for part in set(self.anchoring.embedded_parts) - {self.part}:
            ids = {str(slot): tokens[:, slot] for slot in self.anchoring.slots([part])}
            votes = pl.DataFrame({"value": voters["value"], **ids}).group_by(pl.all()).len("votes")
            if part in self.companions:
                votes = pl.concat([self.companions[part], votes]).group_by("value", *ids).sum()
            # Only the leader is kept, so that memory does not grow with the log. That can only undercount.
            self.companions[part] = votes.group_by("value").agg(pl.all().sort_by("votes", *ids).last())

    def to_stock(self) -> Stock:
        """An attribute is what most of a value's users agree on. They must be `min_users`, as a text may be private."""
        if not self.is_large:
            return Stock(self.counts)
        events = np.full((len(self.ids), sum(part.slots for part in self.anchoring.parts)), PAD, np.int32)
        events[:, self.anchoring.slot(self.part)] = self.ids
        for part, leaders in self.companions.items():
            votes = leaders["votes"].to_numpy()
            is_majority = 2 * votes > self.num_users[leaders["value"].to_numpy()]
            agreed = leaders.filter(is_majority & (votes >= self.min_users))
            for slot in self.anchoring.slots([part]):
                events[agreed["value"].to_numpy(), slot] = agreed[str(slot)].to_numpy()
        return Stock(self.counts, events, self.habits, self.relations)
