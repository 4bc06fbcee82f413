"""The commands that look at a log before any training: `init` and `tokenize`."""

import re
from typing import Any

from jaxdomain.cli.arguments import Config, ParsingFlags, RunFlags, from_flags
from jaxdomain.config.labels import LabelsConfig, TaskName
from jaxdomain.config.run import RunConfig
from jaxdomain.config.tables import Parsing
from jaxdomain.errors import InputError


def init(
    events: tuple[str, ...],
    /,
    parsing: ParsingFlags,
    labels: str | None = None,
    features: str | None = None,
    user: str | None = None,
    time: str | None = None,
    output: str | None = None,
    event_label: str | None = None,
    event_id: str | None = None,
    label: str | None = None,
    cutoff: str | None = None,
    split: str | None = None,
    label_user: str | None = None,
    task: TaskName | None = None,
    classes: tuple[str, ...] = (),
    horizon: str | None = None,
    unchanging: tuple[str, ...] = (),
) -> None:
    """Prints a config.

    Args:
        events: The log: a file, folder or glob. Or several tables, of events and to join.
        labels: A label table.
        features: A table of more features.
        user: The user column, if the proposed one is wrong.
        time: The time column, if the proposed one is wrong; several, as in Year+Month+Day; or row-order.
        output: The run's folder. By default it is named for the log, under runs/.
        event_label: The column with a label for each event, in the log or in the label table.
        event_id: The column that names each event.
        label: The label table's column of labels.
        cutoff: Its column of cutoffs, or '' if none of its dates is one.
        split: The column that says train, valid or test.
        label_user: Its user column, if that has another name than the log's.
        task: The task, if the labels leave it open.
        classes: Names of classes that would otherwise stand for a missing label, such as NA.
        horizon: How far a label looks ahead of its cutoff, such as 28d.
        unchanging: Those columns of a table of users that never change, and so may be fields.
    """
    from jaxdomain.drafting import Hints, propose_config

    given = dict(label=label, cutoff=cutoff, split=split, user=label_user, task=task, horizon=horizon)
    label_keys: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if classes:
        label_keys["classes"] = classes
    if event_id is not None:
        parsing["id"] = event_id
    from_flags(LabelsConfig, label_keys)
    hints = Hints(
        parsing=from_flags(Parsing, parsing),
        user=user,
        time=time,
        unchanging=unchanging,
        labels=labels,
        features=features,
        event_label=event_label,
        label_keys=label_keys,
        output=output,
    )
    try:
        print(propose_config(events, hints), end="")
    except InputError as error:
        raise InputError(_with_flags(str(error))) from None


def _with_flags(message: str) -> str:
    """Says which flags stand for the keys in a message, since there is no config yet in which to set them."""
    from jaxdomain.drafting.draft import SHARED_WITH_LABELS

    flags = {f"events.{key}": key for key in [*Parsing.model_fields, "user", "time"] if key not in ("join", "tables")}
    flags |= {f"labels.{key}": key for key in ("label", "cutoff", "split", "task", "classes", "horizon")}
    flags |= {f"labels.{key}": key for key in SHARED_WITH_LABELS}
    flags["labels.user"] = "label_user"
    named = re.findall(r"\w+\.\w+", re.sub(r"events\.tables\.[\w-]+", "events", message))
    notes = [f"{key} is --{flags[key].replace('_', '-')}" for key in dict.fromkeys(named) if key in flags]
    return f"{message}\nFor init, {', '.join(notes)}." if notes else message


def tokenize(config: Config, /, keys: RunFlags, num_users: int = 3, num_events: int = 10) -> None:
    """Prints events and their tokens.

    Args:
        num_users: How many users to show.
        num_events: How many events of each.
    """
    from jaxdomain.drafting.preview import preview

    for line in preview(RunConfig.read(config, keys), num_users, num_events):
        print(line)
