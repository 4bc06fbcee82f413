"""Keeps the devices fed: Grain's threads read batches ahead, and worker processes make them where threads can't scale.

The processes are not those of Grain's `mp_prefetch`. Those import the user's script again, which then needs a guard,
and need more shared memory than a container has by default. These talk over pipes, and end when the pipes close.
"""

import contextlib
import dataclasses
import os
import pickle
import queue
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import IO, Any, Self

import cloudpickle
import grain
import joblib
from jaxtyping import PyTree

from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import InputError, RunError
from jaxdomain.training.batches import Batches

WORKERS_PER_CHIP = 2
_SPARE_CORES = 2  # for the loop itself, and for the runtime's transfers


@dataclasses.dataclass(frozen=True)
class Workers:
    """Who makes batches ahead of the step. With a count of 0, the loop makes each when it needs it."""

    count: int = 0
    are_processes: bool = False

    @classmethod
    def choose(cls, config: TrainConfig, local_devices: Sequence[Any], portable_rows: bool) -> Self:
        """Follows the config or, by default, gives accelerators some processes. A CPU needs its cores for the step."""
        if config.dataloader_num_workers is not None:
            return cls(config.dataloader_num_workers, portable_rows)
        if not portable_rows or local_devices[0].platform == "cpu":
            return cls()
        free_cores = max(joblib.cpu_count() - _SPARE_CORES, 0)
        return cls(min(WORKERS_PER_CHIP * len(local_devices), free_cores), are_processes=True)


def read_ahead(batches: Batches, steps: range, workers: Workers) -> Generator[PyTree, None, None]:
    """Yields the batches of these steps, in order. They are the same for any workers. Close it to end the workers."""
    count = min(workers.count, len(steps))
    with contextlib.ExitStack() as stack:
        make = (
            stack.enter_context(_in_processes(batches, count))
            if count and workers.are_processes
            else batches.__getitem__
        )
        numbers = grain.MapDataset.range(steps.start, steps.stop)
        options = grain.ReadOptions(num_threads=count, prefetch_buffer_size=2 * count)
        yield from stack.enter_context(contextlib.closing(iter(numbers.map(make).to_iter_dataset(options))))


@contextlib.contextmanager
def _in_processes(batches: Batches, count: int) -> Iterator[Callable[[int], PyTree]]:
    """Gives a function, for `count` threads to call, that has an idle process make a batch."""
    try:
        pickled = cloudpickle.dumps(batches)
    except (pickle.PicklingError, TypeError) as error:
        message = f"The rows cannot be sent to worker processes ({error}). Set dataloader_num_workers: 0."
        raise InputError(message) from None
    idle = queue.SimpleQueue[_Process]()

    def make(number: int) -> PyTree:
        process = idle.get()
        try:
            return process.make(number)
        finally:
            idle.put(process)

    with contextlib.ExitStack() as stack:
        for _ in range(count):
            idle.put(stack.enter_context(contextlib.closing(_Process(pickled))))
        yield make


class _Process:
    """The loop's end of one worker process."""

    def __init__(self, pickled_batches: bytes) -> None:
        self._unsent = pickled_batches
        variables = {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        self._process: Any = subprocess.Popen(
            # Without -P, a file of the working folder, such as a user's select.py, would hide the module of its name.
            [sys.executable, "-P", "-c", f"import {__name__} as feeding; feeding.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables,
            start_new_session=True,  # so that Ctrl-C reaches only the loop, which still needs a batch or two
        )

    def make(self, number: int) -> PyTree:
        try:
            self._process.stdin.write(self._unsent)  # the first request waits for the process to start, in its thread
            self._unsent = b""
            _send(number, self._process.stdin)
            answer = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise RunError(
                f"A worker process ended with the status {self._process.wait()}, perhaps for lack of memory. "
                "Set a lower dataloader_num_workers, and run again to resume."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                pipe.close()


def serve() -> None:
    """Runs in a worker process: reads the batches, and then answers each number with its batch or its error."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process, and the loop must save first
    requests = sys.stdin.buffer
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what the rows print must not get among the answers
    with contextlib.suppress(EOFError, BrokenPipeError):  # the loop is gone
        batches = pickle.load(requests)
        while True:
            number = pickle.load(requests)
            try:
                answer = batches[number]
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                answer = error
            _send(answer, answers)


def _send(message: Any, pipe: IO[bytes]) -> None:
    cloudpickle.dump(message, pipe, protocol=pickle.HIGHEST_PROTOCOL)
    pipe.flush()
