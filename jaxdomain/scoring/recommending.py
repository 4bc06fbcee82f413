"""`recommend`: the likeliest values of a category field in each user's next event."""

import dataclasses
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
import polars as pl
import rich.console
import rich.progress

from jaxdomain import workers
from jaxdomain.catalogue.habits import Column, Past, in_blocks
from jaxdomain.catalogue.ranker import Candidates, Ranker, output_layer
from jaxdomain.errors import InputError
from jaxdomain.ingest.names import listing
from jaxdomain.ingest.values import index_in
from jaxdomain.labels import Examples
from jaxdomain.saved import SavedModel
from jaxdomain.scoring.blocks import rows_of
from jaxdomain.scoring.predictor import Predictor
from jaxdomain.scoring.products import Product, Results, beside
from jaxdomain.scoring.request import Request
from jaxdomain.tables import EventLog, Shard
from jaxdomain.tokenizer.encoders import column_of

_SAMPLED_ROWS = 100


@dataclasses.dataclass(frozen=True)
class Recommendations(Product):
    """The `top` values of a field for each example. With `new`, only those that its user has not had."""

    field: str
    top: int = 10
    new: bool = False
    as_numbers: bool = False
    """Whether the log holds the values as whole numbers, as the results then do."""

    def __post_init__(self) -> None:
        if not isinstance(self.top, numbers.Integral) or self.top < 1:
            raise InputError(f"top is {self.top!r}. Ask for 1 or more.")

    def check_model(self, saved: SavedModel) -> None:
        if saved.config.head is not None:
            raise InputError(
                "`recommend` needs a pre-trained model, not a fine-tuned one. Give the run's `pretrained`."
            )
        if saved.catalogue is None:
            raise InputError(
                "This model has no catalogue to recommend from. Pre-train a new run, with pretrain.objectives."
                "next_event above 0, and not as a plain language model (`model.layout: flat` or `model.readout: last`)."
            )
        rankable = rankable_fields(saved)
        if self.field not in rankable:
            choices = f"Choose one of: {listing(list(rankable))}" if rankable else "This model has no such field"
            raise InputError(f"'{self.field}' cannot be ranked, since {_why_not(saved, self.field)}. {choices}.")
        if self.field in ("cutoff", "rank", "score"):
            raise InputError(f"The field is called '{self.field}', as a column of the results is. Rename it.")

    def read(self, predictor: Predictor, request: Request) -> tuple[EventLog, Examples]:
        return request.read(predictor, {}, needs_history=False)  # newcomers get the popular values

    def suited_to(self, predictor: Predictor, log: EventLog) -> Self:
        known = _known_values(predictor.saved, self.field)
        are_numbers = known.cast(pl.Int64, strict=False).cast(pl.String).equals(known)
        return dataclasses.replace(self, as_numbers=are_numbers and _holds_whole_numbers(log, self.field))

    def make(self, predictor: Predictor, partition: EventLog, examples: Examples) -> Results:
        best = self.list_values(predictor, partition, examples)
        (shard,) = partition.shards()
        values = _all_values(predictor.saved, shard, self.field).gather(best.values)
        values = values.cast(pl.Int64 if self.as_numbers else pl.String)
        columns = pl.DataFrame({"rank": best.ranks, self.field: values, "score": best.chances})
        return Results(beside(examples.keys[best.examples], columns), owners=best.examples)

    def list_values(self, predictor: Predictor, partition: EventLog, examples: Examples) -> Candidates:
        """Each example's best values in order, by the numbers of `numbered_values`."""
        ranker = ranker_of(predictor, self.field)
        found = []
        has_history = np.zeros(len(examples), bool)
        for own, queries, past in with_histories(predictor, partition, examples, self.field, ranker.layer.block_size):
            best = ranker.rank(queries, past, self.top, self.new)
            found.append(best._replace(examples=own[best.examples]))
            has_history[own] = True
        best = ranker.popular(np.flatnonzero(~has_history), self.top).join(*found)
        return best.take(best.examples.argsort(kind="stable"))


