"""What an export of version 2 kept although it no longer fitted the other weights."""

from collections.abc import Mapping
from typing import Any


def outdated_heads(manifest: Mapping[str, Any], statistics: Mapping[str, Any]) -> tuple[str, ...]:
    """The objectives' heads to leave out. PyTorch could not train that of `forecast`, and saved without the metrics."""
    was_saved_by_pytorch = manifest["format_version"] < 3 and "metrics" not in statistics
    return ("objectives_forecast",) if was_saved_by_pytorch else ()
