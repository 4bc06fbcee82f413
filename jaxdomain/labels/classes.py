"""The values of a label column: whether they are numbers, which are missing, and which spell the same class."""

import logging
from collections.abc import Sequence

import polars as pl

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.ingest.names import fold, listing
from jaxdomain.ingest.numbers import is_missing, looks_numeric, parse_numbers
from jaxdomain.ingest.values import TRUTHS, as_text
from jaxdomain.tasks import Task

logger = logging.getLogger(__name__)

# A single letter may be a class of its own. It stands for yes or no only beside one of these.
_COMPANIONS = {
    "y": {"n", "yes", "no"},
    "n": {"y", "yes", "no"},
    "t": {"f", "true", "false"},
    "f": {"t", "true", "false"},
}


def are_numbers(pieces: Sequence[pl.Series], config: LabelsConfig) -> bool:
    """Whether to read a label column, given in pieces, as numbers and not as the names of classes."""
    if config.task is not None and Task.named(config.task).needs_numbers:
        return True
    texts = [as_text(piece).drop_nulls() for piece in pieces if not piece.dtype.is_numeric()]
    if any(text.is_in(config.classes).any() for text in texts):
        return False
    if any(text.str.to_lowercase().is_in(["true", "false", "yes", "no"]).any() for text in texts):
        return False
    if config.task is not None:  # of classes, where a name beside numbers is one more class, and no mistake
        known = [text.filter(~is_missing(text)) for text in texts]
        return all(looks_numeric(text) and not parse_numbers(text, ".").has_nulls() for text in known)
    return all(map(looks_numeric, texts))


def words_for_missing(pieces: Sequence[pl.Series], config: LabelsConfig) -> list[str]:
    """The words among the names of classes that stand for no label, such as `NA`, `null` and `?`.

    `none` is a usual name for a class, as in none, card, loan. It is missing only where the rest say yes or no.
    """
    names = pl.concat(as_text(piece).unique() for piece in pieces).drop_nulls().unique()
    suspects = names.filter(is_missing(names))
    others = {fold(name) for name in names.filter(~is_missing(names))}
    if not others <= TRUTHS.keys():
        suspects = suspects.filter(suspects.str.to_lowercase() != "none")
    return [word for word in suspects if word not in config.classes]


def simplest(labels: pl.Series) -> pl.Series:
    """The labels in the type and spelling that they would have in any file format."""
    if labels.dtype == pl.String:
        labels = _one_spelling(labels)
        return labels == "true" if labels.is_in(["true", "false"]).all() else labels
    if labels.dtype.is_float() and ((labels == labels.round()) & (labels.abs() < 2**53)).all():
        return labels.cast(pl.Int64)
    return labels


def _one_spelling(labels: pl.Series) -> pl.Series:
    """Merges classes that differ only in case or spaces, or in their words for yes and no."""
    counts = labels.alias("name").value_counts()
    names = counts.sort("count", "name", descending=[True, False])["name"].to_list()
    words = set(map(fold, names))
    letters = words & _COMPANIONS.keys()
    say_yes_or_no = words <= TRUTHS.keys() and all(words & _COMPANIONS[letter] for letter in letters)

    if say_yes_or_no and len(words) > len({TRUTHS[word] for word in words}):
        chosen = {name: str(TRUTHS[fold(name)]).lower() for name in names}
    else:
        commonest = dict[str, str]()
        chosen = {}
        for name in names:
            word = fold(name) if say_yes_or_no or len(name) > 1 else name  # A and a may be two classes
            chosen[name] = commonest.setdefault(word, name)

    changed = [f"{name!r} as {new!r}" for name, new in chosen.items() if name != new]
    if not changed:
        return labels
    logger.info("Some labels are spelled in several ways. Reading %s.", listing(changed, 6))
    return labels.replace(chosen)
