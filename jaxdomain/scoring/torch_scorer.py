"""The scorer of a PyTorch export, which can also be trained further and saved again."""

import dataclasses
import logging
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxdomain import storage
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.export import ExampleDataset, write_export
from jaxdomain.ingest.opening import is_table
from jaxdomain.labels import read_examples, subject_of
from jaxdomain.labels.reading import open_labels
from jaxdomain.scoring.blocks import rows_of
from jaxdomain.scoring.products import Embeddings, Scores
from jaxdomain.scoring.request import Request
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.tables import EventLog

if TYPE_CHECKING:
    from jaxdomain.export.backend import TorchBackend
    from jaxdomain.export.modules import JointFusionModel

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, repr=False)
class TorchScorer(Scorer):
    """A `Scorer` whose weights are those of its `module`: train or move that, and `predict` and `save` follow."""

    backend: "TorchBackend"

    @property
    def module(self) -> "JointFusionModel":
        """The whole scorer as one `torch.nn.Module`. It takes batches of `dataset`'s items as keyword arguments."""
        return self.backend.module

    def dataset(
        self,
        events: Any,
        examples: Any = None,
        features: Any = None,
        *,
        split: Literal["train", "valid", "test"] | None = None,
        config: LabelsConfig | None = None,
    ) -> ExampleDataset:
        """The module's inputs for each example, in order, by the model's own tokenizer and feature transforms.

        Args:
            events: The log, with the columns of training.
            examples: A table with the user column and `cutoff`, and any features. By default, every user of the log.
            features: More features, keyed by the user column and cutoff.
            split: Take only this split's examples, with their labels and weights.
            config: With `split`, other names for the label table's columns, how to split it, and the like.
        """
        if config is not None and split is None:
            raise InputError("`config` says how to read labels, which only a `split` has. Give one, or leave it out.")
        featurizer, target, columns = self.saved.featurizer, self.saved.config.target, {}
        needed = featurizer.given if featurizer else {}
        if split is None:
            product = Scores() if featurizer else Embeddings()
            log, examples = product.read(self, Request(events, examples, features))
        elif target is None:
            raise InputError("This model is only pre-trained, so it has no head to train on labels. Leave `split` out.")
        else:
            log = self.read_log(events, None, subject_of(self.saved.config.labels).needs_event_ids)
            labels = self._labels(examples, log, config.model_dump(exclude_unset=True) if config else {})
            examples = read_examples(examples, log, labels, features=features, feature_kinds=needed)
            if split not in examples.splits:
                raise InputError(f"No example has the split {split!r}. Use: {', '.join(np.unique(examples.splits))}.")
            examples = examples.take(examples.splits == split)
            columns = {"labels": target.encode(examples.labels), "weights": examples.weights}
        if featurizer is not None:
            columns |= featurizer.features(log, examples)._asdict()
        return ExampleDataset(list(rows_of(self.saved, log, examples, shared=False)), columns)

    def save(self, path: storage.PathLike) -> None:
        """Writes an export with the module's present weights, and so without the metrics of those it came with."""
        write_export(path, self.saved.without_metrics(), self.module.tensors())

    def _labels(self, examples: Any, log: EventLog, changes: dict[str, Any]) -> LabelsConfig:
        """With the names that columns had in training. A label table may lack them, as it could in 0.1.0."""
        config = self.saved.config.labels.replace(**{"rule": None} | changes)
        names = {role: name for role, name in self.saved.columns.items() if role not in changes}
        if config.split_by or config.valid_from or config.test_from:
            names.pop("split", None)
        source = config.path if examples is None else examples
        if source is None:
            return config.replace(**names)
        if not names or not is_table(source):
            return config
        table = open_labels(source, log, config)
        for role, name in names.items():
            if table.has(name):
                config = config.replace(**{role: name})
            else:
                logger.warning(
                    "%s has no column '%s', which held each example's %s in training.", table.name, name, role
                )
        return config
