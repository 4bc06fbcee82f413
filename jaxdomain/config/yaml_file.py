"""Reads a config's keys from a YAML file, and lays flags over them."""

from collections.abc import Mapping
from typing import Any

import yaml

from jaxdomain import storage
from jaxdomain.errors import InputError

MAX_CONFIG_BYTES = 1_000_000

_TEXT_KEYS = {
    *("output", "init_from"),
    *("user", "time", "id", "per", "constant_user", "sheet", "key", "name", "table"),
    *("cutoff", "label", "column", "split", "weight", "field", "positive"),
    *("where", "segments"),
}
"""The keys whose values are names, which YAML must not take for numbers, dates or booleans."""


def read_keys(path: storage.PathLike) -> dict[str, Any]:
    """Returns the file's sections by their names. An empty section is left out."""
    file = storage.as_path(path)
    if not file.exists() or file.is_dir():
        raise InputError(f"There is no config file at {path}. `jaxdomain init` writes one.")
    if file.stat().length > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_CONFIG_BYTES:,} bytes for a config. Is it the right file?")
    try:
        keys = yaml.load(file.read_bytes(), _LiteralLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a valid YAML config: {error}") from None
    if not isinstance(keys, dict):
        raise InputError(f"{path} should hold keys such as `output` and `events`. `jaxdomain init` writes them.")
    return {key: value for key, value in keys.items() if value is not None}


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` with the overrides in place at every depth. An empty override changes nothing."""
    merged = dict(base)
    for key, override in overrides.items():
        is_section = isinstance(override, Mapping) and isinstance(base.get(key, {}), Mapping)
        value = merge(base.get(key, {}), override) if is_section else override
        if value != {}:
            merged[key] = value
    return merged


class _LiteralLoader(yaml.SafeLoader):
    """Keeps keys as they were typed (a column may be named `No` or `007`), and refuses one that is there twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                continue
            if key.value in names:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is repeated", problem_mark=key.start_mark)
            names.add(key.value)
            key.tag = self.DEFAULT_SCALAR_TAG
            if key.value in _TEXT_KEYS and (key.value == "where" or not isinstance(value, yaml.MappingNode)):
                self._keep_as_text(value)
        return super().construct_mapping(node, deep)

    def _keep_as_text(self, node: yaml.Node) -> None:
        if isinstance(node, yaml.ScalarNode):
            node.tag = node.tag if node.tag.endswith("null") else self.DEFAULT_SCALAR_TAG
            return
        for child in node.value:
            self._keep_as_text(child[1] if isinstance(node, yaml.MappingNode) else child)
