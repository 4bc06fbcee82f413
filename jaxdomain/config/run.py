"""A run's whole config, and how it is read from a YAML file and flags."""

import difflib
import typing
from collections.abc import Mapping
from typing import Any, Self

import pydantic
import yaml

from jaxdomain import storage
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.model import ModelConfig
from jaxdomain.config.partitions import ClusterConfig, PartitionsConfig
from jaxdomain.config.stages import FinetuneConfig, PretrainConfig
from jaxdomain.config.tables import EventsConfig, Join, TableConfig
from jaxdomain.config.tokenizer import TokenizerConfig
from jaxdomain.config.training import DistributedConfig
from jaxdomain.errors import InputError
from jaxdomain.record import Record

MAX_CONFIG_BYTES = 1_000_000

_NESTED: dict[str, type[Record]] = {"tables": TableConfig, "join": Join}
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


class RunConfig(Record):
    """Everything that `jaxdomain run` needs. Paths are relative to the working directory."""

    output: str
    """The run's folder, local or gs://."""
    init_from: str | None = None
    """An earlier run's folder, whose models this run continues on its own data."""
    events: EventsConfig
    labels: LabelsConfig | None = None
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    pretrain: PretrainConfig = PretrainConfig()
    finetune: FinetuneConfig = FinetuneConfig()
    distributed: DistributedConfig = DistributedConfig()
    partitions: PartitionsConfig = PartitionsConfig()
    cluster: ClusterConfig = ClusterConfig()

    @classmethod
    def read(cls, path: storage.PathLike, overrides: Mapping[str, Any] | None = None) -> Self:
        """From a YAML file. `overrides` is nested like the file, and wins over it."""
        file = storage.as_path(path)
        if not file.exists() or file.is_dir():
            raise InputError(f"There is no config file at {path}. `jaxdomain init` writes one.")
        if file.stat().length > MAX_CONFIG_BYTES:
            raise InputError(
                f"{path} is over the limit of {MAX_CONFIG_BYTES:,} bytes for a config. Is it the right file?"
            )
        try:
            keys = yaml.load(file.read_bytes(), _Loader)
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a valid YAML config: {error}") from None
        if not isinstance(keys, dict):
            raise InputError(f"{path} should hold keys such as `output` and `events`. `jaxdomain init` writes them.")
        sections = {key: value for key, value in keys.items() if value is not None}  # an empty section is no section
        try:
            return cls.model_validate(_merge(sections, overrides or {}))
        except pydantic.ValidationError as error:
            raise InputError(explain(error, cls, f"{path}")) from None

    @pydantic.model_validator(mode="after")
    def _one_output(self) -> Self:
        if self.init_from and storage.as_path(self.init_from) == storage.as_path(self.output):
            raise ValueError("the run of init_from stays as it is; choose another output")
        if self.init_from and self.finetune.pretrained:
            raise ValueError("give either init_from or finetune.pretrained, not both")
        if self.pretrain.output_dir or self.finetune.output_dir:
            raise ValueError("in a run, `output` says where everything goes; remove output_dir")
        return self


def section_of(annotation: Any) -> type[Record] | None:
    """The config class of a key that holds further keys."""
    options = (annotation,) if typing.get_origin(annotation) in (None, dict, tuple) else typing.get_args(annotation)
    return next((each for each in options if isinstance(each, type) and issubclass(each, Record)), None)


def explain(error: pydantic.ValidationError, root: type[Record], source: str) -> str:
    """A line for each mistake, with its key and its remedy."""
    lines = []
    for mistake in error.errors()[:10]:
        key = ".".join(map(str, mistake["loc"]))
        message = mistake["msg"].removeprefix("Value error, ")
        if mistake["type"] in _WORDING:
            message = _WORDING[mistake["type"]].format(**mistake.get("ctx", {}))
        message = message.replace("Input should be a valid", "must be a").replace("Input should", "must")
        if mistake["type"] == "extra_forbidden":
            section: type[Record] | None = root
            for name in mistake["loc"][:-1]:
                field = section.model_fields.get(str(name)) if section else None
                section = _NESTED.get(str(name), section_of(field.annotation)) if field else section
            known = list(section.model_fields) if section else ["type", "per"]
            close = difflib.get_close_matches(str(mistake["loc"][-1]), known, n=1)
            message = f"unknown key. Did you mean {close[0]}?" if close else f"unknown key. Use: {', '.join(known)}"
        elif mistake["type"] == "missing":
            message = "this key is missing; add it"
        elif not isinstance(mistake["input"], dict | list):
            message += f" (it is {str(mistake['input'])[:80]!r})"
        lines.append(f"{source}: {key}: {message}" if key else f"{source}: {message}")
    return "\n".join(lines)


class _Loader(yaml.SafeLoader):
    """Keeps keys as they were typed (a column may be named `No` or `007`), and refuses one that is there twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key '{key.value}' is repeated", problem_mark=key.start_mark
                    )
                seen.add(key.value)
                key.tag = self.DEFAULT_SCALAR_TAG
                if key.value in _TEXT_KEYS and isinstance(value, yaml.ScalarNode) and not value.tag.endswith("null"):
                    value.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


_TEXT_KEYS = {"output", "user", "time", "id", "per", "constant_user", "sheet"}
_TEXT_KEYS |= {"cutoff", "label", "column", "split", "weight", "field", "positive", "key", "name", "table", "init_from"}


def _merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(base.get(key, {}), Mapping):
            if value := _merge(base.get(key, {}), value):
                merged[key] = value
        elif value != {}:
            merged[key] = value
    return merged
