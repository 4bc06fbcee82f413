"""The tokenizer: one vocabulary for all of a schema's fields."""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxdomain import storage
from jaxdomain.batch import FIRST_VALUE, PAD, SEP, UNSEEN, Part
from jaxdomain.config.model import Anchoring
from jaxdomain.config.tokenizer import Layout, TokenizerConfig
from jaxdomain.histories import Histories
from jaxdomain.labels import Holdout
from jaxdomain.provenance import Digested
from jaxdomain.record import Record
from jaxdomain.schema import Schema
from jaxdomain.seen import SUMMARY_FILE, TIMES_FILE, Seen
from jaxdomain.tables import Shard, read_events
from jaxdomain.tokenizer import layouts
from jaxdomain.tokenizer.encoders import Calendar, Category, Encoder, Gap, Pieces, Text, Vector
from jaxdomain.tokenizer.fitting import fit_encoders
from jaxdomain.tokenizer.scales import Scales

SPECIAL_TOKENS = ("[PAD]", "[BOS]", "[EOS]", "[SEP]")
TOKENIZER_FILE = "domain_tokenizer.json"


class _StoredTokenizer(Record):
    events: Schema
    layout: Layout
    text_slots: int
    encoders: tuple[Encoder, ...]
    scales: Scales | None = None
    added: tuple[tuple[str, str], ...] = ()


