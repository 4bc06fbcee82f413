"""The progress of a checkpoint of version 1 or 2."""

import math
from collections.abc import Mapping
from typing import Any

import yaml
from etils import epath

_FINETUNE_KEYS = ("mode", "cross_l2", "lora_dropout", "summaries", "share_rows")


def upgrade_older(checkpoint: epath.Path, stored: Mapping[str, Any], fresh: Mapping[str, Any]) -> dict[str, Any]:
    """Gives it the keys of today's progress, and lets a stage go on although its rows are now packed differently."""
    now = fresh["fingerprint"]
    fingerprint = _nested(stored["fingerprint"], _FINETUNE_KEYS if "finetune" in now else ())
    if "pretrain" in now:
        share = _eval_share(checkpoint, default=now["pretrain"].record.eval_share)
        fingerprint["pretrain"] = fingerprint.get("pretrain", {}) | {"eval_share": share}
    length = fresh["length"] if _was_planned_by(fresh["length"], stored) else None
    progress = {**stored, "fingerprint": fingerprint, "length": length}
    is_our_stage = "pretrain" in now or "finetune" in now
    if is_our_stage and _is_repacked(stored["num_rows"], fresh["num_rows"]):
        fingerprint["rows"] = progress["num_rows"] = fresh["num_rows"]
    return progress


def _nested(flat: Mapping[str, Any], of_finetune: tuple[str, ...]) -> dict[str, Any]:
    """The fingerprint had dotted names, and some keys of `finetune` stood at its top."""
    nested: dict[str, Any] = {}
    for dotted, value in flat.items():
        *sections, name = ("finetune", dotted) if dotted in of_finetune else dotted.split(".")
        node = nested
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return nested


def _eval_share(checkpoint: epath.Path, default: float) -> float:
    """The fingerprint lacked this key. A run recorded it beside its checkpoints, and the Python function did not."""
    file = checkpoint.parent.parent.parent / "resolved.pretrain.yaml"
    return yaml.safe_load(file.read_bytes())["pretrain"]["eval_share"] if file.exists() else default


def _was_planned_by(length: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
    """Whether these keys gave the stored number of steps. A preset's steps were often counted for one device."""
    if length["max_steps"] is not None:
        return stored["num_steps"] == length["max_steps"]

    def steps_at(batch_size: int) -> int:
        return length["num_epochs"] * math.ceil(stored["num_rows"] / batch_size)

    if stored["num_steps"] == steps_at(stored["batch_size"]):
        return True
    if length["step_bounds"] is None:
        return False
    fewest, most = length["step_bounds"]
    return stored["num_steps"] == min(max(steps_at(stored["rows_per_device"]), fewest), most)


def _is_repacked(before: int, now: int) -> bool:
    """Another packing of the same histories changes the number of rows by a few percent. Other users change it more."""
    return abs(now - before) <= max(before / 10, 4)
