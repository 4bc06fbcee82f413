"""What the columns of an event log mean."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import pydantic

from jaxdomain.record import Record

FieldType = Literal["amount", "number", "category", "text", "vector"]

MAX_FIELDS = 256
TABLE = "table"
"""In a log of several tables, the field that says which an event is from."""


class Field(Record):
    """One column of the log. The type's name alone, such as `"amount"`, is the short form."""

    type: FieldType
    """`amount` (sign and magnitude), `number`, `category`, `text` or `vector` (a list of numbers)."""
    per: str | None = None
    """For a `number`: the category field that decides its unit and scale."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @property
    def is_numeric(self) -> bool:
        return self.type in ("amount", "number")


def main_amount(fields: Mapping[str, Field]) -> str | None:
    """The first amount field, whose volume is tallied and forecast."""
    return next((name for name, field in fields.items() if field.type == "amount"), None)


def vector_fields(fields: Mapping[str, Field]) -> list[str]:
    return [name for name, field in fields.items() if field.type == "vector"]


class Schema(Record):
    """The user column, the time column and the fields of an event log.

    >>> schema = Schema(user="card", time="date", fields={"amount": "amount", "merchant": "text"})
    >>> schema.fields["merchant"].type
    'text'
    """

    user: str
    """The column that says whose event it is."""
    time: str
    """The column that says when it happened; several, as in `Year+Month+Day`; or `row-order`."""
    fields: dict[str, Field]
    """The columns to learn from, each with its type."""

    if TYPE_CHECKING:

        def __init__(self, *, user: str, time: str, fields: Mapping[str, Field | str | Mapping[str, str]]) -> None: ...

    @property
    def main_amount(self) -> str | None:
        return main_amount(self.fields)

    @pydantic.model_validator(mode="after")
    def _check_roles(self) -> Self:
        if not self.fields:
            raise ValueError("there are no fields; name at least one column to learn from")
        if len(self.fields) > MAX_FIELDS:
            raise ValueError(f"there are {len(self.fields):,} fields, over the limit of {MAX_FIELDS}; remove some")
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
