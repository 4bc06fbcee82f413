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
from jaxdomain.scoring.loading import load_model
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.storage.runs import MODEL
from jaxdomain.tasks import Task
from jaxdomain.tokenizer.unseen import unseen_shares, unseen_warnings
from jaxdomain.training.log import LogRecord
from jaxdomain.workflows.quick import mark_as_quick
from jaxdomain.workflows.run_data import PreparedQuestion

logger = logging.getLogger(__name__)

_RARE_SHARE, _ENOUGH_POSITIVES = 0.1, 10


def evaluate(
    question: PreparedQuestion,
    datasets: Partitions[FinetuneDataset],
    without_transformer: np.ndarray | None,
    fingerprint: str,
    synthetic: bool,
) -> dict[str, Any]:
    """Evaluates the question's saved model. All partitions are scored, and the report is on the first."""
    dataset = datasets.first
    folder = question.results.folder
    stored = question.examples
    count = sum(stored.counts("valid")) + sum(stored.counts("test"))
    logger.info("evaluate: scoring %s examples, and fitting boosted trees to compare with.", f"{count:,}")
    scorer = load_model(folder / MODEL, backbone=question.spec.backbone)
    held_out = _HeldOut.score(dataset, scorer)

    run = _describe(question, dataset, scorer, held_out, synthetic)
    metrics = _assess(dataset, scorer, held_out, without_transformer, run)
    metrics |= {"inputs": _input_fingerprints(question), "fingerprint": fingerprint}
    predictions = _predict_all(held_out, datasets, stored, scorer)
    if len(datasets) > 1:
        metrics["all"] = _measure_splits(predictions, dataset.target)
        _tell_of_sample(metrics, dataset, stored)
    if question.spec.is_quick:
        mark_as_quick(metrics)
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
    dataset: FinetuneDataset,
    scorer: Scorer,
    held_out: _HeldOut,
    without_transformer: np.ndarray | None,
    run: RunDescription,
) -> dict[str, Any]:
    task = dataset.target
    scores = np.full((len(dataset), task.num_outputs), np.nan)
    scores[held_out.indices] = held_out.scores
    rivals = Rivals(
        features=dataset.raw_features,
        tree_features=dataset.featurizer.for_trees(dataset.corpus.log, dataset.examples),
        without_transformer=None if without_transformer is None else task.rescale(without_transformer),
    )
    shuffled = ShuffledSample(dataset, scorer)
    return assess(ScoredExamples.of(task, dataset.examples, scores, dataset.counts), rivals, run, shuffled)


def _describe(
    question: PreparedQuestion, dataset: FinetuneDataset, scorer: Scorer, held_out: _HeldOut, synthetic: bool
) -> RunDescription:
    saved, examples = scorer.saved, dataset.examples
    unseen = unseen_shares(question.prepared.log, scorer.tokenizer)
    is_cut = dataset.windows.is_cut[held_out.indices]
    facts = facts_of(question.prepared.log, saved, unseen)
    facts["Data"] |= {
        "Given features": len(dataset.featurizer.given),
        "Derived features": len(dataset.featurizer.sources),
        "Histories longer than the context": f"{is_cut.mean():.0%}",
        "Split by time": "no" if examples.split_time is None else "yes",
    }
    if examples.notes:
        facts["Data"]["Notes"] = " ".join(examples.notes)
    kept = saved.statistics["metrics"]
    facts["Model"]["Fine-tuning step kept"] = kept["step"]
    if "share" in kept:
        facts["Model"]["Share of the way to that step"] = f"{kept['share']:.0%}"
    if saved.config.votes:
        facts["Model"]["Votes of the head's members"] = saved.config.votes
    return RunDescription(
        title=question.results.folder.name,
        question=in_a_sentence(examples.settle(dataset.config.labels), dataset.target, saved.tokenizer.schema.user),
        synthetic=synthetic,
        facts=facts,
        warnings=[*_rarity_warnings(dataset), *unseen_warnings(unseen)],
        cases=cases_of(scorer, dataset.corpus.log, examples.take(held_out.indices), held_out.scores),
        history=_history(question),
    )


def _rarity_warnings(dataset: FinetuneDataset) -> list[str]:
    """Says so if nearly all examples have the same class, and too few are left to learn from or to judge on."""
    is_uncommon = dataset.target.is_uncommon(dataset.labels)
    counts = {split: int(is_uncommon[rows].sum()) for split in SPLITS if len(rows := dataset.indices(split))}
    if is_uncommon.mean() > _RARE_SHARE or min(counts.values()) >= _ENOUGH_POSITIVES:
        return []
    found = ", ".join(f"{count:,} {split}" for split, count in counts.items())
    return [
        f"There are too few positives to rely on the model or its figures: only {found} examples differ from the "
        "commonest label. Ask about a commoner outcome or a longer horizon, or add cutoffs."
    ]


def _history(question: PreparedQuestion) -> list[LogRecord]:
    """The run's records of pre-training, and then the question's own."""
    shared, own = (training.read_log(results.folder) for results in (question.prepared.results, question.results))
    pretraining = [record for record in shared if record["stage"] == "pretrain"]
    return pretraining + [record for record in own if record["stage"] != "pretrain"]


def _input_fingerprints(question: PreparedQuestion) -> dict[str, str]:
    """What the paths in the config held, by which `compare` tells a run on other data from another seed."""
    fingerprints = {"log": question.prepared.log.fingerprint(), "examples": question.examples.fingerprint}
    if question.spec.origin_digest is not None:
        fingerprints["pretrained"] = question.spec.origin_digest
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
