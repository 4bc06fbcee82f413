"""The commands that put a model to work: `predict`, `embed`, `surprise` and `forecast`."""

from typing import Any

from jaxdomain.cli.arguments import DistributedFlags, Events, Model, ParsingFlags, from_flags
from jaxdomain.config.tables import Parsing
from jaxdomain.config.training import DistributedConfig


def predict(
    model: Model,
    /,
    events: Events,
    output: str,
    parsing: ParsingFlags,
    examples: str | None = None,
    features: str | None = None,
    cutoff: str | None = None,
    strict: bool = False,
    since: str | None = None,
    reasons: int = 0,
    cluster: str | None = None,
    distributed: DistributedFlags = {},  # noqa: B006 (tyro makes its own)
) -> None:
    """Writes scores.

    Args:
        output: A .parquet or .csv file, or a folder/ for a file for each partition. The drift report goes beside it.
        examples: A table with the user column and cutoff, or with event ids, and any features.
        features: A table of more features.
        cutoff: In place of examples: score every user as of this date or time.
        strict: Fail if the input differs much from that of training.
        since: For a model of events: only those from this date or time on. The rest are history.
        reasons: Also write so many reasons for each score, each with its effect.
        cluster: The address of a Ray cluster to do the work on, such as auto.
    """
    options = dict(examples=examples, features=features, cutoff=cutoff, since=since, strict=strict, cluster=cluster)
    _score(model, events, output, parsing, distributed, reasons=reasons, **options)


def embed(
    model: Model,
    /,
    events: Events,
    output: str,
    parsing: ParsingFlags,
    examples: str | None = None,
    cutoff: str | None = None,
    strict: bool = False,
    since: str | None = None,
    cluster: str | None = None,
    distributed: DistributedFlags = {},  # noqa: B006 (tyro makes its own)
) -> None:
    """Writes embeddings.

    Args:
        output: A .parquet or .csv file, or a folder/ for a file for each partition. The drift report goes beside it.
        examples: A table with the user column and cutoff. By default, every user's whole history.
        cutoff: In place of examples: embed every user as of this date or time.
        strict: Fail if the input differs much from that of training.
        since: For a model of events: only those from this date or time on. The rest are history.
        cluster: The address of a Ray cluster to do the work on, such as auto.
    """
    options = dict(examples=examples, cutoff=cutoff, since=since, strict=strict, cluster=cluster, embed=True)
    _score(model, events, output, parsing, distributed, **options)


def surprise(model: Model, /, events: Events, output: str, parsing: ParsingFlags, since: str | None = None) -> None:
    """Writes how odd each event is.

    Args:
        output: A .parquet or .csv file.
        since: Only the events from this date or time on. The rest are history.
    """
    from jaxdomain.workflows.predict import answer_files

    keys = from_flags(Parsing, parsing)
    answer_files(lambda scorer, log: scorer.surprise(log, since=since, parsing=keys), model, output, events)


def forecast(
    model: Model,
    /,
    events: Events,
    output: str,
    parsing: ParsingFlags,
    examples: str | None = None,
    cutoff: str | None = None,
) -> None:
    """Writes forecasts.

    Args:
        output: A .parquet or .csv file.
        examples: A table with the user column and cutoff.
        cutoff: In place of examples: forecast every user from this date or time on.
    """
    from jaxdomain.workflows.predict import answer_files

    options: dict[str, Any] = dict(cutoff=cutoff, parsing=from_flags(Parsing, parsing))
    answer_files(lambda scorer, log: scorer.forecast(log, examples, **options), model, output, events, examples)


def _score(
    model: str, events: list[str], output: str, parsing: dict[str, Any], hosts: dict[str, Any], **options: Any
) -> None:
    from jaxdomain.workflows.predict import score_files

    score_files(
        model,
        events,
        output,
        parsing=from_flags(Parsing, parsing),
        distributed=from_flags(DistributedConfig, hosts),
        **options,
    )
