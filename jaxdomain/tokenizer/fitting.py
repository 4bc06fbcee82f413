"""Fits encoders in one pass over a log. Only counts are kept, so the result does not depend on the shards."""

import functools
import json
import logging
import math
import typing
from typing import NamedTuple

import numpy as np
import polars as pl
import tokenizers

from jaxdomain.config.tokenizer import CalendarPart, TokenizerConfig
from jaxdomain.errors import InputError
from jaxdomain.labels import Holdout
from jaxdomain.schema import Field, Schema, vector_fields
from jaxdomain.tables import EventLog, Shard
from jaxdomain.tokenizer import encoders
from jaxdomain.tokenizer.encoders import Encoder
from jaxdomain.tokenizer.scales import Scale, Scales

logger = logging.getLogger(__name__)

_MAX_BPE_TEXTS = 100_000  # the most widely shared texts; rarer ones would add no merge
_MAX_BPE_REPEATS = 32
_SAMPLED_VECTORS = 4096
_MAX_UNITS = 4096  # categories of a `per` number, each of which takes `num_bins` tokens


class Counts(NamedTuple):
    """All that fitting needs to know of some users' events."""

    num_users: int
    calendar: dict[CalendarPart, set[int]]
    fields: dict[str, pl.DataFrame]
    vectors: dict[str, pl.Series]
    """A sample of each vector field's."""

    @classmethod
    def of(cls, shard: Shard, schema: Schema, holdout: Holdout) -> "Counts":
        shard, parts = holdout.apply(shard), typing.get_args(CalendarPart)
        vectors = vector_fields(schema.fields)
        return cls(
            int(np.count_nonzero(np.diff(shard.offsets))),
            {part: set(np.flatnonzero(np.bincount(encoders.Calendar(part=part).encode(shard)))) for part in parts},
            {name: _count(shard, name, field) for name, field in schema.fields.items() if name not in vectors},
            {name: _sample(encoders.column_of(shard, name)) for name in vectors},
        )

    def merge(self, other: "Counts") -> "Counts":
        return Counts(
            self.num_users + other.num_users,
            {part: seen | other.calendar[part] for part, seen in self.calendar.items()},
            {
                name: pl.concat([own, other.fields[name]]).group_by("per", "value").sum()
                for name, own in self.fields.items()
            },
            {name: _sample(pl.concat([own, other.vectors[name]])) for name, own in self.vectors.items()},
        )


def fit_encoders(
    log: EventLog, holdout: Holdout, config: TokenizerConfig, with_scales: bool
) -> tuple[tuple[Encoder, ...], Scales | None]:
    """The encoders of the time column, then those of the fields in the schema's order; and the numbers' scales."""
    counted = log.map("Counting values", Counts.of, schema := log.schema, Holdout(holdout.limits))
    num_users, calendar, counts, vectors = functools.reduce(Counts.merge, counted)
    if num_users == 0:
        raise InputError(
            "No event is left to fit on: all lie at or after the cutoffs of valid and test examples. "
            "Check the cutoffs and the split."
        )

    min_users = min(config.min_users, math.ceil(num_users / 2))
    parts = [part for part, seen in calendar.items() if len(seen) > 1] if config.calendar is None else config.calendar
    fitted: list[Encoder] = [encoders.Gap()] if config.gap else []
    fitted += [encoders.Calendar(part=part) for part in dict.fromkeys(parts)]
    scales: dict[str, Scale | dict[str, Scale]] = {}
    for name, field in schema.fields.items():
        if name in vectors:
            fitted.append(encoders.Vector.fit(name, vectors[name]))
            continue
        if counts[name].is_empty():
            logger.warning("Field '%s' has no value to learn from in the events that may be fitted on.", name)
        if field.type == "category":
            fitted.append(encoders.Category(field=name, values=_frequent(counts[name], min_users, config)))
        elif field.type == "text":
            fitted.append(_fit_text(name, counts[name], min_users, config.text_vocab_size))
        elif field.per is not None:
            groups = counts[name].partition_by("per", as_dict=True)
            kept = [value for value in _frequent(counts[field.per], min_users, config) if (value,) in groups][
                :_MAX_UNITS
            ]
            scales[name] = {value: Scale.fit(groups[value,]) for value in kept}
            edges = {value: _quantile_edges(groups[value,], config.num_bins) for value in kept}
            fitted.append(encoders.BinsPer(field=name, per=field.per, edges=edges))
        else:
            is_amount = field.type == "amount"
            fitted += [encoders.Sign(field=name)] if is_amount else []
            bins = _quantile_edges(counts[name], config.num_bins)
            fitted.append(encoders.Bins(field=name, magnitude=is_amount, edges=bins))
            scales[name] = Scale.fit(counts[name])
    return tuple(fitted), Scales(fields=scales) if with_scales else None


def _count(shard: Shard, name: str, field: Field) -> pl.DataFrame:
    """How many events have each number, or how many users have each category or text."""
    values = encoders.column_of(shard, name)
    if field.is_numeric:
        frame = pl.DataFrame({"value": encoders.rounded(values, magnitude=field.type == "amount")})
    else:
        frame = pl.DataFrame({"value": values, "user": shard.owners}).unique().drop("user")
    frame = frame.with_columns(per=encoders.column_of(shard, field.per) if field.per else pl.lit(False)).drop_nulls()
    if field.type == "amount":  # the sign already tells a zero, so it needs no bin
        frame = frame.filter(pl.col("value") != 0)
    return frame.group_by("per", "value").agg(count=pl.len().cast(pl.Int64))


def _sample(values: pl.Series) -> pl.Series:
    """The distinct values with the least hashes, which are the same whichever are sampled first."""
    return (distinct := values.drop_nulls().unique())[distinct.hash().arg_sort()[:_SAMPLED_VECTORS]]


def _most_common(counts: pl.DataFrame, limit: int) -> pl.DataFrame:
    return counts.sort("count", "value", descending=[True, False]).head(limit)


def _frequent(counts: pl.DataFrame, min_users: int, config: TokenizerConfig) -> tuple[str, ...]:
    return tuple(_most_common(counts.filter(pl.col("count") >= min_users), config.max_categories)["value"])


def _quantile_edges(counts: pl.DataFrame, num_bins: int) -> tuple[float, ...]:
    """A value goes to the bin of its middle rank, so a very common value gets a bin to itself."""
    counts = counts.sort("value")
    values, weights = counts["value"].to_numpy(), counts["count"].to_numpy()
    bins = (2 * np.cumsum(weights) - weights) * num_bins // max(2 * weights.sum(), 1)
    return tuple((values[1:][np.diff(bins) > 0] + 0.0).tolist())  # adding 0.0 turns -0.0 into 0.0


def _fit_text(name: str, counts: pl.DataFrame, min_users: int, vocab_size: int) -> encoders.Text:
    """A text counts once for each user who has it, so that one busy user's words do not become pieces."""
    common = _most_common(counts, _MAX_BPE_TEXTS).select("value", "count")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=min_users,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe = encoders.byte_level(tokenizers.models.BPE())
    texts = (text for text, users in common.iter_rows() for _ in range(min(users, _MAX_BPE_REPEATS)))
    bpe.train_from_iterator(texts, trainer)
    model = json.loads(bpe.to_str())["model"]
    return encoders.Text(
        field=name, pieces=tuple(sorted(model["vocab"], key=model["vocab"].get)), merges=model["merges"]
    )
