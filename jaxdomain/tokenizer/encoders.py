"""Encoders: each turns one aspect of every event into ids in a range of its own.

An encoder is plain data. It numbers its tokens from 0, and `names` spells them in that order.
"""

import array
import functools
import itertools
import json
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import polars as pl
import pydantic
import tokenizers

from jaxdomain.batch import FIRST_VALUE, MISSING, UNSEEN
from jaxdomain.config.tokenizer import CalendarPart
from jaxdomain.errors import InputError
from jaxdomain.ingest.numbers import parse_vectors
from jaxdomain.ingest.values import index_in
from jaxdomain.record import Record
from jaxdomain.tables import Shard
from jaxdomain.tables.calendar import calendar_part

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_GAPS = (
    "1s 3s 10s 30s 1m 2m 5m 10m 20m 40m 1h 2h 4h 8h 16h 1d 2d 3d 4d 5d 7d 10d 14d 21d 28d 42d 56d 91d 182d 365d 730d"
)
_GAP_EDGES = np.array([1, *(int(gap[:-1]) * _SECONDS[gap[-1]] * 10**6 for gap in _GAPS.split())])
_WEEKDAYS = "Mon Tue Wed Thu Fri Sat Sun"
_MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec"
_TEXTS_AT_ONCE = 50_000  # an Encoding is large
_FEW_TEXTS = 500  # up to so many are looked up in a cache, not encoded as a batch


class Pieces(NamedTuple):
    """The ids of a text field: event i has `ids[offsets[c]:offsets[c + 1]]`, where `c = codes[i]`."""

    ids: np.ndarray
    offsets: np.ndarray
    codes: np.ndarray


class _FieldEncoder(Record):
    field: str

    def names(self) -> list[str]:
        field = _quote(self.field)
        return [f"[{field}:missing]", f"[{field}:unseen]", *(f"[{field}={value}]" for value in self._values())]

    @functools.cached_property
    def spellings(self) -> tuple[str, ...]:
        return tuple(self.names())

    def _values(self) -> list[str]:
        raise NotImplementedError


class Gap(Record):
    """The time since the user's previous event, in buckets that grow roughly geometrically."""

    kind: Literal["gap"] = "gap"

    def names(self) -> list[str]:
        edges = ["0s", *_GAPS.split(), ""]
        return ["[@gap:first]", "[@gap=0]", *(f"[@gap={low}..{high}]" for low, high in itertools.pairwise(edges))]

    def encode(self, shard: Shard) -> np.ndarray:
        ids = np.zeros(len(shard.times), np.int64)
        ids[1:] = 1 + _GAP_EDGES.searchsorted(shard.times[1:] - shard.times[:-1], side="right")
        ids[shard.offsets[shard.offsets < len(ids)]] = 0
        return ids


class Calendar(Record):
    """The month, day of the month, weekday or hour."""

    kind: Literal["calendar"] = "calendar"
    part: CalendarPart

    def names(self) -> list[str]:
        values: dict[str, Any] = dict(
            month=_MONTHS.split(), day=range(1, 32), weekday=_WEEKDAYS.split(), hour=range(24)
        )
        return [f"[@{self.part}={value}]" for value in values[self.part]]

    def encode(self, shard: Shard) -> np.ndarray:
        values = calendar_part(shard.times, "day of month" if self.part == "day" else self.part)
        return values if self.part == "hour" else values - 1


class Sign(_FieldEncoder):
    """Whether an amount is negative, zero or positive."""

    kind: Literal["sign"] = "sign"

    def names(self) -> list[str]:
        return [f"[{_quote(self.field)}:sign={sign}]" for sign in ("missing", "unseen", "-", "0", "+")]

    def encode(self, shard: Shard) -> np.ndarray:
        signs = np.sign(shard.columns.numbers(self.field))
        return np.where(np.isnan(signs), MISSING, FIRST_VALUE + 1 + signs).astype(int)


class Bins(_FieldEncoder):
    """The quantile bin of a number, or of an amount's magnitude. A bin includes its lower edge."""

    kind: Literal["bins"] = "bins"
    magnitude: bool
    edges: tuple[float, ...]

    def _values(self) -> list[str]:
        return _ranges(self.edges)

    def encode(self, shard: Shard) -> np.ndarray:
        values = shard.columns.rounded(self.field, self.magnitude)
        return np.where(np.isnan(values), MISSING, FIRST_VALUE + np.array(self.edges).searchsorted(values, "right"))


class BinsPer(_FieldEncoder):
    """The quantile bin of a number among those of the same category. Any other category's numbers are unseen."""

    kind: Literal["bins_per"] = "bins_per"
    per: str
    edges: dict[str, tuple[float, ...]]

    def _values(self) -> list[str]:
        return [f"{_quote(category)}:{span}" for category, edges in self.edges.items() for span in _ranges(edges)]

    def encode(self, shard: Shard) -> np.ndarray:
        values = shard.columns.rounded(self.field)
        codes = shard.columns.coded(self.per).places(list(self.edges))
        firsts = np.cumsum([FIRST_VALUE, *(len(edges) + 1 for edges in self.edges.values())])
        ids = np.append(firsts[:-1], UNSEEN)[codes]
        for nth_edges in itertools.zip_longest(*self.edges.values(), (), fillvalue=np.inf):
            ids += values >= np.array(nth_edges)[codes]
        return np.where(np.isnan(values), MISSING, ids)


