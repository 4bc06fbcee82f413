"""How fields become tokens."""

from typing import Literal, Self

import pydantic
from pydantic import PositiveInt

from jaxdomain.record import Record

Layout = Literal["event", "flat"]
CalendarPart = Literal["month", "day", "weekday", "hour"]

MIN_USERS = 3


class TokenizerConfig(Record):
    """The sizes of the vocabulary, and what is taken from the time column."""

    num_bins: PositiveInt = 21
    """Quantile bins of an amount's magnitude or of a number."""
    max_categories: PositiveInt = 200_000
    """The most values that a category keeps; the others become its `unseen` token. 256 for a plain language model."""
    min_users: PositiveInt = MIN_USERS
    """Distinct users who must have a value for it to get a token or a feature, or half of all if that is fewer."""
    text_vocab_size: int = pydantic.Field(default=1024, ge=256)
    """BPE pieces of a text field, the 256 bytes included."""
    text_slots: PositiveInt = 8
    """Pieces of a text that the event layout keeps."""
    values: bool = True
    """Whether numbers and amounts are also kept as continuous values, beside their bins."""
    gap: bool = True
    """Whether an event has a token for the time since the one before."""
    calendar: tuple[CalendarPart, ...] | None = None
    """The calendar parts that get tokens. By default, those that vary in the log."""

    def for_softmax(self) -> Self:
        """With the default that suits a plain language model, which has a logit for each token at each position."""
        return self.with_defaults(max_categories=min(self.max_categories, 256))
