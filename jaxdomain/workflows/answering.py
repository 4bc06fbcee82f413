"""The stages that each question has to itself: fine-tuning and evaluation. `labels` is one such question."""

import functools
import logging
from typing import Any

from jaxdomain import storage, training
from jaxdomain.config.questions import UNNAMED
from jaxdomain.config.stages import FinetuneConfig
from jaxdomain.provenance import Fingerprint
from jaxdomain.saved import KIND, SavedModel
from jaxdomain.storage.runs import METRICS, MODEL, PREDICTIONS, PREPARED, PRETRAINED, REPORT
from jaxdomain.training.hosts import on_first_host
from jaxdomain.workflows import fingerprints
from jaxdomain.workflows.embeddings import SharingHeadStage
from jaxdomain.workflows.evaluate import evaluate
from jaxdomain.workflows.finetuning import HEAD_STAGE, LAST_STAGE, Finetuning
from jaxdomain.workflows.head import without_transformer
from jaxdomain.workflows.resolved import record_config
from jaxdomain.workflows.run_data import PreparedQuestion, embeddings_name
from jaxdomain.workflows.sequence import finetune

logger = logging.getLogger(__name__)

_BESIDE_A_MODEL = ("log.jsonl", "resolved.finetune.yaml", PREDICTIONS, REPORT, METRICS)


class Answering:
    """A question whose run is pre-trained. A stage returns the digest of its result, for the next one's fingerprint.

    The config's first question is trained as `labels` is. A further one is meant to be cheap: unless `finetune.mode`
    is set, it ends with the head's steps, and its report does without the head that never saw the Transformer.
    """

    def __init__(self, question: PreparedQuestion) -> None:
        self.question = question
        self.spec = question.spec
        self.results = question.results

    @functools.cached_property
    def finetuning(self) -> Finetuning:
        config = self.spec.config
        return self.finetuning_with(config.finetune.replace(output_dir=config.output))

    def finetuning_with(self, config: FinetuneConfig) -> Finetuning:
        run = self.question.prepared
        base = SavedModel.load(run.results.folder / PRETRAINED) if run.spec.pretrains else self.spec.base
        return Finetuning.of_run(self.spec, self.question.datasets(), base, config)

    def finetune(self, pretrained: str) -> str:
        results, fingerprint = self.results, fingerprints.of_model(self.question, pretrained)
        on_first_host(lambda: self._take_over_from_labels(fingerprint))
        if content := on_first_host(lambda: self._current_model(fingerprint)):
            logger.info("finetune: finished already.")
            return content
        tuning = self.finetuning
        on_first_host(lambda: results.retire(MODEL))
        ends_with_head = self._is_brief and tuning.head_config is not None
        ran = tuning.config.replace(mode="frozen") if ends_with_head else tuning.config
        record_config(self.spec, "finetune", ran)
        # The report would otherwise show the curve of an earlier run's stage.
        if tuning.config.mode == "frozen" or tuning.head_config is None:
            on_first_host(lambda: training.set_aside(results.folder, HEAD_STAGE))
        elif ends_with_head:
            on_first_host(lambda: training.set_aside(results.folder, LAST_STAGE))
        restarts = not tuning.config.resume_from_checkpoint  # fine-tuning is cheap beside pre-training
        _, saved = finetune(tuning, restarts, self._sharing_head(), ends_with_head)
        on_first_host(lambda: results.publish(MODEL, saved, fingerprint))
        return saved.digest()

    def evaluate(self, model: str, synthetic: bool) -> dict[str, Any]:
        fingerprint = fingerprints.of_metrics(self.question, model)
        if metrics := on_first_host(lambda: self.results.metrics(fingerprint, PREDICTIONS)):
            logger.info("evaluate: finished already.")
            return metrics
        on_first_host(lambda: self.results.retire(PREDICTIONS))
        datasets = self.finetuning.datasets
        blind_outputs = None if self._is_brief else without_transformer(self.finetuning)
        return on_first_host(lambda: evaluate(self.question, datasets, blind_outputs, fingerprint, synthetic))

    @property
    def _is_brief(self) -> bool:
        config = self.question.prepared.spec.config
        is_further = self.question.name != next(iter(config.asked))
        return self.spec.is_quick or (is_further and "mode" not in config.finetune.model_fields_set)

    def _current_model(self, fingerprint: Fingerprint) -> str | None:
        """The digest of the question's model, if it is current. No fingerprint says which of two classes it scores."""
        content = self.results.current(MODEL, fingerprint)
        task, _ = self.question.examples.fitted
        if content is None or task.positive is None:
            return content
        trained = SavedModel.load(self.results.folder / MODEL).config.target
        assert trained is not None
        return None if trained.classes == task.classes[::-1] else content

    def _sharing_head(self) -> SharingHeadStage | None:
        """The head's stage of one of several questions. `labels` has no other to keep its embeddings for."""
        if self.question.name == UNNAMED:
            return None
        tuning = self.finetuning
        folder = self.question.prepared.results.folder / PREPARED / embeddings_name(self.question.examples)
        return SharingHeadStage(tuning, tuning.head_config or tuning.config, folder)

    def _take_over_from_labels(self, fingerprint: Fingerprint) -> None:
        """Copies the results of the run's former `labels`, if they were this question and it has none of its own."""
        run, folder = self.question.prepared.results, self.results.folder
        if (folder / MODEL).exists() or run.current(MODEL, fingerprint) is None:
            return
        logger.info("The run has answered this question as its `labels`. The results are copied to %s.", folder)
        for name in _BESIDE_A_MODEL:
            if (run.folder / name).exists():
                with storage.write_file(folder / name) as file:
                    file.write_bytes((run.folder / name).read_bytes())
        with storage.write_folder(folder / MODEL, KIND, **run.facts(MODEL)) as draft:
            for name in storage.list_files(run.folder / MODEL):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes((run.folder / MODEL / name).read_bytes())