class Category(_FieldEncoder):
    """One of the frequent values."""

    kind: Literal["category"] = "category"
    values: tuple[str, ...]

    def _values(self) -> list[str]:
        return [_quote(value) for value in self.values]

    def encode(self, shard: Shard) -> np.ndarray:
        return shard.columns.coded(self.field).look_up(self._ids, UNSEEN, MISSING)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {value: number for number, value in enumerate(self.values, FIRST_VALUE)}


class Text(_FieldEncoder):
    """Byte-level BPE pieces. The BPE knows no special tokens, so no text can spell one."""

    kind: Literal["text"] = "text"
    pieces: tuple[str, ...]
    merges: tuple[tuple[str, str], ...]

    @functools.cached_property
    def _bpe(self) -> tokenizers.Tokenizer:
        vocabulary = {piece: FIRST_VALUE + index for index, piece in enumerate(self.pieces)}
        return byte_level(tokenizers.models.BPE(vocabulary, list(self.merges)))

    def _values(self) -> list[str]:
        """A piece as its text, with ▁ for a space. One that is not whole, printable characters is shown as bytes."""
        texts = ((piece, tokenizers.decoders.ByteLevel().decode([piece])) for piece in self.pieces)
        return [
            _quote(text.replace(" ", "▁"))
            if text.isprintable() and not {"▁", "\ufffd"} & set(text)
            else f"bytes:{piece}"
            for piece, text in texts
        ]

    def encode(self, shard: Shard) -> Pieces:
        coded = shard.columns.coded(self.field)
        pieces = [array.array("i", [MISSING])]
        for start in range(0, len(coded.distinct), _TEXTS_AT_ONCE):
            texts = coded.distinct[start : start + _TEXTS_AT_ONCE]
            if len(texts) > _FEW_TEXTS:
                pieces += (array.array("i", each.ids) for each in self._bpe.encode_batch_fast(texts))
            else:
                pieces += map(_pieces, itertools.repeat(self._bpe), texts)
        offsets = np.array([0, *map(len, pieces)]).cumsum()
        return Pieces(np.frombuffer(b"".join(pieces), np.intc), offsets, coded.codes + 1)


class Vector(_FieldEncoder):
    """Whether an event has an embedding that was computed elsewhere. Its numbers go beside the tokens."""

    kind: Literal["vector"] = "vector"
    center: tuple[float, ...]
    spread: float
    """One scale serves all the numbers, which keeps the embeddings' angles."""

    @classmethod
    def fit(cls, field: str, texts: pl.Series) -> Self:
        if texts.is_empty():
            raise InputError(f"The vector '{field}' is missing in all events that may be fitted on. Remove the field.")
        vectors = _matrix(field, texts, int(parse_vectors(texts[:1]).list.len()[0])).astype(np.float64)
        length = np.sqrt(vectors.var(axis=0).sum()) or 1.0
        return cls(field=field, center=vectors.mean(axis=0).tolist(), spread=length / min(vectors.shape[1] ** 0.5, 4))

    def _values(self) -> list[str]:
        return ["given"]

    def encode(self, shard: Shard) -> np.ndarray:
        return np.where(column_of(shard, self.field).is_null(), MISSING, FIRST_VALUE)

    def values(self, shard: Shard) -> np.ndarray:
        """float16 [N, D], zero where it is missing."""
        column = column_of(shard, self.field)
        texts = column.drop_nulls().unique()
        scaled = (_matrix(self.field, texts, len(self.center)) - np.array([self.center], np.float32)) / self.spread
        missing = np.zeros(len(self.center))  # the last row, since a missing text has the index -1
        return np.vstack([scaled.clip(-50, 50), missing]).astype(np.float16)[index_in(column, texts)]


def _matrix(field: str, texts: pl.Series, size: int) -> np.ndarray:
    vectors = parse_vectors(texts)
    lengths = vectors.list.len()
    if len(others := lengths.filter(lengths != size)):
        raise InputError(f"The vector '{field}' has {size} numbers, but in some events {others[0]}. Give all as many.")
    return vectors.list.to_array(size).to_numpy().reshape(len(texts), size)


Encoder = Annotated[
    Gap | Calendar | Sign | Bins | BinsPer | Category | Text | Vector, pydantic.Field(discriminator="kind")
]


def byte_level(model: tokenizers.models.BPE) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    return tokenizer


@functools.lru_cache(maxsize=2**14)  # a service meets the same shops again and again
def _pieces(bpe: tokenizers.Tokenizer, text: str) -> array.array:
    return array.array("i", bpe.encode(text).ids)


def column_of(shard: Shard, field: str) -> pl.Series:
    """A field's column without its name, which polars would take for a pattern if it looked like one."""
    return shard.fields.get_column(field).alias("")


def _ranges(edges: tuple[float, ...]) -> list[str]:
    return [f"{low}..{high}" for low, high in itertools.pairwise(["", *(f"{edge:g}" for edge in edges), ""])]


def _quote(text: str) -> str:
    """Quotes text that could be mistaken for a token's punctuation, so that no two tokens are spelled alike."""
    return json.dumps(text, ensure_ascii=False) if re.search(r'^@|[\[\]=:"\x00-\x1f]', text) else text
