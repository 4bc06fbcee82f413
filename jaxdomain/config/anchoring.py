"""The two kinds of model, as data: `Anchoring` describes the default model, and `Plain` a plain language model.

Both answer the questions of `ModelKind`, so code that asks `config.kind` need not know which one it has.
"""

import math
import operator
from collections.abc import Iterable
from typing import Literal, NamedTuple, Protocol

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxdomain.batch import FIRST_VALUE, Part
from jaxdomain.config.durations import DURATIONS
from jaxdomain.config.presets import (
    COUNT_SCALES,
    DURATION_SCALES,
    EXPERTS,
    MAX_SOFTMAX,
    MAX_UNITS,
    MEAN_SCALES,
    NUM_OTHERS,
)
from jaxdomain.config.tokenizer import TokenizerConfig
from jaxdomain.record import Record

GAP_PART = 0
"""The part that tells the time since the event before, and that BOS shares. It has the first slot."""
ANY_UNIT = -1
_MAX_HORIZONS = 6
_LEAST_BASE_LOSS = 0.5  # or a field that hardly ever changes would outweigh all others
_TOTAL_BASE_LOSS = 6.0  # which sets `next_event` against the other objectives


class ModelKind(Protocol):
    """What the rest of the package needs to know of a kind of model."""

    @property
    def readout(self) -> Literal["anchor", "last"]:
        """The value of `model.readout` that chooses this kind."""

    @property
    def visit_length(self) -> int:
        """How long a visit is in microseconds, or 0 if events are not pooled."""

    @property
    def visit_size(self) -> int:
        """How many events a row has room for at each position."""

    @property
    def span(self) -> int:
        """The model's unit of time, in microseconds."""

    @property
    def num_numbers(self) -> int:
        """How many `Events.numbers` the model reads of each event."""

    @property
    def horizons(self) -> tuple[int, ...]:
        """How far ahead the model can learn to forecast, in microseconds."""

    @property
    def experts(self) -> tuple[str, ...]:
        """The kinds of members in its head."""

    @property
    def item_part(self) -> int | None:
        """The part of a large catalogue whose items users seldom repeat, if the model was shaped for such a log."""

    def embedding_size(self, hidden_size: int) -> int:
        """The width of the embedding at an anchor."""

    def num_logits(self, vocab_size: int) -> int:
        """How many logits pre-training computes at a position."""

    def tokenizer_settings(self, given: TokenizerConfig) -> TokenizerConfig:
        """The given settings, with the defaults that suit this kind."""

    def can_learn(self, objective: str) -> bool:
        """Whether it can be pre-trained on the objective of this name."""


class Plain:
    """A plain language model reads ids alone, and its embedding is a hidden state."""

    readout: Literal["last"] = "last"
    visit_length = 0
    visit_size = 1
    span = 1
    num_numbers = 0
    horizons = ()
    experts = ("joint",)
    item_part = None

    def embedding_size(self, hidden_size: int) -> int:
        return hidden_size

    def num_logits(self, vocab_size: int) -> int:
        return vocab_size

    def tokenizer_settings(self, given: TokenizerConfig) -> TokenizerConfig:
        return given.for_softmax()

    def can_learn(self, objective: str) -> bool:
        return objective == "next_event"


class Number(NamedTuple):
    """The parts that belong to a numeric field."""

    bins: int
    per: int | None
    """The part of the category that gives the number's unit, if it has one."""


class Measure(NamedTuple):
    """A quantity whose mean makes sense: a number or, if it is `per` a category, the number in one unit."""

    column: int
    """Which of `Events.numbers` holds its value."""
    slot: int
    first_bin: int
    """An event has the number if its `slot` holds this id or a later one."""
    unit_slot: int = 0
    unit: int = ANY_UNIT
    """The id that an event's `unit_slot` must hold."""


class Token(NamedTuple):
    """An id in a slot."""

    slot: int
    id: int


class LossWeights(NamedTuple):
    """The factors of the terms of `next_event`."""

    small_parts: tuple[float, ...]
    ranking: float


