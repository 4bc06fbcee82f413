"""What a model or a tokenizer of version 1 or 2 has learned from. Whatever it did not record is assumed to be seen."""

import json
from collections.abc import Mapping
from typing import Any

_NEVER = -(2**63)
_ALWAYS = 2**63 - 2


def upgrade_seen(files: Mapping[str, bytes], has_head: bool) -> Mapping[str, bytes]:
    """A folder's files, with the seen.json that they lack if they are older than that file.

    Such a folder holds at most the time of each user's last event in pre-training. It says nothing of the labels.
    """
    if "seen.json" in files:
        return files
    import safetensors.numpy  # every config imports this package, and `--help` should not wait for NumPy

    came_from_torch = json.loads(files.get("statistics.json", "{}")).get("imported", False)
    has_times = "seen.safetensors" in files and not came_from_torch
    latest = _ALWAYS
    if has_times:
        latest = int(safetensors.numpy.load(files["seen.safetensors"])["times"].max(initial=_NEVER))
    summary = {
        "is_partial": has_times,
        "exhausted_log": _NEVER,
        "events": _reach(assumed=_NEVER if has_times else _ALWAYS),
        "trained": _reach(assumed=_NEVER),
        "chosen": _reach(assumed=latest if has_head else _NEVER),
    }
    return {**files, "seen.json": json.dumps(summary).encode()}


def _reach(assumed: int) -> dict[str, Any]:
    return {"unnamed": _NEVER, "spared": "AA==", "assumed": assumed}  # a sieve of one empty byte spares nobody
