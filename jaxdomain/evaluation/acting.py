"""What acting on the highest scores would catch, for the model and for its baseline."""

from typing import Any

import numpy as np

from jaxdomain.evaluation.bootstrap import draws_of, interval_of
from jaxdomain.evaluation.breakdown import Comparison, Row

SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0)
MIN_TAKEN = 5
MAX_CLASSES = 6
_FEW_NEGATIVES = 0.1  # refunds may take so much from a total before a share of it stops making sense


def lift(split: Comparison, users: np.ndarray) -> list[Row]:
    """A row for each share of the examples that might be acted on. With several classes, for each of the commonest.

    `model` and `baseline` say how many times the overall mean label their highest scores have. That `mean` is there
    too, and the share of all positives or of the total that is `caught`, each with its interval.
    """
    shares = np.array([share for share in SHARES if share * len(split.labels) >= MIN_TAKEN])
    truths = split.task.perfect_scores(split.labels).astype(float)
    commonest = np.argsort(-split.weights @ truths, kind="stable")[:MAX_CLASSES]
    rows = []
    for output in commonest:
        if len(shares) and np.ptp(truths[:, output]):
            scores = {name: each[:, output] for name, each in split.scores().items()}
            label = split.task.classes[output] if split.task.num_outputs > 1 else None
            rows += [{"class": label} | row for row in _rows(truths[:, output], scores, split.weights, users, shares)]
    return rows


def _rows(
    truths: np.ndarray, scores: dict[str, np.ndarray], weights: np.ndarray, users: np.ndarray, shares: np.ndarray
) -> list[Row]:
    """The draws of users keep each threshold where it is, as whoever acts on the scores would."""
    taken = np.stack([_taken(each, weights, shares) for each in scores.values()])  # [models, shares, N]
    has_total = truths.sum() > 0 and -truths[truths < 0].sum() <= _FEW_NEGATIVES * truths.sum()
    _, owners = np.unique(users, return_inverse=True)

    def by_user(values: np.ndarray) -> np.ndarray:
        """From [..., N] to the weighted sums [..., users], which make each draw cheap."""
        return np.apply_along_axis(lambda row: np.bincount(owners, row * weights), -1, values)

    taken_totals, taken_sizes = by_user(taken * truths), by_user(taken)
    totals, sizes = by_user(truths), by_user(np.ones(len(truths)))

    def measure(counts: np.ndarray) -> np.ndarray:
        """[2, models, shares, draws]: the mean label of those taken, and the share of the total that they hold."""
        with np.errstate(invalid="ignore", divide="ignore"):
            means = (taken_totals @ counts.T) / (taken_sizes @ counts.T)
            overall = (counts @ totals) / (counts @ sizes) if has_total else np.nan
            return np.stack([means, np.minimum(shares[:, None] * means / overall, 1)])

    def by_model(values: Any) -> dict[str, Any]:
        return dict(zip(scores, values, strict=True))

    once_each = np.ones(len(sizes))
    means, caught = measure(once_each[None])[..., 0]
    mean_draws, caught_draws = draws_of(measure, np.arange(len(sizes)), once_each)
    return [
        {
            "top": share,
            "examples": round(taken[0, place].sum()),
            "least_score": scores["model"][taken[0, place] > 0].min(),
            **by_model(caught[:, place] / share),
            "mean": by_model(means[:, place]),
            "mean_interval": by_model(map(_interval, mean_draws[:, place])),
            "caught": by_model(caught[:, place]),
            "caught_interval": by_model(map(_interval, caught_draws[:, place])),
        }
        for place, share in enumerate(shares)
    ]


def _interval(draws: np.ndarray) -> list[float] | None:
    """None where all draws agree, as when the few that are taken are all cases. That is luck, and no certainty."""
    interval = interval_of(draws)
    return interval if interval and interval[0] < interval[1] else None


def _taken(scores: np.ndarray, weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """[shares, N]: how much of each example is among the highest scores. Tied scores share a place evenly."""
    _, places = np.unique(-scores, return_inverse=True)
    at_place = np.bincount(places, weights)
    above = at_place.cumsum() - at_place
    room = shares[:, None] * weights.sum() - above
    return (room / at_place).round(9).clip(0, 1)[:, places]
