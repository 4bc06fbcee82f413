"""The check of a scoring job's input: broken input is refused, and a population that has shifted is reported."""

import dataclasses
import math
import shlex
from collections.abc import Collection, Iterator
from typing import Any, Self

import numpy as np
import polars as pl

from jaxdomain.drift import monitoring
from jaxdomain.drift.comparison import compare
from jaxdomain.drift.faults.fault import TIME_ZONE, Fault
from jaxdomain.drift.faults.features import feature_faults
from jaxdomain.drift.faults.fields import field_faults
from jaxdomain.drift.faults.freshness import LogEnd, stale_faults
from jaxdomain.drift.faults.rows import row_faults, skipping_faults
from jaxdomain.drift.profile import Inputs, Profile
from jaxdomain.errors import InputError
from jaxdomain.labels import Examples
from jaxdomain.labels.partitioning import alone
from jaxdomain.saved import SavedModel
from jaxdomain.tables import EventLog
from jaxdomain.tables.events import without_strays

MAX_WATCHED = 100_000
_MAX_EVENTS = 4_000_000  # of the watched users
_MAX_SHOWN = 10

Report = dict[str, Any]


class RefusedInputError(InputError):
    """The input was read, but not scored.

    Attributes:
        drift: The drift report, with the figures behind the refusal.
    """

    def __init__(self, message: str, drift: Report | None = None) -> None:
        super().__init__(message)
        self.drift = drift


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inspection:
    """What was found in the input of a scoring job, before the model has run."""

    saved: SavedModel
    watched: np.ndarray
    """The examples that were checked."""
    inputs: Inputs
    faults: list[Fault]
    accepted: Collection[str]
    """The names of the changes that the user knows to be real."""
    log_end: np.datetime64

    @classmethod
    def of(
        cls, saved: SavedModel, log: EventLog, examples: Examples, accept: Collection[str] = (), everyone: bool = False
    ) -> Self:
        """Checks the input, and raises a `RefusedInputError` for any fault whose name is not in `accept`.

        With `everyone`, the examples are all that the log has, and only those of active users are checked.
        """
        profile = profile_of(saved)
        watched = _watch(profile, log, examples, everyone)
        own_log, own = _in_one_shard(log, examples.take(watched))
        sound = without_strays(log)
        inputs = monitoring.observe(own_log, own, saved.tokenizer, own.features)
        inputs = dataclasses.replace(inputs, log_start=sound.start)

        faults = list(_zone_faults(saved, log))
        if profile is not None:
            end = LogEnd.of(log, int(examples.limits.max()))
            (shard,) = own_log.shards()
            faults += stale_faults(profile, end)
            faults += row_faults(profile, inputs)
            if any(table.skip_unreadable for table in (saved.config.parsing, *saved.config.parsing.tables.values())):
                faults += skipping_faults(profile, log)
            faults += field_faults(profile, saved.tokenizer, monitoring.recent_events(shard, own), end.latest)
            faults += feature_faults(profile, own.features, own.groups)

        accepted = [accept] if isinstance(accept, str) else list(accept)
        log_end = np.datetime64(sound.end, "us")
        inspection = cls(saved=saved, watched=watched, inputs=inputs, faults=faults, accepted=accepted, log_end=log_end)
        if refused := [fault for fault in faults if fault.name not in accepted]:
            raise RefusedInputError(_refusal(refused), inspection.report())
        return inspection

    def report(self, features: pl.DataFrame | None = None, scores: np.ndarray | None = None) -> Report:
        """The drift report, with the raw features and the scores of the watched examples if the model gave any."""
        faults = [fault._asdict() | {"accepted": fault.name in self.accepted} for fault in self.faults]
        if (profile := profile_of(self.saved)) is None:
            return {"warnings": [], "faults": faults}
        inputs = self.inputs
        if features is not None:
            inputs = dataclasses.replace(inputs, features=features, scores=scores)
        task = self.saved.config.target
        classes = [str(label) for label in task.classes] if task else []
        drift = compare(profile, inputs, log_end=self.log_end, classes=classes, accepted=self.accepted)
        return drift | {"faults": faults}


def profile_of(saved: SavedModel) -> Profile | None:
    """A model has none if it was exported from a checkpoint, before fine-tuning ended."""
    return Profile.model_validate(saved.statistics["profile"]) if "profile" in saved.statistics else None


def needs_cutoffs(saved: SavedModel) -> bool:
    """Whether the model was fine-tuned on examples that have a time, and not on whole histories."""
    return bool(saved.statistics.get("profile", {}).get("recency"))


def _watch(profile: Profile | None, log: EventLog, examples: Examples, everyone: bool) -> np.ndarray:
    """The examples to check: those of random users if they are many."""
    watched = np.arange(len(examples))
    if everyone and profile is not None and len(active := monitoring.active_users(log, examples, profile)):
        watched = active
    watched = examples.sample(watched, MAX_WATCHED)
    num_events = np.append(log.counts, 0)[np.unique(examples.users[watched])].sum()
    return examples.sample(watched, math.ceil(len(watched) * _MAX_EVENTS / max(num_events, _MAX_EVENTS)))


def _in_one_shard(log: EventLog, examples: Examples) -> tuple[EventLog, Examples]:
    """A log in memory that has the events of these examples, and the examples as they are in it."""
    if len(log.partitions) == 1:
        return log, examples
    own_log, own, _ = alone(log, examples)
    return own_log, own


def _zone_faults(saved: SavedModel, log: EventLog) -> Iterator[Fault]:
    """Times that are counted from 1970 are in UTC, and so fit a model of either kind."""
    if log.clock == "naive" and saved.config.zoned:
        yield Fault(
            TIME_ZONE,
            "The log's times have no time zone, unlike those of training, so its hours and days may be shifted. Name "
            "their zone, as in --time-zone Europe/London.",
        )
    elif log.clock == "zoned" and not saved.config.zoned:
        yield Fault(
            TIME_ZONE,
            "The log's times have a time zone, unlike those of training, so they are converted to UTC. That shifts its "
            "hours and days, unless the times of training were in UTC too. Export them as for training.",
        )


def _refusal(faults: list[Fault]) -> str:
    lines = [f"- {fault.text}" for fault in faults[:_MAX_SHOWN]]
    if len(faults) > _MAX_SHOWN:
        lines.append(f"- And {len(faults) - _MAX_SHOWN} more.")
    names = list(dict.fromkeys(fault.name for fault in faults))
    flags = " ".join(f"--accept={shlex.quote(name)}" for name in names)
    remedy = f"If the change is real and the model should score it as it is, give {flags} (in Python, accept={names})."
    return "\n".join(["The input looks broken, so nothing was scored.", *lines, remedy])
