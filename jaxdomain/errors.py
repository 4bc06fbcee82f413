"""The errors that jaxdomain raises on purpose. The command line prints them without a traceback."""

import numbers
from typing import Any


class InputError(ValueError):
    """A mistake that the user can mend. The message names the file, column or key, and the remedy."""


class DamagedError(InputError):
    """Something that was stored is incomplete, or no longer matches its checksum."""


class ChangedError(InputError):
    """What is stored belongs to other data or settings, so a run cannot go on from it.

    Attributes:
        changes: What has changed, without the way out that the message adds.
    """

    def __init__(self, message: str, changes: str = "") -> None:
        super().__init__(message)
        self.changes = changes


class RunError(RuntimeError):
    """A run cannot go on, as when a save fails or the loss is no longer finite. What was saved before is intact."""


class Interrupted(SystemExit):
    """A signal stopped the run after a checkpoint was saved. `code` is the shell's status, 128 plus the signal."""


def check_count(name: str, value: Any) -> int:
    """The value of the argument `name`, which must be a whole number of at least 1."""
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise InputError(f"{name} is {value!r}. Give a whole number of at least 1.")
    return int(value)
