"""What the user tells `init`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxdomain.config.tables import Parsing
from jaxdomain.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hints:
    """The flags of `init`, which are described there. What they leave open is proposed from the data."""

    parsing: Parsing = dataclasses.field(default_factory=Parsing)
    user: str | None = None
    time: str | None = None
    unchanging: Sequence[str] = ()
    labels: str | None = None
    features: str | None = None
    event_label: str | None = None
    label_keys: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Keys of `labels`. An empty `cutoff` says that there is none."""
    output: str | None = None

    @property
    def has_labels(self) -> bool:
        return self.labels is not None or self.event_label is not None

    def check(self) -> None:
        """Refuses flags that lack the table that they are about."""
        if self.labels is None and self.label_keys.keys() & {"label", "cutoff", "user"}:
            raise InputError("--label, --cutoff and --label-user name columns of a label table. Give --labels.")
        if not self.has_labels and (self.features is not None or self.label_keys):
            flag = next(iter(self.label_keys), "features")
            raise InputError(f"--{flag} is about labelled examples. Give --labels or --event-label.")

    @property
    def log_split(self) -> str | None:
        """The log's own column of splits."""
        return None if self.labels else self.label_keys.get("split")
