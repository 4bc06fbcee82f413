"""What a run goes by for good: its config in full as it started, and the recipe's numbers."""

import json
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import pydantic
from etils import epath

from jaxdomain import storage, versions
from jaxdomain.config.mistakes import explain
from jaxdomain.config.recipe import DEFAULT_RECIPE, Recipe
from jaxdomain.errors import DamagedError, InputError
from jaxdomain.record import Record
from jaxdomain.storage.runs import CHECKPOINTS, SETTINGS, TOKENS

Config = TypeVar("Config", bound=Record)
Sections = Mapping[str, Any]
"""The parts of a config by their names, such as `tokenizer` and `pretrain`."""


class Settings(Record):
    """The content of a run's settings.json. `Settings()` stands for a new run, which takes this release's defaults."""

    config: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Every key of every section, with the value that the run started with."""
    given: dict[str, Any] = pydantic.Field(default_factory=dict)
    """The part of `config` that the user set. The rest were the defaults of the run's release."""
    recipe: Recipe = DEFAULT_RECIPE

    @classmethod
    def read(cls, folder: epath.Path, sections: Sections) -> Self:
        """The settings of the run in this folder, or of a new run if the folder holds no work yet."""
        if not _holds_work(folder):
            return cls()
        file = folder / SETTINGS
        if not file.exists():
            return cls.from_json(json.dumps(versions.settings_of_older_run(folder, sections)))
        try:
            keys = json.loads(file.read_bytes())
            storage.check_version(file, keys.pop("format_version"))
            return cls.from_json(json.dumps(keys))
        except (
            json.JSONDecodeError,
            UnicodeDecodeError,
            AttributeError,
            KeyError,
            TypeError,
            pydantic.ValidationError,
        ):
            raise DamagedError(f"{file} is damaged. Restore it from a copy, or choose another output.") from None

    @classmethod
    def keep(cls, folder: epath.Path, sections: Sections) -> Self:
        """Reads the folder's settings, and stores in full each section that the run has not had before."""
        settings = cls.read(folder, sections)
        records = {name: each for name, each in sections.items() if isinstance(each, Record)}
        new = {name: record for name, record in records.items() if name not in settings.config}
        if not new:
            return settings
        in_full = {name: record.model_dump(mode="json") for name, record in new.items()}
        given = {name: record.model_dump(mode="json", exclude_unset=True) for name, record in new.items()}
        settings = settings.replace(config=settings.config | in_full, given=settings.given | given)
        keys = {"format_version": storage.FORMAT_VERSION} | settings.model_dump(mode="json")
        with storage.write_file(folder / SETTINGS) as file:
            file.write_text(json.dumps(keys, indent=1), encoding="utf-8")
        return settings

    def resolve(self, config: Config, section: str | None = None) -> Config:
        """Gives each key that `config` leaves unset the default that the run started with. It still counts as unset.

        `config` is the `section` of that name, or else a record that holds the sections.
        """
        stored = self.config if section is None else self.config.get(section)
        given = self.given if section is None else self.given.get(section)
        try:
            return _resolve(config, stored, given)
        except pydantic.ValidationError as error:
            mistakes = explain(error, type(config), "With the defaults that the run started with")
            raise InputError(f"{mistakes}\nChoose another output to take this release's.") from None


def _holds_work(folder: epath.Path) -> bool:
    return (folder / TOKENS).exists() or (folder / CHECKPOINTS).exists()


def _resolve(value: Any, stored: Any, given: Any) -> Any:
    """Walks down to each record in `value`, and down what the run stored and was given in the same places."""
    if isinstance(value, Record) and isinstance(stored, dict):
        stored = versions.upgrade_keys(type(value), stored)
        given = given or {}
        unset = type(value).model_fields.keys() - value.model_fields_set
        defaults = {key: stored[key] for key in unset if key in stored and key not in given}
        sections = {key: _resolve(each, stored.get(key), given.get(key)) for key, each in value if _has_records(each)}
        return value.fill(**defaults | sections)
    if isinstance(value, dict) and isinstance(stored, dict):
        return {key: _resolve(each, stored.get(key), (given or {}).get(key)) for key, each in value.items()}
    if isinstance(value, tuple) and isinstance(stored, list):
        by_place = _resolve(dict(enumerate(value)), dict(enumerate(stored)), dict(enumerate(given or [])))
        return tuple(by_place.values())
    return value


def _has_records(value: Any) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
    return any(isinstance(each, Record) for each in members)
