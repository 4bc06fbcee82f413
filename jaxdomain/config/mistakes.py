"""Puts pydantic's complaints about a config into words that name the key and the remedy."""

import difflib
import typing
from collections.abc import Sequence
from typing import Any

import pydantic
from pydantic_core import ErrorDetails

from jaxdomain import versions
from jaxdomain.record import Record

_MOST_LISTED = 10
_WORDING = {
    "greater_than": "must be over {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be under {lt}",
    "less_than_equal": "must be at most {le}",
    "too_long": "has {actual_length} entries, over the limit of {max_length}; remove some",
    "too_short": "needs at least {min_length} entries",
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], "must be a whole number"),
    **dict.fromkeys(["float_type", "float_parsing"], "must be a number"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "must be true or false"),
    **dict.fromkeys(["model_type", "dict_type"], "must hold keys, each with its value"),
    "tuple_type": "must be a list, such as [a, b]",
}


def explain(error: pydantic.ValidationError, root: type[Record], source: str) -> str:
    """Returns a line for each mistake in a config of the class `root`, which came from `source`."""
    lines = []
    for mistake in error.errors()[:_MOST_LISTED]:
        key = ".".join(map(str, mistake["loc"]))
        place = f"{source}: {key}" if key else source
        lines.append(f"{place}: {_describe(mistake, root)}")
    return "\n".join(lines)


def section_of(annotation: Any) -> type[Record] | None:
    """Returns the config class of a key that holds further keys. A list or a mapping of sections gives None."""
    is_union = typing.get_origin(annotation) not in (None, dict, tuple)
    return _first_record(typing.get_args(annotation) if is_union else [annotation])


def _describe(mistake: ErrorDetails, root: type[Record]) -> str:
    kind = mistake["type"]
    if kind == "missing":
        return "this key is missing; add it"
    if kind == "extra_forbidden":
        *path, key = mistake["loc"]
        return _describe_unknown(str(key), _section_at(path, root))
    if kind in _WORDING:
        message = _WORDING[kind].format(**mistake.get("ctx", {}))
    else:
        message = mistake["msg"].removeprefix("Value error, ")
        message = message.replace("Input should be a valid", "must be a").replace("Input should", "must")
    if isinstance(mistake["input"], dict | list):
        return message
    return f"{message} (it is {str(mistake['input'])[:80]!r})"


def _describe_unknown(key: str, section: type[Record]) -> str:
    if key not in versions.upgrade_keys(section, {key: None}):
        return "this key is no longer needed; remove it"
    known = list(section.model_fields)
    close = difflib.get_close_matches(key, known, n=1)
    return f"unknown key. Did you mean {close[0]}?" if close else f"unknown key. Use: {', '.join(known)}"


def _section_at(path: Sequence[str | int], root: type[Record]) -> type[Record]:
    """The config class at a path such as events.tables.sales.join.0."""
    if not path or path[0] not in root.model_fields:
        return root
    annotation = root.model_fields[str(path[0])].annotation
    if section := section_of(annotation):
        return _section_at(path[1:], section)
    member = _first_record(typing.get_args(annotation))  # the next step of the path is its name or its number
    return root if member is None else _section_at(path[2:], member)


def _first_record(types: Sequence[Any]) -> type[Record] | None:
    return next((each for each in types if isinstance(each, type) and issubclass(each, Record)), None)
