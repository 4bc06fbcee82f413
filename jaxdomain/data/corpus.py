"""What every dataset is made from."""

import dataclasses
from typing import Self

from jaxdomain.data.store import encode_log
from jaxdomain.histories import Histories
from jaxdomain.labels import Holdout
from jaxdomain.tables import EventLog
from jaxdomain.tokenizer import DomainTokenizer


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A log, the part of it that nothing may be fitted on, and its tokens."""

    log: EventLog
    holdout: Holdout
    tokenizer: DomainTokenizer
    histories: Histories

    @classmethod
    def of(cls, log: EventLog, holdout: Holdout, tokenizer: DomainTokenizer) -> Self:
        """With the tokens in memory."""
        return cls(log, holdout, tokenizer, encode_log(log, tokenizer))
