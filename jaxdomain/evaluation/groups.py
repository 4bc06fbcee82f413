"""How good two models are within groups of examples: periods, lengths of history and the user's segments."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from jaxdomain.evaluation.bootstrap import compare_scores
from jaxdomain.evaluation.breakdown import Comparison, Row
from jaxdomain.evaluation.wording import judge
from jaxdomain.ingest.names import fold
from jaxdomain.tasks import Metric

MAX_PERIODS = 16
PERIOD_FORMATS = ("%Y-%m-%d", "%Y-%m", "%Y Q%q")
MAX_VALUES = 12
NUM_RANGES = 5
NUM_DRAWS = 250  # a group's interval is read to two digits, and a report has many groups
_NAMED_LIKE_A_CODE = re.compile(r"(?:^|[\W_])(?:id|code)$")


class Group(NamedTuple):
    name: str
    rows: np.ndarray
    """Which examples are in it."""


def measure_groups(split: Comparison, metric: Metric, users: np.ndarray, groups: list[Group]) -> list[Row]:
    """Each group's size and mean label, both models' `metric` with intervals, and the `outcome` between them."""
    table = []
    for name, rows in groups:
        group = split.take(rows)
        arrays = (group.labels, group.model, [group.baseline], users[rows], group.weights)
        (paired,) = compare_scores(metric, *arrays, num_draws=NUM_DRAWS)
        row: Row = {
            "name": name,
            "examples": rows.sum(),
            "users": len(np.unique(users[rows])),
            "model": paired.ours,
            "model_interval": paired.ours_interval,
            "baseline": paired.theirs,
            "baseline_interval": paired.theirs_interval,
            "outcome": judge(metric, paired.difference, paired.interval)[0] if paired.interval else "unknown",
        }
        mean_label = split.task.mean_label(group.labels, group.weights)
        if mean_label is not None:
            row["label_mean"] = mean_label
        table.append(row | paired.of_difference())
    return table


def periods(cutoffs: np.ndarray) -> list[Group]:
    """Days, months, quarters or years: the shortest that make few enough periods. None if there would be just one."""
    times = pl.Series(cutoffs.astype("datetime64[us]"))
    distinct = times.drop_nulls().unique().sort()
    form = next((form for form in PERIOD_FORMATS if distinct.dt.strftime(form).n_unique() <= MAX_PERIODS), "%Y")
    own = times.dt.strftime(form)
    names = distinct.dt.strftime(form).unique(maintain_order=True)
    return _if_several([Group(name, own.eq_missing(name).to_numpy()) for name in names])


def histories(lengths: np.ndarray) -> list[Group]:
    """By the number of events before the cutoff: none, and the rest in ranges of about equal size."""
    return _if_several([Group("0", lengths == 0), *_ranges(lengths, lengths > 0)])


def segments(column: pl.Series) -> list[Group]:
    """A column's values from the commonest, with the rarest together; or ranges, if it has many different numbers."""
    is_code = _NAMED_LIKE_A_CODE.search(fold(column.name)) is not None
    column = column.alias("value")  # polars would take a name such as ^a.*$ for a pattern
    is_known = column.is_not_null().to_numpy()
    numbers = column.cast(pl.Float64, strict=False).to_numpy()
    if np.isfinite(numbers[is_known]).all() and column.drop_nulls().n_unique() > MAX_VALUES and not is_code:
        groups = list(_ranges(numbers, is_known))
    else:
        counts = column.drop_nulls().value_counts().sort("count", "value", descending=[True, False])
        groups = [Group(value, column.eq_missing(value).to_numpy()) for value in counts["value"][:MAX_VALUES]]
        is_rare = is_known & ~np.any([group.rows for group in groups], axis=0)
        groups.append(Group(f"({len(counts) - MAX_VALUES:,} more)", is_rare))
    return [group for group in (*groups, Group("(missing)", ~is_known)) if group.rows.any()]


def _ranges(values: np.ndarray, among: np.ndarray) -> Iterator[Group]:
    """These examples in ranges of their values. Equal values stay together, so some ranges may be larger."""
    if not among.any():
        return
    tops = np.quantile(values[among], np.arange(1, NUM_RANGES + 1) / NUM_RANGES, method="lower")
    for below, top in itertools.pairwise([-np.inf, *np.unique(tops)]):
        rows = among & (values > below) & (values <= top)
        least = values[rows].min()
        yield Group(_spell(top) if least == top else f"{_spell(least)} to {_spell(top)}", rows)


def _spell(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _if_several(groups: list[Group]) -> list[Group]:
    groups = [group for group in groups if group.rows.any()]
    return groups if len(groups) > 1 else []
