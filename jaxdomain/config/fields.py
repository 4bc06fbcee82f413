"""How to edit a config so that its log has the fields that a model knows."""

import json
from collections.abc import Iterator, Mapping

from jaxdomain.config.tables import EventsConfig
from jaxdomain.schema import TABLE, Field

Fields = Mapping[str, Field]


def edits_to_match(events: EventsConfig, known: Fields) -> list[str]:
    """A sentence for each edit, which names the key as the config spells it. None are needed if the fields match."""
    if events.fields == known:
        return []
    known_tables = _by_table(known)
    if not events.tables and not known_tables:
        return list(_edits("events.fields", events.fields, known))
    if not known_tables:
        return [f"It read one table. In place of events.tables, give a path, a time and `fields: {_show(known)}`."]
    edits = [] if events.tables else ["It read several tables, which take the place of path, time and fields."]
    edits += [
        f"Remove events.tables.{name}."
        for name, table in events.tables.items()
        if table.fields and name not in known_tables
    ]
    for name, fields in known_tables.items():
        if name in events.tables:
            edits += _edits(f"events.tables.{name}.fields", events.tables[name].fields, fields)
        else:
            edits.append(f"Add the table events.tables.{name}, with `fields: {_show(fields)}`.")
    return edits


def _by_table(fields: Fields) -> dict[str, dict[str, Field]]:
    """The fields of each of several tables, under their own columns' names. A log of one table gives nothing."""
    if TABLE not in fields or any("." not in name for name in fields if name != TABLE):
        return {}
    tables: dict[str, dict[str, Field]] = {}
    for name, field in fields.items():
        if name != TABLE:
            table, _, column = name.partition(".")
            per = field.per and field.per.removeprefix(f"{table}.")
            tables.setdefault(table, {})[column] = field.replace(per=per)
    return tables


def _edits(key: str, given: Fields, known: Fields) -> Iterator[str]:
    if lacking := {name: field for name, field in known.items() if name not in given}:
        yield f"Add to {key}: {_show(lacking)}."
    if retyped := {name: field for name, field in known.items() if given.get(name, field) != field}:
        yield f"Change in {key}: {_show(retyped)}."
    if surplus := [name for name in given if name not in known]:
        yield f"Remove from {key}: {', '.join(surplus)}."


def _show(fields: Fields) -> str:
    """The fields as YAML that can be pasted, whatever their names hold."""
    spelled = {
        name: field.model_dump(exclude_defaults=True) if field.per else field.type for name, field in fields.items()
    }
    return json.dumps(spelled, ensure_ascii=False)
