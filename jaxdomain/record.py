"""The base of every config and of all else that is stored as JSON."""

from collections.abc import Mapping
from typing import Any, Self

import pydantic

from jaxdomain import versions


class Record(pydantic.BaseModel):
    """Plain, frozen data that refuses unknown keys, and remembers which of its keys were set."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,  # YAML reads a column named 2024 as a number
        protected_namespaces=(),
        defer_build=True,
    )

    def replace(self, **changes: Any) -> Self:
        """Returns a validated copy with some keys changed."""
        return self.model_construct(self.model_fields_set | changes.keys(), **self._validated(changes))

    def with_defaults(self, **defaults: Any) -> Self:
        """Returns a copy in which the keys that were never set are set to these values."""
        return self.replace(**{key: value for key, value in defaults.items() if key not in self.model_fields_set})

    def fill(self, **values: Any) -> Self:
        """Returns a copy with these values, in which the keys that were never set still count as unset."""
        return self.model_construct(self.model_fields_set, **self._validated(values))

    def to_json(self, indent: int | None = None) -> str:
        """Returns the text to store. It has every key, so a later change of a default cannot change its meaning."""
        return self.model_dump_json(indent=indent)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Reads what this release or an earlier one stored."""
        return cls.model_validate_json(text, context=versions.STORED)

    def _validated(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        keys = {key: getattr(self, key) for key in type(self).model_fields}  # `dict(self)` has cached properties too
        return vars(type(self)(**keys | dict(changes)))

    @pydantic.model_validator(mode="before")
    @classmethod
    def _upgrade_stored_keys(cls, keys: Any, info: pydantic.ValidationInfo) -> Any:
        is_stored = info.context == versions.STORED and isinstance(keys, dict)
        return versions.upgrade_keys(cls, keys) if is_stored else keys
