"""Held-out users' next events: the blend that ranks them best, and where a model and two rules of thumb rank them."""

import dataclasses

import numpy as np
import polars as pl

from jaxdomain.catalogue.blend import Blend, Cases, fit_weights
from jaxdomain.catalogue.habits import Column, in_blocks
from jaxdomain.catalogue.stock import Catalogue
from jaxdomain.data import PackedDataset
from jaxdomain.evaluation.rankings import TOP
from jaxdomain.histories import concatenated_ranges
from jaxdomain.labels import Examples
from jaxdomain.labels.matching import match_users
from jaxdomain.labels.table import ExampleTable
from jaxdomain.saved import SavedModel
from jaxdomain.scoring.jax_backend import JaxBackend
from jaxdomain.scoring.predictor import Predictor
from jaxdomain.scoring.recommending import Recommendations, numbered_values, rankable_fields, ranker_of, with_histories
from jaxdomain.tables import EventLog
from jaxdomain.training.hosts import on_first_host

_MAX_CUTOFFS = 4000
_MAX_BLEND_CUTOFFS = 8000
_MAX_FIELDS = 3
_FITTING_HALF, _JUDGING_HALF = slice(0, None, 2), slice(1, None, 2)  # of the held-out users
_PAIR = ["example", "value"]


def with_blend(saved: SavedModel, held_out: PackedDataset) -> SavedModel:
    """The model with a blend that is fitted on half of these users, if it has relations to blend."""
    catalogue = saved.catalogue or Catalogue()
    part = next((part for part, stock in catalogue.items() if stock.relations is not None), None)
    if part is None or not held_out.num_events:
        return saved
    log, holdout = held_out.corpus.log, held_out.corpus.holdout
    log = log.with_shards(map(holdout.apply, log.shards())).only(held_out.users)
    fitted = on_first_host(lambda: _fit_blend(saved, log, saved.tokenizer.parts[part].field))
    if not fitted:
        return saved
    stock = dataclasses.replace(catalogue[part], blend=Blend(*map(np.array, fitted)))
    return dataclasses.replace(saved, catalogue=Catalogue(catalogue | {part: stock}))


def _fit_blend(saved: SavedModel, log: EventLog, field: str) -> list[list[float]]:
    """The parts of a `Blend`, or none if no user has had a value and come back."""
    visit = saved.config.transformer.kind.visit_length or 1
    examples = _starts_of_visits(log, _FITTING_HALF, visit, _MAX_BLEND_CUTOFFS)
    if examples is None:
        return []
    (shard,) = log.shards()
    _, column = numbered_values(saved, shard, field)
    _, starts = shard.locate(examples.users, examples.cutoffs)
    _, stops = shard.locate(examples.users, examples.cutoffs + visit)
    # Every user gets one list, so the most active must not decide for all.
    weights = np.bincount(examples.users)[examples.users] ** -0.5
    weights /= weights.mean()

    predictor = Predictor(saved, JaxBackend.of(saved))
    ranker = ranker_of(predictor, field)
    cases = [
        ranker.cases(queries, past, future=column.past(starts[own], stops[own]), weights=weights[own])
        for own, queries, past in with_histories(predictor, log, examples, field, ranker.layer.block_size)
        if len(past.values)
    ]
    return [fit_weights(Cases.join(of_a_kind)).tolist() for of_a_kind in zip(*cases, strict=True)]


def rank_next_events(predictor: Predictor, log: EventLog) -> dict[str, pl.DataFrame]:
    """The tables that `assess_rankings` takes, for the fields with the most values. The log has one shard."""
    saved = predictor.saved
    sizes = {field: len(saved.tokenizer.value_ids(field)) for field in rankable_fields(saved)}
    fields = sorted((field for field in sizes if sizes[field] > TOP), key=sizes.__getitem__, reverse=True)
    visit = saved.config.transformer.kind.visit_length or 1
    has_blend = any(stock.blend for stock in (saved.catalogue or {}).values())
    examples = _starts_of_visits(log, _JUDGING_HALF if has_blend else slice(None), visit, _MAX_CUTOFFS)
    if examples is None:
        return {}
    tables = {field: _ranks(predictor, log, examples, visit, field) for field in fields[:_MAX_FIELDS]}
    return {field: table for field, table in tables.items() if len(table)}


