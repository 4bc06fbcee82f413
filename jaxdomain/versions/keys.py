"""The keys that stored records have gained, lost or respelled.

When you add a key to a config class, add it to `ADDED`. When you remove a key from any record, add it to `DROPPED`. A
line holds for the class's subclasses too, wherever they are stored: in a model, a run's settings or a fingerprint.

A key that is neither stored nor in `ADDED` takes its default, which is enough for the records that training fits.
"""

from collections.abc import Mapping
from typing import Any

import pydantic

ADDED: dict[str, dict[str, Any]] = {
    "RunConfig": dict(questions={}),
    "Spelling": dict(trim_decimals=False, quotes=None),
    "Join": dict(personal=None),
    "_TableParsing": dict(
        id=None,
        static_rows=False,
        id_spelling=None,
        join=(),
        dates_alone=False,
        literal_ids=(),
        plus_sign=None,
        keep_copies=False,
    ),
    "Parsing": dict(tables={}),
    "LabelsConfig": dict(
        column=None,
        table=None,
        positive=None,
        valid_from=None,
        test_from=None,
        negatives_per_positive=50,
        classes=(),
        description=None,
        segments=(),
    ),
    "LabelRule": dict(table=None, max_examples=None, active_in=(), max_silence=None),
    "TokenizerConfig": dict(values=False),
    "ModelConfig": dict(visit=None, readout="last", embedding_dropout=0.0),
    "DomainTransformerConfig": dict(embedding_dropout=0.0),
    "Anchoring": dict(
        content_norm=None, reads_calendar=True, num_others=128, hidden_time=0.0, num_lags=0, base_losses=()
    ),
    "PretrainConfig": dict(keep_best=False),
    "FinetuneConfig": dict(embedding_dropout=None),
    "Recipe": dict(discovery=None, anchoring=dict(num_lags=0, base_losses=()), num_directions=0, repeat_credit=0.0),
    "TrainConfig": dict(step_bounds=None, optimizer="adamw"),
    "ObjectivesConfig": dict(next_event=1.0, forecast=1.0, contrastive=0.0),
}
"""For each key, the value that stands for how things went before it existed."""

DROPPED: dict[str, set[str]] = {
    "LabelsConfig": {"purge"},
}

STORED = "stored"
"""The context in which pydantic validates a record that was stored."""


def upgrade_keys(record: type[pydantic.BaseModel], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that any release stored for this kind of record, as today's class takes them."""
    keys = _respelled(stored)
    for ancestor in record.mro():
        dropped = DROPPED.get(ancestor.__name__, set())
        keys = {key: value for key, value in keys.items() if key not in dropped}
        keys = ADDED.get(ancestor.__name__, {}) | keys
    return keys


def _respelled(stored: Mapping[str, Any]) -> dict[str, Any]:
    keys = dict(stored)
    # Until the release that brought `quotes`, %Z skipped a zone's name, as %-Z does now.
    if keys.get("time_format") and "quotes" not in keys:
        keys["time_format"] = keys["time_format"].replace("%Z", "%-Z")
    return keys
