"""Whether a model has held: its figure in a backtest, against the one that it had in its own test."""

import math
from typing import Any, Literal, Self

from jaxdomain.evaluation.wording import figure, judge
from jaxdomain.record import Record
from jaxdomain.tasks import Metric

Holding = Literal["held", "fell", "unknown"]

REFRESH = (
    "To refresh it, copy its config, point that at the current data, choose a new `output`, set `init_from` to the "
    "folder of its run, and run it."
)


class Tested(Record):
    """What a model keeps of the test in its run's report."""

    question: str | None
    metric: str
    value: float
    interval: tuple[float, float]
    label_mean: float | None
    last_cutoff: int | None
    """In microseconds. None if the examples had no cutoffs."""

    @classmethod
    def of(cls, metrics: dict[str, Any], last_cutoff: int | None) -> Self | None:
        """From the content of a run's metrics.json, if that has a test figure with an interval."""
        name = metrics["metric"]
        interval = metrics.get("test", {}).get(f"{name}_interval")
        if interval is None:
            return None
        return cls(
            question=metrics.get("question"),
            metric=name,
            value=metrics["test"][name],
            interval=interval,
            label_mean=metrics["splits"]["test"]["label_mean"],
            last_cutoff=last_cutoff,
        )


def against_test(now: dict[str, Any], metric: Metric, tested: Tested) -> dict[str, Any]:
    """The test's figures, and the `difference` from them of a backtest's figures `now`, with its `interval`.

    The two sets of examples count as independent, so on either side their margins add as squares.
    """
    result = {metric.name: tested.value, f"{metric.name}_interval": tested.interval, "label_mean": tested.label_mean}
    value, interval = now[metric.name], now[f"{metric.name}_interval"]
    if interval is None:
        return result | {"difference": None, "interval": None}
    difference = value - tested.value
    below = math.hypot(value - interval[0], tested.interval[1] - tested.value)
    above = math.hypot(interval[1] - value, tested.value - tested.interval[0])
    return result | {"difference": difference, "interval": [difference - below, difference + above]}


def verdict(now: dict[str, Any], then: dict[str, Any] | None, metric: Metric) -> tuple[Holding, str]:
    """Whether the model held, and a sentence that states it. `then` is what `against_test` gave."""
    if now[metric.name] is None:
        return "unknown", f"No verdict: {metric.title} is undefined, since all the examples have the same label."
    figures = f"{metric.title} is {figure(now[metric.name])} on these examples"
    if then is None:
        return "unknown", f"No verdict, since the model has no record of a test to compare with: {figures}."
    figures += f" and was {figure(then[metric.name])} in its own test"
    if then["interval"] is None:
        return "unknown", f"There is too little data for a verdict: {figures}."

    change, detail = judge(metric, then["difference"], then["interval"])
    if change == "loss":
        return "fell", f"The model fell: {figures} ({detail}). {REFRESH}"
    beats_a_constant = now["interval"] is not None and judge(metric, now["difference"], now["interval"])[0] == "win"
    if not beats_a_constant:
        start = "No verdict, since these examples tell the model neither from what it was nor from a constant guess"
        return "unknown", f"{start}: {figures} ({detail})."
    return "held", f"The model held: {figures} ({detail})."
