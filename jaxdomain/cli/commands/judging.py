"""The commands that judge finished models: `backtest` and `compare`."""

from typing import Any

from jaxdomain.cli.arguments import Accept, Events, Model, ParsingFlags, from_flags
from jaxdomain.config.tables import Parsing


def backtest(
    model: Model,
    /,
    events: Events,
    output: str,
    parsing: ParsingFlags,
    accept: Accept,
    labels: str | None = None,
    features: str | None = None,
    label: str | None = None,
    cutoff: str | None = None,
    split: str | None = None,
    weight: str | None = None,
    since: str | None = None,
    segments: tuple[str, ...] = (),
) -> None:
    """Writes a report.

    Args:
        output: The folder for report.html, metrics.json and predictions.parquet.
        labels: A label table. Without one, the model's rule makes labels, or a model of events finds them in the log.
        features: A table of more features.
        label: The column of labels, if it has another name than in training.
        cutoff: Likewise, the column of cutoffs.
        split: Likewise, the column that says train, valid or test. If there is one, only the test rows count.
        weight: Likewise, the column of weights.
        since: Only the examples from this date or time on count.
        segments: Columns of the two tables, or fields of the log, within whose values to measure the model too.
    """
    from jaxdomain.judging.backtest import backtest_files

    named = dict(label=label, cutoff=cutoff, split=split, weight=weight)
    columns = {key: name for key, name in named.items() if name is not None}
    options = {"parsing": from_flags(Parsing, parsing), "since": since, "segments": segments, "accept": accept}
    print_verdict(backtest_files(model, events, output, labels, features, **options, **columns))
    print(f"The report is {output}/report.html.")


def compare(runs: tuple[str, ...], /) -> None:
    """Prints a table.

    Args:
        runs: The folders of finished runs. The others are compared with the first.
    """
    from jaxdomain.evaluation.compare import as_text, compare

    print(as_text(compare(*runs)))


def print_verdict(metrics: dict[str, Any]) -> None:
    sentences = [metrics[key] for key in ("question", "frequency", "verdict") if metrics.get(key)]
    if "ranking" in metrics:
        sentences.append(metrics["ranking"]["verdict"])
    print("\n".join([*sentences, *(f"warning: {warning}" for warning in metrics["warnings"])]))
