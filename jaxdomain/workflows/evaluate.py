"""The last stage: scores the valid and test examples, and writes the predictions, the metrics and the report."""

import logging
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from jaxdomain import training, workers
from jaxdomain.data import FinetuneDataset, Partitions
from jaxdomain.data.prepared import PreparedExamples
from jaxdomain.evaluation import Rivals, RunDescription, ScoredExamples, assess, wording
from jaxdomain.evaluation.question import in_a_sentence
from jaxdomain.evaluation.report import plain
from jaxdomain.judging.reports import cases_of, facts_of, record_test, write_report
from jaxdomain.judging.shuffling import ShuffledSample
from jaxdomain.labels.splits import SPLITS
from jaxdomain.scoring.loading import load
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.storage.runs import MODEL
from jaxdomain.tasks import Task
from jaxdomain.tokenizer.unseen import unseen_shares, unseen_warnings
from jaxdomain.workflows.prepare import Prepared

logger = logging.getLogger(__name__)


def evaluate(
    prepared: Prepared,
    datasets: Partitions[FinetuneDataset],
    without_transformer: np.ndarray,
    fingerprint: str,
    synthetic: bool,
) -> dict[str, Any]:
    """Evaluates the run's saved model. All partitions are scored, and the report is on the first."""
    dataset = datasets.first
    folder = prepared.results.folder
    stored = prepared.examples
    assert stored is not None
    count = sum(stored.counts("valid")) + sum(stored.counts("test"))
    logger.info("evaluate: scoring %s examples, and fitting boosted trees to compare with.", f"{count:,}")
    scorer = load(folder / MODEL, backbone=prepared.spec.backbone)
    held_out = _HeldOut.score(dataset, scorer)

    run = _describe(prepared, dataset, scorer, held_out, synthetic)
    metrics = _assess(dataset, scorer, held_out, without_transformer, run)
    metrics |= {"inputs": _input_fingerprints(prepared), "fingerprint": fingerprint}
    predictions = _predict_all(held_out, datasets, stored, scorer)
    if len(datasets) > 1:
        metrics["all"] = _measure_splits(predictions, dataset.target)
        _tell_of_sample(metrics, dataset, stored)
    record_test(folder / MODEL, metrics, dataset.examples)
    write_report(metrics, folder, predictions)
    return metrics


class _HeldOut(NamedTuple):
    """A partition's valid and test examples, scored."""

    indices: np.ndarray
    """Their places in the partition."""
    scores: np.ndarray
    predictions: pl.DataFrame
    """Their rows of predictions.parquet."""

    @classmethod
    def score(cls, dataset: FinetuneDataset, scorer: Scorer) -> Self:
        indices = np.flatnonzero(dataset.examples.splits != "train")
        examples = dataset.examples.take(indices)
        outputs = scorer.predict_partition(dataset.corpus.log, examples, dataset.features.take(indices))

        predictions = examples.keys.with_columns(split=pl.Series(examples.splits), label=examples.labels)
        predictions = predictions.hstack(dataset.target.decode(outputs))
        if dataset.config.labels.weight is not None:
            predictions = predictions.with_columns(weight=examples.weights)
        return cls(indices, dataset.target.rescale(outputs), predictions)


def _assess(
    dataset: FinetuneDataset, scorer: Scorer, held_out: _HeldOut, without_transformer: np.ndarray, run: RunDescription
) -> dict[str, Any]:
    task = dataset.target
    scores = np.full((len(dataset), task.num_outputs), np.nan)
    scores[held_out.indices] = held_out.scores
    rivals = Rivals(
        features=dataset.raw_features,
        tree_features=dataset.featurizer.for_trees(dataset.corpus.log, dataset.examples),
        without_transformer=task.rescale(without_transformer),
    )
    shuffled = ShuffledSample(dataset, scorer)
    return assess(ScoredExamples.of(task, dataset.examples, scores, dataset.counts), rivals, run, shuffled)


