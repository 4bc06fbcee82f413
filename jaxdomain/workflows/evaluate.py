"""The last stage: scores the valid and test examples, and writes the predictions, the metrics and the report."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxdomain import training, workers
from jaxdomain.batch import Features
from jaxdomain.data import FinetuneDataset
from jaxdomain.data.prepared import Others, PreparedExamples
from jaxdomain.drift.monitoring import as_times
from jaxdomain.evaluation import Evidence, assess, wording
from jaxdomain.evaluation.metrics import TITLES, all_metrics, leading_name
from jaxdomain.evaluation.report import plain
from jaxdomain.judging.reports import Facts, cases_of, facts_of, overlap_warnings, write_report
from jaxdomain.labels.splits import SPLITS
from jaxdomain.saved import SavedModel
from jaxdomain.scoring.blocks import READOUTS
from jaxdomain.scoring.loading import load
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.storage.runs import MODEL
from jaxdomain.tables import EventLog, Shard
from jaxdomain.tokenizer.unseen import unseen_shares, unseen_warnings
from jaxdomain.workflows.prepare import Prepared

logger = logging.getLogger(__name__)

_SAMPLE = 1000  # valid examples on which importance is measured


def evaluate(
    prepared: Prepared,
    dataset: FinetuneDataset,
    others: Others[FinetuneDataset] | None,
    without_transformer: np.ndarray,
    fingerprint: str,
    synthetic: bool,
) -> dict[str, Any]:
    """Evaluates the run's saved model. All partitions are scored, and the report is on the first: `dataset`."""
    folder, stored = prepared.results.folder, prepared.examples
    examples, target, scorer = dataset.examples, dataset.target, load(folder / MODEL, backbone=prepared.setup.backbone)
    assert examples.labels is not None and stored is not None
    count = sum(stored.counts("valid")) + sum(stored.counts("test"))
    logger.info("evaluate: scoring %s examples, and fitting boosted trees to compare with.", f"{count:,}")
    held = _Held.of(dataset, scorer)
    outputs = np.full((len(dataset), target.num_outputs), np.nan)
    outputs[held.indices] = held.outputs

    unseen = unseen_shares(prepared.log, scorer.tokenizer)
    shuffler = _Shuffler.of(dataset, scorer, held)
    evidence = Evidence(
        task=target.task,
        classes=target.classes,
        labels=target.truths(examples.labels),
        outputs=target.rescale(outputs),
        splits=examples.splits,
        groups=examples.groups,
        weights=examples.weights,
        cutoffs=as_times(examples.cutoffs),
        history_lengths=dataset.counts,
        features=dataset.raw_features,
        tree_features=dataset.featurizer.for_trees(dataset.corpus.log, examples),
        outputs_without_transformer=target.rescale(without_transformer),
        history=training.read_log(folder),
        facts=_facts(prepared.log, dataset, scorer.saved, unseen, held.share_cut),
        warnings=[*overlap_warnings(scorer.saved, dataset.corpus.log, examples), *unseen_warnings(unseen)],
        cases=cases_of(scorer, dataset.corpus.log, examples.take(held.indices), target.rescale(held.outputs)),
        synthetic=synthetic,
        title=folder.name,
        sample=shuffler.sample,
        fields=list(dataset.corpus.log.schema.fields),
        outputs_with_field_shuffled=shuffler.field,
        outputs_with_features_shuffled=shuffler.features,
    )
    metrics: dict[str, Any] = assess(evidence) | {"fingerprint": fingerprint}
    predictions = held.predictions
    if others is not None:
        predictions, figures = _score_all(held, others, stored, scorer)
        metrics["all"] = figures
        metrics["warnings"].insert(0, _sample_note(dataset, stored, figures, metrics["metric"]))
    write_report(metrics, folder, predictions)
    return metrics


class _Held(NamedTuple):
    """A partition's valid and test examples, scored."""

    indices: np.ndarray
    embeddings: np.ndarray
    outputs: np.ndarray
    share_cut: float
    predictions: pl.DataFrame
    weights: np.ndarray

    @classmethod
    def of(cls, dataset: FinetuneDataset, scorer: Scorer, capacity: int | None = None) -> "_Held":
        held = dataset.examples.take(indices := np.flatnonzero(dataset.examples.splits != "train"))
        rows = dataset.rows(indices, scorer.saved.config.transformer.anchoring, capacity).windows
        outputs = scorer.outputs(embeddings := scorer.backend.embed(rows), dataset.features.take(indices))
        labelled = held.keys.with_columns(split=pl.Series(held.splits), label=held.labels)
        predictions = labelled.hstack(dataset.target.decode(outputs))
        if dataset.config.labels.weight is not None:
            predictions = predictions.with_columns(weight=held.weights)
        return cls(indices, embeddings, outputs, rows.windows.is_cut.mean(), predictions, held.weights)


