"""Examples that are the same to a model: they must agree on their label, and lie in one split."""

import numpy as np
import polars as pl

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import listing, quote
from jaxdomain.ingest.times import show
from jaxdomain.labels.examples import NO_CUTOFF, Examples
from jaxdomain.labels.splits import split_numbers

_SHOWN = 3


def without_contradictions(examples: Examples, config: LabelsConfig, name: str) -> Examples:
    """Refuses examples that differ only in their labels, unless they are weighted, as shares of one outcome are."""
    if config.weight is not None:
        return examples
    rows = _identified(examples).with_columns(label=examples.labels)
    clashes = rows.filter(pl.col("identity").is_duplicated()).filter(pl.col("label").n_unique().over("identity") > 1)
    if clashes.is_empty():
        return examples
    problem = (
        f"{clashes.height:,} examples of {name} repeat one another with different labels: {_named(examples, clashes)}."
    )
    if not config.skip_unreadable or clashes.height == len(examples):
        raise InputError(
            f"{problem} Keep the right one of each, name a column that tells them apart in labels.use_features, or set "
            "labels.skip_unreadable: true to leave them out."
        )
    return examples.without(_mask(examples, clashes), f"{problem} They are left out.")


def without_copies(examples: Examples, name: str, *contents: np.ndarray) -> Examples:
    """Leaves out held-out examples that copy one of an earlier split. `contents` also tell examples apart."""
    rows = _identified(examples, *contents).with_columns(split=split_numbers(examples.splits))
    repeats = rows.filter(pl.col("identity").is_duplicated())
    copies = repeats.filter(pl.col("split") > pl.col("split").min().over("identity"))
    if copies.is_empty():
        return examples
    return examples.without(
        _mask(examples, copies),
        f"{copies.height:,} valid or test examples of {name} copy one of an earlier split: {_named(examples, copies)}. "
        "They would flatter the results, and are left out.",
    )


def _identified(examples: Examples, *contents: np.ndarray) -> pl.DataFrame:
    """Each example's `index`, and its `identity`: a hash of its user, time, features and any other contents."""
    columns = [*map(pl.Series, (examples.groups, examples.cutoffs, *contents)), *examples.features]
    frame = pl.DataFrame({str(number): column for number, column in enumerate(columns)})
    return frame.hash_rows().to_frame("identity").with_row_index()


def _mask(examples: Examples, rows: pl.DataFrame) -> np.ndarray:
    return np.isin(np.arange(len(examples)), rows["index"].to_numpy())


def _named(examples: Examples, rows: pl.DataFrame) -> str:
    firsts = rows.unique("identity", keep="first", maintain_order=True)["index"]
    names = []
    for row in firsts[:_SHOWN]:
        user = f"user {quote(examples.ids[row])}"
        cutoff = examples.cutoffs[row]
        names.append(user if cutoff == NO_CUTOFF else f"{user} at {show(cutoff)}")
    more = len(firsts) - len(names)
    return f"{listing(names)} and {more:,} more" if more else listing(names)
