"""The report's charts, as SVG data URLs.

No text of the user's is drawn here. Whatever names a field, feature or class is HTML, where the browser has every
glyph, wraps long names and reads no markup into them.
"""

import base64
import contextlib
import io
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxdomain.evaluation.wording import rival
from jaxdomain.tasks import Metric, Task

BLUE, ORANGE, GREY = "#1f5fbf", "#c9690c", "#8a93a0"
STAGES = {"pretrain": "Pre-training", "head": "Head alone", "finetune": "Fine-tuning"}
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxdomain",  # the same run gives the same page
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "lines.markersize": 4,
    "xtick.color": "#4a5361",
    "ytick.color": "#4a5361",
    "axes.labelcolor": "#4a5361",
}


Lines = dict[str, dict[str, Any]]
"""The style of the line of the model, and of the baseline."""


class Chart(NamedTuple):
    caption: str
    url: str


def draw(metrics: dict[str, Any], task: Task) -> dict[str, Any]:
    """The charts of each section. Those of `lift` go by the class that is looked for, or by None."""
    lines = _lines(rival(metrics))
    calibration: list[Chart] = []
    with matplotlib.style.context(["default", STYLE]):  # whatever the user's own settings are
        with _chart(calibration, "Observed against predicted", "predicted", "observed") as axes:
            _calibration(axes, metrics["calibration"], lines)
        lift = {
            label: _lift(list(rows), lines if metrics["baseline"]["models"] else {"model": lines["model"]})
            for label, rows in itertools.groupby(metrics["lift"], key=lambda row: row["class"])
        }
        return {"calibration": calibration, "lift": lift, "curves": _curves(metrics, task.main_metric)}


def draw_forecasts(metrics: dict[str, Any]) -> dict[str, list[Chart]]:
    """The charts of each section in the report of a run without labels."""
    charts: list[Chart] = []
    with matplotlib.style.context(["default", STYLE]):
        for name, caption in (("p_any", "Chance of any event"), ("count", "Events"), ("amount", "Amount")):
            if models := metrics["calibration"].get(name):
                with _chart(charts, f"{caption} in {metrics['horizon']}", "predicted", "observed") as axes:
                    _calibration(axes, models, _lines("last period"))
        return {"calibration": charts, "curves": _curves(metrics)}


def _lines(baseline: str) -> Lines:
    return {
        "model": {"label": "model", "color": BLUE, "marker": "o", "zorder": 3},
        "baseline": {"label": baseline, "color": ORANGE, "marker": "s", "linestyle": "--"},
    }


def _curves(metrics: dict[str, Any], main: Metric | None = None) -> list[Chart]:
    """For each stage: its loss, the loss of each objective, and the `main` metric beside that of the trees."""
    charts: list[Chart] = []
    for stage, curves in metrics["curves"].items():
        heading = STAGES.get(stage, stage)
        if "loss" in curves or "eval_loss" in curves:
            with _chart(charts, f"{heading}: loss", "step", "loss") as axes:
                _curve(axes, curves.get("loss"), "train", GREY)
                _curve(axes, curves.get("eval_loss"), "held out", BLUE)
        for name in dict.fromkeys(key.partition("/")[2] for key in curves if "/" in key):
            with _chart(charts, f"{heading}: {name} objective", "step", "loss") as axes:
                _curve(axes, curves.get(f"objective/{name}"), "train", GREY)
                _curve(axes, curves.get(f"eval_objective/{name}"), "held out", BLUE)
        if main is not None and f"eval_{main.name}" in curves:
            with _chart(charts, f"{heading}: valid {main.title}", "step", main.title) as axes:
                _curve(axes, curves[f"eval_{main.name}"], "model", BLUE)
                of_trees = metrics["valid"]["baseline"][main.name]
                if of_trees is not None:
                    axes.axhline(of_trees, color=ORANGE, linestyle="--", label="trees")
    return charts


@contextlib.contextmanager
def _chart(charts: list[Chart], caption: str, xlabel: str, ylabel: str) -> Iterator[Axes]:
    """Yields axes to draw on, and adds the finished chart to `charts`."""
    figure = Figure(figsize=(4.4, 3.1))
    figure.subplots_adjust(left=0.18, right=0.96, bottom=0.15, top=0.9)  # a layout engine would draw it all twice
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.locator_params(nbins=5)
    yield axes
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0)
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    charts.append(Chart(caption, "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()))


def _calibration(axes: Axes, models: dict[str, list[dict[str, Any]]], lines: Lines) -> None:
    for model, rows in models.items():
        axes.plot(_column(rows, "predicted"), _column(rows, "observed"), **lines[model])
    predicted = [row["predicted"] for rows in models.values() for row in rows]
    ends = [min(predicted), max(predicted)]
    axes.plot(ends, ends, color=GREY, linewidth=1, linestyle=":", label="ideal")


def _lift(rows: list[dict[str, Any]], lines: Lines) -> Chart:
    """What each share catches of the total or, where there is no total to speak of, its mean."""
    charts: list[Chart] = []
    has_total = rows[0]["caught"]["model"] is not None
    key, label = ("caught", "share caught") if has_total else ("mean", "their mean")
    tops = _column(rows, "top")
    with _chart(charts, f"{label}, by the share acted on", "share acted on, from the highest score", label) as axes:
        for model, line in lines.items():
            axes.plot(tops, [row[key][model] for row in rows], **line)
        at_random = tops if has_total else np.full(len(tops), rows[-1]["mean"]["model"])
        axes.plot(tops, at_random, color=GREY, linewidth=1, linestyle=":", label="at random")
        for axis in (axes.xaxis, axes.yaxis) if has_total else (axes.xaxis,):
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return charts[0]


def _curve(axes: Axes, points: list[list[float]] | None, label: str, color: str) -> None:
    if points:
        axes.plot(*zip(*points, strict=True), label=label, color=color, marker="o" if len(points) < 20 else "")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))


def _column(rows: list[dict[str, Any]], key: str) -> np.ndarray:
    return np.array([row[key] for row in rows], float)
