"""The errors that jaxdomain raises on purpose. The command line prints them without a traceback."""


class InputError(ValueError):
    """A mistake that the user can mend. The message names the file, column or key, and the remedy."""


class DamagedError(InputError):
    """Something that was stored is incomplete, or no longer matches its checksum."""


class ChangedError(InputError):
    """What is stored belongs to other data or settings, so a run cannot go on from it."""

    @property
    def changes(self) -> str:
        """What the message says has changed, without the way out."""
        return str(self).partition("has changed: ")[2].partition(". Undo")[0]


class RunError(RuntimeError):
    """A run cannot go on, as when a save fails or the loss is no longer finite. What was saved before is intact."""


class Interrupted(SystemExit):
    """A signal stopped the run after a checkpoint was saved. `code` is the shell's status, 128 plus the signal."""
