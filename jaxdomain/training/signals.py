"""SIGTERM and Ctrl-C as a request to save and stop, which all hosts follow at the same step."""

import collections
import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxdomain.training import hosts
from jaxdomain.training.devices import place_batch
from jaxdomain.training.meters import LAG


class StopRequest:
    """Whether a signal has asked the run to stop. All hosts call `poll` and `settle` together."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._signal = 0
        self._votes: collections.deque[jax.Array] = collections.deque()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Notes signals while the block runs. A second Ctrl-C stops at once."""
        main = threading.current_thread() is threading.main_thread()  # only there can Python set a handler
        numbers = [signal.SIGINT, signal.SIGTERM] if main else []
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def poll(self) -> int:
        """The signal that any host has had, or 0. Call it once a step: votes are read late, so it does not stall."""
        if jax.process_count() == 1:
            return self._signal
        votes = np.full(len(self._mesh.local_devices), self._signal, np.int32)
        self._votes.append(jnp.max(place_batch(votes, self._mesh)))
        return int(self._votes.popleft()) if len(self._votes) > LAG else 0

    def settle(self) -> int:
        """The same, up to this moment."""
        return hosts.greatest(self._signal)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
