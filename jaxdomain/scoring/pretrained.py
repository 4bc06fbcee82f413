"""What a pre-trained model can say with no labels: how odd each event is, and what each user will do."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import polars as pl

from jaxdomain.errors import InputError
from jaxdomain.labels import NO_CUTOFF, Examples
from jaxdomain.labels.events import EventList
from jaxdomain.saved import SavedModel
from jaxdomain.schema import TABLE
from jaxdomain.scoring.blocks import rows_of
from jaxdomain.scoring.predictor import Predictor
from jaxdomain.scoring.products import Product, Results, beside
from jaxdomain.scoring.request import Request
from jaxdomain.tables import EventLog
from jaxdomain.tokenizer.scales import Scale


class _FromObjective(Product):
    """A product that one of pre-training's objectives has learned."""

    command: ClassVar[str]
    objective: ClassVar[str]

    def check_model(self, saved: SavedModel) -> None:
        command = f"`{self.command}`"
        if saved.config.head is not None:
            raise InputError(f"{command} needs a pre-trained model, not a fine-tuned one. Give the run's `pretrained`.")
        if f"objectives_{self.objective}" not in saved.params:
            raise InputError(
                f"This model was pre-trained without the objective that {command} needs. "
                f"Pre-train a new run with pretrain.objectives.{self.objective}: 1, and not as a plain language model "
                "(`model.layout: flat` or `model.readout: last`). Training in PyTorch without it loses it too."
            )

    def _answers(
        self, predictor: Predictor, partition: EventLog, examples: Examples, pooled: bool
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Blocks of examples, each with the objective's answer."""
        for block, rows in rows_of(predictor.saved, partition, examples, pooled=pooled):
            yield block, predictor.backend.answer(self.objective, rows)


@dataclasses.dataclass(frozen=True)
class Surprises(_FromObjective):
    """How odd each event is for its user, as a whole and in each field."""

    command = "surprise"
    objective = "next_event"

    def read(self, predictor: Predictor, request: Request) -> tuple[EventLog, Examples]:
        log = predictor.read_log(request.events, request.parsing, with_ids=True)
        return log, EventList.of(log, request.since).examples()

    def make(self, predictor: Predictor, partition: EventLog, examples: Examples) -> Results:
        fields = list(partition.schema.fields)
        is_part_of = np.array([[part.field == name for name in fields] for part in predictor.tokenizer.parts])
        whole = np.zeros(len(examples), np.float32)
        by_field = np.zeros((len(examples), len(fields)), np.float32)
        for block, surprise in self._answers(predictor, partition, examples, pooled=False):
            whole[block] = surprise.whole
            by_field[block] = surprise.by_part @ is_part_of  # an amount has two parts
        by_field[_of_other_tables(partition, examples)] = np.nan
        columns = {f"surprise_{name}": values for name, values in zip(fields, by_field.T, strict=True)}
        return Results(beside(examples.keys, pl.DataFrame({"surprise": whole, **columns}, nan_to_null=True)))


def _of_other_tables(partition: EventLog, events: Examples) -> np.ndarray:
    """bool [N, F]: the fields that each event's own table does not have."""
    fields = list(partition.schema.fields)
    is_foreign = np.zeros((len(events), len(fields)), bool)
    (shard,) = partition.shards()
    _, ends = events.locate(shard, np.arange(len(events)))
    for name, table in partition.parsing.tables.items():
        is_own = (shard.fields[TABLE] == name).to_numpy()[ends - 1]
        for column in table.fields:
            is_foreign[:, fields.index(f"{name}.{column}")] = ~is_own
    return is_foreign


@dataclasses.dataclass(frozen=True)
class Forecasts(_FromObjective):
    """What each user will do from a cutoff on, in a row for each horizon."""

    command = "forecast"
    objective = "forecast"

    def read(self, predictor: Predictor, request: Request) -> tuple[EventLog, Examples]:
        log, examples = request.read(predictor, {})
        if examples.cutoffs[0] == NO_CUTOFF:
            raise InputError(
                "A forecast starts at a cutoff. "
                "Give --cutoff (in Python, cutoff=), or examples with the column 'cutoff'."
            )
        return log, examples

    def make(self, predictor: Predictor, partition: EventLog, examples: Examples) -> Results:
        horizons = np.array(predictor.saved.config.transformer.kind.horizons)
        chances, counts, volumes = np.zeros((3, len(examples), len(horizons)))
        for block, forecast in self._answers(predictor, partition, examples, pooled=True):
            chances[block] = forecast.p_any
            counts[block] = forecast.num_events
            volumes[block] = forecast.volume
        columns = {
            "horizon": np.tile(horizons, len(examples)).astype("m8[us]"),
            "p_any": chances.ravel(),
            "count": counts.ravel(),
        }
        if (amount := partition.schema.main_amount) is not None:
            assert predictor.tokenizer.scales is not None
            scale = predictor.tokenizer.scales.fields[amount]
            assert isinstance(scale, Scale)
            columns["amount"] = volumes.ravel() * scale.median
        keys = examples.keys[np.repeat(np.arange(len(examples)), len(horizons))]
        return Results(beside(keys, pl.DataFrame(columns)))