def _describe(
    prepared: Prepared, dataset: FinetuneDataset, scorer: Scorer, held_out: _HeldOut, synthetic: bool
) -> RunDescription:
    saved, examples = scorer.saved, dataset.examples
    unseen = unseen_shares(prepared.log, scorer.tokenizer)
    is_cut = dataset.windows.is_cut[held_out.indices]
    facts = facts_of(prepared.log, saved, unseen)
    facts["Data"] |= {
        "Given features": len(dataset.featurizer.given),
        "Derived features": len(dataset.featurizer.sources),
        "Histories longer than the context": f"{is_cut.mean():.0%}",
        "Split by time": "no" if examples.split_time is None else "yes",
    }
    if examples.notes:
        facts["Data"]["Notes"] = " ".join(examples.notes)
    facts["Model"]["Fine-tuning step kept"] = saved.statistics["metrics"]["step"]
    if saved.config.votes:
        facts["Model"]["Votes of the head's members"] = saved.config.votes
    return RunDescription(
        title=prepared.results.folder.name,
        question=in_a_sentence(examples.settle(dataset.config.labels), dataset.target, saved.tokenizer.schema.user),
        synthetic=synthetic,
        facts=facts,
        warnings=unseen_warnings(unseen),
        cases=cases_of(scorer, dataset.corpus.log, examples.take(held_out.indices), held_out.scores),
        history=training.read_log(prepared.results.folder),
    )


def _input_fingerprints(prepared: Prepared) -> dict[str, str]:
    """What the paths in the config held, by which `compare` tells a run on other data from another seed."""
    assert prepared.examples is not None
    fingerprints = {"log": prepared.log.fingerprint(), "examples": prepared.examples.fingerprint}
    if prepared.spec.origin_digest is not None:
        fingerprints["pretrained"] = prepared.spec.origin_digest
    return fingerprints


def _predict_all(
    first: _HeldOut, datasets: Partitions[FinetuneDataset], stored: PreparedExamples, scorer: Scorer
) -> pl.DataFrame:
    """The predictions of all partitions, in their table's order."""
    numbers = np.flatnonzero(np.add(stored.counts("valid"), stored.counts("test"))).tolist()
    predictions, places = [], []
    for number in workers.progress("evaluate", numbers, len(numbers)):
        held_out = _HeldOut.score(datasets[number], scorer) if number else first
        predictions.append(held_out.predictions)
        places.append(stored.places(number)[held_out.indices])
    return pl.concat(predictions)[np.argsort(np.concatenate(places))]


def _measure_splits(predictions: pl.DataFrame, task: Task) -> dict[str, Any]:
    figures = {}
    for (split,), rows in predictions.group_by("split"):
        weights = rows["weight"].to_numpy() if "weight" in rows else np.ones(len(rows))
        measured = task.measure(task.truths(rows["label"]), rows[task.score_columns].to_numpy(), weights)
        figures[str(split)] = measured | {"examples": len(rows)}
    return plain(dict(sorted(figures.items())))


def _tell_of_sample(metrics: dict[str, Any], sample: FinetuneDataset, stored: PreparedExamples) -> None:
    """Makes the verdict say that the trees had fewer examples than the model, and warns that figures are a sample's."""
    sizes = {split: f"{len(sample.indices(split)):,} of {sum(stored.counts(split)):,} {split}" for split in SPLITS}
    if metrics["baseline"]["models"]:
        metrics["verdict"] += f" The trees learned from {sizes['train']} examples, and the model from all."
    metric = sample.target.metrics[metrics["metric"]]
    split = "test" if "test" in metrics["all"] else "valid"
    note = (
        f"The trees, the intervals and all figures here are of a fixed random sample of users: "
        f"{', '.join(sizes.values())} examples. On all of {split}, the model's {metric.title} is "
        f"{wording.figure(metrics['all'][split][metric.name])}. Raise partitions.examples for a larger sample."
    )
    metrics["warnings"].insert(0, note)
