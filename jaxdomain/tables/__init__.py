"""The typed, sorted log, in shards of whole users."""

from jaxdomain.tables.events import read_events
from jaxdomain.tables.ids import hash_ids
from jaxdomain.tables.log import EventLog, Shard
from jaxdomain.tables.output import check_output, write_table

__all__ = ["EventLog", "Shard", "check_output", "hash_ids", "read_events", "write_table"]
