"""What a caller asks to have scored, and reading it."""

import dataclasses
import datetime
from collections.abc import Collection, Mapping
from typing import Any

from jaxdomain.config.tables import Parsing
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import listing
from jaxdomain.ingest.opening import is_table
from jaxdomain.labels import NO_CUTOFF, Examples, FeatureKind, read_unlabelled, subject_of
from jaxdomain.labels.cutoffs import possible_cutoffs
from jaxdomain.labels.feature_columns import other_columns
from jaxdomain.labels.reading import open_labels
from jaxdomain.scoring.predictor import Predictor
from jaxdomain.tables import EventLog

Cutoff = str | datetime.date | None


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments that all ways of scoring share. `Scorer.predict` describes them."""

    events: Any
    examples: Any = None
    features: Any = None
    cutoff: Cutoff = None
    since: Cutoff = None
    parsing: Parsing | None = None
    accept: Collection[str] = ()

    def read(
        self, predictor: Predictor, feature_kinds: Mapping[str, FeatureKind], needs_history: bool = True
    ) -> tuple[EventLog, Examples]:
        """The log, and the examples with the features of these names. `Subject` explains `needs_history`."""
        subject = subject_of(predictor.labels_config(self.parsing), cutoff=self.cutoff, since=self.since)
        subject = dataclasses.replace(subject, needs_history=needs_history)
        log = predictor.read_log(self.events, self.parsing, subject.needs_event_ids)
        examples = read_unlabelled(self.examples, log, subject, features=self.features, feature_kinds=feature_kinds)
        if examples.cutoffs[0] == NO_CUTOFF and is_table(self.examples) and not isinstance(self.examples, Examples):
            table = open_labels(self.examples, log, subject.config)
            featurizer = predictor.saved.featurizer
            known = [*subject.reserved_columns(log), *(featurizer.given if featurizer else ())]
            if dates := possible_cutoffs(table, other_columns(table, known)):
                raise InputError(
                    f"{table.name} has no cutoffs, so each example would see its user's whole history, but it has "
                    f"dates in {listing(dates)}. Rename the column of cutoffs to '{subject.config.cutoff}'. If there "
                    "is none, remove those columns."
                )
        return log, examples
