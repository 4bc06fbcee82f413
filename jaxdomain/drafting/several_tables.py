"""What several files are to each other: tables of events, and tables that those look values up in."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from jaxdomain.config.tables import Join, Parsing, Spelling, name_of
from jaxdomain.drafting.proposal import Proposal, propose_schema, readable_columns
from jaxdomain.drafting.roles import choose_user, time_evidence
from jaxdomain.drafting.sample import Column, sample_columns
from jaxdomain.errors import InputError
from jaxdomain.ingest.joins import Dimension
from jaxdomain.ingest.names import find_column, fold, listing
from jaxdomain.ingest.opening import open_table
from jaxdomain.ingest.reader import Table

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class _File:
    path: str
    table: Table
    columns: list[Column]

    @classmethod
    def of(cls, path: str, parsing: Parsing) -> "_File":
        table = open_table(path, parsing, "events")
        return cls(path, table, sample_columns(table, readable_columns(table)[0]))

    @property
    def others(self) -> list[Column]:
        """The columns that are not times."""
        return [each for each in self.columns if time_evidence(each, self.table.parsing.time_format) < 2]

    @property
    def has_times(self) -> bool:
        return len(self.others) < len(self.columns)


def propose_tables(
    paths: Sequence[str], user: str | None, time: str | None, parsing: Parsing, **options: Any
) -> dict[str, Proposal]:
    """A proposal for each table of events, by a name for it, with the other files as its joins.

    A file is joined if it has one row for each value of a column that repeats in another. One with a time and the
    user column holds events instead: joined, its values would be known before their time.
    """
    if not paths:
        raise InputError("Name the log, as in `jaxdomain init events.csv`.")
    if len(paths) == 1:
        return {name_of(paths[0]): propose_schema(paths[0], user, time, parsing, **options)}
    if len(set(map(name_of, paths))) < len(paths):
        raise InputError(
            "Some of these files have one name. If they are parts of one table, give their folder or glob."
        )
    files = [_File.of(path, parsing) for path in paths]
    main = max(files, key=lambda file: (file.has_times, len(file.columns[0].text) if file.columns else 0))
    named = [name for file in files if file is not main and file.has_times for name in file.table.columns]
    if options["labels"] is not None:
        named = open_table(options["labels"], Parsing(), "labels", main.table.columns).columns
    user = user or choose_user(main.others, named, main.table)[0].name
    keys = {(file, other): key for file in files for other in files if (key := _key(file, other, user))}
    joined = {other for _, other in keys} - {main}
    for file in (file for file in files if file in joined and file.has_times):
        logger.warning(
            "%s is joined, but has times in %s. Its values count as known at every event: remove any that came later.",
            file.path,
            listing(column.name for column in file.columns if column not in file.others),
        )
    spelling, proposals = _spelling(main), {}
    for file in (file for file in files if file not in joined):
        own, reached = list[Join](), [file]
        for linked in reached:  # a joined table may hold the keys of the next
            for other in (other for other in files if other in joined - {*reached} and (linked, other) in keys):
                own.append(Join(path=other.path, key=keys[linked, other], **spelling))
                reached.append(other)
        known = [name for each in reached for name in each.table.columns]
        own_user, own_time = (name if name and find_column(name, known) else None for name in (user, time))
        label, key = (name if name and file.table.has(name) else None for name in (options["event_label"], parsing.id))
        own_options: dict[str, Any] = options | {"event_label": label}
        try:
            reading = parsing.replace(join=own, id=key) if own or key != parsing.id else parsing
            proposals[name_of(file.path)] = propose_schema(file.path, own_user, own_time, reading, **own_options)
        except InputError as error:
            raise InputError(
                f"{error}\n{file.path} is taken for a table of events, since it does not have one row for each value "
                "of a column that it shares with another file."
            ) from None
    return proposals


def _key(file: _File, other: _File, user: str) -> str | None:
    """The column by which `other` can be joined to `file`."""
    for key in other.others if other is not file else ():
        is_key = len(key.distinct) == len(key.text) and not (other.has_times and other.table.has(user))
        for column in (each for each in file.others if is_key and fold(each.name) == fold(key.name)):
            if len(column.distinct) < column.text.count():
                rows = Dimension.read(other.path, Join(key=key.name, **_spelling(other)), file.table, {})
                if (rows.find(column.distinct) >= 0).mean() > 0.2:
                    return key.name
    return None


def _spelling(file: _File) -> dict[str, Any]:
    return file.table.parsing.model_dump(include=set(Spelling.model_fields), exclude_unset=True)
