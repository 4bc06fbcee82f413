"""How much of a log the tokenizer cannot tell apart."""

import collections
import itertools

import numpy as np

from jaxdomain.batch import MISSING, UNSEEN
from jaxdomain.tables import EventLog
from jaxdomain.tokenizer.encoders import BinsPer, Category
from jaxdomain.tokenizer.tokenizer import DomainTokenizer

_LARGE_SHARE = 0.2


def unseen_shares(log: EventLog, tokenizer: DomainTokenizer) -> dict[str, float]:
    """For each field that can have unseen values: their share of its values, in the whole log or a random partition."""
    unseen = collections.Counter[str]()
    present = collections.Counter[str]()
    for shard in itertools.islice(log.shards(), 1 if log.shuffled else None):
        for encoder, (_, ids) in zip(tokenizer.encoders, tokenizer.columns(shard), strict=True):
            if isinstance(encoder, Category | BinsPer):
                unseen[encoder.field] += int(np.count_nonzero(ids == UNSEEN))
                present[encoder.field] += int(np.count_nonzero(ids != MISSING))
    return {field: unseen[field] / max(count, 1) for field, count in present.items()}


def describe_unseen(shares: dict[str, float]) -> str:
    return ", ".join(f"{share:.1%} of {field!r}" for field, share in shares.items())


def unseen_warnings(shares: dict[str, float]) -> list[str]:
    return [
        f"{share:.0%} of the values of {field!r} are unseen, and all look alike to the Transformer. Lower "
        "tokenizer.min_users or raise tokenizer.max_categories, or make it a `text` if its values are names."
        for field, share in shares.items()
        if share > _LARGE_SHARE
    ]
