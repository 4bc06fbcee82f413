"""What a run's folder holds, and whether it is current.

Each stage's result is sealed with a fingerprint of what it was made from, the results before it included. A result
that is stale or damaged is moved aside, with all that was made from it.
"""

import dataclasses
import json
import logging
from typing import Any

from etils import epath

from jaxdomain import storage
from jaxdomain.errors import DamagedError
from jaxdomain.saved import KIND, SavedModel
from jaxdomain.storage.runs import METRICS, MODEL, PREDICTIONS, PRETRAINED, REPORT, TOKENS

logger = logging.getLogger(__name__)

_ORDER = (TOKENS, PRETRAINED, MODEL, PREDICTIONS, REPORT, METRICS)


@dataclasses.dataclass(frozen=True)
class Results:
    """A run's folder. Only the host that holds its lock may call these."""

    folder: epath.Path

    def facts(self, name: str, kind: str = KIND) -> dict[str, Any]:
        """What a sealed result says of itself. Nothing if there is none, or if it is damaged."""
        if not (self.folder / name).exists():
            return {}
        try:
            return storage.verify(self.folder / name, kind)["facts"]
        except DamagedError as error:
            logger.warning("%s It was moved to %s.", error, storage.move_aside(self.folder / name, "damaged").name)
            return {}

    def current(self, name: str, fingerprint: str) -> str | None:
        """The digest of this saved model's content, if it was made from what the fingerprint stands for."""
        facts = self.facts(name)
        return facts["content"] if facts.get("fingerprint") == fingerprint else None

    def publish(self, name: str, saved: SavedModel, fingerprint: str) -> None:
        """Saves a model. If the same one is there already, what was made from it stays current."""
        if self.facts(name).get("content") == (content := saved.digest()):
            storage.seal(self.folder / name, KIND, content=content, fingerprint=fingerprint)
        else:
            self.retire(name)
            saved.save(self.folder / name, fingerprint=fingerprint)

    def metrics(self, fingerprint: str, *others: str) -> dict[str, Any] | None:
        """The content of metrics.json, if the evaluation is current, and its report and these other files are there."""
        if not all((self.folder / name).exists() for name in (*others, REPORT, METRICS)):
            return None
        try:
            metrics = json.loads((self.folder / METRICS).read_bytes())
        except ValueError:
            return None
        return metrics if isinstance(metrics, dict) and metrics.get("fingerprint") == fingerprint else None

    def retire(self, first: str) -> None:
        """Moves this result and the later ones aside, the last first, so that none outlives what it was made from."""
        for name in reversed(_ORDER[_ORDER.index(first) :]):
            if (self.folder / name).exists():
                logger.info(
                    "%s is out of date, and was moved to %s.", name, storage.move_aside(self.folder / name).name
                )
