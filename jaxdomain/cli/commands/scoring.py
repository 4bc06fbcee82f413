"""The commands that put a model to work: `predict`, `embed`, `surprise`, `forecast` and `recommend`."""

from jaxdomain.cli.arguments import Accept, DistributedFlags, Events, Model, ParsingFlags, QuestionNames, from_flags
from jaxdomain.config.tables import Parsing
from jaxdomain.config.training import DistributedConfig


def predict(
    model: Model,
    /,
    events: Events,
    output: str,
    parsing: ParsingFlags,
    accept: Accept,
    question: QuestionNames,
    examples: str | None = None,
    features: str | None = None,
    cutoff: str | None = None,
    strict: bool = False,
    since: str | None = None,
    reasons: int = 0,
    cluster: str | None = None,
    distributed: DistributedFlags = {},  # noqa: B006 (tyro makes its own)
) -> None:
    """Writes scores. MODEL may be the folder of a run, which gives score_NAME for each of its questions.

    Args:
        output: A .parquet or .csv file, or a folder/ for a file for each partition. The drift report goes beside it.
        examples: A table with the user column and cutoff, or with event ids, and any features.
        features: A table of more features.
        cutoff: In place of examples: score every user as of this date or time.
        strict: Also refuse sound input whose users have shifted from those of training.
        since: For a model of events: only those from this date or time on. The rest are history.
        reasons: Also write so many reasons for each score, each with its effect.
        cluster: The address of a Ray cluster to do the work on, such as auto.
    """
    from jaxdomain.scoring.files import Delivery, score_files
    from jaxdomain.scoring.products import Scores
    from jaxdomain.scoring.request import Request

    request = Request(events, examples, features, cutoff, since, from_flags(Parsing, parsing), accept)
    delivery = Delivery(output, strict, cluster, from_flags(DistributedConfig, distributed))
    score_files(model, Scores(reasons), request, delivery, question)


def embed(
    model: Model,
    /,
    events: Events,
    output: str,
    parsing: ParsingFlags,
    accept: Accept,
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
        strict: Also refuse sound input whose users have shifted from those of training.
        since: For a model of events: only those from this date or time on. The rest are history.
        cluster: The address of a Ray cluster to do the work on, such as auto.
    """
    from jaxdomain.scoring.files import Delivery, score_files
    from jaxdomain.scoring.products import Embeddings
    from jaxdomain.scoring.request import Request

    request = Request(events, examples, cutoff=cutoff, since=since, parsing=from_flags(Parsing, parsing), accept=accept)
    delivery = Delivery(output, strict, cluster, from_flags(DistributedConfig, distributed))
    score_files(model, Embeddings(), request, delivery)


def surprise(
    model: Model, /, events: Events, output: str, parsing: ParsingFlags, accept: Accept, since: str | None = None
) -> None:
    """Writes how odd each event is.

    Args:
        output: A .parquet or .csv file, or a folder/ for a file for each partition. The drift report goes beside it.
        since: Only the events from this date or time on. The rest are history.
    """
    from jaxdomain.scoring.files import Delivery, score_files
    from jaxdomain.scoring.pretrained import Surprises
    from jaxdomain.scoring.request import Request

    request = Request(events, since=since, parsing=from_flags(Parsing, parsing), accept=accept)
    score_files(model, Surprises(), request, Delivery(output))


def forecast(
    model: Model,
    /,
    events: Events,
    output: str,
    parsing: ParsingFlags,
    accept: Accept,
    examples: str | None = None,
    cutoff: str | None = None,
) -> None:
    """Writes forecasts.

    Args:
        output: A .parquet or .csv file, or a folder/ for a file for each partition. The drift report goes beside it.
        examples: A table with the user column and cutoff.
        cutoff: In place of examples: forecast every user from this date or time on.
    """
    from jaxdomain.scoring.files import Delivery, score_files
    from jaxdomain.scoring.pretrained import Forecasts
    from jaxdomain.scoring.request import Request

    request = Request(events, examples, cutoff=cutoff, parsing=from_flags(Parsing, parsing), accept=accept)
    score_files(model, Forecasts(), request, Delivery(output))


def recommend(
    model: Model,
    /,
    events: Events,
    field: str,
    output: str,
    parsing: ParsingFlags,
    accept: Accept,
    examples: str | None = None,
    cutoff: str | None = None,
    top: int = 10,
    new: bool = False,
) -> None:
    """Writes the likeliest values of a field in each user's next event.

    Args:
        field: The category field to rank, such as the product.
        output: A .parquet or .csv file, or a folder/ for a file for each partition. The drift report goes beside it.
        examples: A table with the user column and cutoff. By default, every user after their whole history.
        cutoff: In place of examples: recommend to every user as of this date or time.
        top: How many values to list for each.
        new: Leave out the values that the user has had.
    """
    from jaxdomain.scoring.files import Delivery, score_files
    from jaxdomain.scoring.recommending import Recommendations
    from jaxdomain.scoring.request import Request

    request = Request(events, examples, cutoff=cutoff, parsing=from_flags(Parsing, parsing), accept=accept)
    score_files(model, Recommendations(field, top, new), request, Delivery(output))
