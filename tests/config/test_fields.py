import pytest

from jaxdomain.config.fields import edits_to_match
from jaxdomain.config.tables import EventsConfig


def one_table(**fields):
    return EventsConfig(path="log.csv", user="user", time="time", fields=fields)


def tables(**fields_by_table):
    tables = {name: {"path": f"{name}.csv", "time": "at", "fields": fields} for name, fields in fields_by_table.items()}
    return EventsConfig(user="user", tables=tables)


DOSE = {"type": "number", "per": "drug"}
DOSE_SHOWN = '"dose": {"type": "number", "per": "drug"}'
WARD = tables(doses={"drug": "category", "dose": DOSE}, calls={"reason": "text"})


@pytest.mark.parametrize(
    ("given", "known", "edits"),
    [
        (one_table(b="text", a="amount"), one_table(a="amount", b="text"), []),
        (
            one_table(drug="category", dose="number", bed="category"),
            one_table(drug="category", dose=DOSE, note="text"),
            [
                'Add to events.fields: {"note": "text"}.',
                f"Change in events.fields: {{{DOSE_SHOWN}}}.",
                "Remove from events.fields: bed.",
            ],
        ),
        (
            tables(doses={"drug": "category"}, calls={"reason": "text"}),
            WARD,
            [f"Add to events.tables.doses.fields: {{{DOSE_SHOWN}}}."],
        ),
        (
            tables(doses={"drug": "category", "dose": DOSE}, rings={"reason": "text"}),
            WARD,
            ["Remove events.tables.rings.", 'Add the table events.tables.calls, with `fields: {"reason": "text"}`.'],
        ),
        (
            WARD,
            one_table(fee="amount"),
            ['It read one table. In place of events.tables, give a path, a time and `fields: {"fee": "amount"}`.'],
        ),
    ],
)
def test_the_advice_names_each_edit_under_the_key_that_takes_it(given, known, edits):
    assert edits_to_match(given, known.fields) == edits
