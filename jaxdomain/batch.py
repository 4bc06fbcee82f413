"""The pytrees that pass from data to models. They hold NumPy or JAX arrays, with or without the leading batch axis.

Shapes are spelled with these letters, here and in the models:

    B  rows                         S  slots of an event (1 in the flat layout)
    T  positions in a row           E  examples, or anchors, in a row
    N  entries in a row: its events, and a BOS before each history. Without visits, N is T.

Zero means padding throughout, so a row of zeros weighs nothing.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

PAD, BOS, EOS, SEP = range(4)
MISSING, UNSEEN, FIRST_VALUE = range(3)
"""A field's ids, counted from the start of its part."""

LossFn = Callable[[Any, Callable[..., Any], Any, Any], tuple[Any, Any, Mapping[str, Any]]]
"""`loss_fn(params, apply_fn, batch, key) -> (loss_sum, weight, aux)`, as `train_step` takes it."""


class Tokens(NamedTuple):
    """Rows of packed histories, as a plain language model reads them."""

    input_ids: Any  # int [B, T, S]
    segment_ids: Any  # int [B, T]: which history a position belongs to, from 1
    positions: Any  # int [B, T]: restarts at each segment


class Events(NamedTuple):
    """Rows of packed histories with their values and times. N entries fill a row's T positions, alone or in visits.

    `values` is one array, because the model takes it in one product. The properties name its parts.
    """

    input_ids: Any  # int [B, N, S]
    segment_ids: Any  # int [B, T]
    positions: Any  # int [B, T]
    values: Any  # float [B, N, V]: `log_gaps`, `numbers` and `log_volumes`
    places: Any  # int [B, N]: the position of each entry
    elapsed: Any  # float [B, T]: from the segment's first event to the position's last, in units of `Anchoring.span`

    @property
    def log_gaps(self) -> Any:
        """float [B, N]: the time since the event before, on a logarithmic scale."""
        return self.values[..., 0]

    @property
    def numbers(self) -> Any:
        """float [B, N, V - 2]: the normal score of each numeric field, and then the numbers of any vector fields."""
        return self.values[..., 1:-1]

    @property
    def log_volumes(self) -> Any:
        """float [B, N]: log(1 + volume), where the volume is the first amount's magnitude in medians, or else 1."""
        return self.values[..., -1]

    @property
    def is_entry(self) -> Any:
        """bool [B, N]: true at events and at BOS, and false in the padding."""
        return self.input_ids[..., 0] != PAD

    @property
    def is_event(self) -> Any:
        """bool [B, N]: true at events, and false at BOS and in the padding."""
        return self.input_ids[..., 0] > BOS


class Anchors(NamedTuple):
    """Points in time at which a model is asked something. A plain model's anchors are just positions, int [B, E]."""

    newest: Any  # int [B, E]: the last of the row's entries that each anchor sees
    idle: Any  # float [B, E]: the time since that entry, in units of `Anchoring.span`
    calendar: Any  # float [B, E, C]: the anchor's place in the year, the week and the day, as sines and cosines


class Features(NamedTuple):
    """Encoded tabular features."""

    numeric: Any  # float [..., F], scaled; NaN where missing
    categorical: Any  # int [..., C]

    def take(self, indices: Any) -> "Features":
        return Features(self.numeric[indices], self.categorical[indices])


class PretrainBatch(NamedTuple):
    """Rows for a plain language model, and what follows each of their positions."""

    tokens: Tokens
    targets: Any  # int [B, T, S]


class FinetuneBatch(NamedTuple):
    """Rows, and the examples that are read out of them."""

    tokens: Tokens | Events
    readout: Any  # each example's anchor: `Anchors` beside `Events`, and positions beside `Tokens`
    features: Features  # [B, E, ...]
    labels: Any  # [B, E]: a class number or a standardised value
    weights: Any  # float [B, E]


class Part(NamedTuple):
    """A range of the vocabulary, `start` to `stop`, that fills some slots of a position. An amount has two parts."""

    field: str
    start: int
    stop: int
    slots: int

    @property
    def size(self) -> int:
        """How many ids the part has."""
        return self.stop - self.start
