"""From metrics.json to report.html."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdomain.evaluation.wording import amount, figure, percent, rival
from jaxdomain.tasks import Task

if TYPE_CHECKING:
    import jinja2


def render_report(metrics: dict[str, Any]) -> str:
    """A run's metrics as one HTML page that needs no network and no script. Save it as UTF-8."""
    from jaxdomain.evaluation import charts

    environment = templates()
    if "horizons" in metrics:
        return environment.get_template("forecasts.html").render(metrics, charts=charts.draw_forecasts(metrics))
    task = task_of(metrics)
    has_trees = bool(metrics["baseline"]["models"])
    return environment.get_template("report.html").render(
        metrics,
        charts=charts.draw(metrics, task),
        positive=task.positive,
        task_metrics=task.metrics,
        titles={name: metric.title for name, metric in task.metrics.items()},
        rival=rival(metrics),
        has_trees=has_trees,
        models={"model": "Model", "baseline": "Trees"} if has_trees else {"model": "Model"},
        amount=amount,
        percent=percent,
        spell_label=percent if task.classes else amount,
        results={split: metrics[split] for split in ("test", "valid") if split in metrics},
    )


def templates() -> "jinja2.Environment":
    """The pages' templates, which escape all that they are given."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "amount": amount, "percent": percent, "fact": _fact}
    return environment


def task_of(metrics: dict[str, Any]) -> Task:
    """The task that the content of a metrics.json is about."""
    return Task.named(metrics["task"]).replace(classes=metrics["classes"])


def plain(value: Any) -> Any:
    """The value as JSON can hold it, with None for NaN and infinity."""
    if isinstance(value, np.ndarray | np.number | np.bool_):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else str(value)


def _fact(value: Any) -> str:
    match value:
        case None | [] | "":
            return "none"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
        case list():
            return ", ".join(map(_fact, value))
        case dict():
            return "; ".join(f"{key}: {_fact(item)}" for key, item in value.items()) or "none"
    return str(value)
