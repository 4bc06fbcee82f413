"""The settings of a run of version 1 or 2, which did not store its config.

Version 2 stored its release's defaults instead, by the name of each config class. Version 1 stored nothing, so its
defaults are written down here.
"""

import sys
from collections.abc import Mapping
from typing import Any

import pydantic
from etils import epath

from jaxdomain.errors import DamagedError
from jaxdomain.storage.runs import TOKENS

Defaults = dict[str, dict[str, Any]]
"""The default of each optional key, by the name of its class."""

DEFAULTS_FILE = "defaults.json"

_SPELLING = dict(
    encoding="utf-8",
    separator=None,
    decimal=None,
    time_format=None,
    time_zone=None,
    sheet=None,
    skip_unreadable=False,
)
_PARSING = dict(
    _SPELLING,
    columns=None,
    constant_user=None,
    user_from_file_name=False,
    join_continued_rows=False,
    time_of_day=None,
)
_TRAINING = dict(
    num_epochs=10,
    max_steps=None,
    per_device_batch_size=32,
    gradient_accumulation_steps=4,
    learning_rate=3e-4,
    lr_scheduler_type="cosine",
    warmup_steps=500,
    warmup_ratio=None,
    weight_decay=0.01,
    max_grad_norm=1.0,
    precision="auto",
    eval_steps=500,
    early_stopping_patience=None,
    seed=42,
)
FIRST_DEFAULTS: Defaults = {
    "EventsConfig": _PARSING,
    "LabelsConfig": dict(
        _SPELLING,
        path=None,
        rule=None,
        features=None,
        task=None,
        user=None,
        cutoff="cutoff",
        label="label",
        split="split",
        weight=None,
        use_features=None,
        ignore_features=[],
        categorical_features=[],
        split_by=None,
        valid_share=0.15,
        test_share=0.15,
        horizon=None,
        delay=None,
    ),
    "LabelRule": dict(field=None, where={}, cutoffs=[], every=None, start=None, end=None, active_within=None),
    "TokenizerConfig": dict(
        num_bins=21,
        max_categories=256,
        min_users=3,
        text_vocab_size=1024,
        text_slots=8,
        gap=True,
        calendar=None,
    ),
    "ModelConfig": dict(
        preset="tiny",
        layout="event",
        positions="rope",
        context=None,
        num_layers=None,
        num_heads=None,
        hidden_size=None,
        mlp_size=None,
        dropout=0.0,
        attention="auto",
    ),
    "DomainTransformerConfig": dict(positions="rope", dropout=0.0),
    "TrainConfig": _TRAINING,
    "PretrainConfig": dict(_TRAINING, eval_share=0.05),
    "FinetuneConfig": dict(
        _TRAINING,
        num_epochs=3,
        gradient_accumulation_steps=1,
        learning_rate=1e-4,
        mode="full",
        pretrained=None,
        head_learning_rate=1.5e-4,
        head_first_steps=None,
        head_first_learning_rate=6e-3,
        cross_l2=0.0,
        lora_rank=64,
        lora_dropout=0.1,
        summaries=True,
        share_rows=True,
    ),
    "HeadConfig": dict(
        num_members=8,
        plr_size=4,
        plr_frequencies=4,
        cross_layers=1,
        cross_rank=16,
        deep_sizes=[32],
        mlp_size=32,
        dropout=0.1,
        feature_dropout=0.4,
    ),
    "PartitionsConfig": dict(events=None, examples=None),
    "Recipe": dict(
        shapes={
            "tiny": dict(num_layers=2, num_heads=2, hidden_size=64, mlp_size=192, context=128),
            "small": dict(num_layers=6, num_heads=4, hidden_size=256, mlp_size=768, context=512),
            "24m": dict(num_layers=24, num_heads=16, hidden_size=256, mlp_size=896, context=2048),
            "330m": dict(num_layers=24, num_heads=16, hidden_size=1024, mlp_size=3072, context=2048),
        },
        pretrain={
            "tiny": dict(
                gradient_accumulation_steps=1,
                per_device_batch_size=16,
                learning_rate=4e-3,
                eval_steps=200,
                max_steps=600,
            ),
            "small": dict(gradient_accumulation_steps=1, learning_rate=1e-3, max_steps=20_000),
        },
        finetune={
            "tiny": dict(learning_rate=2e-3, head_learning_rate=1e-3, eval_steps=50, max_steps=200),
            "small": dict(learning_rate=5e-4, head_learning_rate=2.5e-4, eval_steps=50, max_steps=2000),
        },
        batch_size=128,
        joint_rows=[4, 32],
        head_epochs=8,
        head_steps=[100, 20_000],
        head_evaluations=4,
        head_decay=[200, 0.3],
    ),
    # These two came with version 2, whose file leaves them out.
    "Join": dict(_SPELLING, trim_decimals=True, path=None, column=None, name=None),
    "TableConfig": dict(
        _PARSING,
        trim_decimals=True,
        id=None,
        static_rows=False,
        id_spelling=None,
        join=[],
        path=None,
        user=None,
        fields={},
    ),
}
"""The optional keys that decide a result, as each class was first released."""