def _starts_of_visits(log: EventLog, users: slice, visit: int, most: int) -> Examples | None:
    """Cutoffs at the start of some of these users' visits but the first. Ranking makes no use of a cutoff's time."""
    (shard,) = log.shards()
    visits = pl.DataFrame({"user": shard.owners, "cutoff": shard.times // visit * visit}).unique(maintain_order=True)
    is_wanted = pl.col("user").is_in(range(len(log.users))[users])
    later = visits.filter(is_wanted & ~pl.col("user").is_first_distinct())
    if later.is_empty():
        return None
    later = later[np.random.default_rng(0).permutation(len(later))[:most]]
    return match_users(ExampleTable(log.name, log.ids.alias("")[later["user"]], later["cutoff"].to_numpy()), log)


def _ranks(predictor: Predictor, log: EventLog, examples: Examples, visit: int, field: str) -> pl.DataFrame:
    """A row for each distinct value in the visit that starts at each cutoff."""
    saved = predictor.saved
    assert saved.catalogue is not None
    (shard,) = log.shards()
    values, column = numbered_values(saved, shard, field)
    starts, ends = shard.locate(examples.users, examples.cutoffs)
    _, stops = shard.locate(examples.users, examples.cutoffs + visit)
    owners = np.repeat(np.arange(len(examples)), stops - ends)
    truths = column.values[concatenated_ranges(ends, stops - ends)]
    events = pl.DataFrame({"example": owners, "user": examples.users[owners], "value": truths})
    events = events.filter(pl.col("value") >= 0).unique(maintain_order=True)

    for name, new in {"model": False, "model_new": True}.items():
        listed = Recommendations(field, TOP, new).list_values(predictor, log, examples)
        ranks = pl.DataFrame({"example": listed.examples, "value": listed.values, name: listed.ranks})
        events = events.join(ranks, on=_PAIR, how="left", maintain_order="left")

    counts = saved.catalogue[rankable_fields(saved)[field]].counts
    popular = np.full(len(values), np.inf)
    popular[np.argsort(-counts, kind="stable")] = np.arange(1, len(counts) + 1)
    events = events.with_columns(popular=popular[events["value"].to_numpy()])
    blocks = in_blocks(ends - starts, most=len(examples))
    events = pl.concat(_with_own_past(events, column, starts, ends, block, popular) for block in blocks)
    return events.with_columns(pl.col("model", "model_new").cast(pl.Float64).fill_null(np.inf))


def _with_own_past(
    events: pl.DataFrame, column: Column, starts: np.ndarray, ends: np.ndarray, block: slice, popular: np.ndarray
) -> pl.DataFrame:
    """The events of a block of examples, with the ranks that depend on what their users have had.

    `frequent` lists the user's own values, the most frequent first, and then the other popular ones.
    """
    past = column.past(starts[block], ends[block])
    had = pl.DataFrame(
        {"example": block.start + past.histories, "value": past.values, "count": past.counts},
    ).with_columns(had_popular=popular[past.values])
    had = had.sort("count", "had_popular", descending=[True, False], maintain_order=True)
    had = had.with_columns(own_rank=pl.int_range(1, pl.len() + 1).over("example"))
    events = events.filter(pl.col("example").is_between(block.start, block.stop, closed="left"))

    pairs = events.join(had.select("example", "had_popular"), on="example")
    ahead = pairs.group_by(_PAIR).agg(num_had=pl.len(), num_ahead=(pl.col("had_popular") < pl.col("popular")).sum())
    for more in (ahead, had.select(*_PAIR, "own_rank")):
        events = events.join(more, on=_PAIR, how="left", maintain_order="left")
    popular_new = pl.col("popular") - pl.col("num_ahead").fill_null(0)
    return events.with_columns(
        is_new=pl.col("own_rank").is_null(),
        popular_new=popular_new,
        frequent=pl.coalesce("own_rank", pl.col("num_had").fill_null(0) + popular_new),
    )
