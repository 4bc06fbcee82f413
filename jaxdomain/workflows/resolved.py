"""resolved.STAGE.yaml: the config with every default filled in, as a stage ran it."""

import json

import yaml

from jaxdomain import storage
from jaxdomain.config.training import TrainConfig
from jaxdomain.training.hosts import on_first_host
from jaxdomain.workflows.spec import RunSpec


def record_config(spec: RunSpec, stage: str, settings: TrainConfig) -> None:
    """Writes the file into the spec's output. Every host must call it."""

    def write() -> None:
        keys = json.loads(spec.config.replace(**{stage: settings.replace(output_dir=None)}).model_dump_json())
        keys.pop("finetune" if stage == "pretrain" else "pretrain")
        if stage == "pretrain":
            weights, kind = keys[stage]["objectives"], spec.transformer(1).kind
            keys[stage]["objectives"] = {name: weights[name] for name in weights if kind.can_learn(name)}
        if "warmup_steps" not in settings.model_fields_set:  # once written, it would not shrink for a short run
            del keys[stage]["warmup_steps"]
        with storage.write_file(storage.as_path(spec.config.output) / f"resolved.{stage}.yaml") as file:
            file.write_text(yaml.safe_dump(keys, sort_keys=False, allow_unicode=True), encoding="utf-8")

    on_first_host(write)