_LENGTH_KEYS = {"max_steps", "min_steps", "min_epochs", "evaluations", "patience"}


def settings_of_older_run(folder: epath.Path, sections: Mapping[str, Any]) -> dict[str, Any]:
    """What settings.json would hold for these sections of a config, in a folder that was started without that file."""
    defaults = FIRST_DEFAULTS | _read_defaults(folder)
    # A label table's other columns were features unless some were named.
    defaults["LabelsConfig"] = defaults["LabelsConfig"] | {"use_features": "all"}
    recipe = _as_recipe(defaults["Recipe"])
    is_from_python = not (folder / TOKENS).exists()
    if is_from_python and not defaults["Recipe"].get("in_python"):
        # At first the Python functions took no preset, and held out no users.
        recipe |= {"pretrain": {}, "finetune": {}}
        defaults["PretrainConfig"] = defaults["PretrainConfig"] | {"eval_share": 0}
    return {"config": _by_place(sections, defaults), "given": {}, "recipe": recipe}


def _read_defaults(folder: epath.Path) -> Defaults:
    file = folder / DEFAULTS_FILE
    if not file.exists():
        return {}
    try:
        return pydantic.TypeAdapter(Defaults).validate_json(file.read_bytes())
    except pydantic.ValidationError:
        raise DamagedError(f"{file} is damaged. Copy it from another run of the release that began this one.") from None


def _by_place(value: Any, defaults: Defaults) -> Any:
    """The defaults of each record within `value`, nested as the records are. None where there is no record."""
    if isinstance(value, pydantic.BaseModel):
        sections = _by_place(dict(value), defaults) or {}
        return defaults.get(type(value).__name__, {}) | sections
    if isinstance(value, Mapping):
        found = {key: _by_place(each, defaults) for key, each in value.items()}
        return {key: each for key, each in found.items() if each is not None} or None
    if isinstance(value, tuple) and any(isinstance(each, pydantic.BaseModel) for each in value):
        return [_by_place(each, defaults) for each in value]
    return None


def _as_recipe(stored: Mapping[str, Any]) -> dict[str, Any]:
    recipe = {"newest": False, "refresh_share": 0.2} | {key: stored[key] for key in stored if key != "in_python"}
    recipe["infers_totals"] = False
    recipe["many_examples"] = stored.get("many_examples") or sys.maxsize
    for stage in ("pretrain", "finetune"):
        recipe[stage] = {preset: _as_stage_recipe(row) for preset, row in stored[stage].items()}
    return recipe


def _as_stage_recipe(row: Mapping[str, Any]) -> dict[str, Any]:
    """One row held both the values of config keys and the rule for the stage's length."""
    values = {key: value for key, value in row.items() if key not in _LENGTH_KEYS}
    length = {key: value for key, value in row.items() if key in _LENGTH_KEYS}
    return {"values": values, "length": length or None}
