"""A flag for each config key. Only the flags that are given come back, so the file's other keys stay as they are."""

import os
import re
import types
import typing
from collections.abc import Iterator
from typing import Annotated, Any, TypedDict

import tyro

from jaxdomain.config.mistakes import section_of
from jaxdomain.record import Record


def flags_of(record: type[Record]) -> Any:
    """A type that tyro parses into a nested dict of the keys given. Keys that hold mappings are for the file alone."""
    keys = {}
    for name, field in record.model_fields.items():
        if section := section_of(field.annotation):
            keys[name] = flags_of(section)
        elif typing.get_origin(field.annotation) is not dict and name not in ("output_dir", "join"):
            hint = "" if field.is_required() or field.default is None else f"(default: {field.default})"
            option = tyro.conf.arg(help=field.description, help_behavior_hint=hint)
            keys[name] = Annotated[_plain(field.annotation), option]
    return TypedDict(record.__name__, keys, total=False)  # type: ignore[operator]


def as_switches(command: Any, flags: list[str]) -> list[str]:
    """Respells a boolean's `--a.b True` and `--a.b=false` as tyro takes them: `--a.b` and `--a.no-b`."""
    booleans, left, result = set(_booleans(command)), list(flags), []
    while left:
        name, equals, value = (flag := left.pop(0)).partition("=")
        value = (value if equals or not left else left[0]).lower()
        if name.replace("_", "-") in booleans and value in ("true", "false"):
            cut = max(name.rfind(".") + 1, len("--"))
            flag = name[:cut] + "no-" * (value == "false") + name[cut:]
            left = left if equals else left[1:]
        result.append(flag)
    return result


def spread_tables(flags: list[str]) -> list[str]:
    """Gives each table in `--events a=F b=F` the flag. One that took any number of values would swallow the model."""
    result = list[str]()
    for flag in flags:
        is_table = result[-2:-1] == ["--events"] and re.match(r"\w[\w-]*=", flag) and not os.path.exists(flag)
        result += ["--events", flag] if is_table else [flag]
    return result


def _booleans(owner: Any, prefix: str = "--") -> Iterator[str]:
    for name, hint in typing.get_type_hints(owner).items():
        if hint is bool:
            yield prefix + name.replace("_", "-")
        elif typing.is_typeddict(hint):  # a command's `keys` and `parsing` add nothing to the names in them
            yield from _booleans(hint, prefix if name in ("keys", "parsing") else f"{prefix}{name}.")


def _plain(annotation: Any) -> Any:
    """Without pydantic's constraints, which the config checks afterwards, or None, which a flag left out stands for."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (Annotated, typing.Union, types.UnionType):
        return _plain(arguments[0])
    return tuple[_plain(arguments[0]), ...] if origin is tuple else annotation  # type: ignore[misc]