@dataclasses.dataclass(frozen=True)
class DomainTokenizer:
    """Turns events into token ids. Each field has its own range of ids, with tokens for missing and unseen values.

    >>> schema = Schema(user="card", time="date", fields={"shop": "category"})
    >>> history = [{"date": "2024-03-01", "shop": "bakery"}, {"date": "2024-03-03", "shop": "garage"}]
    >>> tokenizer = DomainTokenizer.fit([history], schema, config=TokenizerConfig(calendar=()))
    >>> tokenizer.decode(tokenizer.encode([history])[0])
    ['[BOS]', '[@gap:first]', '[shop=bakery]', '[@gap=2d..3d]', '[shop=garage]']
    """

    schema: Schema
    layout: Layout
    text_slots: int
    encoders: tuple[Encoder, ...] = dataclasses.field(repr=False)
    scales: Scales | None = dataclasses.field(default=None, repr=False, compare=False)
    added: tuple[tuple[str, str], ...] = dataclasses.field(default=(), repr=False)
    """The fields and values that `extended` took in. Their ids follow all others; as targets they count as unseen."""
    seen: Seen = dataclasses.field(default=Seen(), repr=False, compare=False)
    """The events that it was fitted on, which a model that uses it takes into its own record."""

    @classmethod
    def fit(
        cls,
        events: Any,
        schema: Schema,
        *,
        holdout: Any = None,
        layout: Layout = "event",
        config: TokenizerConfig = TokenizerConfig(),  # noqa: B008 (frozen)
    ) -> Self:
        """Learns bins, frequent categories and BPE pieces.

        Args:
            events: A path, a data frame, or a list of event dicts for each user.
            schema: What the columns mean.
            holdout: A label table. Nothing is learned from events that its valid and test examples may not see.
            layout: `event` gives an event one position; `flat` gives it one for each token, and a separator.
            config: The sizes of the vocabulary.
        """
        # This refuses bad arguments early.
        _StoredTokenizer(events=schema, layout=layout, text_slots=config.text_slots, encoders=())
        config = config.for_softmax() if layout == "flat" else config
        log = dataclasses.replace(read_events(events, schema), schema=schema)
        holdout = Holdout.of(log, holdout)
        encoders, scales = fit_encoders(log, holdout, config)
        has_values = layout == "event" and config.values
        return cls(
            schema,
            layout,
            config.text_slots,
            encoders,
            scales if has_values else None,
            seen=Seen.of_events(log, holdout),
        )

    def extended(self, events: Any, *, holdout: Any = None, config: TokenizerConfig = TokenizerConfig()) -> Self:  # noqa: B008
        """A tokenizer with these ids, and new ones for frequent categories that it lacks. The arguments are `fit`'s."""
        log = dataclasses.replace(read_events(events, self.schema), schema=self.schema)
        holdout = Holdout.of(log, holdout)
        fitted, _ = fit_encoders(log, holdout, config)
        units = {field.per for field in self.schema.fields.values()}  # a new unit would have no bins
        added = list(self.added)
        for encoder in fitted:
            if isinstance(encoder, Category) and encoder.field not in units:
                known = set(self._categories[encoder.field][0].values)
                new = [(encoder.field, value) for value in encoder.values if value not in known]
                added += new[: max(config.max_categories - len(known), 0)]
        return dataclasses.replace(self, added=tuple(added), seen=self.seen.merge(Seen.of_events(log, holdout)))

    @functools.cached_property
    def _categories(self) -> dict[str, tuple[Category, np.ndarray]]:
        """For each category field: an encoder of all its values, and the id of each number that it gives."""
        found = {}
        added = list(enumerate(self.added, start=self.encoder_parts[-1].stop))
        for part, encoder in zip(self.encoder_parts, self.encoders, strict=True):
            if isinstance(encoder, Category):
                own = {value: token for token, (field, value) in added if field == encoder.field}
                whole = encoder.replace(values=(*encoder.values, *own)) if own else encoder
                found[encoder.field] = whole, np.array([*range(part.start, part.stop), *own.values()])
        return found

    @property
    def field_encoders(self) -> dict[str, Any]:
        """The encoder of each field, with any added values. Of an amount's two, it is that of the magnitude."""
        own = {encoder.field: encoder for encoder in self.encoders if hasattr(encoder, "field")}
        return own | {field: whole for field, (whole, _) in self._categories.items()}

    def value_ids(self, field: str) -> np.ndarray:
        """The id of each value of a category field, in the order of its entry in `field_encoders`."""
        _, ids = self._categories[field]
        return ids[FIRST_VALUE:]

    @property
    def stand_ins(self) -> np.ndarray:
        """For each added id, the one that its value had before."""
        return np.array([self._categories[field][1][UNSEEN] for field, _ in self.added], np.int64)

    @functools.cached_property
    def tokens(self) -> tuple[str, ...]:
        """The readable spelling of each id."""
        added = (Category(field=field, values=(value,)).names()[-1] for field, value in self.added)
        return (*SPECIAL_TOKENS, *(name for encoder in self.encoders for name in encoder.names()), *added)

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

    @functools.cached_property
    def encoder_parts(self) -> tuple[Part, ...]:
        """The ids and slots of each encoder."""
        parts = []
        start = len(SPECIAL_TOKENS)
        for encoder in self.encoders:
            stop = start + len(encoder.names())
            parts.append(Part(_field_of(encoder), start, stop, self.text_slots if isinstance(encoder, Text) else 1))
            start = stop
        return tuple(parts)

    @property
    def parts(self) -> tuple[Part, ...]:
        """What the loss predicts. The first part has BOS, EOS and the separator, and the gap if there is one."""
        first, *others = self.encoder_parts
        if isinstance(self.encoders[0], Gap):
            return first._replace(start=PAD + 1), *others
        return Part("@end", PAD + 1, first.start, 1), first, *others

    @functools.cached_property
    def field_slots(self) -> tuple[int, ...]:
        """How a position's slots divide into parts."""
        return tuple(part.slots for part in self.parts) if self.layout == "event" else (1,)

    def describe(self, anchoring: Anchoring) -> Anchoring:
        """With the keys that say what each part holds."""
        fields, first = self.schema.fields, len(self.parts) - len(self.encoders)
        own = {encoder.field: first + index for index, encoder in enumerate(self.encoders) if hasattr(encoder, "field")}
        return anchoring.replace(
            parts=self.parts,
            num_time_parts=first + sum(isinstance(encoder, Gap | Calendar) for encoder in self.encoders),
            numbers=[(own[name], own.get(field.per)) for name, field in fields.items() if field.is_numeric],
            categories=[own[name] for name, field in fields.items() if field.type == "category"],
            vector_size=sum(len(encoder.center) for encoder in self.encoders if isinstance(encoder, Vector)),
        )

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint16 if self.vocab_size < 2**16 else np.int32)

    def encode(self, events: Any) -> list[np.ndarray]:
        """Each user's ids, of shape [positions, slots], from BOS on. The users are in the order of their ids."""
        return [
            history.astype(np.int32)
            for histories in map(self.encode_shard, read_events(events, self.schema).shards())
            for history in np.split(histories.tokens, histories.starts[1:-1])
        ]

    def decode(self, ids: ArrayLike) -> list[str]:
        """The spelling of each id, in order, without the padding."""
        return [self.tokens[token] for token in np.ravel(ids) if token != PAD]

    def encode_shard(self, shard: Shard, overflow: collections.Counter[str] | None = None) -> Histories:
        """Tokenizes whole users. `overflow` counts, by field, the texts with more pieces than slots."""
        if self.layout == "flat":
            return layouts.flat_layout(shard, list(self.columns(shard)), self.dtype)

        def columns() -> Iterator[tuple[Part, np.ndarray | Pieces]]:
            if not isinstance(self.encoders[0], Gap):  # the first slot still has to tell an event from EOS
                yield self.parts[0], np.full(len(shard.times), SEP - self.parts[0].start)
            for part, ids in self.columns(shard):
                if isinstance(ids, Pieces) and overflow is not None:
                    overflow[part.field] += int((np.diff(ids.offsets) > part.slots)[ids.codes].sum())
                yield part, ids

        histories = layouts.event_layout(shard, columns(), sum(self.field_slots), self.dtype)
        if self.scales is None:
            return histories
        vectors = [encoder.values(shard) for encoder in self.encoders if isinstance(encoder, Vector)]
        values = self.scales.encode(shard, self.schema)
        if vectors:
            values = np.hstack([values[:, :-1], *vectors, values[:, -1:]])
        return dataclasses.replace(histories, values=values)

    def columns(self, shard: Shard) -> Iterator[tuple[Part, np.ndarray | Pieces]]:
        """Each encoder's part, and its ids for every event, counted from the part's start."""
        for part, encoder in zip(self.encoder_parts, self.encoders, strict=True):
            if isinstance(encoder, Category):
                whole, ids = self._categories[encoder.field]
                yield part, ids[whole.encode(shard)] - part.start
            else:
                yield part, encoder.encode(shard)

    def to_json(self) -> str:
        return self._to_record().to_json()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        stored = _StoredTokenizer.from_json(text)
        return cls(stored.events, stored.layout, stored.text_slots, stored.encoders, stored.scales, stored.added)

    def vocabulary(self) -> Digested:
        """What each id means, as a part of a fingerprint. It lacks the scales, which a plain model does not read."""
        return Digested(self._to_record().replace(scales=None))

    def fingerprint(self) -> str:
        """A digest of what each id means."""
        return self.vocabulary().digest()

    def _to_record(self) -> _StoredTokenizer:
        return _StoredTokenizer(
            events=self.schema,
            layout=self.layout,
            text_slots=self.text_slots,
            encoders=self.encoders,
            scales=self.scales,
            added=self.added,
        )

    def save(self, path: storage.PathLike) -> None:
        """Writes a folder that `load` reads."""
        with storage.write_folder(path, "tokenizer") as folder:
            (folder / TOKENIZER_FILE).write_text(self.to_json(), encoding="utf-8")
            for name, data in self.seen.files().items():
                (folder / name).write_bytes(data)

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """Reads the folder that `save` wrote, or the tokenizer of a saved model, an export or a token store."""
        folder = storage.as_path(path)
        names = storage.verify(folder, "tokenizer", "saved model", "PyTorch export", "token store")["checksums"]
        tokenizer = cls.from_json((folder / TOKENIZER_FILE).read_bytes())
        if SUMMARY_FILE not in names:
            return tokenizer
        files = {name: (folder / name).read_bytes() for name in (SUMMARY_FILE, TIMES_FILE) if name in names}
        return dataclasses.replace(tokenizer, seen=Seen(Seen.from_files(files, has_head=False).events))


def _field_of(encoder: Encoder) -> str:
    if isinstance(encoder, Gap):
        return "@gap"
    return f"@{encoder.part}" if isinstance(encoder, Calendar) else encoder.field
