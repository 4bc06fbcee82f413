"""Fits encoders in one pass over a log. Only counts are kept, so the result does not depend on the shards."""

import dataclasses
import functools
import json
import logging
import math
import typing
from typing import Any

import numpy as np
import polars as pl
import tokenizers

from jaxdomain.config.tokenizer import CalendarPart, TokenizerConfig
from jaxdomain.errors import InputError
from jaxdomain.labels import Holdout
from jaxdomain.schema import Field, Schema, vector_fields
from jaxdomain.tables import EventLog, Shard
from jaxdomain.tables.columns import rounded
from jaxdomain.tokenizer import encoders
from jaxdomain.tokenizer.encoders import Encoder
from jaxdomain.tokenizer.scales import Scale, Scales

logger = logging.getLogger(__name__)

_MAX_BPE_TEXTS = 100_000  # the most widely shared texts; rarer ones would add no merge
_MAX_BPE_REPEATS = 32
_SAMPLED_VECTORS = 4096
_MAX_UNITS = 4096  # categories of a `per` number, each of which takes `num_bins` tokens


@dataclasses.dataclass(frozen=True)
class Counts:
    """All that fitting needs to know of some users' events."""

    num_users: int
    calendar: dict[CalendarPart, set[int]]
    """The values that each calendar part takes."""
    fields: dict[str, pl.DataFrame]
    """For each field but the vectors: the `count` of each `value`, within its category `per` if it has one."""
    writers: dict[str, pl.DataFrame]
    """For each text field: pairs of a `value` and a `user` who has it, with no more than `min_users` for a value."""
    vectors: dict[str, pl.Series]
    """A sample of each vector field's values."""
    min_users: int

    @classmethod
    def of(cls, shard: Shard, schema: Schema, holdout: Holdout, min_users: int) -> "Counts":
        shard = holdout.apply(shard)
        vectors = vector_fields(schema.fields)
        texts = [name for name, field in schema.fields.items() if field.type == "text"]
        return cls(
            num_users=int(np.count_nonzero(np.diff(shard.offsets))),
            calendar={part: _calendar_values(shard, part) for part in typing.get_args(CalendarPart)},
            fields={name: _count(shard, name, field) for name, field in schema.fields.items() if name not in vectors},
            writers={name: _first_users(_writers(shard, name), min_users) for name in texts},
            vectors={name: _sample(encoders.column_of(shard, name)) for name in vectors},
            min_users=min_users,
        )

    def merge(self, other: "Counts") -> "Counts":
        """The counts of both, which must be of different users."""
        fields = _concatenated(self.fields, other.fields)
        writers = _concatenated(self.writers, other.writers)
        vectors = _concatenated(self.vectors, other.vectors)
        return Counts(
            num_users=self.num_users + other.num_users,
            calendar={part: values | other.calendar[part] for part, values in self.calendar.items()},
            fields={name: counts.group_by("per", "value").sum() for name, counts in fields.items()},
            writers={name: _first_users(pairs, self.min_users) for name, pairs in writers.items()},
            vectors={name: _sample(values) for name, values in vectors.items()},
            min_users=self.min_users,
        )


def fit_encoders(log: EventLog, holdout: Holdout, config: TokenizerConfig) -> tuple[tuple[Encoder, ...], Scales]:
    """The encoders of the time column, then those of the fields in the schema's order; and the numbers' scales."""
    counted = log.map("Counting values", Counts.of, log.schema, Holdout(holdout.limits), config.min_users)
    counts = functools.reduce(Counts.merge, counted)
    if counts.num_users == 0:
        raise InputError(
            "No event is left to fit on: all lie at or after the cutoffs of valid and test examples. "
            "Check the cutoffs and the split."
        )
    config = config.replace(min_users=min(config.min_users, math.ceil(counts.num_users / 2)))

    fitted = _time_encoders(counts, config)
    scales: dict[str, Scale | dict[str, Scale]] = {}
    for name, field in log.schema.fields.items():
        if field.type == "vector":
            fitted.append(encoders.Vector.fit(name, counts.vectors[name]))
            continue
        values = counts.fields[name]
        if values.is_empty():
            logger.warning("Field '%s' has no value to learn from in the events that may be fitted on.", name)
        if field.type == "category":
            fitted.append(encoders.Category(field=name, values=_frequent(values, config)))
        elif field.type == "text":
            fitted.append(_fit_text(name, values, counts.writers[name], config))
        elif field.per is not None:
            units = _by_unit(values, _frequent(counts.fields[field.per], config))
            edges = {unit: _quantile_edges(own, config.num_bins) for unit, own in units.items()}
            fitted.append(encoders.BinsPer(field=name, per=field.per, edges=edges))
            scales[name] = {unit: Scale.fit(own) for unit, own in units.items()}
        else:
            is_amount = field.type == "amount"
            if is_amount:
                fitted.append(encoders.Sign(field=name))
            bins = _quantile_edges(values, config.num_bins)
            fitted.append(encoders.Bins(field=name, magnitude=is_amount, edges=bins))
            scales[name] = Scale.fit(values)
    return tuple(fitted), Scales(fields=scales)


def _time_encoders(counts: Counts, config: TokenizerConfig) -> list[Encoder]:
    varying = [part for part, values in counts.calendar.items() if len(values) > 1]
    parts = varying if config.calendar is None else dict.fromkeys(config.calendar)
    gap: list[Encoder] = [encoders.Gap()] if config.gap else []
    return gap + [encoders.Calendar(part=part) for part in parts]


