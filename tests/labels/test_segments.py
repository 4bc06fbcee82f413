from datetime import date

import polars as pl
import pytest

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.labels import partitioning, read_examples
from jaxdomain.tables import read_events

DAYS = [date(2024, 1, day) for day in (1, 2, 3, 9, 9, 1)]
EVENTS = pl.DataFrame({"user": [1, 1, 1, 1, 2, 3], "time": DAYS, "amount": 1, "shop": ["a", "b", None, "c", "d", "e"]})
LABELS = pl.DataFrame(
    {"user": [3, 1, 2, 4], "cutoff": date(2024, 1, 5), "label": [0, 1, 0, 1], "split": "train"}
    | {"region": ["n", "s", None, "s"], "age": [30, 40, 50, 60]}
).with_columns(split=pl.Series(["train", "train", "valid", "test"]))


def read(schema, **keys):
    return read_examples(
        LABELS, read_events(EVENTS, schema, shard_events=4), LabelsConfig(use_features=["age"], **keys)
    )


def test_segments_come_from_the_table_or_the_past_and_change_nothing_that_a_model_sees(schema):
    examples = read(schema, segments=["Region", "age", "shop"])
    expected = {"Region": ["n", "s", None, "s"], "age": ["30", "40", "50", "60"], "shop": ["e", "b", None, None]}
    assert examples.segments.to_dict(as_series=False) == expected
    assert examples.features.columns == ["age"] and examples.fingerprint() == read(schema).fingerprint()
    stored = partitioning.from_frame(partitioning.to_frame(examples.take(slice(1, 2))), examples.features[1])
    assert stored.segments.rows() == [("s", "40", "b")]


@pytest.mark.parametrize("name", ["regoin", "label"])
def test_a_segment_that_is_no_such_column_is_refused_before_training(schema, name):
    with pytest.raises(InputError, match=f"no column '{name}' .*: region, age, amount, shop"):
        read(schema, segments=[name])