class Anchoring(Record):
    """What a Transformer with event vectors and a read-out knows of its log. Training fills in the keys.

    Only `visit` is yours to set: `Anchoring()` chooses it by rule, and `Anchoring(visit=0)` gives the event layout.
    The other keys refer to a part by its index in `parts`.
    """

    visit: NonNegativeInt | Literal["auto", "always"] = "auto"
    """Events within one multiple of so many microseconds share a position. `always` chooses only how many."""
    visit_size: PositiveInt = 1
    """A row has room for this many events for each position."""
    span: PositiveInt = 1
    """How long a long history is, in microseconds: the unit of time."""
    parts: tuple[Part, ...] = ()
    """The parts of the tokenizer's vocabulary."""
    num_time_parts: PositiveInt = 1
    """How many of the first parts tell the time: the gap and the calendar."""
    numbers: tuple[Number, ...] = ()
    """The parts of each numeric field."""
    categories: tuple[int, ...] = ()
    """The parts of the category fields."""
    vector_size: NonNegativeInt = 0
    """How many numbers the vector fields have together."""
    item_part: NonNegativeInt | None = None
    """The part of a large catalogue whose items users seldom repeat, if the model was shaped for such a log."""
    input_scale: PositiveFloat = 1.0
    """The factor of an event's embeddings as an input. A larger one keeps more of them in the layers' output."""
    content_norm: PositiveFloat | None = None
    """The length that an event's content is scaled to before a query meets it, so that no item can outgrow others."""
    reads_calendar: bool = True
    """Whether the model is told the calendar parts of each event, and not only its gap."""
    num_others: PositiveInt = NUM_OTHERS
    """How many events are drawn for each row, for `next_event` to rank the true ones against."""
    hidden_time: NonNegativeFloat = 0.0
    """In pre-training, the share of positions that are not told when the next event came."""
    num_lags: NonNegativeInt = 3
    """The model is told which categories of an event equal those of each of so many events before it."""
    base_losses: tuple[float, ...] | Literal["auto"] = "auto"
    """What each of the `small_parts` loses under a guess by its base rates. Without these, all weigh the same."""

    @property
    def readout(self) -> Literal["anchor"]:
        return "anchor"

    @property
    def visit_length(self) -> int:
        assert isinstance(self.visit, int), "the visits have not been chosen yet"
        return self.visit

    @property
    def num_numbers(self) -> int:
        return len(self.numbers) + self.vector_size

    @property
    def horizons(self) -> tuple[int, ...]:
        """Round durations, from about a hundredth of a long history to a third of it."""
        shortest = max(self.visit_length, self.span / 200)
        suitable = tuple(each for each in DURATIONS if shortest <= each <= self.span / 3)
        return suitable[:_MAX_HORIZONS] or (max(self.span // 3, 1),)

    @property
    def experts(self) -> tuple[str, ...]:
        return EXPERTS

    def embedding_size(self, hidden_size: int) -> int:
        """The read-out has two states of twice the width, a hidden state, an event's vector and the scalars."""
        return 6 * hidden_size + self.num_scalars

    def num_logits(self, vocab_size: int) -> int:
        return sum(self.small_sizes)

    def tokenizer_settings(self, given: TokenizerConfig) -> TokenizerConfig:
        return given

    def can_learn(self, objective: str) -> bool:
        return True

    @property
    def num_scalars(self) -> int:
        """How many numbers at the end of an embedding each mean something alone: the tallies and the surprises."""
        num_surprises = len(self.small_parts) + self.has_large_parts
        return self.num_clock_tallies + self.num_level_tallies + num_surprises

    @property
    def num_clock_tallies(self) -> int:
        """The read-out counts visits, events and volume, and tells the time since the last and the first event."""
        return 3 * len(COUNT_SCALES) + 2 * len(DURATION_SCALES)

    @property
    def num_level_tallies(self) -> int:
        """The read-out gives each measure a mean at every time scale, and a count."""
        return (len(MEAN_SCALES) + 1) * len(self.measures)

    @property
    def time_parts(self) -> range:
        """The parts from which the model reads the time: the gap, and perhaps the calendar."""
        return range(self.num_time_parts if self.reads_calendar else GAP_PART + 1)

    @property
    def field_parts(self) -> range:
        """The parts of the log's own fields."""
        return range(self.num_time_parts, len(self.parts))

    @property
    def embedded_parts(self) -> list[int]:
        """The parts that are read by their embeddings. A number is read by its value: its bins are only targets."""
        bins = [number.bins for number in self.numbers]
        return [part for part in self.field_parts if part not in bins]

    @property
    def small_parts(self) -> list[int]:
        """The parts that get a softmax: the gap's first, and then those of the fields that are small enough."""
        return [GAP_PART, *(part for part in self.field_parts if _is_small(self.parts[part]))]

    @property
    def small_sizes(self) -> list[int]:
        """How many ids each of the `small_parts` has."""
        return [self.parts[part].size for part in self.small_parts]

    @property
    def small_ids(self) -> list[int]:
        """The ids of the `small_parts`, one part after another."""
        parts = [self.parts[part] for part in self.small_parts]
        return [token for part in parts for token in range(part.start, part.stop)]

    @property
    def has_large_parts(self) -> bool:
        """Whether some field is too large for a softmax, or is text."""
        return not all(_is_small(self.parts[part]) for part in self.field_parts)

    @property
    def loss_weights(self) -> LossWeights:
        """Each term is divided by its base loss, so that a field of two values counts as much as one of a thousand.

        Many small parts together still count for more than the ranking, but only by the root of their number.
        """
        num_parts = len(self.small_parts)
        if not self.base_losses or self.base_losses == "auto":
            return LossWeights((1 / num_parts,) * num_parts, ranking=1.0)
        weights = [1 / max(loss, _LEAST_BASE_LOSS) / math.sqrt(num_parts) for loss in self.base_losses]
        total = sum(map(operator.mul, weights, self.base_losses)) + self.has_large_parts
        scale = _TOTAL_BASE_LOSS / max(total, 1)
        return LossWeights(tuple(scale * weight for weight in weights), ranking=scale / math.log1p(self.num_others))

    @property
    def repeated_slots(self) -> list[int]:
        """The slots that are compared with those of the `num_lags` events before."""
        return self.slots(self.categories) if self.num_lags else []

    @property
    def largest_category(self) -> int | None:
        """The part of the category field with the most values, if it is too large for a softmax."""
        large = [part for part in self.categories if not _is_small(self.parts[part])]
        return max(large, key=lambda part: self.parts[part].size, default=None)

    @property
    def measures(self) -> list[Measure]:
        """There is one measure for each number or, if it is `per` a category, for each of its commonest units."""
        measures = []
        for column, number in enumerate(self.numbers):
            measure = Measure(column, self.slot(number.bins), self.parts[number.bins].start + FIRST_VALUE)
            if number.per is None:
                measures.append(measure)
            else:
                category, unit_slot = self.parts[number.per], self.slot(number.per)
                units = range(category.start + FIRST_VALUE, category.stop)[:MAX_UNITS]
                measures += [measure._replace(unit_slot=unit_slot, unit=unit) for unit in units]
        return measures

    @property
    def minus_sign(self) -> Token | None:
        """The token that marks an event's first amount as negative, if the log has an amount."""
        for number in self.numbers:
            sign = number.bins - 1
            if self.parts[sign].field == self.parts[number.bins].field:  # only an amount has two parts
                return Token(self.slot(sign), self.parts[sign].start + FIRST_VALUE)
        return None

    def slot(self, part: int) -> int:
        """The first slot of a part."""
        return sum(each.slots for each in self.parts[:part])

    def slots(self, parts: Iterable[int]) -> list[int]:
        """All slots of these parts."""
        return [self.slot(part) + slot for part in parts for slot in range(self.parts[part].slots)]


def _is_small(part: Part) -> bool:
    return part.slots == 1 and part.size <= MAX_SOFTMAX
