"""`Timelines` for one example, in which a call into NumPy would take longer than the work that it does."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from jaxdomain.features.timelines import Timelines, changes

_NAN = np.float64("nan")
_ONE = np.float64(1)  # a product with it is the quickest way to a float64
_ZERO = np.int64(0)


class OneTimeline(Timelines):
    """The events that one example sees. Where `Timelines` has an array over examples, this has a NumPy scalar.

    It only looks values up and adds them, in the same order. So each summary is written once for both, and has the
    same value to the last bit.
    """

    starts: Any = _ZERO
    ends: Any
    count: Any
    now: Any

    def __init__(self, times: np.ndarray, now: np.float64) -> None:
        self.times = times
        self.now = now
        self.ends = self.count = _ZERO + len(times)  # NumPy's integers may be divided by zero

    @cached_property
    def is_first(self) -> np.ndarray:
        return np.arange(len(self.times)) == 0

    def only(self, events: np.ndarray) -> "OneTimeline":
        return self if len(events) == len(self.times) else OneTimeline(self.times[events], self.now)

    def novelties(self, codes: np.ndarray) -> "OneTimeline":
        highest = np.maximum.accumulate(codes)  # a new value gets the next code
        return self.only(highest.searchsorted(np.arange(self.last_code(highest) + 1)))

    def with_code(self, codes: np.ndarray, wanted: Any, stops: Any) -> tuple["OneTimeline", np.ndarray]:
        (events,) = (codes[: stops if wanted >= 0 else 0] == wanted).nonzero()
        return self.only(events), events

    def opens(self, values: np.ndarray) -> np.ndarray:
        return changes(values)

    def run(self, opens: np.ndarray) -> Any:
        return opens[::-1].argmax() + 1 if len(opens) else _NAN

    def choose(self, condition: Any, values: Any, otherwise: Any = _NAN) -> Any:
        return values if condition else otherwise

    def since(self, ago: float) -> Any:
        return self.times.searchsorted(self.now - ago)

    def since_each(self, agos: np.ndarray) -> np.ndarray:
        return self.times.searchsorted(self.now - agos)

    def at(self, values: np.ndarray, events: Any) -> Any:
        return _ONE * values[int(events)] if 0 <= events < len(values) else _NAN

    def last(self, values: np.ndarray, back: int = 1) -> Any:
        return _ONE * values[-back] if back <= len(values) else _NAN

    def last_code(self, codes: np.ndarray) -> Any:
        return codes[-1] if len(codes) else np.int64(-1)

    def from_first(self, values: np.ndarray) -> np.ndarray:
        return values - values[0] if len(values) else values

    def reduce(self, operation: np.ufunc, values: np.ndarray) -> Any:
        return operation.accumulate(values, dtype=np.float64)[-1] if len(values) else _NAN

    def sums(self, values: np.ndarray) -> Callable[[Any], Any]:
        running = np.zeros(len(values) + 1)
        np.add.accumulate(values, dtype=np.float64, out=running[1:])
        return running.__getitem__
