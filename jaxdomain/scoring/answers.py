"""What a pre-trained model can say with no labels: how odd each event is, and what each user will do."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.labels import NO_CUTOFF, Examples
from jaxdomain.saved import SavedModel
from jaxdomain.scoring.blocks import rows_of
from jaxdomain.scoring.jax_backend import JaxBackend
from jaxdomain.tables import EventLog
from jaxdomain.tokenizer.scales import Scale

_NEEDS = {"surprise": "next_event", "forecast": "forecast"}


def check(saved: SavedModel, question: str) -> None:
    """Refuses a model that has not learned the answer."""
    if saved.config.head is not None:
        raise InputError(f"`{question}` needs a pre-trained model, not a fine-tuned one. Give the run's `pretrained`.")
    if "transformer" not in saved.params:
        raise InputError(f"`{question}` does not run from a PyTorch export. Give the run's `pretrained`.")
    if f"objectives_{_NEEDS[question]}" not in saved.params:
        raise InputError(
            f"This model was pre-trained without the objective that `{question}` needs. "
            f"Pre-train a new run with pretrain.objectives.{_NEEDS[question]}: 1, and not as a plain language model "
            "(`model.layout: flat` or `model.readout: last`)."
        )


def surprise(saved: SavedModel, log: EventLog, events: Examples) -> pl.DataFrame:
    """A row for each event."""
    parts = saved.tokenizer.parts
    owners = np.array([[part.field == name for name in log.schema.fields] for part in parts], np.float32)
    answers = np.zeros((len(events), 1 + owners.shape[1]), np.float32)
    for indices, odd in _ask(saved, "next_event", log, events):
        answers[indices] = np.column_stack([odd.whole, odd.by_part @ owners])  # an amount has two parts
    return _beside(
        events.keys,
        dict(zip(["surprise", *(f"surprise_{name}" for name in log.schema.fields)], answers.T, strict=True)),
    )


def forecast(saved: SavedModel, log: EventLog, examples: Examples) -> pl.DataFrame:
    """A row for each example and horizon."""
    scales = saved.tokenizer.scales
    assert scales is not None
    if examples.cutoffs[0] == NO_CUTOFF:
        raise InputError("A forecast starts at a cutoff. Give --cutoff, or examples with the column 'cutoff'.")
    ahead = np.array(saved.config.transformer.kind.horizons)
    chances, counts, volumes = np.zeros((3, len(examples), len(ahead)))
    for indices, expected in _ask(saved, "forecast", log, examples):
        chances[indices] = expected.p_any
        counts[indices] = expected.num_events
        volumes[indices] = expected.volume
    columns = {
        "horizon": np.tile(ahead, len(examples)).astype("m8[us]"),
        "p_any": chances.ravel(),
        "count": counts.ravel(),
    }
    if (amount := log.schema.main_amount) is not None:
        scale = scales.fields[amount]
        assert isinstance(scale, Scale)
        columns["amount"] = volumes.ravel() * scale.median
    return _beside(examples.keys[np.repeat(np.arange(len(examples)), len(ahead))], columns)


def _beside(keys: pl.DataFrame, columns: dict[str, np.ndarray]) -> pl.DataFrame:
    if taken := columns.keys() & keys.columns:
        raise InputError(f"A column of the log is called '{taken.pop()}', as a column of the results is. Rename it.")
    return keys.hstack(pl.DataFrame(columns))


def _ask(saved: SavedModel, name: str, log: EventLog, examples: Examples) -> Iterator[tuple[np.ndarray, Any]]:
    """Blocks of examples, and an objective's answer for each."""
    backend = JaxBackend.of(saved)
    for indices, rows in rows_of(saved, log, examples, pooled=name != "next_event"):
        yield indices, backend.answer(name, rows)
