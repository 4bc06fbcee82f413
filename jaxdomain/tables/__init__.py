"""Files and data frames to typed, sorted tables."""

from jaxdomain.tables.events import read_events
from jaxdomain.tables.examples import NO_CUTOFF, Examples
from jaxdomain.tables.holdout import Holdout
from jaxdomain.tables.labels import examples_at, read_examples
from jaxdomain.tables.log import EventLog, Shard
from jaxdomain.tables.output import check_output, write_table

__all__ = [
    "NO_CUTOFF",
    "EventLog",
    "Examples",
    "Holdout",
    "Shard",
    "check_output",
    "examples_at",
    "read_events",
    "read_examples",
    "write_table",
]
