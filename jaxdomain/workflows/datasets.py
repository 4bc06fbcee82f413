"""From events and labels to the datasets that training reads."""

from typing import Any

from jaxdomain.config.labels import LabelsConfig, TaskName
from jaxdomain.config.tokenizer import MIN_USERS
from jaxdomain.data import Corpus, ExampleConfig, FinetuneDataset, PackedDataset, pack
from jaxdomain.errors import InputError
from jaxdomain.labels import Holdout, read_examples
from jaxdomain.tables import read_events
from jaxdomain.tasks import fit_task
from jaxdomain.tokenizer import DomainTokenizer


def prepare_clm_dataset(
    events: Any, tokenizer: DomainTokenizer, block_size: int = 512, *, holdout: Any = None
) -> PackedDataset:
    """Tokenizes every user's history and packs them into rows for pre-training.

    Args:
        events: A path, a data frame, or a list of event dicts for each user.
        tokenizer: A fitted one.
        block_size: Positions in a row. Longer histories are cut into pieces.
        holdout: A label table. The events that its valid and test examples may not see are left out.
    """
    _check_length("block_size", block_size)
    log = read_events(events, tokenizer.schema)
    return pack(Corpus.of(log, Holdout.of(log, holdout), tokenizer), block_size)


def prepare_finetune_dataset(
    events: Any,
    labels: Any,
    tokenizer: DomainTokenizer,
    *,
    features: Any = None,
    max_length: int = 512,
    task: TaskName | None = None,
    summaries: bool = True,
    share_rows: bool | None = None,
    min_users: int = MIN_USERS,
    config: LabelsConfig | None = None,
) -> FinetuneDataset:
    """Finds each example's window of events, and computes and scales its features.

    Args:
        events: A path, a data frame, or a list of event dicts for each user.
        labels: A table with the user column, `label` and optionally `cutoff`, `split` and features; or one label for
            each list of events.
        tokenizer: A fitted one.
        features: A table keyed by user and cutoff, or an array with a row for each example.
        max_length: Positions in a window. A longer history loses its oldest events.
        task: `binary`, `multiclass`, `regression` or `total`. By default it is inferred from the labels.
        summaries: Whether to derive features from each example's whole history.
        share_rows: Whether examples of one user share rows in training, for which they may lose half their context.
            By default a `FinetuneConfig` decides, and otherwise they do not.
        min_users: Distinct users who must have a category for a feature to name it, as in `TokenizerConfig`.
        config: Other names for the label table's columns, how to split it, and the like.
    """
    _check_length("max_length", max_length)
    config = config or LabelsConfig()
    config = config.replace(task=task or config.task)
    log = read_events(events, tokenizer.schema)
    examples = read_examples(labels, log, config, features=features)
    assert examples.labels is not None
    target = fit_task(examples.labels, examples.splits == "train", config)
    corpus = Corpus.of(log, Holdout.of(log, examples), tokenizer)
    return FinetuneDataset(
        corpus, examples, target, ExampleConfig(config, max_length, summaries, share_rows, min_users)
    )


def _check_length(name: str, value: int) -> None:
    if value < 2:
        raise InputError(f"{name} is {value}, but a row needs at least 2 positions.")
