"""Restates a stored fingerprint as this release would have written it, so that it can be compared with today's."""

import json
from collections.abc import Mapping
from typing import Any

import pydantic
from etils import epath

from jaxdomain.provenance import Digested, Fingerprint, Without, as_stored
from jaxdomain.versions import checkpoints, digests
from jaxdomain.versions.keys import STORED


def upgrade_fingerprint(result: str, stored: Mapping[str, Any] | str, now: Fingerprint) -> dict[str, Any]:
    """The stored fingerprint of a run's result, in the form of the one that it would have `now`.

    Args:
        result: `events` or `examples` of the prepared data, `tokens`, `pretrained` or `model`.
        stored: Before version 3 this may be one digest, which can only be found to stand for `now` or not to.
        now: Shows which kind of record each stored part is.
    """
    if isinstance(stored, str):
        return as_stored(now) if stored in digests.of_result(result, now) else {}
    return _restated(stored, now)


def upgrade_progress(
    checkpoint: epath.Path, stored: Mapping[str, Any], fresh: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The content of a checkpoint's progress.json, in the form of the `fresh` progress of a run that starts today."""
    if fresh is None:  # nothing will be compared
        return {"length": None, **stored}
    if "length" not in stored:
        stored = checkpoints.upgrade_older(checkpoint, stored, fresh)
    return {**stored, "fingerprint": _restated(stored["fingerprint"], fresh["fingerprint"])}


def _restated(stored: Any, now: Any) -> Any:
    """Walks down both to each record, which may have gained or lost keys since it was stored."""
    if isinstance(now, Mapping) and isinstance(stored, Mapping | None):
        parts = dict(stored or {})
        return parts | {name: _restated(parts.get(name), part) for name, part in now.items()}
    if isinstance(now, pydantic.BaseModel | Digested) and isinstance(stored, str):
        return as_stored(now) if stored == digests.of_part(now) else stored
    if isinstance(now, pydantic.BaseModel):
        return _reread(stored, Without(now, set()))
    if isinstance(now, Without):
        return _reread(stored, now)
    return stored


def _reread(stored: Any, like: Without) -> Any:
    try:
        record = type(like.record).model_validate_json(json.dumps(stored or {}), context=STORED)
    except pydantic.ValidationError:  # it was no such record, and so it differs
        return stored
    return as_stored(Without(record, like.keys))
