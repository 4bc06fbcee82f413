"""What a result is made from, in a form that can be stored beside the result and compared later."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from jaxdomain import storage

Fingerprint = Mapping[str, Any]
"""Each thing that a result is made from, under a name that can be shown to the user.

A part is a record, a `Without`, a `Digested` value, a further fingerprint, or anything else that JSON can hold.
"""


@dataclasses.dataclass(frozen=True)
class Without:
    """A part that is a record, but for some keys that have no bearing on the result."""

    record: pydantic.BaseModel
    keys: set[str]


@dataclasses.dataclass(frozen=True)
class Digested:
    """A part of which only a digest is stored, because it is large or may hold a path.

    A record's digest leaves out the keys that are at their defaults, so it is the same after the record gains a key.
    """

    value: Any

    def digest(self) -> str:
        if isinstance(self.value, pydantic.BaseModel):
            return storage.digest(self.value.model_dump(mode="json", exclude_defaults=True))
        return storage.digest(self.value)


def as_stored(part: Any) -> Any:
    """A fingerprint, or a part of one, as it is after a trip through JSON."""
    return json.loads(json.dumps(part, default=_as_plain))


def differences(stored: Mapping[str, Any], now: Fingerprint) -> list[str]:
    """Describes each value that has changed, as in `model.dropout (was 0.1, now 0.2)`."""
    before = dict(_leaves(stored))
    after = dict(_leaves(as_stored(now)))
    changed = [name for name in after | before if before.get(name) != after.get(name)]
    return [f"{name} (was {before.get(name)}, now {after.get(name)})" for name in changed]


def _as_plain(part: Any) -> Any:
    if isinstance(part, Digested):
        return part.digest()
    if isinstance(part, Without):
        return part.record.model_dump(mode="json", exclude=part.keys)
    if isinstance(part, pydantic.BaseModel):
        return part.model_dump(mode="json")
    raise TypeError(f"A fingerprint cannot hold a {type(part).__name__}.")


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