def _score_all(
    first: _Held, others: Others[FinetuneDataset], stored: PreparedExamples, scorer: Scorer
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """The predictions of all partitions in their table's order, and each split's metrics."""
    sizes, (target, _), frames = np.add(stored.counts("valid"), stored.counts("test")), stored.fitted, []
    for number in workers.progress("evaluate", numbers := np.flatnonzero(sizes).tolist(), len(numbers)):
        held = _Held.of(others.load(number), scorer, READOUTS) if number else first
        known = {"place": stored.places(number)[held.indices], "weight": held.weights, "outputs": held.outputs}
        frames.append(pl.DataFrame({"row": held.predictions.to_struct(), **known}))
    table, figures = pl.concat(frames).sort("place"), {}
    for (split,), rows in table.group_by(pl.col("row").struct.field("split")):
        labels = target.rescale(target.encode(rows["row"].struct.field("label")))
        arrays = labels, target.rescale(rows["outputs"].to_numpy()), rows["weight"].to_numpy()
        figures[str(split)] = all_metrics(target.task, *arrays) | {"examples": len(rows)}
    return table["row"].struct.unnest(), plain(dict(sorted(figures.items())))


def _sample_note(sample: FinetuneDataset, stored: PreparedExamples, figures: dict[str, Any], metric: str) -> str:
    sizes = (f"{len(sample.indices(name)):,} of {sum(stored.counts(name)):,} {name}" for name in SPLITS)
    split = "test" if "test" in figures else "valid"
    return (
        f"The trees, the intervals and all figures here are of a fixed random sample of users: {', '.join(sizes)} "
        f"examples. The model learned from all of train. On all of {split}, its {TITLES[metric]} is "
        f"{wording.figure(figures[split][metric])}. Raise partitions.examples for a larger sample."
    )


@dataclasses.dataclass(frozen=True)
class _Shuffler:
    """Scores a sample of valid examples again, with a field or some features shuffled."""

    dataset: FinetuneDataset
    scorer: Scorer
    sample: np.ndarray
    embeddings: np.ndarray
    shards: list[Shard]
    """Only the events that the sample sees."""

    @classmethod
    def of(cls, dataset: FinetuneDataset, scorer: Scorer, held: _Held) -> "_Shuffler":
        examples, valid, log = dataset.examples, dataset.indices("valid"), dataset.corpus.log
        sample = examples.sample(valid, _SAMPLE * (4 if examples.are_events else 1))  # events share their rows
        if leading_name(dataset.target.task, dataset.labels, examples.weights) == "pr_auc":  # or it might hold none
            sample = np.union1d(sample, examples.sample(valid[dataset.labels[valid] == 1], _SAMPLE // 10))
        limits = np.full(len(log.users) + 1, np.iinfo(np.int64).min)  # the last stands for users with no events
        np.maximum.at(limits, examples.users[sample], examples.limits[sample])
        shards = [shard.filter(shard.times < limits[shard.first_user + shard.owners]) for shard in log.shards()]
        return cls(dataset, scorer, sample, held.embeddings[held.indices.searchsorted(sample)], shards)

    def field(self, name: str) -> np.ndarray:
        """Both the tokens and the history summaries see the shuffled values."""
        rng, featurizer = np.random.default_rng(0), self.dataset.featurizer

        def shuffled(shard: Shard) -> Shard:
            column = shard.fields.get_column(name).alias("").gather(rng.permutation(len(shard.times)))
            return dataclasses.replace(shard, fields=pl.DataFrame(shard.fields.to_dict() | {name: column}))

        log = self.dataset.corpus.log.with_shards(map(shuffled, self.shards))
        examples = self.dataset.examples.take(self.sample)
        features = featurizer.features(log, examples)
        return self._outputs(self.scorer.embed_examples(log, examples), features)

    def features(self, names: Sequence[str]) -> np.ndarray:
        featurizer, features = self.dataset.featurizer, self.dataset.features.take(self.sample)
        order = np.random.default_rng(0).permutation(len(self.sample))
        for values, known in zip(features, (featurizer.numeric_names, featurizer.categorical_names), strict=True):
            columns = [place for place, name in enumerate(known) if name in names]
            values[:, columns] = values[:, columns][order]
        return self._outputs(self.embeddings, features)

    def _outputs(self, embeddings: np.ndarray, features: Features) -> np.ndarray:
        return self.dataset.target.rescale(self.scorer.outputs(embeddings, features))


def _facts(
    log: EventLog, dataset: FinetuneDataset, saved: SavedModel, unseen: dict[str, float], share_cut: float
) -> Facts:
    facts, stats, examples = facts_of(log, saved, unseen), dataset.get_stats(), dataset.examples
    facts["Data"] |= {
        "Given features": stats["n_tabular_features"],
        "Derived features": stats["n_summaries"],
        "Histories longer than the context": f"{share_cut:.0%}",
        "Split by time": "no" if examples.split_time is None else "yes",
        **({"Notes": " ".join(examples.notes)} if examples.notes else {}),
    }
    facts["Model"] |= {
        "Fine-tuning step kept": saved.statistics["metrics"]["step"],
        **({"Votes of the head's members": saved.config.votes} if saved.config.votes else {}),
    }
    return facts
