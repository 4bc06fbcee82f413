"""How hosts wait for each other and fail together: on JAX's coordination service, never on the devices.

A host that waits in a device collective hears no signal, and never learns that the one it waits for has failed.
"""

import contextlib
import itertools
import json
import logging
import os
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import jax

from jaxdomain.errors import InputError, Interrupted, RunError

logger = logging.getLogger(__name__)

GRACE_SECONDS = 15.0
"""How long all hosts get to leave a block after one has failed in it."""
_POLL_SECONDS = 0.25

_numbers = itertools.count()
_current: "Meeting | None" = None


@contextlib.contextmanager
def meet() -> Iterator["Meeting"]:
    """A block that several hosts enter together. If one fails, all raise, or else all processes end. Blocks nest."""
    global _current
    if _current is not None:
        yield _current
        return
    if not jax.distributed.is_initialized():
        raise InputError(
            f"This is one of {jax.process_count()} hosts, which have not been joined. Set distributed.enabled: true. "
            "In Python, call jaxdomain.training.hosts.initialize before anything else uses JAX."
        )
    _current = meeting = Meeting(f"jaxdomain/{next(_numbers)}")
    try:
        yield meeting
        meeting.gather(None)
    except BaseException as error:
        meeting.fail(error)
        raise
    finally:
        _current = None
        meeting.close()


class Meeting:
    """One outermost block's keys in the service's store, and a thread that watches them for a failure."""

    def __init__(self, name: str) -> None:
        # JAX has no public way to the service's client, and Orbax takes this one too. Only several hosts depend on it.
        from jax._src.distributed import global_state

        self._client: Any = global_state.client
        self._name = name
        self._round = 0
        self._me = jax.process_index()
        self._size = jax.process_count()
        self._failure: str | None = None
        self._over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def gather(self, value: Any) -> list[Any]:
        """Each host's value, through JSON. It waits as long as it takes, unless a host fails."""
        self._round += 1
        texts = self._exchange(str(self._round), json.dumps(value), gives_up=True)
        self._client.key_value_delete(f"{self._name}/{self._round - 1}/{self._me}")  # all have read it by now
        return [json.loads(texts[host]) for host in range(self._size)]

    def fail(self, error: BaseException) -> None:
        """Tells the others, and returns when they have failed too."""
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # another host was first, and its error is the cause
            self._client.key_value_set(f"{self._name}/failure/0", _describe(error))
        self._exchange("left", "yes", gives_up=False)

    def close(self) -> None:
        self._over.set()
        self._watcher.join()

    def _exchange(self, topic: str, text: str, gives_up: bool) -> dict[int, str]:
        """Posts this host's text, and polls for all: Python would hear no signal during the service's own waits."""
        self._client.key_value_set(f"{self._name}/{topic}/{self._me}", text)
        pause = 0.001
        while len(texts := self._read(topic)) < self._size:
            if gives_up and self._failure is not None:
                raise RunError(self._failure)
            pause = min(2 * pause, _POLL_SECONDS)
            time.sleep(pause)
        return texts

    def _read(self, topic: str) -> dict[int, str]:
        entries = self._client.key_value_dir_get(f"{self._name}/{topic}")
        return {int(key.rpartition("/")[2]): text for key, text in entries}

    def _watch(self) -> None:
        while self._failure is None:
            if self._over.wait(_POLL_SECONDS):
                return
            self._failure = self._read("failure").get(0)
        # The first host goes last: the service is in its process, and JAX aborts a host that loses it.
        grace = GRACE_SECONDS + 2 if self._me == 0 else GRACE_SECONDS
        if not self._over.wait(grace):
            logger.error("%s\nAll hosts end. Run again to resume.", self._failure)
            self._client.key_value_delete(f"{self._name}/left/{self._me}")  # or one that our end frees would go on
            os._exit(1)  # the main thread may be in a collective that will never finish


def _describe(error: BaseException) -> str:
    """This host's error, as the others should show it."""
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return f"Host {jax.process_index()} was stopped by a signal."
    text = str(error) if isinstance(error, InputError | RunError) else "".join(traceback.format_exception(error))
    return f"Host {jax.process_index()} failed: {text}"
