"""Files and data frames to typed, sorted tables."""

from jaxdomain.tables.events import read_events
from jaxdomain.tables.examples import NO_CUTOFF, Examples
from jaxdomain.tables.holdout import Holdout
from jaxdomain.tables.ids import hash_ids
from jaxdomain.tables.keyed import Kind
from jaxdomain.tables.labels import read_examples
from jaxdomain.tables.log import EventLog, Shard
from jaxdomain.tables.matching import examples_at
from jaxdomain.tables.output import check_output, write_table
from jaxdomain.tables.propose import Proposal, propose_schema

__all__ = [
    "NO_CUTOFF",
    "EventLog",
    "Examples",
    "Holdout",
    "Kind",
    "Proposal",
    "Shard",
    "check_output",
    "examples_at",
    "hash_ids",
    "propose_schema",
    "read_events",
    "read_examples",
    "write_table",
]
