"""The scorer of an export, which can also be trained further and saved again."""

import dataclasses
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from jaxdomain import storage
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.errors import InputError
from jaxdomain.export import ExampleDataset, tracing_problem, write_export
from jaxdomain.export.backend import ExportBackend
from jaxdomain.ingest.opening import is_table
from jaxdomain.labels import Examples, Holdout, read_examples, subject_of
from jaxdomain.labels.reading import open_labels
from jaxdomain.saved import weights_digest
from jaxdomain.scoring.blocks import rows_of
from jaxdomain.scoring.pretrained import Forecasts
from jaxdomain.scoring.products import Embeddings, Product, Scores
from jaxdomain.scoring.request import Request
from jaxdomain.scoring.scorer import Scored, Scorer
from jaxdomain.seen import ALWAYS, Seen
from jaxdomain.tables import EventLog

if TYPE_CHECKING:
    from jaxdomain.export.modules import JointFusionModel
    from jaxdomain.export.pretraining import PretrainingDataset

Split = Literal["train", "valid", "test"]

_FORECAST = "objectives.forecast."
_KEYS_OF_SPLITTING = {"split", "split_by", "valid_share", "test_share", "valid_from", "test_from"}


class _Lesson(NamedTuple):
    """A dataset that was handed out, and that the module may have been trained on since."""

    seen: Seen
    weights: str
    """The digest of the module's weights at the time."""


