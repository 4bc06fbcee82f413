"""Results in words: the verdict, the warnings, and how figures are written."""

import math
from typing import Any, Literal

from jaxdomain.tasks import Metric, Task
from jaxdomain.tasks.metrics import alert_recall, pr_auc

MAX_LEAKS_NAMED = 5

Outcome = Literal["win", "loss", "tie", "unknown"]
RELATIONS = {"win": "better than", "loss": "worse than", "tie": "about as good as"}


def figure(value: float | None, sign: str = "") -> str:
    """Four decimals below 1, fewer above, and an exponent at the extremes. `sign="+"` always shows the sign."""
    if value is None:
        return "n/a"
    if value and not 5e-5 <= abs(value) < 1e12:
        return f"{value:{sign}.2e}"
    magnitude = math.floor(math.log10(abs(value) or 0.1))
    decimals = min(4, max(0, 3 - magnitude))
    return f"{value:{sign},.{decimals}f}"


def amount(value: float | None) -> str:
    """Three digits, or a large number's whole part.

    >>> [amount(value) for value in (0.83124, 12.0, 12345.6, 0)]
    ['0.831', '12.0', '12,346', '0']
    """
    if not value or not 1e-3 <= abs(value) < 1e12:
        return "0" if value == 0 else figure(value)
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def percent(share: float | None) -> str:
    """With a decimal, or with two digits for a share under 1%."""
    if share is None:
        return "n/a"
    return f"{100 * share:.2g}%" if abs(share) < 0.01 else f"{share:.1%}".replace("100.0", "100")


def rival(result: dict[str, Any]) -> str:
    """What tables and charts call the baseline."""
    return "trees" if result["baseline"]["models"] else "constant"


def verdict(result: dict[str, Any], task: Task) -> tuple[Outcome, str]:
    """How the model did against the baseline, and a sentence that states it."""
    metric = task.metrics[result["metric"]]
    split = result["split"]
    ours = result[split]
    theirs = ours["baseline"]
    if ours["difference"] is None:
        return (
            "unknown",
            f"No verdict: {metric.title} is undefined, since all {split} examples have the same label.",
        )

    other = "the boosted trees" if result["baseline"]["models"] else "a constant guess"
    figures = (
        f"{split} {metric.title} is {figure(ours[metric.name])} for the model "
        f"and {figure(theirs[metric.name])} for {other}"
    )
    if metric is pr_auc:
        recalls = f"{figure(ours[alert_recall.name])} against {figure(theirs[alert_recall.name])}"
        figures = f"{alert_recall.title} is {recalls}, and {figures}"
    if split != "test":
        return "unknown", f"No verdict without test examples: {figures}, on examples that also chose both models."

    is_behind = metric.gain(ours["difference"]) < 0
    if ours["interval"] is None:
        start = f"{other.capitalize()} came out ahead, but there" if is_behind else "There"
        return "unknown", f"{start} is too little data for a verdict: {figures}."

    outcome, detail = judge(metric, ours["difference"], ours["interval"])
    starts = {
        "win": f"The model beat {other}",
        "loss": f"{other.capitalize()} beat the model",
        "tie": f"Too close to call, with {other} ahead" if is_behind else "Too close to call",
    }
    return outcome, f"{starts[outcome]}: {figures} ({detail})."


def transformer_verdict(result: dict[str, Any], task: Task) -> str | None:
    """A sentence on what the Transformer adds, if that was measured."""
    metric = task.metrics[result["metric"]]
    split = result["split"]
    alone = result[split].get("without_transformer")
    if alone is None or alone["difference"] is None:
        return None
    figures = (
        f"{split} {metric.title} is {figure(result[split][metric.name])} with it "
        f"and {figure(alone[metric.name])} for the same head without it"
    )
    if split != "test":
        return f"It takes test examples to tell what the Transformer adds: {figures}."
    if alone["interval"] is None:
        return f"There is too little data to tell what the Transformer adds: {figures}."
    outcome, detail = judge(metric, alone["difference"], alone["interval"])
    effects = {"win": "helps", "loss": "makes the model worse", "tie": "makes no clear difference"}
    return f"The Transformer {effects[outcome]}: {figures} ({detail})."


def judge(metric: Metric, difference: float, interval: list[float]) -> tuple[Outcome, str]:
    """Which side of zero the whole interval is on, if any, and the difference with its interval in words."""
    low, high = interval
    detail = f"difference {figure(difference, '+')}, 95% interval {figure(low, '+')} to {figure(high, '+')}"
    gains = [metric.gain(low), metric.gain(high)]
    if min(gains) > 0:
        return "win", detail
    return "loss" if max(gains) < 0 else "tie", detail


def warnings(result: dict[str, Any], task: Task) -> list[str]:
    """What a reader should know before using the model, though its figures are right."""
    found = []
    if result["leaks"]:
        found.append(_leak_warning(result["leaks"], task.leak_metric))
    if result["split"] == "valid":
        found.append(
            "There are no test examples. The valid ones also chose when each model stopped training, so they flatter "
            "both: keep a test split for a fair estimate."
        )
    if "train" in result["splits"] and not result["baseline"]["models"]:
        found.append("The trees had nothing to learn from, such as a feature that varies: the baseline is a constant.")
    figures = result[result["split"]]
    if figures.get("auc_interval") and min(figures["auc_interval"]) <= 0.5:
        found.append(f"The model is not clearly better than chance: its AUC is {figure(figures['auc'])}.")
    if figures.get("r2") is not None and figures["r2"] <= 0:
        found.append(f"The model is no better than the mean label: its R² is {figure(figures['r2'])}.")
    return found


def _leak_warning(leaks: list[dict[str, Any]], metric: Metric) -> str:
    named = [f"{leak['feature']!r} ({metric.title} {leak[metric.name]:.3f})" for leak in leaks]
    features = ", ".join(named[:MAX_LEAKS_NAMED])
    if len(named) > MAX_LEAKS_NAMED:
        features += f" and {len(named) - MAX_LEAKS_NAMED} more"
    return (
        f"One feature alone nearly gives the label away: {features}. If it is not really known before the cutoff, "
        "it is a leak and these results will not hold in use: remove it and run again."
    )
