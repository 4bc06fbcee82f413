"""A config's tables in memory, for the commands that write no run."""

from typing import NamedTuple, Self

from jaxdomain.config.run import RunConfig
from jaxdomain.config.settings import Settings
from jaxdomain.data import Corpus
from jaxdomain.data.prepared import Labelled
from jaxdomain.labels import Holdout
from jaxdomain.tables import EventLog, read_events
from jaxdomain.tokenizer import DomainTokenizer
from jaxdomain.workflows.holding_out import fix_holdout
from jaxdomain.workflows.spec import RunSpec


class RunTables(NamedTuple):
    """The log and any examples of a run, read straight from their files."""

    spec: RunSpec
    log: EventLog
    labelled: Labelled | None

    @classmethod
    def read(cls, config: RunConfig, settings: Settings | None = None) -> Self:
        """Reads the tables as a run with these settings would, by default a new one.

        Of several questions, the first that can be read stands for all.
        """
        spec = RunSpec.of(config, settings or Settings())
        events = spec.config.events
        log = read_events(events.source, events.to_schema(), events.to_parsing())
        if not config.asked:
            return cls(spec, log, None)
        holdout, examples = fix_holdout(spec, log)
        name = next(iter(examples or config.asked))
        question = spec.asking(name)
        return cls(question, log, question.label(log, examples.get(name) or question.read_examples(log), holdout))

    @property
    def holdout(self) -> Holdout:
        """The part of the log that nothing may be fitted on."""
        return self.labelled.holdout if self.labelled else Holdout.of(self.log)

    def fit_tokenizer(self) -> DomainTokenizer:
        return self.spec.fit_tokenizer(self.log, self.holdout)

    def corpus(self) -> Corpus:
        """Tokenizes the whole log."""
        return Corpus.of(self.log, self.holdout, self.fit_tokenizer())
