"""What the columns of an event log mean."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import pydantic

FieldType = Literal["amount", "number", "category", "text"]

MAX_FIELDS = 256


class Record(pydantic.BaseModel):
    """Plain, frozen data that refuses unknown keys: the base of every config and of what is stored as JSON."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,  # YAML reads a column named 2024 as a number
        protected_namespaces=(),
        defer_build=True,
    )

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some keys changed."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | changes)

    def with_defaults(self, **defaults: Any) -> Self:
        """A copy in which the keys that were never set take these values."""
        return self.replace(**{name: value for name, value in defaults.items() if name not in self.model_fields_set})


class Field(Record):
    """One column of the log. The type's name alone, such as `"amount"`, is the short form."""

    type: FieldType
    """`amount` (sign and magnitude), `number`, `category` or `text`."""
    per: str | None = None
    """For a `number`: the category field that decides its unit and scale."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @property
    def is_numeric(self) -> bool:
        return self.type in ("amount", "number")


class Schema(Record):
    """The user column, the time column and the fields of an event log.

    >>> schema = Schema(user="card", time="date", fields={"amount": "amount", "merchant": "text"})
    >>> schema.fields["merchant"].type
    'text'
    """

    user: str
    """The column that says whose event it is."""
    time: str
    """The column that says when it happened."""
    fields: dict[str, Field] = pydantic.Field(min_length=1, max_length=MAX_FIELDS)
    """The columns to learn from, each with its type."""

    if TYPE_CHECKING:

        def __init__(self, *, user: str, time: str, fields: Mapping[str, Field | str | Mapping[str, str]]) -> None: ...

    @pydantic.model_validator(mode="after")
    def _check_roles(self) -> Self:
        if self.user == self.time:
            raise ValueError(f"'{self.user}' cannot be both the user and the time column")
        for name, field in self.fields.items():
            if name in (self.user, self.time):
                raise ValueError(f"'{name}' is the user or time column; remove it from the fields")
            if field.per is None:
                continue
            if field.type != "number":
                raise ValueError(f"only a number takes `per`, and '{name}' is of type {field.type}")
            if field.per not in self.fields or self.fields[field.per].type != "category":
                raise ValueError(f"'{name}' is per '{field.per}'; add '{field.per}: category' to the fields")
        return self
