"""A finished run or backtest, as `compare` reads it: its predictions, and what they were made from."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, Self

import polars as pl
import yaml
from etils import epath

from jaxdomain import storage, versions
from jaxdomain.config.mistakes import section_of
from jaxdomain.config.model import MAY_DIFFER
from jaxdomain.config.questions import QuestionList, question_folder, run_of
from jaxdomain.config.run import RunConfig
from jaxdomain.config.stages import SIDE_EFFECTS
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import listing
from jaxdomain.provenance import as_stored
from jaxdomain.record import Record
from jaxdomain.storage.runs import METRICS, PREDICTIONS, PREPARED

_STAGES = ("pretrain", "finetune")
_NO_SETTINGS = {*SIDE_EFFECTS, "output", "seed", "distributed", "cluster"}
_KNOWN_TO_A_BACKTEST = ("data.events", "data.train", "backbone", "own objectives")


@dataclasses.dataclass(frozen=True)
class FinishedRun:
    """The folder of a run with labels, or of a backtest."""

    name: str
    metrics: dict[str, Any]
    predictions: pl.DataFrame
    """Those of the split that its verdict is on, without the column `split`."""
    recorded: dict[str, str]
    """Its config and the facts of its data, by dotted keys. Keys that cannot change a score are left out."""
    seeds: tuple[int | None, ...]
    """That of each stage."""

    @classmethod
    def read(cls, path: storage.PathLike) -> Self:
        folder = storage.as_path(path)
        if listed := QuestionList.read(folder):
            raise InputError(
                f"{path} has the questions {listing(listed.names)}. Name the folder of one, such as "
                f"{question_folder(folder, listed.names[0])}."
            )
        for name in (PREDICTIONS, METRICS):
            if not (folder / name).exists():
                raise InputError(f"{path} has no {name}. Name the output of a finished run that had labels.")
        metrics = json.loads((folder / METRICS).read_bytes())
        predictions = pl.read_parquet((folder / PREDICTIONS).read_bytes())
        if "split" in predictions:
            predictions = predictions.filter(split=metrics["split"]).drop("split")

        keys: dict[str, Any] = {}
        files = run_of(folder) / "resolved.pretrain.yaml", folder / "resolved.finetune.yaml"  # the first may be older
        for file in (file for file in files if file.exists()):
            keys |= _in_todays_keys(yaml.safe_load(file.read_bytes()), RunConfig)
        keys["backbone"] = metrics["facts"]["Model"].get("Backbone")
        keys["own objectives"] = metrics["facts"]["Model"].get("Own objectives")
        keys["data"] = {
            "events": metrics["facts"]["Data"]["Events"],
            "train": metrics["splits"].get("train", {}).get("examples"),
            "fingerprint": metrics.get("inputs") or _prepared_fingerprints(folder),
        }
        seeds = tuple(keys.get(stage, {}).get("seed") for stage in _STAGES)
        return cls(str(path), metrics, predictions, dict(_flattened(keys)), seeds)

    @property
    def settings(self) -> dict[str, str]:
        """What it recorded of the keys that it decides."""
        return {key: value for key, value in self.recorded.items() if self.decides(key)}

    def decides(self, key: str) -> bool:
        """Whether this key had a part in the run. It has none if the model that the run took decided the matter."""
        if "train" not in self.metrics["splits"]:
            return key in _KNOWN_TO_A_BACKTEST
        section, _, name = key.partition(".")
        is_pretrained_elsewhere = "finetune.pretrained" in self.recorded
        if section == "pretrain" or (section == "tokenizer" and name != "min_users"):  # the features use that too
            return not is_pretrained_elsewhere
        if section == "model" and name not in MAY_DIFFER:
            return not is_pretrained_elsewhere and "init_from" not in self.recorded
        return True

    def is_other_seed_of(self, other: Self) -> bool:
        """Whether the two are known to differ in their seeds and in nothing else, their data included."""
        knows_data = "data.fingerprint.log" in self.recorded
        return knows_data and self.settings == other.settings and self.seeds != other.seeds


def _in_todays_keys(stored: Mapping[str, Any], record: type[Record]) -> dict[str, Any]:
    """A recorded config with the keys that this release has, so that runs of two releases differ only where they do."""
    keys = versions.upgrade_keys(record, stored)
    for key, field in record.model_fields.items():
        section = section_of(field.annotation)
        if section is not None and isinstance(keys.get(key), Mapping):
            keys[key] = _in_todays_keys(keys[key], section)
    return as_stored(keys)


def _prepared_fingerprints(folder: epath.Path) -> dict[str, str] | None:
    """The fingerprints of the data that the run has prepared, for a metrics.json that does not hold them."""
    logs = storage.starting_with(folder / PREPARED, "events-")
    examples = storage.starting_with(folder / PREPARED, "examples-")
    if len(logs) != 1 or len(examples) != 1:
        return None
    return {
        "log": storage.read_manifest(logs[0], "folder of events")["facts"]["log"]["digest"],
        "examples": storage.read_manifest(examples[0], "folder of examples")["facts"]["fingerprint"],
    }


def _flattened(keys: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    is_run_or_stage = not path or ".".join(path) in _STAGES  # deeper down, a name may be that of a user's field
    for name, value in keys.items():
        if value in (None, []) or (is_run_or_stage and name in _NO_SETTINGS):
            continue
        if isinstance(value, list) and isinstance(value[0], Mapping):  # joins, each of which has many keys
            value = {str(number): each for number, each in enumerate(value, 1)}
        if isinstance(value, Mapping):
            yield from _flattened(value, (*path, name))
        else:
            yield ".".join((*path, name)), json.dumps(value, ensure_ascii=False).strip('"')
