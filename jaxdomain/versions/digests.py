"""The digests that versions 1 and 2 stored as fingerprints, computed from the parts of today's.

They were taken of records that left out each key that came after the record's first release, while that key had the
value that stands for the time before it.
"""

from collections.abc import Mapping
from typing import Any

import pydantic
import pydantic_core

from jaxdomain.provenance import Digested, Fingerprint
from jaxdomain.storage import digest
from jaxdomain.storage.runs import MODEL, PRETRAINED
from jaxdomain.versions.defaults import FIRST_DEFAULTS
from jaxdomain.versions.keys import upgrade_keys

_FIRST_FITTED_KEYS = {"kind", "per", "knots", "scores"}
"""The optional keys that a field, an encoder and a scale had from the start."""


def of_result(result: str, parts: Fingerprint) -> list[str]:
    """Each digest that a result which is made from these parts may have been stored with."""
    if result in (PRETRAINED, MODEL):
        model = _as_hashed(parts["model"].record)
        del model["attention"]
        return [digest([parts["tokens"].value, model | parts["own"], parts["settings"].value, parts["start"]])]
    if result == "events":
        return [digest([_as_hashed(parts["events"]), parts["fields"], parts["partitions.events"]])]
    if parts["holdout"] is not None:  # examples were then always read alone
        return []
    return [_of_examples(parts, purge) for purge in ({"purge": True}, {})]


def of_part(part: pydantic.BaseModel | Digested) -> str | None:
    """The digest of the tokenizer's config or, if that is `Digested`, of the text of a fitted tokenizer."""
    if isinstance(part, pydantic.BaseModel):
        return digest(_as_hashed(part))
    if isinstance(part.value, pydantic.BaseModel):
        return digest(pydantic_core.to_json(_as_hashed(part.value), inf_nan_mode="null").decode())
    return None


def _of_examples(parts: Fingerprint, purge: Mapping[str, bool]) -> str:
    labels = _as_hashed(parts["labels"]) | purge
    if labels["use_features"] == "all":
        labels["use_features"] = None
    earlier = _as_hashed(parts["earlier features"].value)
    features = [labels, parts["summaries"], parts["min_users"], parts["newest"], earlier]
    return digest([parts["log"], features, _as_hashed(parts["partitions"])])


def _as_hashed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_hashed(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [_as_hashed(each) for each in value]
    if not isinstance(value, pydantic.BaseModel):
        return value
    record = type(value)
    first_keys = FIRST_DEFAULTS.get(record.__name__, _FIRST_FITTED_KEYS)
    optional = {key: field for key, field in record.model_fields.items() if not field.is_required()}
    old_values = {key: field.get_default(call_default_factory=True) for key, field in optional.items()}
    old_values |= upgrade_keys(record, {})
    left_out = {key for key in optional if key not in first_keys and getattr(value, key) == old_values[key]}
    return {key: _as_hashed(getattr(value, key)) for key in record.model_fields if key not in left_out}
