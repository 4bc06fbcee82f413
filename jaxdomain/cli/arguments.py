"""The arguments that several commands take."""

from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import pydantic
import tyro

from jaxdomain.cli.flags import flags_of
from jaxdomain.config.mistakes import explain
from jaxdomain.config.run import RunConfig
from jaxdomain.config.tables import Parsing
from jaxdomain.config.training import DistributedConfig
from jaxdomain.errors import InputError
from jaxdomain.record import Record

if TYPE_CHECKING:
    RunFlags = dict[str, Any]
    ParsingFlags = dict[str, Any]
    DistributedFlags = dict[str, Any]
else:
    RunFlags, ParsingFlags = (Annotated[flags_of(keys), tyro.conf.arg(name="")] for keys in (RunConfig, Parsing))
    DistributedFlags = flags_of(DistributedConfig)

Keys = TypeVar("Keys", bound=Record)
Config = Annotated[str, tyro.conf.arg(metavar="CONFIG", help="A YAML file. Flags override its keys.")]
Model = Annotated[str, tyro.conf.arg(metavar="MODEL", help="The folder of a saved model or of an export.")]
Events = Annotated[
    tyro.conf.UseAppendAction[list[str]],
    tyro.conf.arg(metavar="PATH", help="The log: a file, folder or glob. Or several tables, each as NAME=PATH."),
]
Accept = Annotated[
    tyro.conf.UseAppendAction[list[str]],
    tyro.conf.arg(metavar="NAME", help="Score a change that looks like broken input but is real. A refusal names it."),
]
QuestionNames = Annotated[
    tyro.conf.UseAppendAction[list[str]],
    tyro.conf.arg(metavar="NAME", help="Of a run with questions, score only this one. It may be given several times."),
]


def from_flags(record: type[Keys], keys: dict[str, Any]) -> Keys:
    try:
        return record(**keys)
    except pydantic.ValidationError as error:
        raise InputError(explain(error, record, "flags")) from None
