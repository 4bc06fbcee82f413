"""A question that fails costs the others nothing: its error is kept, and raised when they have finished."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Iterator

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.questions import UNNAMED
from jaxdomain.errors import InputError, RunError

logger = logging.getLogger(__name__)

_KEY_OF_LABELS = re.compile(rf"(?<![\w/.-])labels(?=\.({'|'.join(LabelsConfig.model_fields)})\b)")


@dataclasses.dataclass
class Failures:
    """The questions of a run that have failed so far."""

    reasons: dict[str, str]
    """By their names."""
    kind: type[Exception] = InputError
    """What to raise in the end: an `InputError` as long as the user can mend them all."""

    @contextlib.contextmanager
    def catching(self, name: str) -> Iterator[None]:
        """A block of work on one question. The error of `labels` passes, since nothing else is left to do."""
        try:
            yield
        except (InputError, RunError) as error:
            if name == UNNAMED:
                raise
            if isinstance(error, RunError):
                self.kind = RunError
            self.reasons[name] = _KEY_OF_LABELS.sub(lambda _: f"questions.{name}", str(error))
            logger.warning("The question '%s' has failed, and the others go on. %s", name, self.reasons[name])

    def check(self, total: int) -> None:
        """Raises an error with all the reasons, if any of the run's `total` questions has failed."""
        if not self.reasons:
            return
        count = len(self.reasons)
        others = "" if count == total else " The others are not affected, and index.html says how far each has come."
        lines = [f"{count} of {total} questions failed.{others}"]
        lines += [f"{name}: {reason}" for name, reason in self.reasons.items()]
        raise self.kind("\n".join(lines))