def _by_unit(counts: pl.DataFrame, categories: tuple[str, ...]) -> dict[str, pl.DataFrame]:
    """The counts of a `per` number, for each of these categories that has any."""
    groups = counts.partition_by("per", as_dict=True)
    units = [category for category in categories if (category,) in groups]
    return {unit: groups[(unit,)] for unit in units[:_MAX_UNITS]}


def _concatenated(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    return {name: pl.concat([own, theirs[name]]) for name, own in ours.items()}


def _calendar_values(shard: Shard, part: CalendarPart) -> set[int]:
    return set(np.flatnonzero(np.bincount(encoders.Calendar(part=part).encode(shard))))


def _writers(shard: Shard, name: str) -> pl.DataFrame:
    pairs = pl.DataFrame({"value": encoders.column_of(shard, name), "user": shard.first_user + shard.owners})
    return pairs.drop_nulls().unique()


def _first_users(pairs: pl.DataFrame, count: int) -> pl.DataFrame:
    """So many of each value's users are enough to tell whether any set of values has so many among them."""
    return pairs.group_by("value").head(count)


def _count(shard: Shard, name: str, field: Field) -> pl.DataFrame:
    """How many events have each number, or how many users have each category or text."""
    values = encoders.column_of(shard, name)
    if field.is_numeric:
        numbers = rounded(values.to_numpy(), magnitude=field.type == "amount")
        frame = pl.DataFrame({"value": numbers}, nan_to_null=True)
    else:
        frame = pl.DataFrame({"value": values, "user": shard.owners}).unique().drop("user")
    frame = frame.with_columns(per=encoders.column_of(shard, field.per) if field.per else pl.lit(False)).drop_nulls()
    if field.type == "amount":  # the sign already tells a zero, so it needs no bin
        frame = frame.filter(pl.col("value") != 0)
    return frame.group_by("per", "value").agg(count=pl.len().cast(pl.Int64))


def _sample(values: pl.Series) -> pl.Series:
    """The distinct values with the least hashes, which are the same whichever are sampled first."""
    distinct = values.drop_nulls().unique()
    return distinct[distinct.hash().arg_sort()[:_SAMPLED_VECTORS]]


def _most_common(counts: pl.DataFrame, limit: int) -> pl.DataFrame:
    return counts.sort("count", "value", descending=[True, False]).head(limit)


def _frequent(counts: pl.DataFrame, config: TokenizerConfig) -> tuple[str, ...]:
    """The categories that get tokens, those of the most users first."""
    shared = counts.filter(pl.col("count") >= config.min_users)
    return tuple(_most_common(shared, config.max_categories)["value"])


def _quantile_edges(counts: pl.DataFrame, num_bins: int) -> tuple[float, ...]:
    """A value goes to the bin of its middle rank, so a very common value gets a bin to itself."""
    counts = counts.sort("value")
    values = counts["value"].to_numpy()
    weights = counts["count"].to_numpy()
    doubled_middle_ranks = 2 * np.cumsum(weights) - weights
    bins = doubled_middle_ranks * num_bins // max(2 * weights.sum(), 1)
    return tuple((values[1:][np.diff(bins) > 0] + 0.0).tolist())  # adding 0.0 turns -0.0 into 0.0


def _fit_text(name: str, counts: pl.DataFrame, writers: pl.DataFrame, config: TokenizerConfig) -> encoders.Text:
    """Learns BPE pieces, and keeps those that `min_users` users have written, so that none spells one user's name."""
    common = _most_common(counts, _MAX_BPE_TEXTS).select("value", "count")
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=config.text_vocab_size,
        min_frequency=config.min_users,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    bpe = encoders.byte_level(tokenizers.models.BPE())
    texts = (text for text, users in common.iter_rows() for _ in range(min(users, _MAX_BPE_REPEATS)))
    bpe.train_from_iterator(texts, trainer)
    model = json.loads(bpe.to_str())["model"]
    pieces = sorted(model["vocab"], key=model["vocab"].get)

    # Whoever wrote a piece wrote its halves too, so the merges that remain still lead to every piece that is kept.
    merged = [piece for piece in pieces if piece not in alphabet]
    num_users = _users_of_pieces(merged, writers.join(common, on="value", how="semi"), bpe)
    private = {piece for piece in merged if num_users.get(piece, 0) < config.min_users}
    return encoders.Text(
        field=name,
        pieces=tuple(piece for piece in pieces if piece not in private),
        merges=tuple((left, right) for left, right in model["merges"] if left + right not in private),
    )


def _users_of_pieces(pieces: list[str], writers: pl.DataFrame, bpe: tokenizers.Tokenizer) -> dict[str, int]:
    """How many of the writers have each piece somewhere in their texts."""
    if not pieces:
        return {}
    texts = writers.group_by("value").agg("user")
    # As the BPE spells them. It has a sign of its own for a space, so no piece can match across two of these words.
    spelled = [" ".join(word for word, _ in bpe.pre_tokenizer.pre_tokenize_str(text)) for text in texts["value"]]
    found = pl.Series(spelled).str.extract_many(pieces, overlapping=True).list.unique()
    pairs = pl.DataFrame({"piece": found, "user": texts["user"]}).explode("piece").explode("user")
    return dict(pairs.group_by("piece").agg(pl.col("user").n_unique()).iter_rows())