@dataclasses.dataclass(frozen=True, repr=False)
class TorchScorer(Scorer):
    """A `Scorer` whose weights are those of its `module`: train or move that, and `predict` and `save` follow.

    An export with ONNX graphs scores with those, and imports no PyTorch, until its `module` is asked for.
    """

    backend: ExportBackend
    _loaded_weights: str = dataclasses.field(init=False)
    _loaded_forecast: str = dataclasses.field(init=False)
    _lessons: list[_Lesson] = dataclasses.field(init=False, default_factory=list, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_loaded_weights", self._weights())
        object.__setattr__(self, "_loaded_forecast", self._weights(_FORECAST))

    @property
    def seen(self) -> Seen:
        """The export's record, with each `dataset` after which the weights have moved. Without one, it is unknown."""
        weights = self._weights()
        if weights == self._loaded_weights:
            return self.saved.seen
        learned = [lesson.seen for lesson in self._lessons if lesson.weights != weights]
        if not learned:
            return self.saved.seen.assuming(ALWAYS, has_head=self.saved.config.head is not None)
        return self.saved.seen.merge(*learned)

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
        split: Split | None = None,
        config: LabelsConfig | None = None,
    ) -> ExampleDataset:
        """The module's inputs for each example, in order, by the model's own tokenizer and feature transforms.

        Args:
            events: The log, with the columns of training.
            examples: A table with the user column and `cutoff`, and any features. By default, every user of the log.
            features: More features, keyed by the user column and cutoff.
            split: Take only this split's examples, with their labels and weights. Of valid and test, those that the
                model has learned from are left out.
            config: With `split`, other names for the label table's columns, how to split it, and the like.
        """
        if config is not None and split is None:
            raise InputError("`config` says how to read labels, which only a `split` has. Give one, or leave it out.")
        featurizer = self.saved.featurizer
        if split is None:
            product = Scores() if featurizer else Embeddings()
            log, examples = product.read(self, Request(events, examples, features))
            self._lessons.append(_Lesson(Seen.of_histories(log, examples), self._weights()))
            columns = {}
        else:
            task = self.saved.config.target
            if task is None:
                raise InputError(
                    "This model is only pre-trained, so it has no head to train on labels. Leave `split` out."
                )
            log = self.read_log(events, None, subject_of(self.saved.config.labels).needs_event_ids)
            examples = self._read_split(log, examples, features, split, config or LabelsConfig())
            columns = {"labels": task.encode(examples.labels), "weights": examples.weights}
        if featurizer is not None:
            columns |= featurizer.features(log, examples)._asdict()
        return ExampleDataset(list(rows_of(self.saved, log, examples, shared=False)), columns)

    def pretraining_dataset(self, events: Any, holdout: Any = None) -> "PretrainingDataset":
        """The whole log in packed rows, with the targets of the default objectives, for `module.pretraining_loss`.

        Args:
            events: The log, with the columns of training.
            holdout: A label table. Nothing is learned from events that its valid and test examples may not see.
        """
        if not self.module.objectives:
            raise InputError(
                "Only the default model, pre-trained and not fine-tuned, has these objectives. Export the run's "
                "`pretrained`, or train on `next_event` alone with the rows of `scorer.dataset`."
            )
        from jaxdomain.export.pretraining import PretrainingDataset

        log = self.read_log(events, None, with_ids=False)
        hidden = Holdout.of(log, holdout)
        self._lessons.append(_Lesson(Seen.of_events(log, hidden), self._weights()))
        return PretrainingDataset(self.saved, log, hidden)

    def save(self, path: storage.PathLike, *, onnx: bool = False) -> None:
        """Writes an export with the module's present weights, and with `onnx` their graphs. JAX checks neither.

        If the weights have moved it has no metrics, and it forecasts only if it was trained to.
        """
        saved, tensors, graphs = self.saved, self.backend.tensors(), {}
        if self._has_outgrown_forecast():
            saved = saved.without_forecast()
            tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_FORECAST)}
        if self._weights() != self._loaded_weights:
            saved = dataclasses.replace(saved.without_metrics(), seen=self.seen)
        if onnx:
            if problem := tracing_problem():
                raise InputError(f"ONNX graphs cannot be written, because {problem}")
            from jaxdomain.export.tracing import trace

            graphs = trace(saved, tensors)
        write_export(path, saved, tensors, graphs=graphs)

    def _make(self, product: Product, request: Request) -> Scored:
        if isinstance(product, Forecasts) and self._has_outgrown_forecast():
            raise InputError(
                "The module was trained without `forecast`, whose head no longer fits it. Train it on the rows of "
                "`scorer.pretraining_dataset`, or load the export again."
            )
        return super()._make(product, request)

    def _has_outgrown_forecast(self) -> bool:
        """Whether the weights have moved, and left those of the head of `forecast` behind."""
        is_unchanged = "objectives_forecast" in self.saved.params and self._weights(_FORECAST) == self._loaded_forecast
        return is_unchanged and self._weights() != self._loaded_weights

    def _weights(self, prefix: str = "") -> str:
        """The digest of the weights whose names start so."""
        return weights_digest({name: x for name, x in self.backend.tensors().items() if name.startswith(prefix)})

    def _read_split(self, log: EventLog, source: Any, features: Any, split: Split, given: LabelsConfig) -> Examples:
        assert self.saved.featurizer is not None
        config = self._labels_config(log, source, given)
        examples = read_examples(source, log, config, features=features, feature_kinds=self.saved.featurizer.given)
        if split not in examples.splits:
            raise InputError(f"No example has the split {split!r}. Use: {', '.join(np.unique(examples.splits))}.")
        # Held-out labels that the model has learned show that the table is split otherwise than in training, so that
        # its train examples would include the run's test ones.
        if split != "train" or not given.model_fields_set & _KEYS_OF_SPLITTING:
            remedy = "Split the table as in training, or to train on another split, name that in `config=`."
            seen = self.seen.without_events() if split == "train" else self.seen
            examples = seen.leave_out(log, examples, "the model", remedy, is_vouched=True)
        if split == "train":
            self._lessons.append(_Lesson(Seen.of_labels(log, examples, config), self._weights()))
        return examples.take(examples.splits == split)

    def _labels_config(self, log: EventLog, source: Any, given: LabelsConfig) -> LabelsConfig:
        """How training read its labels, but for the keys that are set in `given`."""
        changes = given.model_dump(exclude_unset=True)
        config = self.saved.config.labels.replace(**{"rule": None} | changes)
        names = {role: name for role, name in self.saved.columns.items() if role not in changes}
        if changes.keys() & _KEYS_OF_SPLITTING:
            names.pop("split", None)
        source = config.path if source is None else source
        if source is None and self.saved.config.labels.rule and not changes.keys() & {"rule", "column"}:
            raise InputError(
                "This model's labels came from a rule. To make and split them as its run did, give that run's "
                "settings, as in `config=jd.RunConfig.read('config.yaml').labels`."
            )
        if source is None:
            tables = [each.table for each in log.sources]
        elif is_table(source):
            tables = [open_labels(source, log, config)]
        else:
            return config
        for role, name in names.items():
            if not any(table.has(name) for table in tables):
                other = {"split": "split_by='user'", "weight": "weight=None", "label": "label='label'"}[role]
                raise InputError(
                    f"{tables[0].name} has no column '{name}', which held each example's {role} in training. Add it, "
                    f"or say what to do without it, as in `config=jd.LabelsConfig({other})`."
                )
        return config.replace(**names)