def with_histories(
    predictor: Predictor, partition: EventLog, examples: Examples, field: str, block_size: int
) -> Iterator[tuple[np.ndarray, np.ndarray, Past]]:
    """Blocks of the examples that have a history: their indices, their queries, and what they have had of a field."""
    queries = np.zeros((len(examples), predictor.saved.config.transformer.hidden_size), np.float32)
    for indices, rows in rows_of(predictor.saved, partition, examples):
        queries[indices] = predictor.backend.queries(rows)

    (shard,) = partition.shards()
    _, column = numbered_values(predictor.saved, shard, field)
    starts, ends = np.zeros((2, len(examples)), np.int64)
    in_log = np.flatnonzero(examples.users >= 0)
    starts[in_log], ends[in_log] = examples.locate(shard, in_log)
    with_history = np.flatnonzero(ends > starts)
    for block in _with_progress(list(in_blocks((ends - starts)[with_history], block_size))):
        own = with_history[block]
        yield own, queries[own], column.past(starts[own], ends[own])


def rankable_fields(saved: SavedModel) -> dict[str, int]:
    """The number of the part of each category field that has values with tokens."""
    stocks = sorted((saved.catalogue or {}).items())
    return {saved.tokenizer.parts[part].field: part for part, stock in stocks if len(stock.counts)}


def numbered_values(saved: SavedModel, shard: Shard, field: str) -> tuple[pl.Series, Column]:
    """All values of a field, and each event's number among them."""
    values = _all_values(saved, shard, field)
    return values, Column.of(index_in(column_of(shard, field), values), shard.times)


def _all_values(saved: SavedModel, shard: Shard, field: str) -> pl.Series:
    """The values that have tokens, and then the shard's others. Those are shown only to a user who has had them."""
    known = _known_values(saved, field)
    distinct = column_of(shard, field).drop_nulls().unique().sort()
    return pl.concat([known, distinct.filter(index_in(distinct, known) < 0)])


def _known_values(saved: SavedModel, field: str) -> pl.Series:
    return pl.Series(saved.tokenizer.field_encoders[field].values, dtype=pl.String)


def ranker_of(predictor: Predictor, field: str) -> Ranker:
    """What ranks the values of one of the `rankable_fields`."""
    saved, backend = predictor.saved, predictor.backend
    anchoring = saved.config.transformer.default_kind
    assert saved.catalogue is not None
    part = rankable_fields(saved)[field]
    stock = saved.catalogue[part]
    layer = output_layer(backend.token_weights(), anchoring, part, saved.tokenizer.value_ids(field), stock)
    return Ranker(stock, layer, backend.search(layer))


def _why_not(saved: SavedModel, name: str) -> str:
    field = saved.tokenizer.schema.fields.get(name)
    if field is None:
        return "it is no field of this model"
    if field.type != "category":
        return f"its type is {field.type}, and not category"
    return "none of its values had tokenizer.min_users users"


def _holds_whole_numbers(log: EventLog, field: str) -> bool:
    """Whether the field's column has a type of whole numbers in its file or frame."""
    for source in log.sources:
        column = field.removeprefix(f"{source.name}.") if source.name else field
        if column in source.schema.fields:
            chunk = next(iter(source.table.chunks([column], _SAMPLED_ROWS, peek=True)), None)
            dtype = pl.Null() if chunk is None else chunk.raw[column].dtype
            return dtype.is_integer() and dtype != pl.UInt64  # whose values may be too large for the results' type
    return False


def _with_progress(blocks: Sequence[slice]) -> Iterable[slice]:
    """A bar on a terminal, and lines in the log elsewhere."""
    console = rich.console.Console(stderr=True)
    if console.is_terminal:
        return rich.progress.track(blocks, "Ranking", console=console, transient=True)
    return workers.progress("Ranking blocks of examples", blocks, len(blocks))
