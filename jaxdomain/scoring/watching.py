"""The drift check of a scoring job."""

import logging
import math
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.drift import Profile, compare, monitoring
from jaxdomain.ingest.names import quote
from jaxdomain.ingest.times import show
from jaxdomain.labels import NO_CUTOFF, Examples
from jaxdomain.labels.partitioning import alone
from jaxdomain.saved import SavedModel
from jaxdomain.tables import EventLog
from jaxdomain.tables.events import without_strays
from jaxdomain.tables.ids import twins
from jaxdomain.tokenizer.encoders import Calendar

logger = logging.getLogger(__name__)

MAX_WATCHED = 100_000
_MAX_EVENTS = 4_000_000  # of the watched users


def watch(saved: SavedModel, log: EventLog, examples: Examples, everyone: bool) -> np.ndarray:
    """The examples to check: those of random users if they are many, and of `everyone` only the active users."""
    watched = np.arange(len(examples))
    if everyone and (profile := _profile(saved)) is not None:
        active = monitoring.active_users(log, examples, profile)
        if 0 < len(active) < len(examples):
            logger.info(
                "%s of %s users have no event as recent as those of 95%% of the examples in training. Trust their rows "
                "less; they are left out of the drift check.",
                *(f"{count:,}" for count in (len(examples) - len(active), len(examples))),
            )
            watched = active
    watched = examples.sample(watched, MAX_WATCHED)
    num_events = np.append(log.counts, 0)[np.unique(examples.users[watched])].sum()
    return examples.sample(watched, math.ceil(len(watched) * _MAX_EVENTS / max(num_events, _MAX_EVENTS)))


def check_drift(
    saved: SavedModel,
    log: EventLog,
    examples: Examples,
    features: pl.DataFrame | None,
    scores: np.ndarray | None,
    quiet: bool = False,
) -> dict[str, Any]:
    """The drift report. Its warnings are logged too, unless it is `quiet`."""
    if (profile := _profile(saved)) is None:
        return {"warnings": []}
    config, sound = saved.config, without_strays(log)
    own = alone(log, examples)[:2] if len(log.partitions) > 1 else (log, examples)
    drift = compare(
        profile,
        monitoring.observe(*own, saved.tokenizer, features, scores),
        log_end=np.datetime64(sound.end, "us"),
        classes=[str(label) for label in config.target.classes] if config.target else (),
    )
    midnight = drift["rows"]["dates_only"]  # of which an older profile says nothing
    had_hours = midnight["training"] is None and Calendar(part="hour") in saved.tokenizer.encoders
    if had_hours and midnight["scoring"] == 1 and log.num_events >= 20:
        drift["warnings"].append(
            "All events have one time of day, unlike in training. Times may have been cut to dates."
        )
    if sound.end != log.end or sound.start != log.start:
        drift["warnings"].append(
            f"The log runs from {show(sound.start)} to {show(sound.end)} but for stray times, such as "
            f"{show(log.end if log.end != sound.end else log.start)}. Mend or remove those rows."
        )
    if log.parsing.id_spelling is None and len(ids := twins(log.users)["id"]):
        drift["warnings"].append(
            f"Some users may go by two ids, such as {quote(ids[0])} and {quote(ids[1])}, and be scored on a part of "
            "their history. Give --id-spelling loose if they are one, or exact if they are two."
        )
    if log.zoned != config.zoned:
        drift["warnings"].append(
            f"The log's times have {'a' if log.zoned else 'no'} time zone, unlike those of training, so hours and "
            "days may be shifted. Export them as for training."
        )
    if scores is not None and profile.recency and examples.cutoffs[0] == NO_CUTOFF:
        drift["warnings"].append(
            "The model was trained with cutoffs, but there are none here, so each user is scored as of their last "
            f"event. Give --cutoff, or examples with the column '{config.labels.cutoff}'."
        )
    for warning in () if quiet else drift["warnings"]:
        logger.warning(warning)
    return drift


def needs_cutoffs(saved: SavedModel) -> bool:
    """Whether it was fine-tuned on users at cutoffs."""
    return saved.config.labels.column is None and bool(saved.statistics.get("profile", {}).get("recency"))


def _profile(saved: SavedModel) -> Profile | None:
    """A model has none if it was exported from a checkpoint, before fine-tuning ended."""
    return Profile.model_validate(saved.statistics["profile"]) if "profile" in saved.statistics else None
