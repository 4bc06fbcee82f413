"""Whether labels that are whole numbers may be ids, which a regression would average as if they were quantities.

A quantity's values are about as common as their neighbours, and rare somewhere in their range. Ids have no order, so
they are spread evenly, or in lumps.
"""

import re

import numpy as np

_MIN_EXAMPLES = 100  # fewer show no shape
_NAME_OF_IDS = re.compile(r"(?i:(^|[^a-z])(id|code|sku))$|[a-z](Id|ID|Code)$")


def sign_of_ids(labels: np.ndarray, column: str) -> str | None:
    """Why these whole numbers may be ids, as a clause. None if they look like counts or amounts."""
    if _NAME_OF_IDS.search(column):
        return "their column is named like one of ids"
    least, greatest = int(labels.min()), int(labels.max())
    if least >= 1000 and greatest < 1.1 * least:
        return f"they all lie between {least} and {greatest}"
    if len(labels) < _MIN_EXAMPLES or _is_surely_quantity(labels):
        return None
    if _are_lumpy(labels):
        return "some are far commoner than the numbers next to them"
    by_size, _ = np.histogram(labels, bins=8)
    if by_size.min() > 0.055 * len(labels):  # each eighth of the range has about half of an even share, or more
        return "large ones are about as common as small ones"
    return None


def _is_surely_quantity(labels: np.ndarray) -> bool:
    """Whether the labels have what ids seldom do: negative values, many zeros, or a long tail."""
    in_upper_half = labels > labels.min() / 2 + labels.max() / 2
    return bool(labels.min() < 0 or np.mean(labels == 0) >= 0.1 or in_upper_half.mean() < 0.06)


def _are_lumpy(labels: np.ndarray) -> bool:
    """Whether two labels are far more often equal than one step apart. In a quantity, both are about as likely.

    Quantities also pile up at their limits, at round numbers and at prices, so those values do not count.
    """
    values, counts = np.unique(labels, return_counts=True)
    steps = np.diff(values)
    are_neighbours = steps == np.gcd.reduce(steps)
    below = np.append(0, counts[:-1] * are_neighbours)
    above = np.append(counts[1:] * are_neighbours, 0)
    counted = ~np.isin(values % 10, (0, 5, 9)) & ~np.isin(values, (values.min(), values.max()))
    equal = np.sum(counts * (counts - 1), where=counted)
    one_apart = np.sum(counts * (below + above) / 2, where=counted)
    return bool(equal > 1.5 * one_apart + 5 * np.sqrt(one_apart + 1))
