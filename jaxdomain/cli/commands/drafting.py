"""The commands that look at a log before any training: `init` and `tokenize`."""

import re

from jaxdomain.cli.arguments import Config, ParsingFlags, RunFlags, from_flags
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
    """
    from jaxdomain.drafting import propose_config

    options = dict(labels=labels, features=features, user=user, time=time, output=output, event_label=event_label)
    parsing |= {} if event_id is None else {"id": event_id}
    named = dict(label=label, cutoff=cutoff, split=split, user=label_user)
    columns = {key: name for key, name in named.items() if name is not None}
    try:
        print(propose_config(*events, parsing=from_flags(Parsing, parsing), columns=columns, **options), end="")
    except InputError as error:  # there is no config yet in which to set a key
        flags = {f"events.{key}": key for key in Parsing.model_fields} | {"labels.user": "label_user"}
        flags |= {f"labels.{key}": key for key in ("label", "cutoff", "split", "encoding", "decimal", "time_format")}
        keys = [key for key in dict.fromkeys(re.findall(r"\w+\.\w+", str(error))) if key in flags]
        hints = ", ".join(f"{key} is --{flags[key].replace('_', '-')}" for key in keys)
        raise InputError(f"{error}\nFor init, {hints}." if hints else str(error)) from None


def tokenize(config: Config, /, keys: RunFlags, num_users: int = 3, num_events: int = 10) -> None:
    """Prints events and their tokens.

    Args:
        num_users: How many users to show.
        num_events: How many events of each.
    """
    from jaxdomain.drafting.preview import preview

    for line in preview(RunConfig.read(config, keys), num_users, num_events):
        print(line)
