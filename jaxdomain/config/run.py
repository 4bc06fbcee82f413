"""A run's whole config."""

from collections.abc import Mapping
from typing import Any, Self

import pydantic

from jaxdomain import storage
from jaxdomain.config import yaml_file
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.mistakes import explain
from jaxdomain.config.model import ModelConfig
from jaxdomain.config.partitions import ClusterConfig, PartitionsConfig
from jaxdomain.config.questions import UNNAMED, check_names
from jaxdomain.config.stages import FinetuneConfig, PretrainConfig
from jaxdomain.config.tables import EventsConfig
from jaxdomain.config.tokenizer import TokenizerConfig
from jaxdomain.config.training import DistributedConfig
from jaxdomain.errors import InputError
from jaxdomain.record import Record


class RunConfig(Record):
    """Everything that `jaxdomain run` needs. Paths are relative to the working directory."""

    output: str
    """The run's folder, local or gs://."""
    init_from: str | None = None
    """An earlier run's folder, whose models this run continues on its own data."""
    events: EventsConfig
    labels: LabelsConfig | None = None
    questions: dict[str, LabelsConfig] = pydantic.Field(default_factory=dict)
    """In place of `labels`: several by their names, which share one pre-training."""
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    pretrain: PretrainConfig = PretrainConfig()
    finetune: FinetuneConfig = FinetuneConfig()
    distributed: DistributedConfig = DistributedConfig()
    partitions: PartitionsConfig = PartitionsConfig()
    cluster: ClusterConfig = ClusterConfig()

    @classmethod
    def read(cls, path: storage.PathLike, overrides: Mapping[str, Any] | None = None) -> Self:
        """Reads a YAML file. `overrides` is nested like the file, and wins over it."""
        keys = yaml_file.merge(yaml_file.read_keys(path), overrides or {})
        try:
            return cls.model_validate(keys)
        except pydantic.ValidationError as error:
            raise InputError(explain(error, cls, str(path))) from None

    @property
    def asked(self) -> dict[str, LabelsConfig]:
        """What the run is to answer, by name. `labels` is one question, whose name is `UNNAMED`."""
        return self.questions if self.labels is None else {UNNAMED: self.labels}

    @property
    def sections(self) -> dict[str, Any]:
        """The parts of the config whose defaults the run's own folder keeps. Each question's folder keeps its own."""
        return {name: section for name, section in self if name != "questions"}

    @pydantic.field_validator("questions")
    @classmethod
    def _plain_names(cls, questions: dict[str, LabelsConfig]) -> dict[str, LabelsConfig]:
        check_names(questions)
        return questions

    @pydantic.model_validator(mode="after")
    def _one_output(self) -> Self:
        if self.labels is not None and self.questions:
            raise ValueError(
                "give either `labels` or `questions`, not both; move `labels` under `questions`, by a name"
            )
        if self.init_from and storage.as_path(self.init_from) == storage.as_path(self.output):
            raise ValueError("the run of init_from stays as it is; choose another output")
        if self.init_from and self.finetune.pretrained:
            raise ValueError("give either init_from or finetune.pretrained, not both")
        if self.pretrain.output_dir or self.finetune.output_dir:
            raise ValueError("in a run, `output` says where everything goes; remove output_dir")
        return self
