"""What a run's folder holds, and whether it is current.

Each stage's result is sealed with a fingerprint of what it was made from, the results before it included. A result
that is stale or damaged is moved aside, with all that was made from it.
"""

import dataclasses
import json
import logging
from typing import Any

from etils import epath

from jaxdomain import storage, versions
from jaxdomain.errors import DamagedError
from jaxdomain.provenance import Fingerprint, as_stored, differences
from jaxdomain.saved import KIND, SavedModel
from jaxdomain.storage.runs import (
    EMBEDDINGS,
    METRICS,
    MODEL,
    PREDICTIONS,
    PREPARED,
    PRETRAINED,
    QUESTIONS,
    REPORT,
    TOKENS,
)

logger = logging.getLogger(__name__)

_ORDER = (TOKENS, PRETRAINED, MODEL, PREDICTIONS, REPORT, METRICS)


@dataclasses.dataclass(frozen=True)
class StageResults:
    """The results in a run's folder. Only the host that holds the folder's lock may use this."""

    folder: epath.Path

    def facts(self, name: str, kind: str = KIND) -> dict[str, Any]:
        """Returns what a sealed result says of itself, or nothing if it is missing. A damaged one is moved aside."""
        if not (self.folder / name).exists():
            return {}
        try:
            return storage.verify(self.folder / name, kind)["facts"]
        except DamagedError as error:
            moved = storage.move_aside(self.folder / name, "damaged")
            logger.warning("%s It was moved to %s.", error, moved.name)
            return {}

    def current(self, name: str, fingerprint: Fingerprint) -> str | None:
        """Returns the digest of this saved model's content, if it was made from what the fingerprint lists."""
        facts = self.facts(name)
        if "fingerprint" not in facts or changed_parts(name, facts["fingerprint"], fingerprint):
            return None
        return facts["content"]

    def publish(self, name: str, saved: SavedModel, fingerprint: Fingerprint) -> None:
        """Saves a model. If the same one is there already, what was made from it stays current."""
        content = saved.digest()
        if self.facts(name).get("content") == content:
            storage.add_facts(self.folder / name, KIND, fingerprint=as_stored(fingerprint))
        else:
            self.retire(name)
            saved.save(self.folder / name, fingerprint=as_stored(fingerprint))

    def metrics(self, fingerprint: str, *others: str) -> dict[str, Any] | None:
        """Returns the content of metrics.json, if that is current and the report and the `others` are there too."""
        if not all((self.folder / name).exists() for name in (*others, REPORT, METRICS)):
            return None
        try:
            metrics = json.loads((self.folder / METRICS).read_bytes())
        except ValueError:
            return None
        return metrics if isinstance(metrics, dict) and metrics.get("fingerprint") == fingerprint else None

    def retire(self, first: str) -> None:
        """Moves this result and the later ones aside, the last first, so that none outlives what it was made from."""
        if first in (TOKENS, PRETRAINED):
            for folder in self.question_folders():
                StageResults(folder).retire(MODEL)
            for embeddings in storage.starting_with(self.folder / PREPARED, EMBEDDINGS):
                embeddings.rmtree()
        for name in reversed(_ORDER[_ORDER.index(first) :]):
            if (self.folder / name).exists():
                moved = storage.move_aside(self.folder / name)
                logger.info("%s is out of date, and was moved to %s.", self.folder / name, moved.name)

    def remove_drafts(self) -> None:
        """Deletes what a killed process left half written."""
        for folder in (self.folder, *self.question_folders()):
            storage.remove_drafts(folder)

    def question_folders(self) -> list[epath.Path]:
        """Those of all questions that the run has ever had."""
        return [path for path in storage.starting_with(self.folder / QUESTIONS, "") if path.is_dir()]


def changed_parts(result: str, stored: Any, now: Fingerprint) -> list[str]:
    """Names each part in which a result's stored fingerprint differs from the one that it would have now."""
    before = versions.upgrade_fingerprint(result, stored, now)
    return [name for name, part in now.items() if differences({name: before.get(name)}, {name: part})]
