"""The names of a run's questions, and the list of them that its folder keeps."""

import json
import unicodedata
from collections.abc import Iterable
from typing import Self

import pydantic
from etils import epath

from jaxdomain import storage
from jaxdomain.errors import DamagedError
from jaxdomain.record import Record
from jaxdomain.storage.runs import MODEL, QUESTION_LIST, QUESTIONS

UNNAMED = ""
"""Stands for the name of the one question that `labels` asks. Its results lie in the run's own folder."""

MAX_NAME_LENGTH = 60
_INNER_MARKS = "_-. "


def check_names(names: Iterable[str]) -> None:
    """Raises a `ValueError` for a name that could not be a folder's on every system, or that another has taken."""
    taken: dict[str, str] = {}
    for name in names:
        is_plain = all(_is_letter_or_digit(each) or each in _INNER_MARKS for each in name)
        if not (name and is_plain and _is_letter_or_digit(name[0]) and _is_letter_or_digit(name[-1])):
            raise ValueError(
                f"{name!r} cannot name a question, since it also names a folder and a column. Use letters and digits, "
                "with _, -, . or spaces between them"
            )
        if len(name) > MAX_NAME_LENGTH:
            raise ValueError(f"the name {name!r} is over the limit of {MAX_NAME_LENGTH} characters. Shorten it")
        other = taken.setdefault(unicodedata.normalize("NFC", name).casefold(), name)
        if other != name:
            raise ValueError(f"{other!r} and {name!r} would be one folder on some systems. Rename one")


def question_folder(run: epath.Path, name: str) -> epath.Path:
    """Where a run keeps the model and the report of this question."""
    return run if name == UNNAMED else run / QUESTIONS / name


def run_of(folder: epath.Path) -> epath.Path:
    """The folder of the run that has a question in this folder, or else this folder."""
    run = folder.parent.parent
    return run if folder.parent.name == QUESTIONS and (run / QUESTION_LIST).exists() else folder


class QuestionList(Record):
    """The content of questions.json, which marks a folder as a run with questions, or as the export of one."""

    names: tuple[str, ...] = pydantic.Field(min_length=1)
    """Those of the config that ran last, in its order."""
    failures: dict[str, str] = pydantic.Field(default_factory=dict)
    """For each question that has failed, why."""

    @classmethod
    def read(cls, run: epath.Path) -> Self | None:
        """Returns the list in this folder, or None if it has none."""
        file = run / QUESTION_LIST
        if not file.exists():
            return None
        try:
            keys = json.loads(file.read_bytes())
            version = int(keys.pop("format_version"))
        except (ValueError, AttributeError, KeyError, TypeError):
            raise _damaged(file) from None
        storage.check_version(file, version)
        try:
            return cls.from_json(json.dumps(keys))
        except pydantic.ValidationError:
            raise _damaged(file) from None

    def write(self, run: epath.Path) -> None:
        keys = {"format_version": storage.FORMAT_VERSION} | self.model_dump(mode="json")
        with storage.write_file(run / QUESTION_LIST) as file:
            file.write_text(json.dumps(keys, indent=1, ensure_ascii=False), encoding="utf-8")

    def models(self, run: epath.Path) -> dict[str, epath.Path]:
        """The folder of each question's finished model. An older model of a question that has failed is left out."""
        places = {name: question_folder(run, name) / MODEL for name in self.names if name not in self.failures}
        return {name: place for name, place in places.items() if (place / storage.MANIFEST).exists()}

    @pydantic.field_validator("names")
    @classmethod
    def _are_safe(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        check_names(names)
        return names


def _is_letter_or_digit(character: str) -> bool:
    """Many scripts write their vowels as marks, which `str.isalnum` refuses."""
    return unicodedata.category(character)[0] in "LMN"


def _damaged(file: epath.Path) -> DamagedError:
    return DamagedError(f"{file} is damaged. Run the config, or the export, again to write it anew.")
