"""Several tables of events in one history, and tables that they look values up in."""

from datetime import datetime

import numpy as np
import polars as pl
import pytest
import yaml

import jaxdomain as jd
from jaxdomain.config.tables import EventsConfig
from jaxdomain.features import Featurizer
from jaxdomain.labels import Holdout, read_examples

PURCHASES = """home,time,product,amount
1,2024-01-03,007,5
1,2024-01-01,8,7
2,2024-01-02,9,2
2,2024-01-20,8,4
"""
PRODUCTS = "product;aisle;weight\n7;fruit;0,5\n8;=soap;1,25\n"
CALLS = "caller,day,topic\n1,03/01/2024,bill\n3,15/01/2024,fault\n"


@pytest.fixture
def keys(tmp_path):
    for name, text in dict(purchases=PURCHASES, products=PRODUCTS, calls=CALLS).items():
        (tmp_path / f"{name}.csv").write_text(text)
    fields = {"amount": "amount", "aisle": "category", "weight": "number"}
    join = [{"path": str(tmp_path / "products.csv"), "key": "product"}]
    calls = {"path": str(tmp_path / "calls.csv"), "user": "caller", "time": "day", "fields": {"topic": "category"}}
    purchases = {"path": str(tmp_path / "purchases.csv"), "time": "time", "join": join, "fields": fields}
    return {"user": "home", "tables": {"purchases": purchases, "calls": calls}}


def read(keys, **options):
    events = EventsConfig(**keys)
    return jd.read_events(events.source, events.to_schema(), events.to_parsing(), **options)


@pytest.mark.parametrize("size", [2, 100])
def test_tables_are_merged_by_time_and_each_is_read_in_its_own_way(keys, rows_of, caplog, size):
    assert rows_of(read(keys, shard_events=size)) == [
        ("1", datetime(2024, 1, 1), "purchases", 7, "=soap", 1.25, None),
        ("1", datetime(2024, 1, 3), "purchases", 5, "fruit", 0.5, None),
        ("1", datetime(2024, 1, 3), "calls", None, None, None, "bill"),
        ("2", datetime(2024, 1, 2), "purchases", 2, None, None, None),
        ("2", datetime(2024, 1, 20), "purchases", 4, "=soap", 1.25, None),
        ("3", datetime(2024, 1, 15), "calls", None, None, None, "fault"),
    ]
    assert "1 of the 4 events" in caplog.text and "such as '9'" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("products", PRODUCTS + "7;nuts;1\n", "more than one row for 1 keys of 'product', such as '7'"),
        ("products", "product,aisle,weight\nx,fruit,1\n", "4 of the 4 events"),
        ("products", "code,aisle,weight\n7,fruit,1\n", "events.join.key"),
        ("calls", "caller,day,topic\n1,2024-01-03T10:00Z,bill\n", "events.tables.purchases.time_zone"),
        ("calls", "caller,day,topic\n001,2024-01-03,bill\n", "two ids"),
        ("calls", "caller,day\n1,2024-01-03\n", "events.tables.calls.fields"),
    ],
)
def test_tables_that_do_not_go_together_are_refused(keys, tmp_path, name, text, message):
    (tmp_path / f"{name}.csv").write_text(text)
    with pytest.raises(jd.InputError, match=message):
        read(keys)


def test_a_rule_and_a_label_column_can_name_a_table(keys, tmp_path):
    rule = {"target": "sum", "table": "purchases", "field": "amount", "cutoffs": ["2024-01-03", "2024-01-12"]}
    config = jd.LabelsConfig(rule=rule, horizon="7d", valid_share=0, test_share=0)
    assert read_examples(None, read(keys), config).labels.to_list() == [5, 0, 0, 0]
    config = config.replace(rule=rule | {"target": "count", "table": "calls", "field": None})
    assert read_examples(None, read(keys), config).labels.to_list() == [1, 0]  # the calls end before the second horizon

    (tmp_path / "calls.csv").write_text("caller,day,topic,angry\n3,2024-01-15,fault,0\n1,2024-01-03,bill,1\n")
    examples = read_examples(None, read(keys), jd.LabelsConfig(column="angry", table="calls"))
    assert (examples.labels.to_list(), examples.counts.tolist()) == ([0, 1], [1, 3])
    with pytest.raises(jd.InputError, match=r"labels\.table is not set.*purchases, calls"):
        read_examples(None, read(keys), jd.LabelsConfig(column="angry"))


def test_what_may_mislead_is_pointed_out(keys, tmp_path, caplog):
    for rows, message in (("C1,2024-01-03,bill\n", "such as 'C1', is in another table"), ("", "holds no events")):
        (tmp_path / "calls.csv").write_text("caller,day,topic\n" + rows)
        read(keys)
        assert message in caplog.text


def test_each_table_has_summaries_of_its_own(keys):
    log = read(keys)
    labels = pl.DataFrame({"home": [1, 2, 3], "cutoff": datetime(2024, 1, 25), "label": [0, 1, 0], "split": "train"})
    _, raw = Featurizer.fit(log, examples := read_examples(labels, log), Holdout.of(log, examples))
    assert raw["calls: days since first event"].to_list() == [22, None, 10]
    assert raw["purchases: sum of 'purchases.amount'"].to_list() == [12, 6, 0]


def test_init_tells_events_from_tables_to_join(tmp_path, cli):
    rng, times = np.random.default_rng(0), pl.date_range(datetime(2024, 1, 1), datetime(2024, 10, 26), eager=True)
    tables = {
        "products": {"product_id": range(20), "aisle": ["fruit", "soap"] * 10, "launched": times[:20]},
        "sales": {"customer_id": np.arange(300) // 10, "day": times, "product_id": rng.integers(0, 20, 300)},
        "signups": {
            "customer_id": range(30),
            "product_id": range(30),
            "joined": times[:30],
            "channel": rng.choice(["web", "shop"], 30),
        },
    }
    for name, columns in tables.items():
        pl.DataFrame(columns).write_csv(tmp_path / f"{name}.csv")
    (tmp_path / "run.yaml").write_text(text := cli("init", *(tmp_path / f"{name}.csv" for name in tables)).out)
    proposed = yaml.safe_load(text)["events"]["tables"]
    assert list(proposed) == ["sales", "signups"] and proposed["sales"]["join"][0]["key"] == "product_id"
    assert "sales.aisle=" in cli("tokenize", tmp_path / "run.yaml").out
